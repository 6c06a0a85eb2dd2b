//! Mixtral: Mistral's attention, and experts in every layer.

use serde::Deserialize;

use super::stack::Stack;
use crate::family::Family;
use crate::keys::{Keys, Result, Size, require};
use crate::layers::attention::WindowKeys;
use crate::layers::rope::RopeKeys;
use crate::layers::{
    AttentionConfig, FeedForwardConfig, LayerConfig, MixerConfig, MlpConfig, MoeConfig, MoeLayout,
    MoePaths, RouterConfig, ScoringFunc,
};

const PATHS: MoePaths = MoePaths {
    experts: "block_sparse_moe",
    router: "block_sparse_moe.gate",
    correction_bias: None,
    shared_expert: None,
};

#[derive(Deserialize)]
struct Config {
    hidden_act: Option<String>,
    rms_norm_eps: Option<f32>,
    #[serde(default)]
    rope_traditional: bool,
}

#[derive(Deserialize)]
struct ExpertKeys {
    intermediate_size: Size,
    num_local_experts: Size,
    num_experts_per_tok: Size,
}

pub(super) fn parse(keys: Keys, num_layers: usize) -> Result<Stack> {
    let config: Config = keys.read()?;
    require("hidden_act", &config.hidden_act, "silu")?;
    let windows: WindowKeys = keys.read()?;
    let heads = AttentionConfig::read(keys)?;
    let rope = RopeKeys::read(keys)?.or_theta(1e6).rope(heads.head_dim, config.rope_traditional)?;
    let moe = experts(keys, MoeLayout::At(&PATHS), ScoringFunc::Softmax)?;
    Stack::new(Family::Decoder, config.rms_norm_eps.unwrap_or(1e-5), num_layers, |layer| {
        let sliding_window = windows.window(layer, true)?;
        let attention = AttentionConfig { sliding_window, rope: Some(rope), ..heads };
        Ok(LayerConfig::new(MixerConfig::Attention(attention), moe))
    })
}

/// From Mixtral's keys. None of them is shared.
pub(super) fn experts(
    keys: Keys,
    layout: MoeLayout,
    scoring_func: ScoringFunc,
) -> Result<FeedForwardConfig> {
    let keys: ExpertKeys = keys.read()?;
    let (num_experts, top_k) = (keys.num_local_experts.get(), keys.num_experts_per_tok.get());
    Ok(FeedForwardConfig::Moe(MoeConfig {
        layout,
        router: RouterConfig::new(num_experts, top_k, scoring_func),
        expert: MlpConfig::new(keys.intermediate_size.get()),
        shared_expert: None,
    }))
}
