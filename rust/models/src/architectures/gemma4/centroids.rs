//! The output of the smaller assistants, which computes logits only for the likeliest clusters of
//! tokens.

use exo_checkpoint::{Centroids, Dtype as StoredType};
use mlx_rs::{Array, Dtype, ops};

use crate::error::Result;
use crate::layers::{Embedding, Linear, Weights};
use crate::mlx::ffi::{self, dim, dims};

const ORDERING: &str = "token_ordering";

pub(super) struct CentroidFilter {
    centroids: Linear,
    top_k: usize,
    /// `[clusters, tokens]` of `u32`.
    clusters: Array,
    /// The rows of the output projection.
    table: Embedding,
}

impl CentroidFilter {
    pub(super) fn load(
        weights: &Weights,
        Centroids { count, top_k }: Centroids,
        table: Embedding,
        [vocab_size, width]: [usize; 2],
    ) -> Result<Self> {
        let dtype = match weights.info(ORDERING)?.dtype {
            StoredType::I64 => Dtype::Int64,
            StoredType::I32 => Dtype::Int32,
            found => {
                return Err(weights.fault(ORDERING, format!("has type {found}, not I64 or I32")));
            }
        };
        let ordering =
            weights.read(ORDERING, &[vocab_size], None, dtype)?.as_dtype(Dtype::Uint32)?;
        ffi::evaluate([&ordering])?;
        let ordering = ordering.as_slice::<u32>();
        if let Some(token) = ordering.iter().find(|&&token| token as usize >= vocab_size) {
            return Err(weights.fault(ORDERING, format!("names token {token} of {vocab_size}")));
        }
        Ok(Self {
            centroids: Linear::replicated(&weights.at("centroids"), [count, width])?,
            top_k,
            clusters: Array::from_slice(ordering, &dims([count, vocab_size / count])),
            table,
        })
    }

    /// `[rows, vocab_size]`, with minus infinity for the tokens of other clusters.
    pub(super) fn logits(&self, hidden: &Array) -> Result<Array> {
        let [rows, width] = dims(ffi::matrix_shape(hidden));
        let scores = self.centroids.forward(hidden)?;
        let ranked = ops::argpartition_axis(scores.negative()?, dim(self.top_k - 1), 1)?;
        let best = ffi::narrow(&ranked, 1, 0..self.top_k)?;
        let tokens = self.clusters.take_axis(best, 0)?.reshape(&[rows, -1])?;
        let vectors = self.table.forward(&tokens.reshape(&[-1])?)?.reshape(&[rows, -1, width])?;
        let logits = vectors.matmul(hidden.reshape(&[rows, width, 1])?)?.reshape(&[rows, -1])?;
        let excluded = Array::from_f32(f32::NEG_INFINITY).as_dtype(logits.dtype())?;
        let all = ops::broadcast_to(excluded, &[rows, dim(self.clusters.size())])?;
        Ok(all.put_along_axis(&tokens, logits, 1)?)
    }
}
