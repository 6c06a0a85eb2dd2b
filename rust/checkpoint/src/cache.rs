//! What each kind of layer keeps of a sequence, in bytes.

use serde::{Deserialize, Serialize};

use crate::layers::{
    AttentionConfig, CompressedConfig, LatentConfig, LayerConfig, MixerConfig, RecurrentConfig,
    ShortConvConfig,
};

/// Tokens that a sliding cache keeps beyond its window, so that it can be cut back by as many.
pub const REWIND_TOKENS: usize = 256;

/// Tokens whose inputs a recurrent layer can keep beside its state, so that they can be taken back.
pub const MAX_UNSETTLED_TOKENS: usize = 32;

/// The most tokens that one step adds to a sequence, which a sliding cache holds on top.
pub const MAX_PREFILL_CHUNK: usize = 2048;

/// Our kernels pad a head's recurrent state to whole vectors of this many values,
const KERNEL_LANES: usize = 16;
/// and a group's to whole tiles of this many vectors.
const KERNEL_TILE: usize = 2;

/// What the caches of some layers take and allow, which is all that a scheduler needs to know.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CacheCosts {
    /// Of the layers that keep every token.
    pub bytes_per_token: u64,
    /// Of those that keep only the latest `window` tokens.
    pub windowed_bytes_per_token: u64,
    pub window: usize,
    /// Of recurrent layers, whatever the length.
    pub fixed_bytes: u64,
    /// A cache grows by this many tokens at a time.
    pub block: usize,
    /// How many tokens can be taken back from a cache's greatest length; unset means all.
    pub rewind: Option<usize>,
    /// How many unsettled tokens, such as drafts, a cache can hold and take back; unset means any
    /// number. Unlike with `rewind`, the cache is told which they are before it computes them.
    pub max_unsettled: Option<usize>,
}

impl CacheCosts {
    /// Of keys and values that take `bytes` a token, with or without a sliding window.
    pub fn of_attention(bytes: u64, sliding_window: Option<usize>, block: usize) -> Self {
        match sliding_window {
            None => Self { bytes_per_token: bytes, block, ..Self::default() },
            Some(window) => Self {
                windowed_bytes_per_token: bytes,
                window: window + REWIND_TOKENS + MAX_PREFILL_CHUNK + block,
                rewind: Some(REWIND_TOKENS),
                max_unsettled: Some(REWIND_TOKENS),
                block,
                ..Self::default()
            },
        }
    }

    /// Of a recurrent state, with room for the inputs of its unsettled tokens.
    pub fn of_recurrent(bytes: usize) -> Self {
        Self {
            fixed_bytes: bytes as u64,
            rewind: Some(0),
            max_unsettled: Some(MAX_UNSETTLED_TOKENS),
            ..Self::default()
        }
    }

    /// Of the ids of the last `reach` tokens.
    pub fn of_tokens(reach: usize) -> Self {
        Self {
            fixed_bytes: ((reach + REWIND_TOKENS) * size_of::<u32>()) as u64,
            rewind: Some(REWIND_TOKENS),
            max_unsettled: Some(REWIND_TOKENS),
            ..Self::default()
        }
    }

    pub fn bytes(&self, tokens: usize) -> u64 {
        let tokens = tokens.next_multiple_of(self.block.max(1));
        let windowed = self.windowed_bytes_per_token * tokens.min(self.window) as u64;
        self.bytes_per_token * tokens as u64 + windowed + self.fixed_bytes
    }

    /// Saturates, since a config may state sizes that no checkpoint bears out.
    pub fn add(&mut self, other: &Self) {
        self.bytes_per_token = self.bytes_per_token.saturating_add(other.bytes_per_token);
        self.windowed_bytes_per_token =
            self.windowed_bytes_per_token.saturating_add(other.windowed_bytes_per_token);
        self.window = self.window.max(other.window);
        self.fixed_bytes = self.fixed_bytes.saturating_add(other.fixed_bytes);
        self.block = self.block.max(other.block);
        self.rewind = self.rewind.into_iter().chain(other.rewind).min();
        self.max_unsettled = self.max_unsettled.into_iter().chain(other.max_unsettled).min();
    }
}

