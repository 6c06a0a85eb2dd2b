//! A card and a profile from a model's config and tensor headers.

use std::sync::Arc;

use exo_checkpoint::{Dtype, EmbeddingSettings, HeaderEntry, Role, architecture};
use exo_types::{LayerProfile, ModelCard, ModelId, ModelProfile, ModelTask, Vision};
use serde_json::Value;

use crate::{HubError, Result};

const LAYER_COUNTS: [&str; 6] = [
    "num_hidden_layers",
    "num_layers",
    "n_layer",
    "n_layers",
    "num_decoder_layers",
    "decoder_layers",
];
const EXPERT_COUNTS: [&str; 4] =
    ["num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"];
const ACTIVE_EXPERTS: [&str; 4] =
    ["num_experts_per_tok", "experts_per_token", "top_k_experts", "moe_top_k"];

/// The first of `keys` that holds a positive number.
fn count(config: &Value, keys: &[&str]) -> Option<u32> {
    keys.iter().find_map(|key| config[key].as_u64()?.try_into().ok().filter(|count| *count > 0))
}

/// A card without a profile.
pub(crate) fn card_from_config(
    model: &ModelId,
    config: &Value,
    embedding: Option<EmbeddingSettings>,
    bytes: u64,
) -> Result<ModelCard> {
    let required = |keys: &[&str]| {
        count(config, keys).ok_or_else(|| {
            HubError::invalid(format!("the config.json of {model} gives no {}", keys[0]))
        })
    };
    let mut card = ModelCard::new(
        model.clone(),
        bytes,
        required(&LAYER_COUNTS)? as usize,
        required(&["hidden_size"])?,
    );
    let model_type = config["model_type"].as_str().unwrap_or_default();
    card.is_custom = true;
    card.num_key_value_heads = count(config, &["num_key_value_heads", "num_attention_groups"]);
    card.context_length = count(config, &["max_position_embeddings"]).unwrap_or(0);
    card.supports_tensor = architecture(config).is_ok();
    card.vision = count(config, &["image_token_id"])
        .filter(|_| config["vision_config"].is_object())
        .map(|id| Vision {
            image_token_id: id,
            model_type: config["outer_model_type"].as_str().unwrap_or(model_type).to_owned(),
            weights_repo: model.to_string(),
            image_token: None,
            processor_repo: None,
        });
    if card.vision.is_some() {
        card.capabilities = vec!["text".into(), "vision".into()];
    }
    if let Some(settings) = embedding {
        (card.tasks, card.supports_tensor) = (vec![ModelTask::TextEmbedding], false);
        let limit = settings.max_tokens.and_then(|limit| limit.try_into().ok());
        card.context_length = card.context_length.min(limit.unwrap_or(u32::MAX));
    }
    card.validate().map_err(|error| HubError::invalid(error.to_string()))?;
    Ok(card)
}

pub(super) fn card_with_profile(
    model: &ModelId,
    config: &Value,
    embedding: Option<EmbeddingSettings>,
    tensors: &[HeaderEntry],
) -> Result<ModelCard> {
    let mut card = card_from_config(model, config, embedding, tensors.iter().map(size).sum())?;
    card.profile = Some(Arc::new(profile(&card, config, tensors)));
    Ok(card)
}

fn size(tensor: &HeaderEntry) -> u64 {
    tensor.bytes.end - tensor.bytes.start
}

fn profile(card: &ModelCard, config: &Value, tensors: &[HeaderEntry]) -> ModelProfile {
    let is_half = tensors.iter().any(|tensor| matches!(tensor.dtype, Dtype::F16 | Dtype::BF16));
    let cache = Cache { card, config, element_bytes: if is_half { 2 } else { 4 } };
    let mut layers: Vec<LayerProfile> =
        (0..card.n_layers).map(|layer| cache.of_layer(layer)).collect();
    let experts = count(config, &EXPERT_COUNTS).zip(count(config, &ACTIVE_EXPERTS));
    let (mut embedding, mut norm, mut head, mut beside) = (0, 0, 0, 0);
    for tensor in tensors {
        let bytes = size(tensor);
        match Role::of(&tensor.name) {
            Role::Embedding => embedding += bytes,
            Role::FinalNorm => norm += bytes,
            Role::Head => head += bytes,
            Role::Unknown | Role::Vision => beside += bytes,
            Role::OtherTower => {}
            // Layers past the last one belong to a draft model, which is not loaded.
            Role::Layer(index) => {
                let Some(layer) = layers.get_mut(index) else { continue };
                let routed = tensor
                    .name
                    .split('.')
                    .any(|part| matches!(part, "experts" | "switch_mlp" | "moe"));
                layer.bytes += bytes;
                layer.active_bytes += match experts.filter(|_| routed) {
                    Some((all, active)) => bytes / u64::from(all) * u64::from(active.min(all)),
                    None => bytes,
                };
            }
        }
    }
    let tied = head == 0 || config["tie_word_embeddings"] == true;
    // A latent cache, or a single key head, is copied to every rank.
    let split_by = match [false, true].map(|sliding| cache.kv_heads(sliding)) {
        [full, sliding] if !cache.is_latent() && full.max(sliding) > 1 => full.min(sliding),
        _ => cache.heads(),
    };
    ModelProfile {
        layers,
        embedding_bytes: embedding + beside,
        head_bytes: norm + if tied { embedding } else { head },
        tied_bytes: if tied { embedding } else { 0 },
        cuts: if card.embeds() { Some(Vec::new()) } else { cache.cuts() },
        context_length: card.context_length,
        tensor_units: if card.supports_tensor {
            count(config, &["o_groups"]).unwrap_or(split_by)
        } else {
            0
        },
    }
}

