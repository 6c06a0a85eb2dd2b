//! What each of GGUF's architectures is in ours: its config keys, and its own tensor names.

mod encoders;
mod gemma;
mod hybrids;

use exo_gguf::Half;
use serde_json::{Value, json};

use super::config::{head_dim, merged};
use super::metadata::Section;
use crate::keys::Result;

/// `expert_gating_func`'s number for a sigmoid.
const SIGMOID: f64 = 2.0;

/// GGUF's names and ours, both without any layer's prefix. A `.weight` or `.bias` after one is kept.
pub(super) type Names = &'static [(&'static str, &'static str)];
/// How many layers have a tensor of this name.
pub(super) type Count<'a> = &'a dyn Fn(&str) -> usize;

#[derive(Clone, Copy)]
pub(super) struct Architecture {
    name: &'static str,
    /// Adds to the config that all architectures share.
    pub(super) config: fn(Section, Value) -> Result<Value>,
    /// The config's keys that a file leaves to its tensors to say.
    pub(super) by_tensors: fn(Count) -> Result<Value>,
    /// Keys that it honours, and that are refused for the others.
    pub(super) reads: &'static [&'static str],
    /// Of a quantised model's scales, and so of its activations on MLX's operations. Float16 holds
    /// a file's scales exactly, but only some families are known to stay within its range.
    pub(super) half: Half,
    /// What precedes a layer's number in our names.
    pub(super) layers: &'static str,
    /// The tensors that it does not name as the others do.
    pub(super) names: Names,
    /// Whether our layers add one to each norm's weight, which the converter has done already.
    pub(super) adds_one: bool,
    /// Whether the converter has changed the order of the recurrent layers' value heads.
    pub(super) reorders_heads: bool,
}

const TABLE: &[Architecture] = &[
    encoders::BERT,
    Architecture { by_tensors: routes_by_sigmoid, ..row("deepseek2", deepseek2, Half::Bf16) },
    gemma::EMBEDDING_GEMMA,
    gemma::GEMMA3,
    gemma::GEMMA4,
    Architecture { by_tensors: glm4_attention, ..row("glm4moe", glm4_moe, Half::Bf16) },
    Architecture {
        names: &[("ffn_gate_inp", "mlp.router"), ("attn_sinks.weight", "self_attn.sinks")],
        ..row("gpt-oss", gpt_oss, Half::Bf16)
    },
    hybrids::GRANITE,
    hybrids::GRANITE_HYBRID,
    hybrids::LFM2,
    hybrids::LFM2_MOE,
    Architecture { names: MIXTRAL_NAMES, ..row("llama", llama, Half::F16) },
    Architecture { names: MIXTRAL_NAMES, ..row("minimax-m2", minimax_m2, Half::Bf16) },
    Architecture {
        reads: &["attention.temperature_scale"],
        ..row("mistral3", mistral3, Half::Bf16)
    },
    encoders::NOMIC_BERT,
    Architecture {
        names: &[("attn_qkv", "self_attn.qkv_proj"), ("ffn_up", "mlp.gate_up_proj")],
        reads: &["rope.scaling.attn_factor"],
        ..row("phi3", phi3, Half::Bf16)
    },
    row("qwen2", qwen2, Half::F16),
    Architecture { reads: &["pooling_type"], ..row("qwen3", qwen3, Half::F16) },
    QWEN3_5,
    Architecture { name: "qwen35moe", ..QWEN3_5 },
    row("qwen3moe", qwen3, Half::F16),
    // Text has the same position on all three of their axes.
    row("qwen3vl", qwen3, Half::Bf16),
    row("qwen3vlmoe", qwen3, Half::Bf16),
    row("smollm3", smollm3, Half::Bf16),
];

const QWEN3_5: Architecture = Architecture {
    names: QWEN3_5_NAMES,
    reorders_heads: true,
    ..row("qwen35", qwen3_5, Half::Bf16)
};

const MIXTRAL_NAMES: Names = &[
    ("ffn_gate_inp", "block_sparse_moe.gate"),
    ("exp_probs_b.bias", "block_sparse_moe.e_score_correction_bias"),
    ("ffn_gate_exps", "block_sparse_moe.switch_mlp.gate_proj"),
    ("ffn_up_exps", "block_sparse_moe.switch_mlp.up_proj"),
    ("ffn_down_exps", "block_sparse_moe.switch_mlp.down_proj"),
];

