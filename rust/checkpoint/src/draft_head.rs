//! Multi-token prediction heads: which tensors are one, and the config of Gemma's.
//!
//! Conversions drop a head and keep its config keys, so only tensors say whether there is one.

use serde::Deserialize;
use serde_json::Value;

use crate::architectures::parse_assistant;
use crate::family::Family;
use crate::keys::{Keys, Result, Size};
use crate::layers::{AttentionConfig, FeedForwardConfig, LayerConfig, MixerConfig, MlpConfig};
use crate::model::{MAX_LAYERS, ModelConfig};

/// Copies of the model's embedding and output projection, which some heads are stored with.
const COPIES: [&str; 3] = ["embed_tokens.", "shared_head.head.", "lm_head."];

/// Where a head is among the tensors of a checkpoint.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DraftHeadTensors {
    /// Such as `mtp` or `model.layers.61`. Empty for a head that has its files to itself.
    pub prefix: String,
    uses_copies: bool,
}

impl DraftHeadTensors {
    /// Of several heads, this is the one for the nearest token, which is then used for all.
    pub fn find<'a>(model: &ModelConfig, names: impl IntoIterator<Item = &'a str>) -> Option<Self> {
        let marker = match model.family {
            Family::Gemma4(_) => "pre_projection.weight",
            _ if model.draft_layer.is_none() => return None,
            Family::Qwen3Next => "pre_fc_norm_hidden.weight",
            Family::NemotronH => "layers.0.hnorm.weight",
            _ => "hnorm.weight",
        };
        let prefixes = names.into_iter().filter_map(|name| match name.strip_suffix(marker)? {
            "" => Some(""),
            prefix => prefix.strip_suffix('.'),
        });
        let prefix = prefixes.min_by_key(|prefix| (prefix.len(), *prefix))?.to_owned();
        Some(Self { prefix, uses_copies: matches!(model.family, Family::Gemma4(_)) })
    }

    /// Whether the head loads this tensor.
    pub fn contains(&self, name: &str) -> bool {
        let own = match self.prefix.as_str() {
            "" => Some(name),
            prefix => name.strip_prefix(prefix).and_then(|rest| rest.strip_prefix('.')),
        };
        own.is_some_and(|own| self.uses_copies || !COPIES.iter().any(|it| own.starts_with(it)))
    }
}

impl ModelConfig {
    pub fn takes_draft_head(&self) -> bool {
        self.draft_layer.is_some() || self.assistant_reads().next().is_some()
    }

    /// The layers whose caches a Gemma assistant reads: the last sliding and the last full one that
    /// has a cache. Other families have none.
    pub fn assistant_reads(&self) -> impl Iterator<Item = (usize, &AttentionConfig)> {
        let last_of_type = |is_sliding| {
            self.layers.iter().enumerate().rev().find_map(|(index, layer)| match &layer.mixer {
                Some(MixerConfig::Attention(attention))
                    if attention.kv_source_layer.is_none()
                        && attention.sliding_window.is_some() == is_sliding =>
                {
                    Some((index, attention))
                }
                _ => None,
            })
        };
        let is_gemma = matches!(self.family, Family::Gemma4(_));
        [true, false].into_iter().filter(move |_| is_gemma).filter_map(last_of_type)
    }
}

/// Gemma 4's head: a few narrow layers that have no keys or values, and read the model's.
#[derive(Clone, Debug, PartialEq)]
pub struct AssistantConfig {
    pub hidden_size: usize,
    pub norm_eps: f32,
    pub layers: Vec<AssistantLayer>,
    pub centroids: Option<Centroids>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AssistantLayer {
    /// The model's layer whose cache it reads.
    pub source_layer: usize,
    /// That layer's attention.
    pub source: AttentionConfig,
    /// At most the source's.
    pub num_heads: usize,
    pub mlp: MlpConfig,
}

/// The vocabulary is divided into `count` equal clusters, and only the best `top_k` get logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Centroids {
    pub count: usize,
    pub top_k: usize,
}

#[derive(Deserialize)]
struct AssistantKeys {
    num_hidden_layers: Size,
    hidden_size: Size,
    #[serde(default)]
    use_ordered_embeddings: bool,
    num_centroids: Option<Size>,
    centroid_intermediate_top_k: Option<Size>,
}

impl AssistantConfig {
    /// `config` is the assistant's, from [`crate::parse_config`]. Fails if it does not suit `model`.
    pub fn parse(config: &Value, model: &ModelConfig) -> Result<Self> {
        let keys: AssistantKeys = Keys(config).read()?;
        let num_layers = keys.num_hidden_layers.at_most("num_hidden_layers", MAX_LAYERS)?;
        let stack = parse_assistant(Keys(config), num_layers)?;
        let layers = stack.layers.iter().map(|layer| AssistantLayer::new(layer, model));
        let centroids = keys.use_ordered_embeddings.then(|| Centroids {
            count: keys.num_centroids.map_or(2048, Size::get),
            top_k: keys.centroid_intermediate_top_k.map_or(32, Size::get),
        });
        if let Some(Centroids { count, top_k }) = centroids
            && (top_k > count || !model.vocab_size.is_multiple_of(count))
        {
            let size = model.vocab_size;
            return Err(format!("{size} tokens cannot have {top_k} of {count} centroids"));
        }
        Ok(Self {
            hidden_size: keys.hidden_size.get(),
            norm_eps: stack.norm_eps,
            layers: layers.collect::<Result<_>>()?,
            centroids,
        })
    }
}

impl AssistantLayer {
    fn new(layer: &LayerConfig, model: &ModelConfig) -> Result<Self> {
        let LayerConfig {
            mixer: Some(MixerConfig::Attention(own)),
            feed_forward: Some(FeedForwardConfig::Dense(mlp)),
        } = *layer
        else {
            unreachable!("a layer of Gemma has attention and an MLP")
        };
        let can_read = |(_, source): &(usize, &AttentionConfig)| {
            source.sliding_window.is_some() == own.sliding_window.is_some()
                && source.head_dim == own.head_dim
                && source.rope == own.rope
                && source.num_heads >= own.num_heads
                && own.num_heads.is_multiple_of(source.num_kv_heads)
        };
        let (source_layer, &source) = model
            .assistant_reads()
            .find(can_read)
            .ok_or("the assistant's attention does not match the model's")?;
        Ok(Self { source_layer, source, num_heads: own.num_heads, mlp })
    }
}