/// What a cache's size depends on, beside the config.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheFormat {
    pub storage: CacheStorage,
    /// Whether grouped-query attention caches 8 bits a value. Other layers ignore it.
    pub kv_8bit: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheStorage {
    /// The pages of our CPU kernels.
    Paged,
    /// MLX's arrays, in the type of the activations.
    Arrays { value_bytes: usize },
}

impl CacheStorage {
    /// A cache grows by this many tokens at a time.
    pub const fn block(self) -> usize {
        match self {
            Self::Paged => 64,
            Self::Arrays { .. } => 256,
        }
    }

    /// Of a cached key, value or latent.
    fn value_bytes(self) -> usize {
        match self {
            Self::Paged => size_of::<u16>(),
            Self::Arrays { value_bytes } => value_bytes,
        }
    }
}

/// What tensor parallelism does with a layer's cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheSplit {
    /// Every rank keeps all of it.
    Replicated,
    /// Ranks divide this many KV heads, or groups of recurrent heads or of channels.
    Sharded { units: usize },
}

impl LayerConfig {
    pub fn cache_split(&self) -> CacheSplit {
        match &self.mixer {
            Some(MixerConfig::Attention(attention)) if attention.num_kv_heads > 1 => {
                CacheSplit::Sharded { units: attention.num_kv_heads }
            }
            Some(MixerConfig::Recurrent(recurrent)) if recurrent.num_groups > 1 => {
                CacheSplit::Sharded { units: recurrent.num_groups }
            }
            Some(MixerConfig::ShortConv(conv)) => CacheSplit::Sharded { units: conv.num_groups },
            _ => CacheSplit::Replicated,
        }
    }

    /// `share` says how many a rank holds of the units of a [`CacheSplit::Sharded`] cache.
    pub fn cache_costs(&self, format: CacheFormat, share: impl Fn(usize) -> usize) -> CacheCosts {
        let units = match self.cache_split() {
            CacheSplit::Sharded { units } => share(units),
            CacheSplit::Replicated => 1,
        };
        match &self.mixer {
            None | Some(MixerConfig::Bidirectional(_)) => CacheCosts::default(),
            Some(MixerConfig::Attention(attention)) => attention.cache_costs(format, units),
            Some(MixerConfig::Latent(latent)) => latent.cache_costs(format.storage),
            Some(MixerConfig::Compressed(compressed)) => compressed.cache_costs(format.storage),
            Some(MixerConfig::Recurrent(recurrent)) => recurrent.cache_costs(format.storage, units),
            Some(MixerConfig::ShortConv(conv)) => conv.cache_costs(format.storage, units),
        }
    }
}

impl AttentionConfig {
    /// How many values of an 8-bit cache share a scale on MLX's operations. Unset if the heads
    /// allow no such groups, in which case neither back end caches in 8 bits.
    pub fn kv_8bit_group_size(&self) -> Option<usize> {
        let widths = [self.head_dim, self.v_head_dim()];
        [64, 32].into_iter().find(|&group| widths.iter().all(|width| width.is_multiple_of(group)))
    }

    /// Of a rank that holds `num_kv_heads` of the KV heads.
    pub fn cache_costs(&self, format: CacheFormat, num_kv_heads: usize) -> CacheCosts {
        if self.kv_source_layer.is_some() {
            return CacheCosts::default();
        }
        let full_bits = 8 * format.storage.value_bytes();
        let group_size = self.kv_8bit_group_size().filter(|_| format.kv_8bit);
        let bits = match (group_size, format.storage) {
            (None, _) => full_bits,
            // The ninth bit pays for the scales.
            (Some(_), CacheStorage::Paged) => 9,
            // Each group has a scale and a bias.
            (Some(group), CacheStorage::Arrays { .. }) => 8 + (2 * full_bits).div_ceil(group),
        };
        let bytes = (num_kv_heads * (self.head_dim + self.v_head_dim()) * bits / 8) as u64;
        // Every rank keeps the index keys, and never in 8 bits.
        let index_bytes = self.block_indexer.map_or(0, |it| it.head_dim * full_bits / 8) as u64;
        CacheCosts::of_attention(bytes + index_bytes, self.sliding_window, format.storage.block())
    }
}

