//! MiniMax M2: queries and keys normalised over all heads at once, and experts in every layer.

use std::rc::Rc;

use super::decoder::{self, Norms};
use super::{Architecture, Block};
use crate::Result;
use crate::layers::{
    AttentionOptions, AttentionShape, Experts, FeedForward, MlpShape, QkNorm, Rope, Router,
    Routing, Score, SelfAttention,
};
use crate::weights::Weights;

struct MiniMax {
    norms: Norms,
    attention: AttentionShape,
    options: AttentionOptions,
    rope: Rc<Rope>,
    routing: Routing,
    expert: MlpShape,
}

pub(super) fn build(weights: &Weights) -> Result<Box<dyn Architecture>> {
    let config = weights.config();
    config.require("hidden_act", "silu")?;
    config.require("scoring_func", "sigmoid")?;
    config.require("qk_norm_type", "per_layer")?;
    let (norms, attention) = (Norms::new(config, 1e-6)?, AttentionShape::from_config(config)?);
    let norm = config.or("use_qk_norm", true)?.then_some(QkNorm::Joint { epsilon: norms.epsilon });
    let rotated = config.optional_size("rotary_dim")?.unwrap_or(attention.key_width);
    let share = rotated as f64 / attention.key_width as f64;
    let (count, chosen) = (config.size("num_local_experts")?, config.size("num_experts_per_tok")?);
    Ok(Box::new(MiniMax {
        norms,
        attention,
        options: AttentionOptions { norm, ..Default::default() },
        rope: Rc::new(Rope::partial(config, attention.key_width, share)?),
        routing: Routing::new(count, chosen, Score::Sigmoid),
        expert: MlpShape::new(norms.width, config.size("intermediate_size")?),
    }))
}

impl Architecture for MiniMax {
    fn norms(&self) -> Norms {
        self.norms
    }

    fn block(&self, weights: &Weights, index: usize) -> Result<Box<dyn Block>> {
        let Self { norms, attention, options, routing, expert, .. } = *self;
        let (weights, rope) = (weights.layer(index), Some(Rc::clone(&self.rope)));
        let attention =
            SelfAttention::with(&weights.at("self_attn"), norms.width, attention, rope, options)?;
        let sparse = weights.at("block_sparse_moe");
        let router = Router::load(&sparse.at("gate"), norms.width, routing)?
            .with_correction(&sparse, "e_score_correction_bias")?
            .in_float32();
        let experts = Experts::load(&sparse, routing.experts, expert)?;
        decoder::layer(&weights, norms, attention, FeedForward::sparse(router, experts))
    }
}
