//! Llama and Mistral, and the many models that share their layout, such as SmolLM2.

use std::rc::Rc;

use super::decoder::{self, Norms};
use super::{Architecture, Block};
use crate::Result;
use crate::layers::{AttentionOptions, AttentionShape, FeedForward, MlpShape, Rope, SelfAttention};
use crate::weights::Weights;

struct Llama {
    norms: Norms,
    attention: AttentionShape,
    rope: Rc<Rope>,
    /// Whether `sliding_window` holds for every layer when `layer_types` is absent.
    slides: bool,
}

pub(super) fn build(weights: &Weights) -> Result<Box<dyn Architecture>> {
    with_windows(weights, false)
}

pub(super) fn build_mistral(weights: &Weights) -> Result<Box<dyn Architecture>> {
    with_windows(weights, true)
}

fn with_windows(weights: &Weights, slides: bool) -> Result<Box<dyn Architecture>> {
    let config = weights.config();
    config.require("hidden_act", "silu")?;
    let attention = AttentionShape::from_config(config)?;
    let rope = Rope::new(config, attention.key_width, config.or("rope_traditional", false)?)?;
    Ok(Box::new(Llama { norms: Norms::new(config, 1e-6)?, attention, rope: Rc::new(rope), slides }))
}

impl Architecture for Llama {
    fn norms(&self) -> Norms {
        self.norms
    }

    fn block(&self, weights: &Weights, index: usize) -> Result<Box<dyn Block>> {
        let (config, weights, width) = (weights.config(), weights.layer(index), self.norms.width);
        let slides = decoder::slides(config, index)?.unwrap_or(self.slides);
        let (shape, rope) = (self.attention.sliding(config, slides)?, Some(Rc::clone(&self.rope)));
        let bias = config.or("attention_bias", false)?;
        let options = AttentionOptions { bias, output_bias: bias, ..Default::default() };
        let attention = SelfAttention::with(&weights.at("self_attn"), width, shape, rope, options)?;
        let mlp = MlpShape {
            bias: config.or("mlp_bias", false)?,
            ..MlpShape::new(width, config.size("intermediate_size")?)
        };
        decoder::layer(
            &weights,
            self.norms,
            attention,
            FeedForward::dense(&weights.at("mlp"), mlp)?,
        )
    }
}
