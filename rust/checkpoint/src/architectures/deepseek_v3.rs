//! DeepSeek V3 and the models built like it: latent attention, with experts after a few dense
//! layers. They are Kimi K2 and GLM-4.7-Flash and, with an indexer, DeepSeek V3.2 and GLM-5.

use serde::Deserialize;
use serde_json::Value;

use super::stack::Stack;
use crate::family::Family;
use crate::keys::{Keys, PerLayer, Result, Size, missing, require};
use crate::layers::feed_forward::DeepseekMlpKeys;
use crate::layers::rope::RopeKeys;
use crate::layers::{
    IndexerConfig, IndexerSharing, LatentConfig, LatentIndexer, LayerConfig, MixerConfig,
};

/// Of the latents' norms, whatever `rms_norm_eps` says. Only GLM-4.7-Flash differs.
pub(super) const LATENT_NORM_EPS: f32 = 1e-6;
const DEEPSEEK_NORM_EPS: f32 = 1e-6;
const GLM_NORM_EPS: f32 = 1e-5;

#[derive(Deserialize)]
struct Config {
    hidden_act: Option<String>,
    rms_norm_eps: Option<f32>,
    num_attention_heads: Size,
    q_lora_rank: Option<Size>,
    kv_lora_rank: Size,
    qk_nope_head_dim: Size,
    qk_rope_head_dim: Size,
    v_head_dim: Size,
    #[serde(default)]
    attention_bias: bool,
    rope_interleave: Option<bool>,
    indexer_rope_interleave: Option<bool>,
}

/// GLM-5's three ways of saying which layers have an indexer. The first that is given wins.
#[derive(Deserialize)]
struct SharedIndexerKeys {
    indexer_types: PerLayer<String>,
    /// A string with a letter for each layer, or a list like `indexer_types`.
    index_topk_pattern: Option<Value>,
    /// After the first `index_skip_topk_offset` layers, the last of every so many has one.
    index_topk_freq: Option<usize>,
    index_skip_topk_offset: Option<usize>,
}

impl SharedIndexerKeys {
    fn has_indexer(&self, layer: usize) -> Result<bool> {
        let listed = self.indexer_types.get("indexer_types", layer)?;
        let (key, kind) = match (listed, &self.index_topk_pattern) {
            (Some(kind), _) => ("indexer_types", Some(kind.as_str())),
            (None, Some(Value::String(letters))) => {
                ("index_topk_pattern", letters.get(layer..=layer))
            }
            (None, Some(list)) => ("index_topk_pattern", list[layer].as_str()),
            (None, None) => {
                let since = (layer + 1).saturating_sub(self.index_skip_topk_offset.unwrap_or(2));
                return Ok(since.is_multiple_of(self.index_topk_freq.unwrap_or(1).max(1)));
            }
        };
        match kind {
            Some("full" | "F") => Ok(true),
            Some("shared" | "S") => Ok(false),
            Some(kind) => Err(format!("{key}: {kind:?} is not supported")),
            None => Err(format!("{key} has no entry for layer {layer}")),
        }
    }
}

pub(super) fn parse(keys: Keys, num_layers: usize) -> Result<Stack> {
    let config: Config = keys.read()?;
    config.stack(keys, num_layers, DEEPSEEK_NORM_EPS, config.attention(keys)?)
}

pub(super) fn parse_v32(keys: Keys, num_layers: usize) -> Result<Stack> {
    let config: Config = keys.read()?;
    let interleaved = config.indexer_rope_interleave.unwrap_or(false);
    let attention = config.indexed_attention(keys, interleaved)?;
    config.stack(keys, num_layers, DEEPSEEK_NORM_EPS, attention)
}

pub(super) fn parse_glm_lite(keys: Keys, num_layers: usize) -> Result<Stack> {
    let config: Config = keys.read()?;
    let norm_eps = config.rms_norm_eps.unwrap_or(GLM_NORM_EPS);
    let attention = LatentConfig { norm_eps, ..config.attention(keys)? };
    config.stack(keys, num_layers, GLM_NORM_EPS, attention)
}

