//! DeepSeek's multi-head latent attention (MLA).
//!
//! A token is cached as one short latent, from which each head's key and value follow by a
//! matrix, and one positional key that all heads share. With an indexer it has a small key for
//! that too, and a query sees only the `top_k` tokens that the indexer scores highest.

use std::rc::Rc;

use exo_checkpoint::IndexerSharing;
use exo_kernels::Indexer;
use mlx_rs::Array;

use super::dense::PerHeadShard;
use super::rope::Rope;
use crate::cache::{CacheCosts, Step};
use crate::error::Result;

/// Of the layer norm of the indexer's keys.
pub(crate) const INDEXER_NORM_EPSILON: f32 = 1e-6;

#[derive(Clone, Copy)]
pub(crate) struct LatentShape {
    pub(crate) heads: usize,
    pub(crate) kv_lora_rank: usize,
    /// The part of a head's key that follows from the latent.
    pub(crate) qk_nope_head_dim: usize,
    pub(crate) qk_rope_head_dim: usize,
    pub(crate) v_head_dim: usize,
    pub(crate) scale: f32,
    /// Of the latents' norms.
    pub(crate) epsilon: f32,
    pub(crate) indexer: Option<Indexer>,
    /// A back end hands the choice from layer to layer in the step, in a form of its own.
    pub(crate) indexer_sharing: IndexerSharing,
}

impl LatentShape {
    pub(crate) fn qk_head_dim(&self) -> usize {
        self.qk_nope_head_dim + self.qk_rope_head_dim
    }

    /// Of a token's latent with its positional key.
    pub(crate) fn kv_width(&self) -> usize {
        self.kv_lora_rank + self.qk_rope_head_dim
    }

    /// Of all that is cached for a token, the indexer's key included.
    pub(in crate::ops) fn cached_width(&self) -> usize {
        self.kv_width() + self.indexer.map_or(0, |indexer| indexer.head_dim)
    }

    pub(in crate::ops) fn costs(&self, value_bytes: usize, block: usize) -> CacheCosts {
        let bytes_per_token = (self.cached_width() * value_bytes) as u64;
        CacheCosts { bytes_per_token, block, ..Default::default() }
    }
}

pub(crate) struct LatentSpec<'a> {
    pub(crate) shape: LatentShape,
    /// `[kv_lora_rank]`.
    pub(crate) kv_norm: Array,
    /// The weight and the bias.
    pub(crate) indexer_norm: Option<[Array; 2]>,
    pub(crate) rope: Option<Rc<Rope>>,
    pub(crate) indexer_rope: Option<Rc<Rope>>,
    /// Absorbs the keys' matrix: turns a head's query into one that meets the latents.
    pub(crate) embed_q: PerHeadShard<'a>,
    /// Turns a latent into a head's value.
    pub(crate) unembed_out: PerHeadShard<'a>,
}

/// A step's projections, neither normalised nor rotated.
pub(crate) struct LatentInputs {
    /// `[rows, heads * qk_head_dim]`.
    pub(crate) queries: Array,
    /// `[rows, kv_width]`.
    pub(crate) compressed_kv: Array,
    /// `[rows, indexer.head_dim]`.
    pub(crate) indexer_keys: Option<Array>,
    /// The indexer's queries and the weights of its heads, if any row has tokens to leave out.
    pub(crate) indexer_inputs: Option<[Array; 2]>,
}

pub(crate) trait LatentAttentionOp {
    /// `[rows, heads * v_head_dim]`.
    fn forward(&self, inputs: &LatentInputs, step: &mut Step) -> Result<Array>;
}
