//! Qwen2, whose attention has biases, and Qwen3, which normalises queries and keys instead:
//! dense, sparse, or as the text part of Qwen3-VL.

use serde::Deserialize;

use super::stack::Stack;
use crate::family::Family;
use crate::keys::{Keys, Result, require};
use crate::layers::attention::WindowKeys;
use crate::layers::feed_forward::QwenMlpKeys;
use crate::layers::rope::RopeKeys;
use crate::layers::{AttentionConfig, LayerConfig, MixerConfig, QkNorm};

#[derive(Deserialize)]
struct Config {
    hidden_act: Option<String>,
    rms_norm_eps: Option<f32>,
    #[serde(default)]
    attention_bias: bool,
    #[serde(default)]
    use_sliding_window: bool,
}

/// Read only with `use_sliding_window`.
#[derive(Deserialize)]
struct SlidingKeys {
    /// The layers before this one do not slide.
    max_window_layers: Option<usize>,
}

pub(super) fn parse_2(keys: Keys, num_layers: usize) -> Result<Stack> {
    let attention = AttentionConfig { qkv_bias: true, ..AttentionConfig::read(keys)? };
    stack(keys, &keys.read()?, num_layers, attention)
}

pub(super) fn parse_3(keys: Keys, num_layers: usize) -> Result<Stack> {
    let config: Config = keys.read()?;
    let attention = AttentionConfig {
        qkv_bias: config.attention_bias,
        output_bias: config.attention_bias,
        qk_norm: Some(QkNorm::PerHead),
        ..AttentionConfig::read(keys)?
    };
    stack(keys, &config, num_layers, attention)
}

fn stack(
    keys: Keys,
    config: &Config,
    num_layers: usize,
    attention: AttentionConfig,
) -> Result<Stack> {
    require("hidden_act", &config.hidden_act, "silu")?;
    let rope = RopeKeys::read(keys)?.rope(attention.head_dim, false)?;
    let mlp: QwenMlpKeys = keys.read()?;
    let mut sliding = None;
    if config.use_sliding_window {
        let first = keys.read::<SlidingKeys>()?.max_window_layers.unwrap_or(28);
        sliding = Some((keys.read::<WindowKeys>()?, first));
    }
    Stack::new(Family::Decoder, config.rms_norm_eps.unwrap_or(1e-6), num_layers, |layer| {
        let sliding_window = match &sliding {
            Some((windows, first)) => windows.window(layer, layer >= *first)?,
            None => None,
        };
        let attention = AttentionConfig { sliding_window, rope: Some(rope), ..attention };
        Ok(LayerConfig::new(MixerConfig::Attention(attention), mlp.feed_forward(layer)?))
    })
}
