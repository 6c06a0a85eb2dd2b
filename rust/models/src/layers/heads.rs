//! One rank's attention heads.

use std::ops::Range;

use super::linear::{Linear, Split};
use super::weights::Weights;
use crate::error::Result;
use crate::ops::AttentionShape;

/// Some of `all` heads.
pub(crate) struct Heads {
    pub(super) all: usize,
    pub(crate) part: Range<usize>,
}

impl Heads {
    /// This rank's share of `all` heads, which an error calls `what`.
    pub(super) fn shard(weights: &Weights, all: usize, what: &str) -> Result<Self> {
        Ok(Self { all, part: weights.part(all, what)? })
    }

    /// This rank's query heads and KV heads. Ranks divide the KV heads; if there is a whole number
    /// of ranks for each, those replicate it and divide its query heads.
    pub(crate) fn shard_grouped(weights: &Weights, shape: AttentionShape) -> Result<[Self; 2]> {
        let AttentionShape { heads, kv_heads, .. } = shape;
        assert!(heads.is_multiple_of(kv_heads));
        let group = heads / kv_heads;
        let replicas = weights.loader.partition.as_ref().and_then(|ranks| ranks.replicas(kv_heads));
        let (queries, keys) = match replicas {
            Some((kv_head, replicas)) => {
                let part = replicas.part(group, "attention heads of one key head")?;
                (kv_head * group + part.start..kv_head * group + part.end, kv_head..kv_head + 1)
            }
            None => {
                let keys = weights.part(kv_heads, "key heads")?;
                (keys.start * group..keys.end * group, keys)
            }
        };
        Ok([Self { all: heads, part: queries }, Self { all: kv_heads, part: keys }])
    }

    pub(crate) fn count(&self) -> usize {
        self.part.len()
    }

    pub(super) fn columns(&self, head_dim: usize) -> Range<usize> {
        self.part.start * head_dim..self.part.end * head_dim
    }

    /// A projection from `inputs` values to `head_dim` for each of these heads.
    pub(crate) fn column_parallel(
        &self,
        weights: &Weights,
        inputs: usize,
        head_dim: usize,
        bias: bool,
    ) -> Result<Linear> {
        let split = Split::ColumnParallel(self.columns(head_dim));
        Linear::load(weights, [self.all * head_dim, inputs], bias, split)
    }

    /// The projection back, summed over ranks.
    pub(crate) fn row_parallel(
        &self,
        weights: &Weights,
        outputs: usize,
        head_dim: usize,
        bias: bool,
    ) -> Result<Linear> {
        let split = Split::RowParallel(self.columns(head_dim));
        Linear::load(weights, [outputs, self.all * head_dim], bias, split)
    }
}
