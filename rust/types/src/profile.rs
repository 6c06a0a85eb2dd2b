//! What placement needs to know about a checkpoint.

use serde::{Deserialize, Serialize};

use crate::{MAX_LAYERS, MAX_MODEL_BYTES, ModelCard};

/// Of one layer. With the card's limits, this keeps every sum of sizes within 64 bits.
const MAX_KV_BYTES_PER_TOKEN: u64 = 1 << 26;
const MAX_FIXED_CACHE_BYTES: u64 = 1 << 36;

/// The starts of `base_model` on cards of models with latent attention. Their
/// `num_key_value_heads` counts heads that are never cached as such.
const LATENT_MODELS: [&str; 4] = ["DeepSeek V3", "GLM 4.7 Flash", "GLM-5", "Kimi K2"];

impl ModelCard {
    /// For when there is no profile to say so, or only one that an earlier release stored.
    pub fn names_a_latent_model(&self) -> bool {
        LATENT_MODELS.iter().any(|name| self.base_model.starts_with(name))
    }
}

/// Read from `config.json` and the safetensors headers. Sizes are bytes, as loaded.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ModelProfile {
    /// One entry for each of the card's layers.
    pub layers: Vec<LayerProfile>,
    /// What only a pipeline's first rank holds: the token embedding and any vision tower.
    pub embedding_bytes: u64,
    /// What only its last rank holds: the final norm and the head, even if that is tied.
    pub head_bytes: u64,
    /// Bytes counted in both of the above, which a rank that has both ends holds once.
    pub tied_bytes: u64,
    /// The layers at which a later rank may start, ascending. Unset means at any.
    pub cuts: Option<Vec<usize>>,
    /// 0 when unknown.
    pub context_length: u32,
    /// Into how many equal parts a layer can be split between ranks, usually its KV heads.
    /// 0 means that it cannot be.
    pub tensor_units: u32,
    /// 0 when unknown.
    #[serde(skip_serializing_if = "is_zero")]
    pub vocab_size: u32,
    /// Set if the checkpoint has a multi-token prediction head, or the card names one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub draft_head: Option<DraftHeadProfile>,
    /// Such a head without its weights, if the architecture takes one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub empty_draft_head: Option<DraftHeadProfile>,
    /// Set for an image model. Its `layers` are then the transformer's blocks, and its embedding
    /// and head the transformer's input and output layers, which each half of a CFG split holds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<ImageProfile>,
}

/// What an image model takes beside its transformer's weights. Activations are counted in 16 bits,
/// for one prompt and a picture of the default size, with one such input if the model edits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ImageProfile {
    /// On rank 0 only, as is the VAE.
    pub text_encoder_bytes: u64,
    pub vae_bytes: u64,
    /// That go through each block: the text's, the picture's and the input's.
    pub tokens: u32,
    /// At the default quality.
    pub steps: u32,
    pub sync_steps: u32,
    /// What one stage sends to the next in a step.
    pub state_bytes: u64,
    /// For each block, in a pipeline that patches.
    pub kept_kv_bytes: u64,
    /// While a block runs, on any rank.
    pub block_scratch_bytes: u64,
    /// While a text encoder or the VAE runs.
    pub ends_scratch_bytes: u64,
    /// Whether the transformer is stored so. A GPU holds it in half the bytes.
    #[serde(skip_serializing_if = "is_zero")]
    pub is_float32: bool,
}

impl ImageProfile {
    fn is_too_large(&self) -> bool {
        let scratch = self.block_scratch_bytes.max(self.ends_scratch_bytes).max(self.state_bytes);
        self.text_encoder_bytes.max(self.vae_bytes).max(scratch) > MAX_MODEL_BYTES
            || self.kept_kv_bytes > MAX_FIXED_CACHE_BYTES
    }
}

/// The rank that samples holds all of it, if it has the room.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct DraftHeadProfile {
    /// Its `active_bytes` are those of one draft token, with the output projection.
    pub layer: LayerProfile,
    /// The token embedding, which that rank then needs too. 0 if it is tied.
    pub embedding_bytes: u64,
    /// Gemma's assistant reads the caches of this layer and a later one. The rank must hold them
    /// whole, which a tensor rank does not.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reads_layer: Option<usize>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct LayerProfile {
    pub bytes: u64,
    /// Read for each token: less than `bytes` where only some experts are used.
    pub active_bytes: u64,
    /// The part of both that every tensor rank holds whole.
    #[serde(skip_serializing_if = "is_zero")]
    pub replicated_bytes: u64,
    pub kv_bytes_per_token: u64,
    /// For a layer with a sliding window beside a cache that keeps growing. `window` then bounds
    /// these bytes, and not `kv_bytes_per_token`.
    #[serde(skip_serializing_if = "is_zero")]
    pub windowed_bytes_per_token: u64,
    /// The most tokens that the cache keeps, for a sliding window.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub window: Option<u32>,
    /// What the cache holds whatever the context, such as a recurrent state.
    pub fixed_cache_bytes: u64,
    /// Whether every tensor rank keeps the whole cache, as with latent attention.
    pub is_cache_replicated: bool,
    /// Of `kv_bytes_per_token`, what every tensor rank keeps even so, such as an indexer's keys.
    #[serde(skip_serializing_if = "is_zero")]
    pub replicated_bytes_per_token: u64,
}

