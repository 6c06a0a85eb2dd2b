//! The head of Qwen3-Next, Qwen3.5 and later.

use exo_checkpoint::ModelConfig;

use super::layer::Layout;
use crate::error::Result;
use crate::layers::Weights;
use crate::mlx::ffi;

pub(super) fn layout<'a>(head: &Weights<'a>, model: &ModelConfig) -> Result<Layout<'a>> {
    let layer = head.at("layers.0");
    Ok(Layout {
        enorm: head.at("pre_fc_norm_embedding"),
        hnorm: head.at("pre_fc_norm_hidden"),
        eh_proj: head.at("fc"),
        attention_norm: layer.at("input_layernorm"),
        attention: layer.at("self_attn"),
        feed_forward_norm: layer.at("post_attention_layernorm"),
        feed_forward: (layer, "mlp"),
        final_norm: head.at("norm"),
        norm_offset: if has_published_norms(head, model)? { 1.0 } else { 0.0 },
    })
}

/// The publisher stores each norm's weight less one. Some converters add the one to the head's and
/// some do not, under the same names. Such a head is told by the embedding's norm, whose published
/// values are negative.
fn has_published_norms(head: &Weights, model: &ModelConfig) -> Result<bool> {
    let mut tensors = head.loader.checkpoint.tensors();
    let conv = tensors.find(|(name, _)| name.ends_with("linear_attn.conv1d.weight"));
    let is_in_published_model = conv.is_some_and(|(_, weight)| weight.shape.last() != Some(&1));
    let weight = head.floats("pre_fc_norm_embedding.weight", &[model.hidden_size], None)?;
    Ok(is_in_published_model || ffi::to_floats(&weight)?.iter().sum::<f32>() < 0.0)
}
