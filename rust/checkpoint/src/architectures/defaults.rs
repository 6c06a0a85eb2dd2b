//! What transformers takes for a key that a config leaves out, where an architecture's `parse`
//! would take something else. A key that is null is not left out.

use serde_json::{Map, Value, json};

pub(super) fn fill_in(config: &mut Map<String, Value>, model_type: &str) {
    let text_config = config.get("text_config").cloned().unwrap_or_default();
    // Only a nested config is saved without its default sizes. Any other that lacks one is broken.
    let sizes = if text_config.is_object() { sizes(model_type) } else { Value::Null };
    for defaults in [settings(model_type, config), sizes] {
        let Value::Object(defaults) = defaults else { continue };
        for (key, default) in defaults {
            let is_given = |key: &str| config.contains_key(key) || text_config.get(key).is_some();
            if !(is_given(&key) || key == "rope_scaling" && is_given("rope_parameters")) {
                config.insert(key, default);
            }
        }
    }
}

/// No tensor's shape shows most of these, so a wrong one would give wrong answers.
fn settings(model_type: &str, config: &Map<String, Value>) -> Value {
    match model_type {
        "deepseek_v3" | "deepseek_v32" | "kimi_k2" => json!({
            "routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4, "n_shared_experts": 1,
            "first_k_dense_replace": 3,
        }),
        "glm4_moe" => json!({"n_shared_experts": 1, "first_k_dense_replace": 1}),
        "glm4_moe_lite" => {
            json!({"routed_scaling_factor": 1.8, "n_shared_experts": 1, "first_k_dense_replace": 1})
        }
        "glm_moe_dsa" => {
            json!({"routed_scaling_factor": 2.5, "n_shared_experts": 1, "first_k_dense_replace": 3})
        }
        "gpt_oss" => json!({
            "rope_theta": 150_000.0, "sliding_window": 128,
            "rope_scaling": {
                "rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096,
                "truncate": false,
            },
        }),
        "mimo_v2_flash" => json!({
            "rope_theta": 5e6, "partial_rotary_factor": 0.334, "attention_value_scale": 0.707,
        }),
        "minimax_m2" => json!({"rope_theta": 5e6}),
        "mistral" | "qwen2" | "qwen3" => json!({"sliding_window": 4096}),
        "mistral4" => json!({
            "rope_scaling": {
                "rope_type": "yarn", "factor": 128.0, "original_max_position_embeddings": 8192,
                "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1,
            },
        }),
        // A config that gives the shared expert no size has none.
        "nemotron_h" if config.contains_key("moe_shared_expert_intermediate_size") => {
            json!({"n_shared_experts": 1})
        }
        "phi3" => json!({"original_max_position_embeddings": 4096}),
        "qwen3_vl" => json!({"rope_theta": 5e5}),
        "qwen3_vl_moe" => json!({"rope_theta": 5e5, "norm_topk_prob": true}),
        "smollm3" => json!({"rope_theta": 2e6}),
        _ => Value::Null,
    }
}

/// Of the language models that wrappers such as LLaVA and Pixtral are built on.
fn sizes(model_type: &str) -> Value {
    let mut sizes = match model_type {
        "llama" => json!({"vocab_size": 32_000, "intermediate_size": 11_008}),
        "mistral" => json!({
            "vocab_size": 32_000, "intermediate_size": 14_336, "num_key_value_heads": 8,
            "max_position_embeddings": 131_072,
        }),
        "qwen2" => json!({
            "vocab_size": 151_936, "intermediate_size": 22_016, "max_position_embeddings": 32_768,
        }),
        "qwen3" => json!({
            "vocab_size": 151_936, "intermediate_size": 22_016, "max_position_embeddings": 32_768,
            "head_dim": 128,
        }),
        _ => return Value::Null,
    };
    sizes["hidden_size"] = 4096.into();
    sizes["num_hidden_layers"] = 32.into();
    sizes["num_attention_heads"] = 32.into();
    sizes
}
