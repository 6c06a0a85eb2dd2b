//! Granite and LFM2, whose files give no KV heads to a layer without attention.

use exo_gguf::Half;
use serde_json::{Value, json};

use super::{Architecture, Names, SIGMOID, row, with_heads};
use crate::gguf::config::merged;
use crate::gguf::metadata::Section;
use crate::keys::Result;

pub(super) const GRANITE: Architecture =
    Architecture { reads: &["attention.scale"], ..row("granite", granite, Half::Bf16) };
pub(super) const GRANITE_HYBRID: Architecture =
    Architecture { name: "granitehybrid", config: granite_hybrid, names: GRANITE_NAMES, ..GRANITE };
pub(super) const LFM2: Architecture =
    Architecture { names: LFM2_NAMES, ..row("lfm2", lfm2, Half::Bf16) };
pub(super) const LFM2_MOE: Architecture =
    Architecture { name: "lfm2moe", config: lfm2_moe, ..LFM2 };

const GRANITE_NAMES: Names = &[
    ("ssm_in", "mamba.in_proj"),
    ("ssm_conv1d", "mamba.conv1d"),
    ("ssm_dt.bias", "mamba.dt_bias"),
    ("ssm_a", "mamba.A_log"),
    ("ssm_d", "mamba.D"),
    ("ssm_norm", "mamba.norm"),
    ("ssm_out", "mamba.out_proj"),
    ("ffn_gate_inp", "block_sparse_moe.router.layer"),
    ("ffn_gate_exps", "block_sparse_moe.switch_mlp.gate_proj"),
    ("ffn_up_exps", "block_sparse_moe.switch_mlp.up_proj"),
    ("ffn_down_exps", "block_sparse_moe.switch_mlp.down_proj"),
    ("ffn_gate_shexp", "shared_mlp.gate_proj"),
    ("ffn_up_shexp", "shared_mlp.up_proj"),
    ("ffn_down_shexp", "shared_mlp.down_proj"),
];

const LFM2_NAMES: Names = &[
    ("token_embd_norm", "model.embedding_norm"),
    ("attn_norm", "operator_norm"),
    ("attn_q_norm", "self_attn.q_layernorm"),
    ("attn_k_norm", "self_attn.k_layernorm"),
    ("attn_output", "self_attn.out_proj"),
    ("shortconv.conv", "conv.conv"),
    ("shortconv.in_proj", "conv.in_proj"),
    ("shortconv.out_proj", "conv.out_proj"),
    ("ffn_norm", "ffn_norm"),
    ("ffn_gate", "feed_forward.w1"),
    ("ffn_up", "feed_forward.w3"),
    ("ffn_down", "feed_forward.w2"),
    ("ffn_gate_inp", "feed_forward.gate"),
    ("exp_probs_b.bias", "feed_forward.expert_bias"),
    ("ffn_gate_exps", "feed_forward.switch_mlp.gate_proj"),
    ("ffn_up_exps", "feed_forward.switch_mlp.up_proj"),
    ("ffn_down_exps", "feed_forward.switch_mlp.down_proj"),
];

fn layer_types(keys: Section, other: &'static str) -> Result<Vec<&'static str>> {
    let kind = |heads| if heads == 0 { other } else { "full_attention" };
    Ok(keys.per_layer("attention.head_count_kv")?.into_iter().map(kind).collect())
}

/// The converter's way to say whether a model has positions.
const ROTATES: &str = "rope.scaling.finetuned";

fn with_granite_factors(keys: Section, config: Value) -> Result<Value> {
    let factor = |key| keys.number(key).map(|factor| factor.filter(|it| *it != 0.0));
    let own = json!({
        "rope_traditional": true,
        "attention_multiplier": keys.required("attention.scale", factor("attention.scale")?)?,
        "embedding_multiplier": factor("embedding_scale")?,
        "residual_multiplier": factor("residual_scale")?,
        "logits_scaling": factor("logit_scale")?,
    });
    with_heads(keys, merged(config, own))
}

/// Granite 4.0's models without Mamba layers have this name too.
fn granite(keys: Section, config: Value) -> Result<Value> {
    keys.require(ROTATES, 1.0)?;
    keys.require("expert_count", 0.0)?;
    with_granite_factors(keys, merged(config, json!({"model_type": "granite"})))
}

fn granite_hybrid(keys: Section, config: Value) -> Result<Value> {
    let heads = keys.size("ssm.time_step_rank")?;
    let own = json!({
        "model_type": "granitemoehybrid",
        "layer_types": layer_types(keys, "mamba")?,
        "position_embedding_type": if keys.flag(ROTATES)? == Some(false) { "nope" } else { "rope" },
        "mamba_n_heads": heads,
        "mamba_n_groups": keys.size("ssm.group_count")?,
        "mamba_d_head": keys.size("ssm.inner_size")? / heads,
        "mamba_d_state": keys.size("ssm.state_size")?,
        "mamba_d_conv": keys.size("ssm.conv_kernel")?,
        "shared_intermediate_size": keys.optional_size("expert_shared_feed_forward_length")?,
        "num_local_experts": keys.optional_size("expert_count")?.unwrap_or(0),
        "num_experts_per_tok": keys.optional_size("expert_used_count")?,
    });
    with_granite_factors(keys, merged(config, own))
}

fn lfm2(keys: Section, config: Value) -> Result<Value> {
    keys.require("attention.sliding_window", 0.0)?;
    let own = json!({
        "model_type": "lfm2",
        "norm_eps": config["rms_norm_eps"],
        "layer_types": layer_types(keys, "conv")?,
        "conv_L_cache": keys.size("shortconv.l_cache")?,
        "block_auto_adjust_ff_dim": false,
    });
    with_heads(keys, merged(config, own))
}

fn lfm2_moe(keys: Section, config: Value) -> Result<Value> {
    keys.require("expert_gating_func", SIGMOID)?;
    let own = json!({
        "model_type": "lfm2_moe",
        "num_dense_layers": keys.optional_size("leading_dense_block_count")?.unwrap_or(0),
        "num_experts": keys.size("expert_count")?,
        "num_experts_per_tok": keys.size("expert_used_count")?,
        "moe_intermediate_size": keys.size("expert_feed_forward_length")?,
        "routed_scaling_factor": keys.number("expert_weights_scale")?,
    });
    Ok(merged(lfm2(keys, config)?, own))
}
