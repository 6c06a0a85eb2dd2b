//! Qwen2, whose attention has biases, and Qwen3, which normalises queries and keys instead:
//! dense, sparse, or as the text part of Qwen3-VL.

use std::rc::Rc;

use super::decoder::{self, Norms};
use super::{Architecture, Block};
use crate::Result;
use crate::config::Config;
use crate::layers::{AttentionOptions, AttentionShape, FeedForward, QkNorm, Rope, SelfAttention};
use crate::weights::Weights;

struct Qwen {
    norms: Norms,
    attention: AttentionShape,
    options: AttentionOptions,
    rope: Rc<Rope>,
}

pub(super) fn build_2(weights: &Weights) -> Result<Box<dyn Architecture>> {
    let options = AttentionOptions { bias: true, ..Default::default() };
    Ok(Box::new(Qwen { options, ..Qwen::new(weights.config())? }))
}

pub(super) fn build_3(weights: &Weights) -> Result<Box<dyn Architecture>> {
    Ok(Box::new(Qwen::new(weights.config())?))
}

impl Qwen {
    fn new(config: Config) -> Result<Self> {
        config.require("hidden_act", "silu")?;
        let (norms, attention) = (Norms::new(config, 1e-6)?, AttentionShape::from_config(config)?);
        let bias = config.or("attention_bias", false)?;
        let norm = Some(QkNorm::PerHead { epsilon: norms.epsilon, offset: 0.0 });
        Ok(Self {
            norms,
            attention,
            options: AttentionOptions { bias, output_bias: bias, norm, ..Default::default() },
            rope: Rc::new(Rope::new(config, attention.key_width, false)?),
        })
    }
}

impl Architecture for Qwen {
    fn norms(&self) -> Norms {
        self.norms
    }

    fn block(&self, weights: &Weights, index: usize) -> Result<Box<dyn Block>> {
        let (config, weights) = (weights.config(), weights.layer(index));
        let slides = config.or("use_sliding_window", false)?
            && decoder::slides(config, index)?
                .unwrap_or(index >= config.or("max_window_layers", 28)?);
        let (shape, rope) = (self.attention.sliding(config, slides)?, Some(Rc::clone(&self.rope)));
        let attention = SelfAttention::with(
            &weights.at("self_attn"),
            self.norms.width,
            shape,
            rope,
            self.options,
        )?;
        decoder::layer(
            &weights,
            self.norms,
            attention,
            FeedForward::qwen(&weights.at("mlp"), index)?,
        )
    }
}
