//! Nomic's BERT: an encoder with RoPE and a gated MLP.

use serde::Deserialize;
use serde_json::{Map, Value};

use super::stack::Stack;
use crate::family::Family;
use crate::keys::{Keys, Result, Size, require};
use crate::layers::rope::RopeKeys;
use crate::layers::{
    Activation, AttentionConfig, FeedForwardConfig, LayerConfig, MixerConfig, MlpConfig,
};

/// The publisher's keys, which are GPT-2's, and those of transformers.
const RENAMED: [(&str, &str); 7] = [
    ("n_embd", "hidden_size"),
    ("n_layer", "num_hidden_layers"),
    ("n_head", "num_attention_heads"),
    ("n_inner", "intermediate_size"),
    ("layer_norm_epsilon", "layer_norm_eps"),
    ("rotary_emb_base", "rope_theta"),
    ("rotary_emb_fraction", "partial_rotary_factor"),
];
/// Variants that the publisher's code has, and that are off if the key is false, 0 or null.
const VARIANTS: [&str; 9] = [
    "causal",
    "prenorm",
    "parallel_block",
    "use_rms_norm",
    "norm_mlp",
    "rotary_head_dim",
    "rotary_emb_scale_base",
    "scale_attn_by_inverse_layer_idx",
    "moe_every_n_layers",
];
const DEFAULT_THETA: f64 = 1000.0;
const DEFAULT_TRAINED_POSITIONS: u64 = 2048;

#[derive(Deserialize)]
struct Config {
    intermediate_size: Size,
    type_vocab_size: Option<Size>,
    layer_norm_eps: Option<f32>,
    activation_function: Option<String>,
    hidden_act: Option<String>,
    scale_attn_weights: Option<bool>,
    #[serde(default)]
    rotary_emb_interleaved: bool,
    #[serde(default)]
    qkv_proj_bias: bool,
    #[serde(default)]
    mlp_fc1_bias: bool,
}

/// The context ends where training's did. Past that, some of these models rescale RoPE by the
/// length of the batch.
pub(super) fn complete(config: &mut Map<String, Value>) {
    for (published, usual) in RENAMED {
        if let Some(value) = config.get(published).filter(|value| !value.is_null()).cloned() {
            config.entry(usual).or_insert(value);
        }
    }
    config.entry("rope_theta").or_insert(DEFAULT_THETA.into());
    let limits = ["max_trained_positions", "max_position_embeddings"];
    let limit = limits.iter().filter_map(|key| config.get(*key)?.as_u64()).min();
    let limit = limit.unwrap_or(DEFAULT_TRAINED_POSITIONS);
    config.insert("max_position_embeddings".into(), limit.into());
}

pub(super) fn parse(keys: Keys, num_layers: usize) -> Result<Stack> {
    let config: Config = keys.read()?;
    let is_on =
        |value: &Value| !(value.is_null() || *value == false || value.as_f64() == Some(0.0));
    if let Some(key) = VARIANTS.into_iter().find(|&key| is_on(&keys.0[key])) {
        return Err(format!("{key} is not supported"));
    }
    if config.scale_attn_weights == Some(false) {
        return Err("scale_attn_weights must be true".into());
    }
    require("activation_function", &config.activation_function, "swiglu")?;
    require("hidden_act", &config.hidden_act, "silu")?;

    let plain = AttentionConfig::read(keys)?;
    let mut rope = RopeKeys::read(keys)?.partial_rope(plain.head_dim, 1.0)?;
    rope.interleaved = config.rotary_emb_interleaved;
    let attention = MixerConfig::Bidirectional(AttentionConfig {
        rope: Some(rope),
        qkv_bias: config.qkv_proj_bias,
        output_bias: config.qkv_proj_bias,
        ..plain
    });
    let mlp = FeedForwardConfig::Dense(MlpConfig {
        intermediate_size: config.intermediate_size.get(),
        bias: config.mlp_fc1_bias,
        activation: Activation::SwiGlu,
    });
    let family = Family::NomicBert { type_vocab_size: config.type_vocab_size.map_or(2, Size::get) };
    let norm_eps = config.layer_norm_eps.unwrap_or(1e-12);
    Stack::new(family, norm_eps, num_layers, |_| Ok(LayerConfig::new(attention, mlp)))
}
