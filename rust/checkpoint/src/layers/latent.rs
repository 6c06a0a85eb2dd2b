//! DeepSeek's two kinds of attention, whose one cache serves all heads.

use serde::Deserialize;

use super::attention::QueryScaling;
use super::engram::EngramConfig;
use super::rope::RopeConfig;
use crate::keys::{Keys, Result, Size};

/// Multi-head latent attention. A token is cached as one latent, and one rotated key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LatentConfig {
    pub num_heads: usize,
    /// Queries pass through a latent of their own if this is set, as it is with an indexer.
    pub q_lora_rank: Option<usize>,
    pub kv_lora_rank: usize,
    pub qk_nope_head_dim: usize,
    pub qk_rope_head_dim: usize,
    pub v_head_dim: usize,
    /// With YaRN's `mscale_all_dim`.
    pub scale: f32,
    /// Of the latents' norms.
    pub norm_eps: f32,
    pub attention_bias: bool,
    /// Whether `g_proj` gates each value of the heads' results, through a sigmoid.
    pub output_gate: bool,
    /// Unset where the shared key and its queries are not rotated.
    pub rope: Option<RopeConfig>,
    pub query_scaling: Option<QueryScaling>,
    pub indexer: Option<LatentIndexer>,
    pub indexer_sharing: IndexerSharing,
}

/// GLM-5.2 runs an indexer in only some layers, and those in between attend to the same tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IndexerSharing {
    None,
    /// The next layers reuse what this one's indexer chooses.
    Shares,
    /// It has no indexer of its own.
    Reuses {
        source_layer: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LatentIndexer {
    pub config: IndexerConfig,
    pub rope: RopeConfig,
}

/// Scores the cached tokens, so that a query attends only to the best `top_k`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IndexerConfig {
    pub num_heads: usize,
    pub head_dim: usize,
    pub top_k: usize,
}

#[derive(Deserialize)]
struct IndexerKeys {
    index_n_heads: Size,
    index_head_dim: Size,
    index_topk: Size,
}

impl IndexerConfig {
    pub(crate) fn read(keys: Keys) -> Result<Self> {
        let keys: IndexerKeys = keys.read()?;
        Ok(Self {
            num_heads: keys.index_n_heads.get(),
            head_dim: keys.index_head_dim.get(),
            top_k: keys.index_topk.get(),
        })
    }
}

/// DeepSeek V4's attention: a short window of tokens, and a pool with one entry for each run of
/// older ones.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CompressedConfig {
    /// A multiple of `o_groups`.
    pub num_heads: usize,
    pub head_dim: usize,
    pub q_lora_rank: usize,
    pub o_groups: usize,
    pub o_lora_rank: usize,
    pub sliding_window: usize,
    /// Tokens in a run; unset in a layer without a pool.
    pub compress_ratio: Option<usize>,
    /// With an indexer, a query sees only the best entries. Unless pools are shared, each then
    /// covers the run before too.
    pub indexer: Option<IndexerConfig>,
    /// Of the end of a head.
    pub rope: RopeConfig,
    /// Set in every layer of V4.1.
    pub pool_sharing: Option<PoolSharing>,
    /// Changes the layer's input first.
    pub engram: Option<EngramConfig>,
}

/// In DeepSeek V4.1 a pool serves the layers after its own. Those that have no indexer attend to the
/// entries that the last one chose.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PoolSharing {
    /// The earlier layer whose pool this one reads.
    pub source_layer: Option<usize>,
    pub candidates: Option<CandidateBlocks>,
}

/// One indexer chooses `count` blocks of `size` entries, and the later ones choose within those.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CandidateBlocks {
    pub count: usize,
    pub size: usize,
    /// Whether this layer's indexer is that one.
    pub is_source: bool,
}
