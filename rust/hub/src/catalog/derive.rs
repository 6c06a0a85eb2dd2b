//! A card and a profile from a model's config and tensor headers.

use std::sync::Arc;

use exo_checkpoint::{
    CacheFormat, CacheSplit, CacheStorage, DraftHeadTensors, Dtype, EmbeddingSettings, HeaderEntry,
    LayerConfig, LayerTensor, ModelConfig, Role, architecture, as_loaded, is_left_on_disk,
    is_routed_expert, yarn_context,
};
use exo_types::{
    DraftHeadProfile, LayerProfile, ModelCard, ModelId, ModelProfile, ModelTask, Vision,
};
use exo_vision::Family;
use serde_json::Value;

use crate::{HubError, Result};

/// A folder gets a card even if its architecture cannot run, so that it can be listed and deleted.
const LAYER_COUNTS: [&str; 6] = [
    "num_hidden_layers",
    "num_layers",
    "n_layer",
    "n_layers",
    "num_decoder_layers",
    "decoder_layers",
];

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
    card.is_custom = true;
    if config["gguf"].is_object() {
        let file_type = config["gguf"]["file_type"].as_str().unwrap_or_default();
        card.quantization = format!("GGUF {file_type}").trim_end().to_owned();
    }
    card.num_key_value_heads = count(config, &["num_key_value_heads", "num_attention_groups"]);
    card.context_length = count(config, &["max_position_embeddings"]).unwrap_or(0);
    extend_context(&mut card, config);
    card.supports_tensor = architecture(config).is_ok();
    if embedding.is_none() {
        card.vision = vision(model, config);
    }
    if card.vision.is_some() {
        card.capabilities = vec!["text".into(), "vision".into()];
    }
    if let Some(settings) = embedding {
        card.tasks = vec![match settings.scorer {
            Some(_) => ModelTask::TextRanking,
            None => ModelTask::TextEmbedding,
        }];
        card.supports_tensor = false;
        let limit = settings.max_tokens.and_then(|limit| limit.try_into().ok());
        card.context_length = card.context_length.min(limit.unwrap_or(u32::MAX));
    }
    card.validate().map_err(|error| HubError::invalid(error.to_string()))?;
    Ok(card)
}

/// Set if the config describes a tower that can run.
fn vision(model: &ModelId, config: &Value) -> Option<Vision> {
    Family::of(config).filter(|_| config["vision_config"].is_object())?;
    let model_type = config["outer_model_type"].as_str().or(config["model_type"].as_str())?;
    Some(Vision {
        image_token_id: count(config, &["image_token_id", "media_placeholder_token_id"])?,
        model_type: model_type.to_owned(),
        weights_repo: model.to_string(),
        image_token: None,
        processor_repo: None,
    })
}

/// To the context that YaRN gives, if someone has added that to the config.
pub(super) fn extend_context(card: &mut ModelCard, config: &Value) {
    let stated = count(config, &["max_position_embeddings"]).unwrap_or(0);
    if let Some(extended) = yarn_context(config).map(saturate).filter(|it| *it > stated) {
        card.context_length = extended;
    }
}

/// `head_file` has the tensors of a draft head that is stored beside the model's own.
pub(super) fn card_with_profile(
    model: &ModelId,
    config: &Value,
    embedding: Option<EmbeddingSettings>,
    tensors: &[HeaderEntry],
    head_file: &[HeaderEntry],
) -> Result<ModelCard> {
    let mut card = card_from_config(model, config, embedding, tensors.iter().map(size).sum())?;
    // Some conversions drop the tower and keep its config.
    if !tensors.iter().any(|tensor| Role::of(&tensor.name) == Role::Vision) {
        card.vision = None;
        card.capabilities.retain(|capability| capability != "vision");
    }
    // A config that cannot run still gives a card. The download or the load says what is wrong.
    let config = ModelConfig::parse(config).ok();
    let mut profile = match &config {
        Some(config) => cache_profile(&card, config, tensors),
        None => ModelProfile::estimate(&card),
    };
    let loaded = |tensors: &[HeaderEntry]| match &config {
        Some(config) => as_loaded(&config.quantization, tensors),
        None => tensors.to_vec(),
    };
    let (tensors, head_file) = (&loaded(tensors), &loaded(head_file));
    set_weights(&mut profile, config.as_ref(), tensors);
    if let Some(config) = config.filter(|it| it.takes_draft_head() && !card.pools()) {
        set_draft_head(&mut profile, &config, tensors, head_file);
    }
    card.profile = Some(Arc::new(profile));
    Ok(card)
}

fn size(tensor: &HeaderEntry) -> u64 {
    tensor.bytes.end - tensor.bytes.start
}

/// Placement does not know a node's back end or settings, so it counts the caches of MLX's
/// operations, unquantised.
fn cache_format(tensors: &[HeaderEntry]) -> CacheFormat {
    let is_half = tensors.iter().any(|tensor| matches!(tensor.dtype, Dtype::F16 | Dtype::BF16));
    let storage = CacheStorage::Arrays { value_bytes: if is_half { 2 } else { 4 } };
    CacheFormat { storage, kv_8bit: false }
}

