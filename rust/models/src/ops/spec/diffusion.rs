//! What the blocks of a diffusion transformer need beside projections.

use std::ops::Range;
use std::sync::Arc;

use mlx_rs::Array;

use super::rope::RopeTable;
use crate::error::Result;
use crate::mlx::Memo;

/// Norms and gates whose vectors are computed in each step. Every vector is `[width]`.
pub(crate) trait ModulationOp {
    fn layer_norm(&self, input: &Array, weight: &Array, bias: &Array) -> Result<Array>;

    fn rms_norm(&self, input: &Array, weight: &Array) -> Result<Array>;

    /// `residual + gate * update`.
    fn add_gated(&self, residual: &Array, gate: &Array, update: &Array) -> Result<Array>;
}

/// Some rows of a sequence: their queries, or their keys and values.
#[derive(Clone)]
pub(crate) struct Piece<const N: usize> {
    pub(crate) rows: Range<usize>,
    pub(crate) arrays: [Array; N],
}

/// Turns all of a head's values, in neighbouring pairs, for each row of a sequence.
pub(crate) struct SequenceRope {
    pub(in crate::ops) table: RopeTable,
    /// For MLX, made once for all blocks and steps: what each member of a pair is multiplied by.
    pub(in crate::ops) factors: Memo<usize, Array>,
}

impl SequenceRope {
    /// `values` are as a [`RopeTable`] has them.
    pub(crate) fn new(pairs: usize, values: Arc<[f32]>) -> Self {
        Self { table: RopeTable { pairs, interleaved: true, values }, factors: Memo::default() }
    }
}

/// Every query sees every key. Both come in pieces, and the queries may be of fewer rows.
pub(crate) trait JointAttentionOp {
    /// The most rows that should go through a block's projections together.
    fn piece_rows(&self) -> usize;

    /// Gives an array for each piece of `queries`. Neither they nor the keys are rotated yet.
    fn forward(
        &self,
        queries: &[Piece<1>],
        keys_and_values: &[Piece<2>],
        rope: &SequenceRope,
    ) -> Result<Vec<Array>>;
}
