//! GLM-4.5 to 4.7: attention that rotates part of each head, and DeepSeek's experts.

use serde::Deserialize;

use super::stack::Stack;
use crate::family::Family;
use crate::keys::{Keys, Result, require};
use crate::layers::feed_forward::DeepseekMlpKeys;
use crate::layers::rope::RopeKeys;
use crate::layers::{AttentionConfig, LayerConfig, MixerConfig, QkNorm};

#[derive(Deserialize)]
struct Config {
    hidden_act: Option<String>,
    rms_norm_eps: Option<f32>,
    #[serde(default)]
    attention_bias: bool,
    #[serde(default)]
    use_qk_norm: bool,
}

pub(super) fn parse(keys: Keys, num_layers: usize) -> Result<Stack> {
    let config: Config = keys.read()?;
    require("hidden_act", &config.hidden_act, "silu")?;
    let heads = AttentionConfig::read(keys)?;
    let attention = MixerConfig::Attention(AttentionConfig {
        rope: Some(RopeKeys::read(keys)?.partial_rope(heads.head_dim, 0.5)?),
        qkv_bias: config.attention_bias,
        qk_norm: config.use_qk_norm.then_some(QkNorm::PerHead),
        ..heads
    });
    let mlp: DeepseekMlpKeys = keys.read()?;
    Stack::new(Family::Decoder, config.rms_norm_eps.unwrap_or(1e-5), num_layers, |layer| {
        Ok(LayerConfig::new(attention, mlp.feed_forward(keys, layer)?))
    })
    .map(Stack::drafts_like_last_layer)
}
