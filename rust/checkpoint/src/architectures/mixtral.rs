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
    let moe = FeedForwardConfig::Moe(MoeConfig {
        layout: MoeLayout::At(&PATHS),
        router: RouterConfig::new(
            config.num_local_experts.get(),
            config.num_experts_per_tok.get(),
            ScoringFunc::Softmax,
        ),
        expert: MlpConfig::new(config.intermediate_size.get()),
        shared_expert: None,
    });
    Stack::new(Family::Decoder, config.rms_norm_eps.unwrap_or(1e-5), num_layers, |layer| {
        let sliding_window = windows.window(layer, true)?;
        let attention = AttentionConfig { sliding_window, rope: Some(rope), ..heads };
        Ok(LayerConfig::new(MixerConfig::Attention(attention), moe))
    })
}
