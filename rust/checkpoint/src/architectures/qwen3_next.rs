//! Qwen3-Next, and the text parts of Qwen3.5 and 3.6: gated delta layers, with gated attention
//! in every few, each followed by a dense or a sparse feed-forward layer.

use serde::Deserialize;

use super::stack::Stack;
use crate::family::Family;
use crate::keys::{Keys, PerLayer, Result, Size, require};
use crate::layers::feed_forward::QwenMlpKeys;
use crate::layers::recurrent::RecurrentSizes;
use crate::layers::rope::RopeKeys;
use crate::layers::{
    AttentionConfig, LayerConfig, MixerConfig, OutputGate, QkNorm, RecurrentConfig, RecurrentRule,
};

#[derive(Deserialize)]
struct Config {
    hidden_act: Option<String>,
    output_gate_type: Option<String>,
    rms_norm_eps: Option<f32>,
    #[serde(default)]
    attention_bias: bool,
    layer_types: PerLayer<String>,
    full_attention_interval: Option<Size>,
    linear_num_key_heads: Size,
    linear_num_value_heads: Size,
    linear_key_head_dim: Size,
    linear_value_head_dim: Size,
    linear_conv_kernel_dim: Size,
}

pub(super) fn parse(keys: Keys, num_layers: usize) -> Result<Stack> {
    let config: Config = keys.read()?;
    require("hidden_act", &config.hidden_act, "silu")?;
    require("output_gate_type", &config.output_gate_type, "swish")?;
    let heads = AttentionConfig::read(keys)?;
    let attention = MixerConfig::Attention(AttentionConfig {
        rope: Some(RopeKeys::read(keys)?.partial_rope(heads.head_dim, 0.25)?),
        qkv_bias: config.attention_bias,
        output_bias: config.attention_bias,
        qk_norm: Some(QkNorm::PerHead),
        output_gate: Some(OutputGate::InQuery),
        ..heads
    });
    let sizes = RecurrentSizes {
        num_groups: ("linear_num_key_heads", config.linear_num_key_heads),
        num_heads: ("linear_num_value_heads", config.linear_num_value_heads),
        key_head_dim: ("linear_key_head_dim", config.linear_key_head_dim),
        value_head_dim: ("linear_value_head_dim", config.linear_value_head_dim),
        conv_kernel: ("linear_conv_kernel_dim", config.linear_conv_kernel_dim),
    };
    let delta = MixerConfig::Recurrent(RecurrentConfig::new(RecurrentRule::GatedDelta, sizes)?);
    let mlp: QwenMlpKeys = keys.read()?;
    let interval = config.full_attention_interval.map_or(4, Size::get);
    let norm_eps = config.rms_norm_eps.unwrap_or(1e-6);
    let stack = Stack::new(Family::Qwen3Next, norm_eps, num_layers, |layer| {
        let mixer = match config.layer_types.get("layer_types", layer)?.map(String::as_str) {
            Some("full_attention") => attention,
            Some("linear_attention") => delta,
            Some(kind) => return Err(format!("layer_types: {kind:?} is not supported")),
            None if (layer + 1).is_multiple_of(interval) => attention,
            None => delta,
        };
        Ok(LayerConfig::new(mixer, mlp.feed_forward(layer)?))
    })?;
    let draft_layer = LayerConfig::new(attention, mlp.feed_forward(num_layers - 1)?);
    Ok(Stack { draft_layer: Some(draft_layer), ..stack })
}