fn is_zero<T: Default + PartialEq>(count: &T) -> bool {
    *count == T::default()
}

impl ModelProfile {
    /// Even layers with a 16-bit cache, from the card alone.
    pub fn estimate(card: &ModelCard) -> Self {
        const HEAD_DIM: u64 = 128;
        // A card of another latent-attention model may list 64 heads or more.
        const MOST_CACHED_HEADS: u32 = 8;
        const KEY_AND_VALUE_BYTES: u64 = 2 * 2;
        // A latent, a rotated key and an indexer's key.
        const LATENT_BYTES: u64 = (512 + 64 + 128) * 2;

        if card.makes_images() {
            return Self::estimate_for_images(card);
        }
        let count = card.n_layers.clamp(1, MAX_LAYERS) as u64;
        let total = card.storage_size.in_bytes;
        let heads = card.num_key_value_heads.unwrap_or(MOST_CACHED_HEADS).min(MOST_CACHED_HEADS);
        let kv_width = (u64::from(heads) * HEAD_DIM).min(card.hidden_size.into());
        let is_latent = card.names_a_latent_model();
        let kv_bytes_per_token =
            if is_latent { LATENT_BYTES } else { kv_width * KEY_AND_VALUE_BYTES };
        let layer = |index| {
            let bytes = total / count + u64::from(index < total % count);
            LayerProfile {
                bytes,
                active_bytes: bytes,
                kv_bytes_per_token,
                is_cache_replicated: is_latent,
                ..LayerProfile::default()
            }
        };
        let units = card.num_key_value_heads.unwrap_or(1);
        // Gemma 4's later layers may read the caches of earlier ones; only its config says which.
        let cuts = (card.pools() || card.base_model.starts_with("Gemma 4")).then(Vec::new);
        Self {
            layers: (0..count).map(layer).collect(),
            cuts,
            context_length: card.context_length,
            tensor_units: if card.supports_tensor { units } else { 0 },
            ..Self::default()
        }
    }

    /// Even blocks and no activations. What the card says cannot be split is on rank 0.
    fn estimate_for_images(card: &ModelCard) -> Self {
        let total = card.storage_size.in_bytes;
        let unsplit = card.components.iter().flatten().filter(|part| !part.can_shard);
        let unsplit = unsplit.map(|part| part.storage_size.in_bytes).fold(0, u64::saturating_add);
        let text_encoder_bytes = unsplit.min(total);
        let count = card.n_layers.clamp(1, MAX_LAYERS);
        let bytes = (total - text_encoder_bytes).div_ceil(count as u64);
        let block = LayerProfile { bytes, active_bytes: bytes, ..LayerProfile::default() };
        let image = ImageProfile { text_encoder_bytes, ..ImageProfile::default() };
        Self { layers: vec![block; count], image: Some(image), ..Self::default() }
    }

    /// Counts a head whose weights take `bytes`, if the architecture takes one.
    pub fn set_draft_head(&mut self, bytes: u64) {
        let (Some(mut head), Some(last)) = (self.empty_draft_head, self.layers.last()) else {
            return;
        };
        head.layer.bytes = bytes;
        head.layer.active_bytes = match head.reads_layer {
            // An assistant is dense, and has an output projection of its own.
            Some(_) => bytes,
            None => {
                let active_share = last.active_bytes as f64 / last.bytes.max(1) as f64;
                self.head_bytes.saturating_add((bytes as f64 * active_share) as u64)
            }
        };
        self.draft_head = Some(head);
    }

    pub(crate) fn fault(&self, n_layers: usize) -> Option<String> {
        let legal = |cuts: &Vec<usize>| {
            cuts.is_sorted_by(|a, b| a < b) && cuts.iter().all(|cut| (1..n_layers).contains(cut))
        };
        let too_large = |layer: &LayerProfile| {
            layer.bytes.max(layer.active_bytes) > MAX_MODEL_BYTES
                || layer.replicated_bytes > layer.bytes.min(layer.active_bytes)
                || layer.kv_bytes_per_token.saturating_add(layer.windowed_bytes_per_token)
                    > MAX_KV_BYTES_PER_TOKEN
                || layer.fixed_cache_bytes > MAX_FIXED_CACHE_BYTES
        };
        let is_too_large_a_head = |head: &DraftHeadProfile| {
            too_large(&head.layer) || head.embedding_bytes > MAX_MODEL_BYTES
        };
        if self.layers.len() != n_layers {
            Some(format!("its profile has {} layers, not {n_layers}", self.layers.len()))
        } else if !self.cuts.as_ref().is_none_or(legal) {
            Some("its profile's cuts must ascend and lie between layers".into())
        } else if self.layers.iter().any(too_large)
            || self.draft_head.iter().any(is_too_large_a_head)
            || self.image.iter().any(ImageProfile::is_too_large)
            || self.embedding_bytes.max(self.head_bytes) > MAX_MODEL_BYTES
        {
            Some("its profile has sizes that no model has".into())
        } else if self.tied_bytes > self.embedding_bytes.min(self.head_bytes) {
            Some("its profile's tied bytes exceed the embedding or the head".into())
        } else {
            None
        }
    }
}