const QWEN3_5_NAMES: Names = &[
    ("attn_qkv", "linear_attn.in_proj_qkv"),
    ("attn_gate", "linear_attn.in_proj_z"),
    ("ssm_alpha", "linear_attn.in_proj_a"),
    ("ssm_beta", "linear_attn.in_proj_b"),
    ("ssm_conv1d", "linear_attn.conv1d"),
    ("ssm_a", "linear_attn.A_log"),
    ("ssm_dt.bias", "linear_attn.dt_bias"),
    ("ssm_norm", "linear_attn.norm"),
    ("ssm_out", "linear_attn.out_proj"),
    ("ffn_gate_inp_shexp", "mlp.shared_expert_gate"),
    ("ffn_gate_shexp", "mlp.shared_expert.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_expert.up_proj"),
    ("ffn_down_shexp", "mlp.shared_expert.down_proj"),
];

const fn row(
    name: &'static str,
    config: fn(Section, Value) -> Result<Value>,
    half: Half,
) -> Architecture {
    Architecture {
        name,
        config,
        by_tensors: |_| Ok(Value::Null),
        reads: &[],
        half,
        layers: "model.layers",
        names: &[],
        adds_one: false,
        reorders_heads: false,
    }
}

pub(super) fn find(name: &str) -> Result<Architecture> {
    TABLE.iter().copied().find(|row| row.name == name).ok_or_else(|| {
        let known = TABLE.iter().map(|row| row.name).collect::<Vec<_>>().join(", ");
        format!("the GGUF architecture {name:.100} is not supported; these are: {known}")
    })
}

/// For heads whose dimensions all rotate.
fn with_heads(keys: Section, config: Value) -> Result<Value> {
    let head_dim = head_dim(keys)?;
    keys.require("rope.dimension_count", head_dim as f64)?;
    Ok(merged(config, json!({"head_dim": head_dim})))
}

fn with_partly_rotated_heads(keys: Section, config: Value) -> Result<Value> {
    let head_dim = head_dim(keys)?;
    let share = keys.size("rope.dimension_count")? as f64 / head_dim as f64;
    Ok(merged(config, json!({"head_dim": head_dim, "partial_rotary_factor": share})))
}

fn llama(keys: Section, config: Value) -> Result<Value> {
    let experts = keys.optional_size("expert_count")?;
    let own = json!({
        "model_type": if experts.is_some() { "mixtral" } else { "llama" },
        "num_local_experts": experts,
        "num_experts_per_tok": keys.optional_size("expert_used_count")?,
        // The converter reorders queries and keys so that neighbours rotate together.
        "rope_traditional": true,
    });
    with_heads(keys, merged(config, own))
}

/// Ministral 3, and newer conversions of Mistral Small 3.
fn mistral3(keys: Section, mut config: Value) -> Result<Value> {
    keys.require("expert_count", 0.0)?;
    let growth = "attention.temperature_scale";
    if config["rope_scaling"]["rope_type"] == "yarn" {
        let scaling = &mut config["rope_scaling"];
        scaling["mscale_all_dim"] = json!(keys.number("rope.scaling.yarn_log_multiplier")?);
        scaling["llama_4_scaling_beta"] = json!(keys.number(growth)?);
    } else {
        keys.require(growth, 0.0)?;
    }
    Ok(merged(llama(keys, config)?, json!({"model_type": "ministral3"})))
}

fn smollm3(keys: Section, config: Value) -> Result<Value> {
    let key = "attention.rope_pattern";
    let own = json!({
        "model_type": "smollm3",
        "rope_traditional": true,
        "no_rope_layers": keys.is_list(key).then(|| keys.per_layer(key)).transpose()?,
    });
    with_heads(keys, merged(config, own))
}

fn phi3(keys: Section, config: Value) -> Result<Value> {
    let window = keys.optional_size("attention.sliding_window")?;
    let own = json!({"model_type": "phi3", "sliding_window": window});
    with_partly_rotated_heads(keys, merged(config, own))
}

fn qwen2(keys: Section, config: Value) -> Result<Value> {
    with_heads(keys, merged(config, json!({"model_type": "qwen2"})))
}

fn qwen3(keys: Section, config: Value) -> Result<Value> {
    with_heads(keys, with_qwen_experts(keys, config, "qwen3")?)
}

fn with_qwen_experts(keys: Section, config: Value, family: &str) -> Result<Value> {
    let Some(experts) = keys.optional_size("expert_count")? else {
        return Ok(merged(config, json!({"model_type": family})));
    };
    let own = json!({
        "model_type": format!("{family}_moe"),
        "num_experts": experts,
        "num_experts_per_tok": keys.size("expert_used_count")?,
        "moe_intermediate_size": keys.size("expert_feed_forward_length")?,
        "norm_topk_prob": true,
    });
    Ok(merged(config, own))
}

