//! Block-sparse attention, with its indexer's projections. Ranks divide the index queries as they
//! do the KV heads, and each computes the one index key.

use exo_checkpoint::BlockIndexerConfig;
use mlx_rs::Array;

use super::heads::Heads;
use super::linear::Linear;
use super::norm::{Norms, RmsNorm};
use super::weights::Weights;
use crate::cache::Step;
use crate::error::Result;
use crate::ops::{AttentionSpec, BlockSparseAttentionOp, BlockSparseSpec};

pub(super) struct BlockSparse {
    q_proj: Linear,
    k_proj: Linear,
    q_norm: RmsNorm,
    k_norm: RmsNorm,
    op: Box<dyn BlockSparseAttentionOp>,
}

impl BlockSparse {
    /// `weights` is attention's own prefix.
    pub(super) fn load(
        weights: &Weights,
        Norms { hidden_size, eps, offset }: Norms,
        kv_heads: &Heads,
        attention: AttentionSpec,
        indexer: BlockIndexerConfig,
    ) -> Result<Self> {
        let width = indexer.head_dim;
        let norm = |name| RmsNorm::with_offset(&weights.at(name), width, eps, offset);
        Ok(Self {
            q_proj: kv_heads.column_parallel(
                &weights.at("index_q_proj"),
                hidden_size,
                width,
                false,
            )?,
            k_proj: Linear::replicated(&weights.at("index_k_proj"), [width, hidden_size])?,
            q_norm: norm("index_q_norm")?,
            k_norm: norm("index_k_norm")?,
            op: weights
                .ops
                .block_sparse_attention(weights, BlockSparseSpec { attention, indexer })?,
        })
    }

    /// `input` is the layer's, from which `[queries, keys, values]` were projected.
    pub(super) fn forward(
        &self,
        input: &Array,
        qkv: [&Array; 3],
        step: &mut Step,
    ) -> Result<Array> {
        let [queries, keys] = Linear::forward_all([&self.q_proj, &self.k_proj], input)?;
        self.op.forward(qkv, [&self.q_norm.forward(&queries)?, &self.k_norm.forward(&keys)?], step)
    }
}
