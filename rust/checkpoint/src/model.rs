//! A whole model's typed config.

use std::ops::Range;

use serde::Deserialize;
use serde_json::Value;

use crate::architectures::{self, Stack};
use crate::cache::{CacheCosts, CacheFormat, CacheSplit};
use crate::family::Family;
use crate::formats::QuantConfig;
use crate::keys::{Keys, MAX_SIZE, Result, Size};
use crate::layers::rope::RopeKeys;
use crate::layers::{FeedForwardConfig, LayerConfig, MixerConfig, MoeConfig};
use crate::refusals::{LayerTensor, check_keys, check_wrapper};
use crate::vision::deepstack_visual_indexes;
use crate::wiring::Wiring;

/// As for a model card.
pub(crate) const MAX_LAYERS: usize = 4096;
/// Used when `config.json` states no context length.
const DEFAULT_CONTEXT: usize = 4096;

/// Everything that `config.json` says about a language model, checked and with its defaults.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelConfig {
    /// One of [`crate::ARCHITECTURES`].
    pub model_type: &'static str,
    pub family: Family,
    pub wiring: Wiring,
    pub hidden_size: usize,
    pub vocab_size: usize,
    pub context_length: usize,
    /// Of the norms of the hidden state, and of queries and keys.
    pub norm_eps: f32,
    /// If unset, the head is tied unless the checkpoint has one.
    pub tie_word_embeddings: Option<bool>,
    /// Positive.
    pub final_logit_softcapping: Option<f32>,
    /// From `quantization_config`, for error messages. The tensors say how they are quantised.
    pub quant_method: Option<String>,
    pub quantization: QuantConfig,
    /// The vision tower's layers whose features the first layers add to an image, one each.
    pub deepstack_visual_indexes: Vec<usize>,
    pub layers: Vec<LayerConfig>,
    /// What the layer of a multi-token prediction head would be. Only tensors say if there is one.
    pub draft_layer: Option<LayerConfig>,
}

/// The keys that every architecture has.
#[derive(Deserialize)]
struct CommonKeys {
    num_hidden_layers: Size,
    hidden_size: Size,
    vocab_size: Size,
    max_position_embeddings: Option<Size>,
    tie_word_embeddings: Option<bool>,
    final_logit_softcapping: Option<f32>,
}

/// The context that a config's YaRN gives. Qwen's advice is to add YaRN, and to leave
/// `max_position_embeddings` as it is.
pub fn yarn_context(config: &Value) -> Option<usize> {
    Some(RopeKeys::read(Keys(config)).ok()?.yarn_context()?.min(MAX_SIZE))
}

impl ModelConfig {
    /// `config` is from [`crate::parse_config`]. The error names the key at fault.
    pub fn parse(config: &Value) -> Result<Self> {
        let architecture = architectures::find(config)?;
        check_wrapper(config, architecture.model_type)?;
        let common: CommonKeys = Keys(config).read()?;
        let num_layers = common.num_hidden_layers.at_most("num_hidden_layers", MAX_LAYERS)?;
        if let Some(cap) = common.final_logit_softcapping.filter(|&cap| cap <= 0.0) {
            return Err(format!("final_logit_softcapping must be positive, not {cap}"));
        }
        let Stack { family, wiring, norm_eps, layers, draft_layer } =
            (architecture.parse)(Keys(config), num_layers)?;
        assert_eq!(layers.len(), num_layers, "an architecture describes each layer once");
        let context_length = match family {
            Family::Bert(bert) => bert.max_position_embeddings - bert.first_position,
            Family::Mpnet(mpnet) => mpnet.max_position_embeddings - mpnet.first_position,
            _ => {
                let stated = common.max_position_embeddings.map_or(DEFAULT_CONTEXT, Size::get);
                stated.max(yarn_context(config).unwrap_or(0))
            }
        };
        let model = Self {
            model_type: architecture.model_type,
            family,
            wiring,
            hidden_size: common.hidden_size.get(),
            vocab_size: common.vocab_size.get(),
            context_length,
            norm_eps,
            tie_word_embeddings: common.tie_word_embeddings,
            final_logit_softcapping: common.final_logit_softcapping,
            quant_method: config["quantization_config"]["quant_method"].as_str().map(Into::into),
            quantization: QuantConfig::parse(config),
            deepstack_visual_indexes: deepstack_visual_indexes(config),
            layers,
            draft_layer,
        };
        for moe in (0..num_layers).filter_map(|layer| model.moe(layer)) {
            moe.router.validate()?;
        }
        check_keys(config, &model)?;
        Ok(model)
    }