fn qwen3_5(keys: Section, config: Value) -> Result<Value> {
    let value_heads = keys.size("ssm.time_step_rank")?;
    let kind =
        |is_recurrent| if is_recurrent == 0.0 { "full_attention" } else { "linear_attention" };
    let layers = keys.numbers("attention.recurrent_layers")?;
    let own = json!({
        "linear_num_key_heads": keys.size("ssm.group_count")?,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": keys.size("ssm.state_size")?,
        "linear_value_head_dim": keys.size("ssm.inner_size")? / value_heads,
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel")?,
        "full_attention_interval": keys.optional_size("full_attention_interval")?,
        "layer_types": layers.map(|layers| layers.into_iter().map(kind).collect::<Vec<_>>()),
        "shared_expert_intermediate_size": keys.optional_size("expert_shared_feed_forward_length")?,
    });
    with_partly_rotated_heads(keys, with_qwen_experts(keys, merged(config, own), "qwen3_5")?)
}

fn gpt_oss(keys: Section, mut config: Value) -> Result<Value> {
    // The publisher's setting, which older files do not record.
    if config["rope_scaling"].is_object() && config["rope_scaling"]["truncate"].is_null() {
        config["rope_scaling"]["truncate"] = false.into();
    }
    let own = json!({
        "model_type": "gpt_oss",
        "sliding_window": keys.size("attention.sliding_window")?,
        "intermediate_size": keys.size("expert_feed_forward_length")?,
        "num_local_experts": keys.size("expert_count")?,
        "num_experts_per_tok": keys.size("expert_used_count")?,
    });
    with_heads(keys, merged(config, own))
}

fn minimax_m2(keys: Section, config: Value) -> Result<Value> {
    keys.require("expert_gating_func", SIGMOID)?;
    let own = json!({
        "model_type": "minimax_m2",
        "intermediate_size": keys.size("expert_feed_forward_length")?,
        "num_local_experts": keys.size("expert_count")?,
        "num_experts_per_tok": keys.size("expert_used_count")?,
    });
    with_partly_rotated_heads(keys, merged(config, own))
}

fn with_deepseek_experts(keys: Section, config: Value) -> Result<Value> {
    keys.require("expert_gating_func", SIGMOID)?;
    let own = json!({
        "first_k_dense_replace": keys.optional_size("leading_dense_block_count")?,
        "n_routed_experts": keys.size("expert_count")?,
        "num_experts_per_tok": keys.size("expert_used_count")?,
        "n_shared_experts": keys.optional_size("expert_shared_count")?,
        "moe_intermediate_size": keys.size("expert_feed_forward_length")?,
        "n_group": keys.optional_size("expert_group_count")?,
        "topk_group": keys.optional_size("expert_group_used_count")?,
        "norm_topk_prob": keys.flag("expert_weights_norm")?.unwrap_or(false),
        "routed_scaling_factor": keys.number("expert_weights_scale")?,
    });
    Ok(merged(config, own))
}

fn glm4_moe(keys: Section, config: Value) -> Result<Value> {
    let config = with_deepseek_experts(keys, merged(config, json!({"model_type": "glm4_moe"})))?;
    with_partly_rotated_heads(keys, config)
}

fn glm4_attention(count: Count) -> Result<Value> {
    Ok(json!({
        "use_qk_norm": count("attn_q_norm.weight") > 0,
        "attention_bias": count("attn_q.bias") > 0,
    }))
}

/// DeepSeek V2 has the same name. Not every file has a key for the router's function, but only a
/// sigmoid comes with these biases.
fn routes_by_sigmoid(count: Count) -> Result<Value> {
    if count("ffn_gate_inp.weight") > count("exp_probs_b.bias") {
        return Err("its experts are routed as DeepSeek V2's are, which is not supported".into());
    }
    Ok(Value::Null)
}

/// DeepSeek V3, Kimi K2 and GLM-4.7-Flash.
fn deepseek2(keys: Section, mut config: Value) -> Result<Value> {
    if let Some(tenth) = keys.number("rope.scaling.yarn_log_multiplier")?
        && config["rope_scaling"].is_object()
    {
        config["rope_scaling"]["mscale"] = (10.0 * tenth).into();
        config["rope_scaling"]["mscale_all_dim"] = (10.0 * tenth).into();
    }
    // Older files keep one matrix for keys and values, and describe its heads instead.
    let head = |key: &str| keys.size(&format!("{key}_mla")).or_else(|_| keys.size(key));
    let rotated = keys.size("rope.dimension_count")?;
    let own = json!({
        "model_type": "deepseek_v3",
        "num_key_value_heads": keys.size("attention.head_count")?,
        "q_lora_rank": keys.optional_size("attention.q_lora_rank")?,
        "kv_lora_rank": keys.size("attention.kv_lora_rank")?,
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": head("attention.key_length")?.saturating_sub(rotated),
        "v_head_dim": head("attention.value_length")?,
    });
    with_deepseek_experts(keys, merged(config, own))
}
