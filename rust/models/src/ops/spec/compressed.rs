//! DeepSeek V4's attention. One vector is both key and value for all heads. A query sees those
//! of a short window of tokens, and a pool in which one entry sums up each run of older tokens.
//!
//! A cache has two lists. `recent` has a row for each of the latest tokens: its vector, then its
//! inputs to each [`Compressor`]. The pool grows by an entry whenever a run is complete.
//!
//! In V4.1 only some layers have a pool, and later ones read it; see [`SharedPoolSpec`].

use std::ops::Range;

use exo_checkpoint::PoolSharing;
use exo_kernels::Indexer;
use mlx_rs::Array;

use super::dense::UnaryOp;
use crate::cache::{CacheCosts, CacheSpan, REWIND_TOKENS, Step};
use crate::error::Result;

#[derive(Clone)]
pub(crate) struct CompressedShape {
    pub(crate) heads: usize,
    pub(crate) head_dim: usize,
    pub(crate) window: usize,
    /// Tokens in a run; unset in a layer without a pool.
    pub(crate) ratio: Option<usize>,
    /// With an indexer, a query sees only the best entries.
    pub(crate) indexer: Option<Indexer>,
    /// Of the interleaved pairs at the end of a head, which are the ones that rotate.
    pub(crate) freqs: Vec<f32>,
    pub(crate) epsilon: f32,
    pub(crate) sharing: Option<PoolSharing>,
}

impl CompressedShape {
    /// How many runs an entry covers. With two, each half of a token's input is for one of them.
    pub(crate) fn runs(&self) -> usize {
        1 + usize::from(self.indexer.is_some() && self.sharing.is_none())
    }

    /// The ratio, if the pool is this layer's own.
    pub(crate) fn own_ratio(&self) -> Option<usize> {
        self.ratio.filter(|_| self.sharing.is_none_or(|sharing| sharing.source_layer.is_none()))
    }

    /// In the pool after so many tokens.
    pub(crate) fn entries(&self, tokens: usize) -> usize {
        self.ratio.map_or(0, |ratio| tokens / ratio)
    }

    pub(in crate::ops) fn first_visible(&self, position: usize) -> usize {
        (position + 1).saturating_sub(self.window)
    }

    /// The most rows of `recent` that a token needs, its own included.
    pub(in crate::ops) fn reach(&self) -> usize {
        self.window.max(self.runs() * self.own_ratio().unwrap_or(0))
    }

    pub(in crate::ops) fn first_kept(&self, position: usize) -> usize {
        position.saturating_sub(REWIND_TOKENS + self.reach())
    }

    pub(in crate::ops) fn scale(&self) -> f32 {
        (self.head_dim as f32).sqrt().recip()
    }

    /// Of an entry with the indexer's key for it.
    pub(in crate::ops) fn entry_width(&self) -> usize {
        self.head_dim + self.indexer.map_or(0, |indexer| indexer.head_dim)
    }

    pub(in crate::ops) fn recent_width(&self) -> usize {
        self.head_dim
            + match (self.own_ratio(), self.sharing) {
                (None, _) => 0,
                (Some(_), None) => 2 * self.runs() * self.entry_width(),
                (Some(ratio), Some(_)) => ratio.min(2) * self.head_dim,
            }
    }

    /// The rows of `recent`, and those of the pool, that a span of a transfer carries.
    pub(in crate::ops) fn transferred_rows(&self, span: &CacheSpan) -> [Range<usize>; 2] {
        let entries = self.entries(span.tokens.start)..self.entries(span.tokens.end);
        [span.within(Some(self.reach())), entries]
    }

    /// `kept_chunk` is how many of a step's tokens `recent` may still hold after it.
    pub(in crate::ops) fn costs(
        &self,
        value_bytes: usize,
        block: usize,
        kept_chunk: usize,
    ) -> CacheCosts {
        let entry_bytes = self.entry_width() * value_bytes;
        CacheCosts {
            bytes_per_token: self.own_ratio().map_or(0, |ratio| entry_bytes.div_ceil(ratio)) as u64,
            windowed_bytes_per_token: (self.recent_width() * value_bytes) as u64,
            window: self.reach() + REWIND_TOKENS + block + kept_chunk,
            // The pool grows by a block of entries, not of tokens.
            fixed_bytes: self.own_ratio().map_or(0, |_| block * entry_bytes) as u64,
            block,
            rewind: Some(REWIND_TOKENS),
            max_unsettled: Some(REWIND_TOKENS),
        }
    }
}

/// Makes an entry, or the indexer's key for it: each dimension is a softmax over the tokens.
pub(crate) struct Compressor<T> {
    pub(crate) width: usize,
    /// Of the values in a row of `recent`, which as many scores follow.
    pub(crate) columns: Range<usize>,
    /// `[ratio, columns]`, added to the scores by a token's place in its run.
    pub(crate) bias: T,
    /// `[width]`.
    pub(crate) norm: T,
}

pub(crate) struct CompressedSpec {
    pub(crate) shape: CompressedShape,
    /// For the entries, then for the indexer's keys.
    pub(crate) compressors: Vec<Compressor<Array>>,
    /// `[heads]`.
    pub(crate) sinks: Array,
}

/// In a layer that has a pool, a row of `recent` is the token's vector, its values, and their scores
/// unless a run has only one token. Each dimension of a run's mean is a softmax over its tokens.
pub(crate) struct SharedPoolSpec {
    pub(crate) shape: CompressedShape,
    /// From such means to entries with the indexer's keys for them, all not yet rotated.
    pub(crate) make_entries: Option<Box<dyn UnaryOp>>,
    /// `[heads]`.
    pub(crate) sinks: Array,
}

/// A step's projections.
pub(crate) struct CompressedInputs {
    /// `[rows, heads * head_dim]`.
    pub(crate) queries: Array,
    /// The parts of the new rows of `recent`.
    pub(crate) recent: Vec<Array>,
    /// The indexer's queries and weights, if any row has more entries than it may see.
    pub(crate) indexer_inputs: Option<[Array; 2]>,
}

pub(crate) trait CompressedAttentionOp {
    /// `[rows, heads * head_dim]`.
    fn forward(&self, inputs: &CompressedInputs, step: &mut Step) -> Result<Array>;
}
