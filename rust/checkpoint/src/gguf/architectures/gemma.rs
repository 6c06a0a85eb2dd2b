//! Gemma 3 and 4, and EmbeddingGemma.

use exo_gguf::Half;
use serde_json::{Value, json};

use super::{Architecture, Count, Names, row, with_heads};
use crate::gguf::config::{head_dim, merged, theta};
use crate::gguf::metadata::Section;
use crate::keys::Result;

pub(super) const GEMMA3: Architecture =
    Architecture { names: NAMES, adds_one: true, ..row("gemma3", gemma3, Half::Bf16) };
pub(super) const GEMMA4: Architecture =
    Architecture { names: NAMES, by_tensors: shares_values, ..row("gemma4", gemma4, Half::Bf16) };
pub(super) const EMBEDDING_GEMMA: Architecture = Architecture {
    name: "gemma-embedding",
    config: embedding_gemma,
    reads: &["attention.causal", "pooling_type"],
    ..GEMMA3
};

const NAMES: Names = &[
    ("dense_2", "2_Dense.linear"),
    ("dense_3", "3_Dense.linear"),
    ("per_layer_token_embd", "model.embed_tokens_per_layer"),
    ("per_layer_model_proj", "model.per_layer_model_projection"),
    ("per_layer_proj_norm", "model.per_layer_projection_norm"),
    ("ffn_norm", "pre_feedforward_layernorm"),
    ("post_ffw_norm", "post_feedforward_layernorm"),
    ("pre_ffw_norm_2", "pre_feedforward_layernorm_2"),
    ("post_ffw_norm_1", "post_feedforward_layernorm_1"),
    ("post_ffw_norm_2", "post_feedforward_layernorm_2"),
    ("layer_output_scale.weight", "layer_scalar"),
    ("inp_gate", "per_layer_input_gate"),
    ("proj", "per_layer_projection"),
    ("post_norm", "post_per_layer_input_norm"),
    ("ffn_gate_inp", "router.proj"),
    ("ffn_gate_inp.scale", "router.scale"),
    ("ffn_down_exps.scale", "router.per_expert_scale"),
    ("ffn_gate_exps", "experts.gate_proj"),
    ("ffn_up_exps", "experts.up_proj"),
    ("ffn_down_exps", "experts.down_proj"),
];

fn soft_cap(keys: Section) -> Result<Option<f64>> {
    Ok(keys.number("final_logit_softcapping")?.filter(|cap| *cap != 0.0))
}

/// Unset unless the file lists the layers.
fn layer_types(keys: Section) -> Result<Option<Vec<&'static str>>> {
    let key = "attention.sliding_window_pattern";
    if !keys.is_list(key) {
        return Ok(None);
    }
    let kind = |slides| if slides == 0 { "full_attention" } else { "sliding_attention" };
    Ok(Some(keys.per_layer(key)?.into_iter().map(kind).collect()))
}

fn gemma3(keys: Section, config: Value) -> Result<Value> {
    // No key has this. The 27B model, known by its layers, differs from the others.
    let scalar = match keys.size("block_count")? {
        62 => keys.size("embedding_length")? / keys.size("attention.head_count")?,
        _ => head_dim(keys)?,
    };
    let own = json!({
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": scalar,
        "sliding_window": keys.size("attention.sliding_window")?,
        "sliding_window_pattern": keys.first_size("attention.sliding_window_pattern")?,
        "layer_types": layer_types(keys)?,
        "rope_local_base_freq": keys.number("rope.freq_base_swa")?,
        "final_logit_softcapping": soft_cap(keys)?,
    });
    with_heads(keys, merged(config, own))
}

fn embedding_gemma(keys: Section, mut config: Value) -> Result<Value> {
    let outputs = |key| {
        let lacks = "it lacks EmbeddingGemma's Dense modules, so its vectors would be wrong; \
                     convert it with --sentence-transformers-dense-modules";
        keys.optional_size(key)?.ok_or_else(|| lacks.to_owned())
    };
    config["gguf"]["dense"] = json!([outputs("dense_2_feat_out")?, outputs("dense_3_feat_out")?]);
    gemma3(keys, merged(config, json!({"use_bidirectional_attention": true})))
}

fn gemma4(keys: Section, config: Value) -> Result<Value> {
    let layer_types = keys.required("attention.sliding_window_pattern", layer_types(keys)?)?;
    let kv_heads = keys.per_layer("attention.head_count_kv")?;
    let kv_heads_of = |wanted| {
        let layer = layer_types.iter().position(|kind| *kind == wanted);
        kv_heads.get(layer.unwrap_or(0)).copied()
    };
    let (full_dim, sliding_dim) = (head_dim(keys)?, keys.size("attention.key_length_swa")?);
    keys.require("attention.value_length_swa", sliding_dim as f64)?;
    keys.require("rope.dimension_count_swa", sliding_dim as f64)?;
    keys.require("rope.dimension_count", full_dim as f64)?;
    if !config["rope_scaling"].is_null() {
        return Err("Gemma 4 takes no RoPE scaling".into());
    }
    let sizes = keys.per_layer("feed_forward_length")?;
    let experts = keys.optional_size("expert_count")?;
    let own = json!({
        "model_type": "gemma4_text",
        "layer_types": layer_types,
        "sliding_window": keys.size("attention.sliding_window")?,
        "head_dim": sliding_dim,
        "global_head_dim": full_dim,
        "num_key_value_heads": kv_heads_of("sliding_attention"),
        "num_global_key_value_heads": kv_heads_of("full_attention"),
        "num_kv_shared_layers": keys.optional_size("attention.shared_kv_layers")?.unwrap_or(0),
        "use_double_wide_mlp": sizes.first() != sizes.last(),
        "hidden_size_per_layer_input":
            keys.optional_size("embedding_length_per_layer_input")?.unwrap_or(0),
        "enable_moe_block": experts.is_some(),
        "num_experts": experts,
        "top_k_experts": keys.optional_size("expert_used_count")?,
        "moe_intermediate_size": keys.optional_size("expert_feed_forward_length")?,
        "final_logit_softcapping": soft_cap(keys)?,
        "rope_parameters": {
            "full_attention": {
                "rope_type": "proportional",
                "rope_theta": theta(keys)?,
                // Unless a tensor says otherwise.
                "partial_rotary_factor": 0.25,
            },
            "sliding_attention": {"rope_theta": keys.number("rope.freq_base_swa")?},
        },
    });
    Ok(merged(config, own))
}

/// Whether the keys of full layers double as their values.
fn shares_values(count: Count) -> Result<Value> {
    Ok(json!({"attention_k_eq_v": count("attn_v.weight") < count("attn_k.weight")}))
}
