//! Llama and Mistral, and the many models that share their layout, such as SmolLM2.

use serde::Deserialize;

use super::stack::Stack;
use crate::family::Family;
use crate::keys::{Keys, Result, Size, require};
use crate::layers::attention::WindowKeys;
use crate::layers::rope::RopeKeys;
use crate::layers::{AttentionConfig, FeedForwardConfig, LayerConfig, MixerConfig, MlpConfig};

#[derive(Deserialize)]
struct Config {
    hidden_act: Option<String>,
    intermediate_size: Size,
    rms_norm_eps: Option<f32>,
    #[serde(default)]
    attention_bias: bool,
    #[serde(default)]
    mlp_bias: bool,
    #[serde(default)]
    rope_traditional: bool,
}

pub(super) fn parse(keys: Keys, num_layers: usize) -> Result<Stack> {
    stack(keys, num_layers, false)
}

/// Without `layer_types`, Mistral's `sliding_window` holds for every layer.
pub(super) fn parse_mistral(keys: Keys, num_layers: usize) -> Result<Stack> {
    stack(keys, num_layers, true)
}

fn stack(keys: Keys, num_layers: usize, slides_by_default: bool) -> Result<Stack> {
    let config: Config = keys.read()?;
    require("hidden_act", &config.hidden_act, "silu")?;
    let windows: WindowKeys = keys.read()?;
    let heads = AttentionConfig::read(keys)?;
    let rope = RopeKeys::read(keys)?.rope(heads.head_dim, config.rope_traditional)?;
    let mlp = MlpConfig { bias: config.mlp_bias, ..MlpConfig::new(config.intermediate_size.get()) };
    Stack::new(Family::Decoder, config.rms_norm_eps.unwrap_or(1e-6), num_layers, |layer| {
        let attention = AttentionConfig {
            sliding_window: windows.window(layer, slides_by_default)?,
            rope: Some(rope),
            qkv_bias: config.attention_bias,
            output_bias: config.attention_bias,
            ..heads
        };
        Ok(LayerConfig::new(MixerConfig::Attention(attention), FeedForwardConfig::Dense(mlp)))
    })
}