    /// Whether tokens see later ones, so that a sequence must go through in one step.
    pub fn is_encoder(&self) -> bool {
        self.layers.iter().any(|layer| matches!(layer.mixer, Some(MixerConfig::Bidirectional(_))))
    }

    pub fn has_engram(&self) -> bool {
        let mut mixers = self.layers.iter().flat_map(|layer| &layer.mixer);
        mixers.any(|mixer| matches!(mixer, MixerConfig::Compressed(it) if it.engram.is_some()))
    }

    /// A layer's experts, if it has any.
    pub fn moe(&self, layer: usize) -> Option<&MoeConfig> {
        match (&self.layers[layer].feed_forward, &self.family) {
            (Some(FeedForwardConfig::Moe(moe)), _) => Some(moe),
            (_, Family::Gemma4(gemma)) => gemma.moe.as_ref(),
            _ => None,
        }
    }

    /// Of a rank that has these layers. `share` is as for [`LayerConfig::cache_costs`].
    pub fn cache_costs(
        &self,
        layers: Range<usize>,
        format: CacheFormat,
        share: impl Fn(usize) -> usize,
    ) -> CacheCosts {
        let mut costs = CacheCosts::default();
        for layer in &self.layers[layers] {
            costs.add(&layer.cache_costs(format, &share));
        }
        costs
    }

    /// The layers at which a later pipeline rank may start, ascending. A layer that reads
    /// another's cache, or reuses its indexer's choice, must be on its rank.
    pub fn cuts(&self) -> Vec<usize> {
        let mut cuts = Vec::new();
        let mut earliest_source = usize::MAX;
        for (index, layer) in self.layers.iter().enumerate().skip(1).rev() {
            if let Some(source) = layer.source_layer() {
                earliest_source = earliest_source.min(source);
            }
            if earliest_source >= index {
                cuts.push(index);
            }
        }
        cuts.reverse();
        cuts
    }

    /// Whether this is a large tensor that tensor ranks do not divide. Each of them computes all
    /// of a recurrent layer that has one group of heads.
    pub fn is_replicated(&self, tensor: LayerTensor) -> bool {
        let mixer = self.layers.get(tensor.layer).and_then(|layer| layer.mixer.as_ref());
        matches!(mixer, Some(MixerConfig::Recurrent(recurrent)) if recurrent.num_groups == 1)
            && tensor.rest.split('.').any(|part| part.starts_with("in_proj") || part == "conv1d")
    }

    /// Into how many parts tensor ranks can divide every layer.
    pub fn tensor_units(&self) -> usize {
        let is_sharded_attention = |layer: &LayerConfig| {
            matches!(layer.mixer, Some(MixerConfig::Attention(_)))
                && layer.cache_split() != CacheSplit::Replicated
        };
        // If every layer has one KV head, the ranks copy it and divide the query heads.
        let divides_kv_heads = self.layers.iter().any(is_sharded_attention);
        let units = |mixer: &MixerConfig| match mixer {
            MixerConfig::Attention(attention) if divides_kv_heads => attention.num_kv_heads,
            MixerConfig::Attention(attention) => attention.num_heads,
            MixerConfig::Bidirectional(_) => 1,
            MixerConfig::Latent(latent) => latent.num_heads,
            MixerConfig::Compressed(compressed) => compressed.o_groups,
            MixerConfig::Recurrent(recurrent) if recurrent.num_groups == 1 => recurrent.num_heads,
            MixerConfig::Recurrent(recurrent) => recurrent.num_groups,
            MixerConfig::ShortConv(conv) => conv.num_groups,
        };
        self.layers.iter().filter_map(|layer| layer.mixer.as_ref()).map(units).min().unwrap_or(1)
    }
}
