//! How a [`crate::Family::Decoder`] differs from Llama, beyond its layers' parts.

/// Names of tensors, which are within a layer unless they say otherwise, and constant factors.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Wiring {
    /// The norms before the mixer and before the feed-forward part.
    pub input_norms: [&'static str; 2],
    /// Norms of those two parts' results.
    pub output_norms: Option<[&'static str; 2]>,
    /// Every norm's weight is stored less this.
    pub norm_offset: f32,
    pub embedding_multiplier: f32,
}

impl Wiring {
    pub const LLAMA: Self = Self {
        input_norms: ["input_layernorm", "post_attention_layernorm"],
        output_norms: None,
        norm_offset: 0.0,
        embedding_multiplier: 1.0,
    };
}