impl LatentConfig {
    pub fn cache_costs(&self, storage: CacheStorage) -> CacheCosts {
        let index_key = self.indexer.map_or(0, |indexer| indexer.config.head_dim);
        let values = self.kv_lora_rank + self.qk_rope_head_dim + index_key;
        CacheCosts {
            bytes_per_token: (values * storage.value_bytes()) as u64,
            block: storage.block(),
            ..Default::default()
        }
    }
}

impl CompressedConfig {
    pub fn cache_costs(&self, storage: CacheStorage) -> CacheCosts {
        // Shared pools have no kernel.
        let storage = match (storage, self.pool_sharing) {
            (CacheStorage::Paged, Some(_)) => {
                CacheStorage::Arrays { value_bytes: size_of::<f32>() }
            }
            _ => storage,
        };
        // Our kernels keep this cache in float32, and trim it within a step.
        let (value_bytes, chunk) = match storage {
            CacheStorage::Paged => (size_of::<f32>(), 0),
            CacheStorage::Arrays { value_bytes } => (value_bytes, MAX_PREFILL_CHUNK),
        };
        let block = storage.block();
        let mut costs = CacheCosts {
            block,
            rewind: Some(REWIND_TOKENS),
            max_unsettled: Some(REWIND_TOKENS),
            ..Default::default()
        };
        let mut recent_values = self.head_dim;
        let mut reach = self.sliding_window;
        let source_layer = self.pool_sharing.and_then(|sharing| sharing.source_layer);
        if let Some(ratio) = self.compress_ratio.filter(|_| source_layer.is_none()) {
            let entry_values = self.head_dim + self.indexer.map_or(0, |indexer| indexer.head_dim);
            let entry_bytes = entry_values * value_bytes;
            costs.bytes_per_token = entry_bytes.div_ceil(ratio) as u64;
            // The pool grows by a block of entries, not of tokens.
            costs.fixed_bytes = (block * entry_bytes) as u64;
            // A recent token also keeps values and scores for each entry that will cover it.
            let runs = if self.indexer.is_some() && self.pool_sharing.is_none() { 2 } else { 1 };
            recent_values += match self.pool_sharing {
                None => 2 * runs * entry_values,
                // The indexer's key is made from the entry, and a run of one needs no scores.
                Some(_) => ratio.min(2) * self.head_dim,
            };
            reach = reach.max(runs * ratio);
        }
        costs.windowed_bytes_per_token = (recent_values * value_bytes) as u64;
        costs.window = reach + REWIND_TOKENS + block + chunk;
        if let Some(engram) = self.engram {
            costs.add(&CacheCosts::of_tokens(engram.max_ngram_size));
        }
        costs
    }
}

impl ShortConvConfig {
    /// Of a rank that holds `num_groups` of the groups. Either back end keeps the inputs as arrays.
    pub fn cache_costs(&self, storage: CacheStorage, num_groups: usize) -> CacheCosts {
        let value_bytes = match storage {
            CacheStorage::Arrays { value_bytes } => value_bytes,
            CacheStorage::Paged => size_of::<f32>(),
        };
        let rows = self.kernel - 1 + MAX_UNSETTLED_TOKENS;
        CacheCosts::of_recurrent(rows * num_groups * self.group_channels * value_bytes)
    }
}

impl RecurrentConfig {
    /// Of a rank that holds `num_groups` of the groups. The state is float32 on either back end.
    pub fn cache_costs(&self, storage: CacheStorage, num_groups: usize) -> CacheCosts {
        let values = self.heads_per_group() * self.value_head_dim;
        let channels = 2 * self.key_head_dim + values;
        let (stored_values, input_bytes) = match storage {
            CacheStorage::Arrays { value_bytes } => (values, value_bytes),
            CacheStorage::Paged => {
                let vectors = self.heads_per_group() * self.value_head_dim.div_ceil(KERNEL_LANES);
                (vectors.next_multiple_of(KERNEL_TILE) * KERNEL_LANES, size_of::<f32>())
            }
        };
        let state = (self.conv_kernel - 1) * channels + stored_values * self.key_head_dim;
        // An unsettled token keeps its channels, and each head's time steps and `beta`.
        let of_heads = self.heads_per_group() * (self.decays_per_head() + 1);
        let inputs = MAX_UNSETTLED_TOKENS * (channels + of_heads);
        CacheCosts::of_recurrent(num_groups * (state * size_of::<f32>() + inputs * input_bytes))
    }
}
