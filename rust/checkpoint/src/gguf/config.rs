//! The `config.json` that a GGUF file's keys stand for.

use std::f64::consts::TAU;

use serde_json::{Value, json};

use super::metadata::Section;
use crate::keys::Result;

const DEFAULT_THETA: f64 = 10_000.0;

/// Keys that would change the arithmetic, each with the value at which it does not.
const NEUTRAL: [(&str, f64); 6] = [
    ("attention.causal", 1.0),
    ("attention.scale", 0.0),
    ("attention.temperature_scale", 0.0),
    ("rope.scaling.alpha", 0.0),
    ("rope.scaling.attn_factor", 1.0),
    ("rope.scaling.yarn_ext_factor", 1.0),
];

/// What every architecture has. The vocabulary's size and the head are left to the caller.
pub(super) fn common(keys: Section) -> Result<Value> {
    if keys.optional_size("pooling_type")?.is_some() {
        return Err("it is an embedding or reranking model, which only runs as safetensors".into());
    }
    NEUTRAL.iter().try_for_each(|&(key, value)| keys.require(key, value))?;
    let eps = "attention.layer_norm_rms_epsilon";
    Ok(json!({
        "num_hidden_layers": layer_count(keys)?,
        "hidden_size": keys.size("embedding_length")?,
        "intermediate_size": keys.optional_size("feed_forward_length")?,
        "num_attention_heads": keys.size("attention.head_count")?,
        "num_key_value_heads": keys.optional_size("attention.head_count_kv")?,
        "max_position_embeddings": keys.size("context_length")?,
        "rms_norm_eps": keys.required(eps, keys.number(eps)?)?,
        "rope_theta": theta(keys)?,
        "rope_scaling": rope_scaling(keys)?,
    }))
}

/// Without the layers of a multi-token prediction head, which follow the model's.
pub(super) fn layer_count(keys: Section) -> Result<usize> {
    let draft_layers = keys.optional_size("nextn_predict_layers")?.unwrap_or(0);
    Ok(keys.size("block_count")?.saturating_sub(draft_layers))
}

pub(super) fn head_dim(keys: Section) -> Result<usize> {
    let share = keys.size("embedding_length")? / keys.size("attention.head_count")?;
    let head_dim = keys.optional_size("attention.key_length")?.unwrap_or(share);
    keys.require("attention.value_length", head_dim as f64)?;
    Ok(head_dim)
}

/// Adds the entries of one object to another.
pub(super) fn merged(mut config: Value, more: Value) -> Value {
    if let (Value::Object(config), Value::Object(more)) = (&mut config, more) {
        config.extend(more);
    }
    config
}

fn theta(keys: Section) -> Result<f64> {
    Ok(keys.number("rope.freq_base")?.unwrap_or(DEFAULT_THETA))
}

fn rope_scaling(keys: Section) -> Result<Value> {
    let factor = keys.number("rope.scaling.factor")?.or(keys.number("rope.scale_linear")?);
    Ok(match (keys.text("rope.scaling.type")?, factor.filter(|factor| *factor > 0.0)) {
        (Some("none"), _) | (None | Some("linear" | "yarn"), None) => Value::Null,
        (None | Some("linear"), Some(factor)) => json!({"rope_type": "linear", "factor": factor}),
        (Some("yarn"), Some(factor)) => json!({
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings":
                keys.optional_size("rope.scaling.original_context_length")?,
            "beta_fast": keys.number("rope.scaling.yarn_beta_fast")?,
            "beta_slow": keys.number("rope.scaling.yarn_beta_slow")?,
            "attention_factor": keys.number("rope.scaling.yarn_attn_factor")?,
            "truncate": keys.flag("rope.scaling.yarn_truncate")?,
        }),
        (Some(other), _) => {
            return Err(format!("RoPE scaling of type {other:.100} is not supported"));
        }
    })
}

/// A file has only the result of Llama 3's scaling: a divisor for each pair's frequency. This finds
/// the settings that give those.
pub(super) fn llama3_scaling(keys: Section, divisors: &[f32]) -> Result<Value> {
    let (low, high) = (1.0, 4.0);
    let factor = f64::from(divisors.last().copied().unwrap_or(1.0));
    let theta = theta(keys)?;
    let fits = |context: &f64| {
        divisors.iter().enumerate().all(|(pair, &given)| {
            let turns = context / (TAU * theta.powf(pair as f64 / divisors.len() as f64));
            let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
            (f64::from(given) * (kept + (1.0 - kept) / factor) - 1.0).abs() < 1e-4
        })
    };
    let is_alone = rope_scaling(keys)?.is_null() && 2 * divisors.len() == head_dim(keys)?;
    let context = (4..=24).map(|power| f64::from(1 << power)).find(fits).filter(|_| is_alone);
    let context = context.ok_or("rope_freqs.weight holds another RoPE scaling than Llama 3's")?;
    Ok(json!({
        "rope_type": "llama3",
        "factor": factor,
        "original_max_position_embeddings": context,
        "low_freq_factor": low,
        "high_freq_factor": high,
    }))
}
