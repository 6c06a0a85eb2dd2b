//! Operations that take each row on its own.

use std::any::Any;

use mlx_rs::Array;

use crate::error::Result;
use crate::load::StoredMatrix;

/// A norm, a soft cap, or a projection of each head.
pub(crate) trait UnaryOp {
    fn forward(&self, input: &Array) -> Result<Array>;
}

pub(crate) trait ActivationOp {
    /// `gate` may be narrower than `up`; each of its values then serves a run of neighbours.
    /// An activation that is not gated ignores `up`.
    fn forward(&self, gate: &Array, up: &Array) -> Result<Array>;
}

pub(crate) trait LinearOp: Any {
    /// `input * weight^T + bias + residual`.
    fn forward(&self, input: &Array, residual: Option<&Array>) -> Result<Array>;

    /// Several projections of one input, of which `self` is the first.
    fn forward_all(&self, all: &[&dyn LinearOp], input: &Array) -> Result<Vec<Array>> {
        all.iter().map(|linear| linear.forward(input, None)).collect()
    }
}

pub(crate) trait EmbeddingOp {
    /// From `[rows]` of `u32` to `[rows, width]`.
    fn forward(&self, tokens: &Array) -> Result<Array>;

    /// The same weights as a projection onto the vocabulary.
    fn tied(&self) -> Box<dyn LinearOp>;
}

pub(crate) trait MlpOp {
    /// `down_proj(activation(gate_proj(input), up_proj(input))) + residual`.
    fn forward(&self, input: &Array, residual: Option<&Array>) -> Result<Array>;
}

/// A matrix for each of this rank's heads, not yet read.
pub(crate) struct PerHeadShard<'a> {
    pub(crate) heads: Vec<StoredMatrix<'a>>,
    /// Whether they are stored as `[inputs, outputs]`.
    pub(crate) transposed: bool,
}
