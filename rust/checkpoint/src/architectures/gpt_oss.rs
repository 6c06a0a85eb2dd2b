//! gpt-oss: sliding and full layers in turn, attention sinks, and experts with biases.

use serde::Deserialize;

use super::stack::Stack;
use crate::family::Family;
use crate::keys::{Keys, Result, Size, missing};
use crate::layers::attention::WindowKeys;
use crate::layers::rope::RopeKeys;
use crate::layers::{
    Activation, AttentionConfig, FeedForwardConfig, LayerConfig, MixerConfig, MlpConfig, MoeConfig,
    MoeLayout, RouterConfig, ScoringFunc,
};

#[derive(Deserialize)]
struct Config {
    rms_norm_eps: Option<f32>,
    intermediate_size: Size,
    num_local_experts: Size,
    num_experts_per_tok: Option<Size>,
    /// The publisher's name for `num_experts_per_tok`.
    experts_per_token: Option<Size>,
    swiglu_limit: Option<f32>,
}

pub(super) fn parse(keys: Keys, num_layers: usize) -> Result<Stack> {
    let config: Config = keys.read()?;
    let windows: WindowKeys = keys.read()?;
    let heads = AttentionConfig::read(keys)?;
    let rope = RopeKeys::read(keys)?.rope(heads.head_dim, false)?;
    let top_k = config.num_experts_per_tok.or(config.experts_per_token);
    let top_k = top_k.ok_or_else(|| missing("num_experts_per_tok"))?.get();
    let limit = config.swiglu_limit.unwrap_or(7.0);
    let moe = FeedForwardConfig::Moe(MoeConfig {
        layout: MoeLayout::GptOss,
        router: RouterConfig::new(config.num_local_experts.get(), top_k, ScoringFunc::Softmax),
        expert: MlpConfig {
            intermediate_size: config.intermediate_size.get(),
            bias: true,
            activation: Activation::ShiftedSwiGlu { alpha: 1.702, limit },
        },
        shared_expert: None,
    });
    Stack::new(Family::Decoder, config.rms_norm_eps.unwrap_or(1e-5), num_layers, |layer| {
        let attention = AttentionConfig {
            sliding_window: windows.window(layer, layer.is_multiple_of(2))?,
            rope: Some(rope),
            qkv_bias: true,
            output_bias: true,
            sinks: true,
            ..heads
        };
        Ok(LayerConfig::new(MixerConfig::Attention(attention), moe))
    })
}
