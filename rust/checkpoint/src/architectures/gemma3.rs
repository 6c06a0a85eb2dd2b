//! Gemma 3: five sliding layers to each full one, with a norm on each side of every part.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::stack::Stack;
use crate::family::Family;
use crate::keys::{Keys, Result, Size, require};
use crate::layers::attention::WindowKeys;
use crate::layers::rope::{BaseKeys, RopeKeys};
use crate::layers::{
    Activation, AttentionConfig, FeedForwardConfig, LayerConfig, MixerConfig, MlpConfig, QkNorm,
};
use crate::wiring::Wiring;

#[derive(Deserialize)]
struct Config {
    hidden_activation: Option<String>,
    hidden_size: Size,
    intermediate_size: Size,
    rms_norm_eps: Option<f32>,
    #[serde(default)]
    attention_bias: bool,
    query_pre_attn_scalar: Option<f32>,
    attn_logit_softcapping: Option<f32>,
    #[serde(default)]
    use_bidirectional_attention: bool,
    /// Without `layer_types`, the last of every so many layers is full.
    sliding_window_pattern: Option<Size>,
    rope_local_base_freq: Option<f64>,
}

/// The multimodal models' configs list only what differs from these.
pub(super) fn complete(config: &mut Map<String, Value>) {
    for (key, default) in [
        ("vocab_size", 262_208),
        ("hidden_size", 2304),
        ("intermediate_size", 9216),
        ("num_hidden_layers", 26),
        ("num_attention_heads", 8),
        ("num_key_value_heads", 4),
        ("head_dim", 256),
        ("max_position_embeddings", 131_072),
        ("sliding_window", 4096),
    ] {
        config.entry(key).or_insert(json!(default));
    }
}

pub(super) fn parse(keys: Keys, num_layers: usize) -> Result<Stack> {
    let config: Config = keys.read()?;
    require("hidden_activation", &config.hidden_activation, "gelu_pytorch_tanh")?;
    if config.attn_logit_softcapping.is_some() {
        return Err("attn_logit_softcapping is not supported".into());
    }
    let scalar = config.query_pre_attn_scalar.unwrap_or(256.0);
    if scalar <= 0.0 {
        return Err(format!("query_pre_attn_scalar must be positive, not {scalar}"));
    }
    let heads = AttentionConfig {
        scale: scalar.sqrt().recip(),
        qkv_bias: config.attention_bias,
        output_bias: config.attention_bias,
        qk_norm: Some(QkNorm::PerHead),
        ..AttentionConfig::read(keys)?
    };
    let windows: WindowKeys = keys.read()?;
    // Newer files have `rope_parameters` for each type of layer. The older keys are the full ones'.
    let of_type = |name| keys.section("rope_parameters")?.section(name);
    let full_rope =
        RopeKeys { rope_parameters: of_type("full_attention"), ..RopeKeys::read(keys)? };
    let sliding_rope = RopeKeys {
        top_level: BaseKeys { rope_theta: config.rope_local_base_freq, ..BaseKeys::default() },
        rope_scaling: None,
        rope_parameters: of_type("sliding_attention"),
    };
    let full = AttentionConfig {
        rope: Some(full_rope.or_theta(1e6).rope(heads.head_dim, false)?),
        ..heads
    };
    // EmbeddingGemma's window lies half on each side of a token.
    let window = windows.sliding_window.get("sliding_window")?;
    let (mixer, window): (fn(_) -> _, _) = match config.use_bidirectional_attention {
        true => (MixerConfig::Bidirectional, window / 2 + 1),
        false => (MixerConfig::Attention, window),
    };
    let sliding = AttentionConfig {
        sliding_window: Some(window),
        rope: Some(sliding_rope.rope(heads.head_dim, false)?),
        ..heads
    };
    let mlp = FeedForwardConfig::Dense(MlpConfig {
        activation: Activation::GeGlu,
        ..MlpConfig::new(config.intermediate_size.get())
    });
    let pattern = config.sliding_window_pattern.map_or(6, Size::get);
    let norm_eps = config.rms_norm_eps.unwrap_or(1e-6);
    let stack = Stack::new(Family::Decoder, norm_eps, num_layers, |layer| {
        let slides = windows.is_sliding(layer)?.unwrap_or(!(layer + 1).is_multiple_of(pattern));
        Ok(LayerConfig::new(mixer(if slides { sliding } else { full }), mlp))
    })?;
    let wiring = Wiring {
        input_norms: ["input_layernorm", "pre_feedforward_layernorm"],
        output_norms: Some(["post_attention_layernorm", "post_feedforward_layernorm"]),
        norm_offset: 1.0,
        embedding_multiplier: (config.hidden_size.get() as f32).sqrt(),
        ..Wiring::LLAMA
    };
    Ok(Stack { wiring, ..stack })
}
