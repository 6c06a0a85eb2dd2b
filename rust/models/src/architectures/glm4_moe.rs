//! GLM-4.5 to 4.7: attention that rotates part of each head, and DeepSeek's experts.

use std::rc::Rc;

use super::decoder::{self, Norms};
use super::{Architecture, Block};
use crate::Result;
use crate::layers::{AttentionOptions, AttentionShape, FeedForward, QkNorm, Rope, SelfAttention};
use crate::weights::Weights;

struct Glm {
    norms: Norms,
    attention: AttentionShape,
    options: AttentionOptions,
    rope: Rc<Rope>,
}

pub(super) fn build(weights: &Weights) -> Result<Box<dyn Architecture>> {
    let config = weights.config();
    config.require("hidden_act", "silu")?;
    let (norms, attention) = (Norms::new(config, 1e-5)?, AttentionShape::from_config(config)?);
    let norm = QkNorm::PerHead { epsilon: norms.epsilon, offset: 0.0 };
    let options = AttentionOptions {
        bias: config.or("attention_bias", false)?,
        norm: config.or("use_qk_norm", false)?.then_some(norm),
        ..Default::default()
    };
    let rope = Rc::new(Rope::partial(config, attention.key_width, 0.5)?);
    Ok(Box::new(Glm { norms, attention, options, rope }))
}

impl Architecture for Glm {
    fn norms(&self) -> Norms {
        self.norms
    }

    fn block(&self, weights: &Weights, index: usize) -> Result<Box<dyn Block>> {
        let Self { norms, attention, options, .. } = *self;
        let (weights, rope) = (weights.layer(index), Some(Rc::clone(&self.rope)));
        let attention =
            SelfAttention::with(&weights.at("self_attn"), norms.width, attention, rope, options)?;
        decoder::layer(
            &weights,
            norms,
            attention,
            FeedForward::deepseek(&weights.at("mlp"), index)?,
        )
    }
}
