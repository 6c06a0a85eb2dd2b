//! gpt-oss: sliding and full layers in turn, attention sinks, and experts with biases.

use std::rc::Rc;

use super::decoder::{self, Norms};
use super::{Architecture, Block};
use crate::Result;
use crate::layers::{
    AttentionOptions, AttentionShape, Experts, FeedForward, Gate, MlpShape, Rope, Router, Routing,
    Score, SelfAttention, Stored,
};
use crate::weights::Weights;

struct GptOss {
    norms: Norms,
    attention: AttentionShape,
    rope: Rc<Rope>,
    routing: Routing,
    expert: MlpShape,
}

pub(super) fn build(weights: &Weights) -> Result<Box<dyn Architecture>> {
    let config = weights.config();
    let (norms, attention) = (Norms::new(config, 1e-5)?, AttentionShape::from_config(config)?);
    let chosen = config.size(config.first_of(["num_experts_per_tok", "experts_per_token"]))?;
    let gate = Gate::ShiftedSwish { slope: 1.702, limit: config.or("swiglu_limit", 7.0)? };
    Ok(Box::new(GptOss {
        norms,
        attention,
        rope: Rc::new(Rope::new(config, attention.key_width, false)?),
        routing: Routing::new(config.size("num_local_experts")?, chosen, Score::Softmax),
        expert: MlpShape {
            width: norms.width,
            inner: config.size("intermediate_size")?,
            bias: true,
            gate,
        },
    }))
}

impl Architecture for GptOss {
    fn norms(&self) -> Norms {
        self.norms
    }

    fn block(&self, weights: &Weights, index: usize) -> Result<Box<dyn Block>> {
        let Self { norms, routing, expert, .. } = *self;
        let (config, weights) = (weights.config(), weights.layer(index));
        let slides = decoder::slides(config, index)?.unwrap_or(index.is_multiple_of(2));
        let (shape, rope) = (self.attention.sliding(config, slides)?, Some(Rc::clone(&self.rope)));
        let options =
            AttentionOptions { bias: true, output_bias: true, sinks: true, ..Default::default() };
        let attention =
            SelfAttention::with(&weights.at("self_attn"), norms.width, shape, rope, options)?;
        let (mlp, router) = (weights.at("mlp"), weights.at("mlp.router"));
        Stored::find(&router, [routing.experts, norms.width])?.require_bias()?;
        let router = Router::load(&router, norms.width, routing)?;
        let experts = Experts::load(&mlp, routing.experts, expert)?;
        decoder::layer(&weights, norms, attention, FeedForward::sparse(router, experts))
    }
}
