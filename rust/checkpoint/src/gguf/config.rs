//! The `config.json` that a GGUF file's keys stand for.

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

/// By `general.file_type`, for the files whose tensors can all be read.
const FILE_TYPES: [(u8, &str); 21] = [
    (0, "F32"),
    (1, "F16"),
    (2, "Q4_0"),
    (3, "Q4_1"),
    (7, "Q8_0"),
    (8, "Q5_0"),
    (9, "Q5_1"),
    (10, "Q2_K"),
    (11, "Q3_K_S"),
    (12, "Q3_K_M"),
    (13, "Q3_K_L"),
    (14, "Q4_K_S"),
    (15, "Q4_K_M"),
    (16, "Q5_K_S"),
    (17, "Q5_K_M"),
    (18, "Q6_K"),
    (21, "Q2_K_S"),
    (25, "IQ4_NL"),
    (30, "IQ4_XS"),
    (32, "BF16"),
    (38, "MXFP4_MOE"),
];

/// What every architecture has. The vocabulary's size and the head are left to the caller. Under
/// `gguf` is what a folder would say in other files.
pub(super) fn common(keys: Section, reads: &[&str]) -> Result<Value> {
    let pooling = match keys.optional_size("pooling_type")? {
        None => None,
        Some(kind @ 1..=3) if reads.contains(&"pooling_type") => {
            Some(["mean", "cls", "lasttoken"][kind - 1])
        }
        Some(_) => {
            return Err(
                "it is an embedding or reranking model that only runs as safetensors".into()
            );
        }
    };
    let mut unread = NEUTRAL.iter().filter(|(key, _)| !reads.contains(key));
    unread.try_for_each(|&(key, value)| keys.require(key, value))?;
    let file_type = Section { prefix: "general", ..keys }.number("file_type")?;
    let file_type = FILE_TYPES.iter().find(|(number, _)| file_type == Some((*number).into()));
    let eps_key = "attention.layer_norm_rms_epsilon";
    let eps = keys.number(eps_key)?.or(keys.number("attention.layer_norm_epsilon")?);
    Ok(json!({
        "num_hidden_layers": layer_count(keys)?,
        "hidden_size": keys.size("embedding_length")?,
        "intermediate_size": keys.first_size("feed_forward_length")?,
        "num_attention_heads": keys.size("attention.head_count")?,
        "num_key_value_heads": keys.first_size("attention.head_count_kv")?,
        "max_position_embeddings": keys.size("context_length")?,
        "rms_norm_eps": keys.required(eps_key, eps)?,
        "rope_theta": theta(keys)?,
        "rope_scaling": rope_scaling(keys)?,
        "gguf": {"file_type": file_type.map(|(_, name)| name), "pooling_mode": pooling},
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

pub(super) fn theta(keys: Section) -> Result<f64> {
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
            // The converter also writes `attn_factor` here, such as the 0.88 of DeepSeek's
            // Qwen3, which transformers and llama.cpp ignore.
            "attention_factor":
                keys.number("rope.scaling.yarn_attn_factor")?.filter(|factor| *factor >= 1.0),
            "truncate": keys.flag("rope.scaling.yarn_truncate")?,
        }),
        (Some(other), _) => {
            return Err(format!("RoPE scaling of type {other:.100} is not supported"));
        }
    })
}
