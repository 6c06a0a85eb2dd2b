//! DeepSeek V3 and the models built like it: latent attention, with experts after a few dense
//! layers. They are Kimi K2 and GLM-4.7-Flash and, with an indexer, DeepSeek V3.2 and GLM-5.

use serde::Deserialize;

use super::stack::Stack;
use crate::family::Family;
use crate::keys::{Keys, Result, Size, missing, require};
use crate::layers::feed_forward::DeepseekMlpKeys;
use crate::layers::rope::RopeKeys;
use crate::layers::{
    IndexerConfig, LatentConfig, LatentIndexer, LayerConfig, MixerConfig, RopeConfig,
};

/// Of the latents' norms, whatever `rms_norm_eps` says. Only GLM-4.7-Flash differs.
const LATENT_NORM_EPS: f32 = 1e-6;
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

/// GLM-5's two ways of saying that layers share an indexer.
#[derive(Deserialize)]
struct SharedIndexerKeys {
    #[serde(default)]
    indexer_types: Vec<String>,
    index_topk_freq: Option<i32>,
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
    if sharing.indexer_types.iter().any(|kind| kind != "full")
        || sharing.index_topk_freq.is_some_and(|every| every > 1)
    {
        return Err("layers that share an indexer are not supported".into());
    }
    let config: Config = keys.read()?;
    let interleaved = config.indexer_rope_interleave.unwrap_or(true);
    let attention = config.indexed_attention(keys, interleaved)?;
    config.stack(keys, num_layers, GLM_NORM_EPS, attention)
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
            rope: rope.rope(qk_rope_head_dim, self.rope_interleave.unwrap_or(true))?,
            indexer: None,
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
        let rope = RopeConfig { interleaved, ..attention.rope };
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
