//! Mistral 4: DeepSeek's latent attention with Ministral's scaling of queries, and softmax routing
//! beside a shared expert.

use serde::Deserialize;

use super::stack::Stack;
use super::{deepseek_v3, mistral3};
use crate::family::Family;
use crate::keys::{Keys, Result, Size, SizeIfUsed, require};
use crate::layers::{
    FeedForwardConfig, LatentConfig, LayerConfig, MixerConfig, MlpConfig, MoeConfig, MoeLayout,
    MoePaths, RouterConfig, ScoringFunc,
};

const PATHS: MoePaths = MoePaths {
    experts: "mlp",
    router: "mlp.gate",
    correction_bias: None,
    shared_expert: Some("mlp.shared_experts"),
};

#[derive(Deserialize)]
struct Config {
    hidden_act: Option<String>,
    rms_norm_eps: Option<f32>,
    #[serde(default)]
    first_k_dense_replace: usize,
    intermediate_size: SizeIfUsed,
    moe_intermediate_size: Size,
    n_routed_experts: Size,
    n_shared_experts: Option<u8>,
    num_experts_per_tok: Size,
    n_group: Option<Size>,
    topk_group: Option<Size>,
    norm_topk_prob: Option<bool>,
    routed_scaling_factor: Option<f32>,
}

pub(super) fn parse(keys: Keys, num_layers: usize) -> Result<Stack> {
    let config: Config = keys.read()?;
    require("hidden_act", &config.hidden_act, "silu")?;
    let query_scaling = mistral3::query_scaling(keys)?;
    let attention = LatentConfig { query_scaling, ..deepseek_v3::attention(keys)? };
    Stack::new(Family::Decoder, config.rms_norm_eps.unwrap_or(1e-6), num_layers, |layer| {
        let feed_forward = if layer < config.first_k_dense_replace {
            let size = config.intermediate_size.get("intermediate_size")?;
            FeedForwardConfig::Dense(MlpConfig::new(size))
        } else {
            FeedForwardConfig::Moe(config.moe())
        };
        Ok(LayerConfig::new(MixerConfig::Latent(attention), feed_forward))
    })
}

impl Config {
    fn moe(&self) -> MoeConfig {
        let size = self.moe_intermediate_size.get();
        let num_shared = usize::from(self.n_shared_experts.unwrap_or(1));
        MoeConfig {
            layout: MoeLayout::At(&PATHS),
            router: RouterConfig {
                num_experts: self.n_routed_experts.get(),
                top_k: self.num_experts_per_tok.get(),
                scoring_func: ScoringFunc::Softmax,
                n_group: self.n_group.map_or(1, Size::get),
                topk_group: self.topk_group.map_or(1, Size::get),
                norm_topk_prob: self.norm_topk_prob.unwrap_or(true),
                routed_scaling_factor: self.routed_scaling_factor.unwrap_or(1.0),
            },
            expert: MlpConfig::new(size),
            shared_expert: (num_shared > 0).then(|| MlpConfig::new(size * num_shared)),
        }
    }
}
