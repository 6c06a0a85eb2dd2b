//! Grouped-query attention from projected queries, keys and values.

use std::ops::Range;
use std::rc::Rc;

use exo_checkpoint::{AttentionConfig, BlockIndexerConfig};
use mlx_rs::Array;

use super::rope::{Rope, RopeTable};
use crate::cache::{CacheCosts, REWIND_TOKENS, Step};
use crate::error::Result;

#[derive(Clone, Copy)]
pub(crate) struct AttentionShape {
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    /// Of queries and keys.
    pub(crate) head_dim: usize,
    pub(crate) v_head_dim: usize,
    pub(crate) scale: f32,
    /// How many tokens a query sees, its own included.
    pub(crate) window: Option<usize>,
    /// Whether the window starts at a multiple of its size, rather than sliding.
    pub(crate) is_chunked: bool,
}

impl From<&AttentionConfig> for AttentionShape {
    fn from(config: &AttentionConfig) -> Self {
        Self {
            heads: config.num_heads,
            kv_heads: config.num_kv_heads,
            head_dim: config.head_dim,
            v_head_dim: config.v_head_dim(),
            scale: config.scale,
            window: config.sliding_window,
            is_chunked: config.is_chunked,
        }
    }
}

impl AttentionShape {
    /// With the usual scale, and no window.
    pub(crate) fn new(heads: usize, head_dim: usize) -> Self {
        let scale = (head_dim as f32).sqrt().recip();
        Self {
            heads,
            kv_heads: heads,
            head_dim,
            v_head_dim: head_dim,
            scale,
            window: None,
            is_chunked: false,
        }
    }

    /// The size of a chunk, if a query sees only its own.
    pub(in crate::ops) fn chunk(&self) -> Option<usize> {
        self.window.filter(|_| self.is_chunked)
    }

    /// The first position that a cache of `position` tokens must keep.
    pub(in crate::ops) fn first_kept(&self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(REWIND_TOKENS + window))
    }

    /// How many values share a scale in MLX's 8-bit cache. Heads that no group divides stay
    /// unquantised on both back ends.
    pub(in crate::ops) fn kv_group_size(&self) -> Option<usize> {
        [64, 32].into_iter().find(|&group| {
            self.head_dim.is_multiple_of(group) && self.v_head_dim.is_multiple_of(group)
        })
    }

    pub(in crate::ops) fn costs(&self, value_bits: usize, block: usize) -> CacheCosts {
        let bytes = (self.kv_heads * (self.head_dim + self.v_head_dim) * value_bits / 8) as u64;
        CacheCosts::of_attention(bytes, self.window, block)
    }
}

pub(crate) struct AttentionSpec {
    pub(crate) shape: AttentionShape,
    /// This rank's, among the KV heads of all ranks.
    pub(crate) kv_heads: Range<usize>,
    pub(crate) rope: Option<Rc<Rope>>,
    /// `[heads]`: a logit that takes part in each head's softmax but has no value.
    pub(crate) sinks: Option<Array>,
    /// Whether the tokens of an image see its later ones too.
    pub(crate) bidirectional_images: bool,
}

/// Causal, with RoPE and a KV cache.
pub(crate) trait AttentionOp {
    /// Appends `[keys, values]` to the cache, and returns `[rows, heads * v_head_dim]`.
    ///
    /// A layer that shares an earlier one's cache gives none. Its `queries` must then depend on
    /// that layer's result, which is what makes them be evaluated later.
    fn forward(&self, queries: &Array, new: Option<[&Array; 2]>, step: &mut Step) -> Result<Array>;
}

pub(crate) struct BlockSparseSpec {
    /// Without a window or sinks.
    pub(crate) attention: AttentionSpec,
    pub(crate) indexer: BlockIndexerConfig,
}

impl BlockSparseSpec {
    /// What the index keys are called in a transfer, within their layer.
    pub(in crate::ops) const INDEX_KEYS: &str = "index_keys";

    /// Of the index queries and keys: a head for each KV head, and no values.
    pub(in crate::ops) fn index_shape(&self) -> AttentionShape {
        let heads = AttentionShape::new(self.attention.shape.kv_heads, self.indexer.head_dim);
        AttentionShape { kv_heads: 1, v_head_dim: 0, ..heads }
    }
}

/// As [`AttentionOp`], but each KV head's queries see only the blocks that an indexer chooses.
pub(crate) trait BlockSparseAttentionOp {
    /// Takes `[queries, keys, values]`, and the indexer's `[queries, keys]`. None is rotated yet.
    fn forward(&self, inputs: [&Array; 3], index: [&Array; 2], step: &mut Step) -> Result<Array>;
}

/// An encoder's: every row of a sequence sees all the others, or with a window those that are less
/// than that far away on either side. Nothing is cached.
pub(crate) trait BidirectionalAttentionOp {
    /// Takes `[queries, keys, values]` and the rows of each sequence, which together are all.
    fn forward(
        &self,
        inputs: [&Array; 3],
        sequences: &[Range<usize>],
        rope: Option<&RopeTable>,
    ) -> Result<Array>;

    /// For a step whose sequences are whole texts.
    fn forward_step(&self, inputs: [&Array; 3], step: &Step, rope: Option<&Rope>) -> Result<Array> {
        let texts: Vec<_> = step.segments.iter().map(|segment| segment.rows.clone()).collect();
        self.forward(inputs, &texts, rope.map(|rope| rope.table(step)).as_ref())
    }

    /// For rows that are all one sequence, such as an image's patches.
    fn forward_one(&self, inputs: [&Array; 3], rope: Option<&RopeTable>) -> Result<Array> {
        let rows = 0..inputs[0].dim(0) as usize;
        self.forward(inputs, &[rows], rope)
    }
}