/// What the config says about the KV cache. Where it is unclear, the larger figure is taken.
struct Cache<'a> {
    card: &'a ModelCard,
    config: &'a Value,
    element_bytes: u64,
}

impl Cache<'_> {
    fn heads(&self) -> u32 {
        count(self.config, &["num_attention_heads"]).unwrap_or(1)
    }

    /// Gemma's full layers have fewer where their keys double as values.
    fn kv_heads(&self, sliding: bool) -> u32 {
        let fewer = count(self.config, &["num_global_key_value_heads"])
            .filter(|_| !sliding && self.config["attention_k_eq_v"] == true);
        fewer.or(self.card.num_key_value_heads).unwrap_or(self.heads())
    }

    fn is_latent(&self) -> bool {
        count(self.config, &["kv_lora_rank"]).is_some()
    }

    fn layer_type(&self, layer: usize) -> &str {
        self.config["layer_types"][layer].as_str().unwrap_or("full_attention")
    }

    /// From here on, layers read the cache of an earlier one.
    fn first_sharing_layer(&self) -> usize {
        self.card
            .n_layers
            .saturating_sub(count(self.config, &["num_kv_shared_layers"]).unwrap_or(0) as usize)
    }

    fn has_cache(&self, layer: usize) -> bool {
        let pattern = self.config["hybrid_override_pattern"]
            .as_str()
            .and_then(|text| text.as_bytes().get(layer));
        let interval = count(self.config, &["full_attention_interval"]).unwrap_or(1) as usize;
        layer < self.first_sharing_layer()
            && pattern.is_none_or(|kind| *kind == b'*')
            && (layer + 1).is_multiple_of(interval)
            && !matches!(self.layer_type(layer), "linear_attention" | "mamba" | "conv")
    }

    fn of_layer(&self, layer: usize) -> LayerProfile {
        let number = |keys: &[&str]| count(self.config, keys).map(u64::from);
        let sliding = self.layer_type(layer) == "sliding_attention";
        let width = if let Some(ratio) = self.config["compress_ratios"][layer].as_u64() {
            // Beyond a short window, such a layer keeps one entry for each run of tokens.
            let entry: u64 =
                ["head_dim", "index_head_dim"].iter().filter_map(|key| number(&[key])).sum();
            entry.checked_div(ratio).unwrap_or(0)
        } else if self.is_latent() {
            ["kv_lora_rank", "qk_rope_head_dim", "index_head_dim"]
                .iter()
                .filter_map(|key| number(&[key]))
                .sum()
        } else {
            let keys: &[&str] =
                if sliding { &["head_dim"] } else { &["global_head_dim", "head_dim"] };
            let head_dim = number(keys).unwrap_or(u64::from(self.card.hidden_size / self.heads()));
            head_dim.saturating_mul(2 * u64::from(self.kv_heads(sliding)))
        };
        LayerProfile {
            kv_bytes_per_token: if self.has_cache(layer) {
                width.saturating_mul(self.element_bytes)
            } else {
                0
            },
            window: count(self.config, &["sliding_window"]).filter(|_| sliding),
            ..LayerProfile::default()
        }
    }

    /// A layer that shares a cache must be on the rank of the last layer of its type that has one.
    fn cuts(&self) -> Option<Vec<usize>> {
        let first_sharing = self.first_sharing_layer();
        let source = |layer| {
            (0..first_sharing).rfind(|earlier| self.layer_type(*earlier) == self.layer_type(layer))
        };
        let earliest =
            (first_sharing..self.card.n_layers).map(|layer| source(layer).unwrap_or(0)).min()?;
        Some((1..=earliest).collect())
    }
}
