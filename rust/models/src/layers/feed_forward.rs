//! A layer's second sublayer: an MLP, or a mixture of experts.

use mlx_rs::Array;

use super::experts::Experts;
use super::mlp::Mlp;
use super::router::Router;
use crate::cache::Step;
use crate::error::Result;

pub(crate) enum FeedForward {
    Dense(Mlp),
    Moe(Box<Moe>),
}

pub(crate) struct Moe {
    pub(crate) router: Router,
    pub(crate) experts: Experts,
}

impl FeedForward {
    /// The layer's output, plus `residual`.
    pub(crate) fn forward_onto(
        &self,
        input: &Array,
        residual: Option<&Array>,
        step: &Step,
    ) -> Result<Array> {
        match self {
            Self::Dense(mlp) => mlp.forward_onto(input, residual),
            Self::Moe(moe) => {
                let top_k = moe.router.forward(input, &step.tokens)?;
                moe.experts.forward_onto(input, &top_k, residual)
            }
        }
    }
}
