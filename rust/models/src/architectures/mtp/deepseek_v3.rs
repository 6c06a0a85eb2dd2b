//! The head of DeepSeek V3 and GLM, which is published as a layer past the last.

use super::layer::Layout;
use crate::layers::Weights;

/// mlx-vlm's conversions rename the final norm, and some put the decoder layer in `mtp_block`.
pub(super) fn layout<'a>(head: &Weights<'a>) -> Layout<'a> {
    let is_nested = head.has("mtp_block.input_layernorm.weight");
    let layer = if is_nested { head.at("mtp_block") } else { head.clone() };
    let is_renamed = head.has("shared_head_norm.weight");
    Layout {
        enorm: head.at("enorm"),
        hnorm: head.at("hnorm"),
        eh_proj: head.at("eh_proj"),
        attention_norm: layer.at("input_layernorm"),
        attention: layer.at("self_attn"),
        feed_forward_norm: layer.at("post_attention_layernorm"),
        feed_forward: (layer, "mlp"),
        final_norm: head.at(if is_renamed { "shared_head_norm" } else { "shared_head.norm" }),
        norm_offset: 0.0,
    }
}