/// A profile without the sizes of the weights.
fn cache_profile(card: &ModelCard, config: &ModelConfig, tensors: &[HeaderEntry]) -> ModelProfile {
    let format = cache_format(tensors);
    let cuts = if card.pools() {
        Some(Vec::new())
    } else {
        Some(config.cuts()).filter(|cuts| cuts.len() + 1 < config.layers.len())
    };
    ModelProfile {
        layers: config.layers.iter().map(|layer| layer_cache(layer, format)).collect(),
        cuts,
        context_length: card.context_length,
        tensor_units: if card.supports_tensor { saturate(config.tensor_units()) } else { 0 },
        vocab_size: saturate(config.vocab_size),
        ..ModelProfile::default()
    }
}

fn layer_cache(layer: &LayerConfig, format: CacheFormat) -> LayerProfile {
    let costs = layer.cache_costs(format, |units| units);
    let mut profile = LayerProfile {
        fixed_cache_bytes: costs.fixed_bytes,
        is_cache_replicated: layer.cache_split() == CacheSplit::Replicated,
        ..LayerProfile::default()
    };
    if !profile.is_cache_replicated {
        profile.replicated_bytes_per_token = layer.cache_costs(format, |_| 0).bytes_per_token;
    }
    if costs.bytes_per_token == 0 && costs.windowed_bytes_per_token > 0 {
        profile.kv_bytes_per_token = costs.windowed_bytes_per_token;
        profile.window = Some(saturate(costs.window));
    } else {
        profile.kv_bytes_per_token = costs.bytes_per_token;
        profile.windowed_bytes_per_token = costs.windowed_bytes_per_token;
        profile.window = (costs.windowed_bytes_per_token > 0).then(|| saturate(costs.window));
    }
    profile
}

fn saturate(count: usize) -> u32 {
    count.try_into().unwrap_or(u32::MAX)
}

fn set_weights(profile: &mut ModelProfile, config: Option<&ModelConfig>, tensors: &[HeaderEntry]) {
    for layer in &mut profile.layers {
        layer.bytes = 0;
        layer.active_bytes = 0;
    }
    let mut embedding = 0;
    let mut final_norm = 0;
    let mut head = 0;
    let mut first_rank_only = 0;
    for tensor in tensors.iter().filter(|tensor| !is_left_on_disk(&tensor.name)) {
        let bytes = size(tensor);
        match Role::of(&tensor.name) {
            Role::Embedding => embedding += bytes,
            Role::FinalNorm => final_norm += bytes,
            Role::Head => head += bytes,
            Role::Unknown | Role::Vision => first_rank_only += bytes,
            Role::DraftHead | Role::OtherTower => {}
            Role::Layer(index) => {
                // Layers past the last one are a draft head.
                let Some(layer) = profile.layers.get_mut(index) else { continue };
                layer.bytes += bytes;
                let named = config.zip(LayerTensor::of(&tensor.name));
                if named.is_some_and(|(config, tensor)| config.is_replicated(tensor)) {
                    layer.replicated_bytes += bytes;
                }
                layer.active_bytes += match config.and_then(|config| config.moe(index)) {
                    Some(moe) if is_routed_expert(&tensor.name) => {
                        bytes / moe.router.num_experts as u64 * moe.router.top_k as u64
                    }
                    _ => bytes,
                };
            }
        }
    }
    let is_tied = head == 0 || config.is_some_and(|it| it.tie_word_embeddings == Some(true));
    profile.embedding_bytes = embedding + first_rank_only;
    profile.head_bytes = final_norm + if is_tied { embedding } else { head };
    profile.tied_bytes = if is_tied { embedding } else { 0 };
}

fn set_draft_head(
    profile: &mut ModelProfile,
    config: &ModelConfig,
    tensors: &[HeaderEntry],
    head_file: &[HeaderEntry],
) {
    let embedding = tensors.iter().filter(|tensor| Role::of(&tensor.name) == Role::Embedding);
    let cache = |layer| layer_cache(layer, cache_format(tensors));
    profile.empty_draft_head = Some(DraftHeadProfile {
        layer: config.draft_layer.as_ref().map(cache).unwrap_or_default(),
        embedding_bytes: embedding.map(size).sum::<u64>() - profile.tied_bytes,
        reads_layer: config.assistant_reads().map(|(layer, _)| layer).min(),
    });
    let bytes_among = |tensors: &[HeaderEntry]| {
        let head = DraftHeadTensors::find(config, tensors.iter().map(|it| it.name.as_str()))?;
        Some(tensors.iter().filter(|tensor| head.contains(&tensor.name)).map(size).sum())
    };
    if let Some(bytes) = bytes_among(tensors).or_else(|| bytes_among(head_file)) {
        profile.set_draft_head(bytes);
    }
}
