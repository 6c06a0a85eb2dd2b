//! How a [`crate::Family::Decoder`] differs from Llama, beyond its layers' parts.

/// Names of tensors, which are within a layer unless they say otherwise, and constant factors.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Wiring {
    /// The norms before the mixer and before the feed-forward part.
    pub input_norms: [&'static str; 2],
    /// Norms of those two parts' results.
    pub output_norms: Option<[&'static str; 2]>,
    /// Within the model.
    pub final_norm: &'static str,
    /// A mixer that is a recurrence or a convolution. Attention is always `self_attn`.
    pub recurrent: &'static str,
    /// A dense feed-forward part, under the first of these that the checkpoint has.
    pub mlp: &'static [&'static str],
    /// Every norm's weight is stored less this.
    pub norm_offset: f32,
    pub embedding_multiplier: f32,
    /// Multiplies each part's result before that is added to the hidden state. Positive.
    pub residual_multiplier: f32,
    /// Divides the logits. Positive.
    pub logits_scaling: f32,
}

impl Wiring {
    pub const LLAMA: Self = Self {
        input_norms: ["input_layernorm", "post_attention_layernorm"],
        output_norms: None,
        final_norm: "norm",
        recurrent: "linear_attn",
        mlp: &["mlp"],
        norm_offset: 0.0,
        embedding_multiplier: 1.0,
        residual_multiplier: 1.0,
        logits_scaling: 1.0,
    };
}
