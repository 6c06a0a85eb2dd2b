//! Tensors that published checkpoints have beside those in use, and that change no answer.

use super::layers::LayerTensor;
use crate::layers::{MixerConfig, MoeLayout};
use crate::model::ModelConfig;

/// By the last part of the name.
const SPARE: &[&str] = &[
    // Buffers that follow from the config.
    "inv_freq",
    "freqs_cis",
    "position_ids",
    "causal_mask",
    "masked_bias",
    "weight_shape",
    // For rounding activations and caches, which are more exact without.
    "activation_scale",
    "input_scale",
    "input_global_scale",
    "input_zero_point",
    "input_min",
    "input_max",
    "output_scale",
    "output_zero_point",
    "output_min",
    "output_max",
    "q_scale",
    "k_scale",
    "v_scale",
    "kv_scale",
    "prob_scale",
    "k_zero_point",
    "v_zero_point",
    // State of NVIDIA's training tools.
    "_amax",
    "_extra_state",
    // Only affine quantisation has a use for these, and reads them.
    "biases",
    // DeepSeek routes images' tokens with it.
    "bias_vl",
];

/// Whether the model answers rightly if this tensor is left unread.
pub fn is_spare(model: &ModelConfig, name: &str) -> bool {
    let last = name.rsplit('.').next().unwrap_or(name);
    let is_apart = |part: &str| part == "rotary_emb" || part == "mtp" || part.starts_with("mtp_");
    // Experts that are one parameter have their scales' names joined to its own.
    let is_of_experts = last.ends_with("_activation_scale") || last.ends_with("_proj_input_scale");
    SPARE.contains(&last)
        || is_of_experts
        || name.split('.').any(is_apart)
        || LayerTensor::of(name).is_some_and(|tensor| is_spare_in_layer(model, tensor))
}

fn is_spare_in_layer(model: &ModelConfig, tensor: LayerTensor) -> bool {
    let Some(layer) = model.layers.get(tensor.layer) else { return false };
    let is_of = |modules: &[&str]| tensor.rest.split('.').any(|part| modules.contains(&part));
    let is_hashed = model
        .moe(tensor.layer)
        .is_some_and(|it| it.layout == MoeLayout::DeepseekV4 { hashed: true });
    if is_hashed && is_of(&["e_score_correction_bias"]) {
        return true;
    }
    match &layer.mixer {
        // Gemma's first releases have projections that their layers never use.
        Some(MixerConfig::Attention(attention)) if attention.kv_source_layer.is_some() => {
            is_of(&["k_proj", "v_proj", "k_norm", "v_norm"])
        }
        Some(MixerConfig::Attention(attention)) => attention.k_eq_v && is_of(&["v_proj"]),
        // The first may be left beside its two halves. An indexer only saves work.
        Some(MixerConfig::Latent(_)) => is_of(&["kv_b_proj", "indexer"]),
        _ => false,
    }
}
