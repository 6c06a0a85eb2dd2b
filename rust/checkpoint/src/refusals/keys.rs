//! Config keys that change the arithmetic, and that an architecture does not read.
//!
//! Most keys that go unread are for training or for other programs, so unknown ones pass. Where it
//! can, a rule compares the key with the parsed model, so that it lapses once the key is honoured.

use serde_json::Value;

use crate::keys::Result;
use crate::layers::{AttentionConfig, MixerConfig, RopeScaling};
use crate::model::ModelConfig;

/// Whether the model computes what a key's value asks for.
type Agrees = fn(&Value, &ModelConfig) -> bool;

const ANY: &[&str] = &[];
const COMPRESSED: &[&str] = &["deepseek_v4", "deepseek_v41"];
const GATED: &[&str] = &["qwen3_next", "qwen3_5", "qwen3_5_moe"];
const LATENT: &[&str] = &["deepseek_v32", "glm4_moe_lite", "glm_moe_dsa"];

/// Keys that the reference for these types reads: transformers, mlx-lm or the publisher's code.
const OWN_KEYS: &[(&[&str], &str, Agrees)] = &[
    (ANY, "is_causal", |value, model| *value != false || model.is_encoder()),
    (ANY, "use_bidirectional_attention", |value, model| {
        *value != true || model.is_encoder() || model.model_type.starts_with("gemma4")
    }),
    (&["qwen2", "mimo"], "rope_traditional", |value, model| {
        *value != true || attentions(model).all(|it| it.rope.is_some_and(|rope| rope.interleaved))
    }),
    (&["gpt_oss"], "swiglu_alpha", |value, _| is_near(value, 1.702)),
    (GATED, "attn_output_gate", |value, _| *value != false),
    (LATENT, "mlp_layer_types", |value, model| {
        per_layer(value, model).all(|(layer, kind)| (kind == "dense") == model.moe(layer).is_none())
    }),
    (COMPRESSED, "norm_topk_prob", |value, _| *value != false),
    (COMPRESSED, "n_shared_experts", is_one),
    (&["deepseek_v41"], "gate_temp", is_one),
    (&["step3p5"], "use_rope_layers", |value, model| {
        per_layer(value, model).all(|(_, rotates)| !is_off(rotates, model))
    }),
];

/// The types that people give to other architectures, to have them load.
const COMMON_TYPES: &[&str] = &["llama", "mistral", "qwen2", "qwen3", "qwen3_moe"];

/// Keys of architectures whose tensors are named as Llama's are.
const BORROWED_KEYS: &[(&str, Agrees)] = &[
    ("embedding_multiplier", is_one),
    ("residual_multiplier", is_one),
    ("logits_scaling", is_one),
    ("logit_scale", is_one),
    ("scale_emb", is_one),
    ("scale_depth", |value, model| is_near(value, (model.layers.len() as f64).sqrt())),
    ("attention_multiplier", |value, model| {
        attentions(model).all(|it| is_near(value, it.scale.into()))
    }),
    ("query_pre_attn_scalar", |value, model| {
        attentions(model).all(|it| is_near(value, it.head_dim as f64))
    }),
    ("attn_logit_softcapping", is_off),
    ("clip_qkv", is_off),
    ("alibi", is_off),
    ("partial_rotary_factor", is_one),
    ("no_rope_layers", |value, model| per_layer(value, model).all(|(_, it)| !is_off(it, model))),
];

