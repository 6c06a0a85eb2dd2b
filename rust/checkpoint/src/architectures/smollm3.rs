//! SmolLM3: Llama, but every few layers one has no positions.

use serde::Deserialize;

use super::stack::Stack;
use crate::family::Family;
use crate::keys::{Keys, PerLayer, Result, Size, require};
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
    /// Despite its name, 1 for a layer that rotates.
    no_rope_layers: PerLayer<u8>,
    no_rope_layer_interval: Option<Size>,
    #[serde(default)]
    use_sliding_window: bool,
    #[serde(default)]
    rope_traditional: bool,
}

pub(super) fn parse(keys: Keys, num_layers: usize) -> Result<Stack> {
    let config: Config = keys.read()?;
    require("hidden_act", &config.hidden_act, "silu")?;
    let windows: WindowKeys = keys.read()?;
    let heads = AttentionConfig::read(keys)?;
    let rope = RopeKeys::read(keys)?.or_theta(2e6).rope(heads.head_dim, config.rope_traditional)?;
    let mlp = MlpConfig { bias: config.mlp_bias, ..MlpConfig::new(config.intermediate_size.get()) };
    let interval = config.no_rope_layer_interval.map_or(4, Size::get);
    Stack::new(Family::Decoder, config.rms_norm_eps.unwrap_or(1e-6), num_layers, |layer| {
        let rotates = match config.no_rope_layers.get("no_rope_layers", layer)? {
            Some(&listed) => listed != 0,
            None => !(layer + 1).is_multiple_of(interval),
        };
        let window = windows.window(layer, !rotates && config.use_sliding_window)?;
        let attention = AttentionConfig {
            sliding_window: window.filter(|_| config.use_sliding_window),
            rope: rotates.then_some(rope),
            qkv_bias: config.attention_bias,
            output_bias: config.attention_bias,
            ..heads
        };
        Ok(LayerConfig::new(MixerConfig::Attention(attention), FeedForwardConfig::Dense(mlp)))
    })
}
