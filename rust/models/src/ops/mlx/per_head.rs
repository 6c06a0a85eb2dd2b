//! Projections in which each head has a matrix of its own.

use std::ops::Range;

use mlx_rs::Array;

use super::blocks::{by_head, by_row};
use super::products;
use crate::error::Result;
use crate::load::{Matrix, StoredMatrix};
use crate::ops::spec::{PerHeadShard, UnaryOp};

pub(crate) struct StackedPerHead {
    heads: usize,
    /// `[heads, outputs, inputs]`, unless `transposed`.
    matrices: Matrix,
    transposed: bool,
}

impl StackedPerHead {
    pub(crate) fn new(shard: &PerHeadShard) -> Result<Self> {
        let heads = shard.heads.len();
        let matrices = StoredMatrix::read_all(&shard.heads, &[heads], None)?;
        Ok(Self { heads, matrices, transposed: shard.transposed })
    }

    pub(super) fn of_heads(&self, heads: Range<usize>) -> Result<Self> {
        let matrices = products::narrow(&self.matrices, 0, heads.clone())?;
        Ok(Self { heads: heads.len(), matrices, transposed: self.transposed })
    }

    /// The projection from the outputs' side to the inputs'.
    pub(super) fn transposed(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }

    /// From `[1, heads, rows, inputs]`, or one head that all share, to `[1, heads, rows, outputs]`.
    pub(super) fn project(&self, input: &Array) -> Result<Array> {
        match &self.matrices {
            Matrix::Dense(matrices) if self.transposed => Ok(input.matmul(matrices)?),
            Matrix::Dense(matrices) => Ok(input.matmul(matrices.swap_axes(1, 2)?)?),
            Matrix::Quantized(matrices) => matrices.product(input, !self.transposed),
        }
    }
}

impl UnaryOp for StackedPerHead {
    fn forward(&self, input: &Array) -> Result<Array> {
        by_row(&self.project(&by_head(input, self.heads)?)?)
    }
}
