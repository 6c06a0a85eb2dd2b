//! Tables with a row for each token or position.

use mlx_rs::Array;

use super::adapted::AdaptedEmbedding;
use super::linear::Linear;
use super::weights::Weights;
use crate::error::Result;
use crate::load::{Matrix, StoredMatrix};
use crate::mlx::ffi;
use crate::ops::EmbeddingOp;

pub(crate) struct Embedding(Box<dyn EmbeddingOp>);

impl Embedding {
    pub(crate) fn load(weights: &Weights, rows: usize, width: usize) -> Result<Self> {
        let table = StoredMatrix::find(weights, [rows, width])?.read(None)?;
        let base = weights.ops.embedding(weights, weights.no_wider(table)?)?;
        Ok(Self(match weights.update([rows, width])? {
            Some(update) => Box::new(AdaptedEmbedding::load(weights, base, &update)?),
            None => base,
        }))
    }

    pub(crate) fn from_array(weights: &Weights, table: Array) -> Result<Self> {
        ffi::evaluate([&table])?;
        weights.ops.embedding(weights, Matrix::Dense(table)).map(Self)
    }

    /// The same weights as a projection onto the vocabulary.
    pub(crate) fn tied(&self) -> Linear {
        Linear::from_op(self.0.tied())
    }

    /// From `[rows]` of `u32` to `[rows, width]`.
    pub(crate) fn forward(&self, tokens: &Array) -> Result<Array> {
        self.0.forward(tokens)
    }
}