/// Types with one RoPE for all layers, which would miss settings that are given by layer type.
const ONE_ROPE: &[&str] =
    &["llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "glm4_moe", "gpt_oss", "minimax_m2"];

pub(crate) fn check_keys(config: &Value, model: &ModelConfig) -> Result<()> {
    let model_type = model.model_type;
    let own = OWN_KEYS.iter().filter(|(types, ..)| types.is_empty() || types.contains(&model_type));
    let is_relabelled = is_relabelled(config, model_type);
    let borrowed = BORROWED_KEYS.iter().copied().filter(|_| is_relabelled);
    for (key, agrees) in own.map(|&(_, key, agrees)| (key, agrees)).chain(borrowed) {
        let value = &config[key];
        if !value.is_null() && !agrees(value, model) {
            let value = value.to_string();
            return Err(format!("{key} {value:.60} is not supported for {model_type}"));
        }
    }
    check_layer_overrides(config, model)?;
    check_nested_rope(config, model)?;
    check_transforms(config)
}

/// A model that was rewritten as a true Llama has its scales folded into its weights, and may keep
/// their keys. Its class then says so, and it names no code of its own.
fn is_relabelled(config: &Value, model_type: &str) -> bool {
    let class = config["architectures"][0].as_str().unwrap_or_default().to_ascii_lowercase();
    let family = model_type.split('_').next().unwrap_or(model_type);
    let has_code =
        !config["auto_map"]["AutoModelForCausalLM"].is_null() || !config["model_file"].is_null();
    COMMON_TYPES.contains(&model_type) && (has_code || !class.starts_with(family))
}

/// transformers lets `per_layer_config` change any key for some layers.
fn check_layer_overrides(config: &Value, model: &ModelConfig) -> Result<()> {
    for (layer, overrides) in entries(&config["per_layer_config"]) {
        let parsed = layer.parse::<usize>().ok().and_then(|index| model.layers.get(index));
        let Some(parsed) = parsed else { continue };
        for (key, value) in entries(overrides) {
            let agrees = match (key.as_str(), &parsed.mixer) {
                _ if value.is_null() || value.as_array().is_some_and(Vec::is_empty) => true,
                ("head_dim", Some(MixerConfig::Attention(it))) => *value == it.head_dim,
                ("num_key_value_heads", Some(MixerConfig::Attention(it))) => {
                    *value == it.num_kv_heads
                }
                _ => *value == config[key],
            };
            if !agrees {
                return Err(format!(
                    "per_layer_config: a {key:.60} of its own for layer {layer:.10} is not supported"
                ));
            }
        }
    }
    Ok(())
}

fn check_nested_rope(config: &Value, model: &ModelConfig) -> Result<()> {
    let ropes = model.layers.iter().filter_map(|layer| match &layer.mixer {
        Some(MixerConfig::Attention(attention)) => attention.rope,
        Some(MixerConfig::Compressed(compressed)) => Some(compressed.rope),
        _ => None,
    });
    let is_in_use = |settings: &Value| {
        let kind = settings["rope_type"].as_str().or(settings["type"].as_str());
        let is_scaled = matches!(kind, Some("yarn" | "llama3" | "linear"));
        let theta = &settings["rope_theta"];
        ropes.clone().any(|rope| {
            (theta.is_null() || is_near(theta, rope.theta))
                && (!is_scaled || rope.scaling != RopeScaling::None)
        })
    };
    if !ONE_ROPE.contains(&model.model_type) && !COMPRESSED.contains(&model.model_type) {
        return Ok(());
    }
    match entries(&config["rope_parameters"]).find(|(_, it)| it.is_object() && !is_in_use(it)) {
        None => Ok(()),
        Some((name, _)) => Err(format!(
            "rope_parameters: settings of its own for {name:.60} are not supported for {}",
            model.model_type
        )),
    }
}

/// compressed-tensors may rotate activations, as SpinQuant and QuIP do. Rotations of weights alone
/// have been folded in.
fn check_transforms(config: &Value) -> Result<()> {
    let groups = entries(&config["quantization_config"]["transform_config"]["config_groups"]);
    let mut steps = groups.flat_map(|(_, group)| group["apply"].as_array().into_iter().flatten());
    if steps.any(|step| step["location"].as_str().is_some_and(|it| !it.starts_with("weight_"))) {
        return Err("transform_config: rotating activations is not supported".into());
    }
    Ok(())
}

fn entries(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

/// Such a list may go on, for a draft head's layers.
fn per_layer<'a>(
    list: &'a Value,
    model: &ModelConfig,
) -> impl Iterator<Item = (usize, &'a Value)> + use<'a> {
    list.as_array().into_iter().flatten().take(model.layers.len()).enumerate()
}

fn attentions(model: &ModelConfig) -> impl Iterator<Item = &AttentionConfig> {
    model.layers.iter().filter_map(|layer| match &layer.mixer {
        Some(MixerConfig::Attention(attention)) => Some(attention),
        _ => None,
    })
}

fn is_near(value: &Value, expected: f64) -> bool {
    value.as_f64().is_some_and(|given| (given - expected).abs() <= 1e-5 * expected.abs())
}

fn is_one(value: &Value, _: &ModelConfig) -> bool {
    is_near(value, 1.0)
}

fn is_off(value: &Value, _: &ModelConfig) -> bool {
    *value == false || is_near(value, 0.0)
}