pub(super) fn parse_glm_dsa(keys: Keys, num_layers: usize) -> Result<Stack> {
    let sharing: SharedIndexerKeys = keys.read()?;
    let has_indexer =
        (0..num_layers).map(|layer| sharing.has_indexer(layer)).collect::<Result<Vec<_>>>()?;
    let config: Config = keys.read()?;
    let interleaved = config.indexer_rope_interleave.unwrap_or(true);
    let attention = config.indexed_attention(keys, interleaved)?;
    // The draft layer stays as it is, since a head has an indexer of its own.
    let mut stack = config.stack(keys, num_layers, GLM_NORM_EPS, attention)?;
    for (index, layer) in stack.layers.iter_mut().enumerate() {
        let source_layer = (0..=index)
            .rfind(|&earlier| has_indexer[earlier])
            .ok_or("the first layer has no earlier one whose indexer it could share")?;
        let (indexer, indexer_sharing) = if source_layer < index {
            (None, IndexerSharing::Reuses { source_layer })
        } else if has_indexer.get(index + 1) == Some(&false) {
            (attention.indexer, IndexerSharing::Shares)
        } else {
            (attention.indexer, IndexerSharing::None)
        };
        layer.mixer =
            Some(MixerConfig::Latent(LatentConfig { indexer, indexer_sharing, ..attention }));
    }
    Ok(stack)
}

/// For an architecture that has only this attention in common with V3.
pub(super) fn attention(keys: Keys) -> Result<LatentConfig> {
    keys.read::<Config>()?.attention(keys)
}

impl Config {
    fn attention(&self, keys: Keys) -> Result<LatentConfig> {
        let rope = RopeKeys::read(keys)?;
        let qk_nope_head_dim = self.qk_nope_head_dim.get();
        let qk_rope_head_dim = self.qk_rope_head_dim.get();
        let query_dim = qk_nope_head_dim + qk_rope_head_dim;
        Ok(LatentConfig {
            num_heads: self.num_attention_heads.get(),
            q_lora_rank: self.q_lora_rank.map(Size::get),
            kv_lora_rank: self.kv_lora_rank.get(),
            qk_nope_head_dim,
            qk_rope_head_dim,
            v_head_dim: self.v_head_dim.get(),
            scale: rope.mscale_all_dim()?.powi(2) / (query_dim as f32).sqrt(),
            norm_eps: LATENT_NORM_EPS,
            attention_bias: self.attention_bias,
            output_gate: false,
            rope: Some(rope.rope(qk_rope_head_dim, self.rope_interleave.unwrap_or(true))?),
            query_scaling: None,
            indexer: None,
            indexer_sharing: IndexerSharing::None,
        })
    }

    /// `interleaved` says how the indexer's dimensions pair up.
    fn indexed_attention(&self, keys: Keys, interleaved: bool) -> Result<LatentConfig> {
        let attention = self.attention(keys)?;
        let config = IndexerConfig::read(keys)?;
        if config.head_dim < attention.qk_rope_head_dim {
            return Err("index_head_dim must be at least qk_rope_head_dim".into());
        }
        if attention.q_lora_rank.is_none() {
            return Err(missing("q_lora_rank"));
        }
        let rope = RopeKeys::read(keys)?.rope(attention.qk_rope_head_dim, interleaved)?;
        Ok(LatentConfig { indexer: Some(LatentIndexer { config, rope }), ..attention })
    }

    fn stack(
        &self,
        keys: Keys,
        num_layers: usize,
        default_norm_eps: f32,
        attention: LatentConfig,
    ) -> Result<Stack> {
        require("hidden_act", &self.hidden_act, "silu")?;
        let mlp: DeepseekMlpKeys = keys.read()?;
        let norm_eps = self.rms_norm_eps.unwrap_or(default_norm_eps);
        Stack::new(Family::Decoder, norm_eps, num_layers, |layer| {
            Ok(LayerConfig::new(MixerConfig::Latent(attention), mlp.feed_forward(keys, layer)?))
        })
        .map(Stack::drafts_like_last_layer)
    }
}
