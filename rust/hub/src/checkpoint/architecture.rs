//! Which models can run, so that the others are refused before their weights are fetched.

use serde_json::Value;

/// The values of `model_type` that `exo-models` implements.
pub const ARCHITECTURES: &[&str] = &[
    "bert",
    "deepseek_v3",
    "deepseek_v32",
    "deepseek_v4",
    "gemma4",
    "glm4_moe",
    "glm4_moe_lite",
    "glm_moe_dsa",
    "gpt_oss",
    "kimi_k2",
    "kimi_k25",
    "llama",
    "minimax_m2",
    "mistral",
    "nemotron_h",
    "qwen2",
    "qwen3",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_moe",
    "qwen3_next",
    "qwen3_vl",
    "roberta",
    "step3p5",
    "xlm-roberta",
];

/// Those whose tokens see later ones too, and which therefore cannot generate.
const ENCODERS: [&str; 3] = ["bert", "roberta", "xlm-roberta"];

pub fn is_encoder(config: &Value) -> bool {
    architecture(config).is_ok_and(|name| ENCODERS.contains(&name))
}

/// The entry of [`ARCHITECTURES`] for a config from [`super::parse_config`], or why there is none.
/// A multimodal model counts by its text part.
pub fn architecture(config: &Value) -> Result<&'static str, String> {
    // Early conversions of M2 have the type that transformers gives to another architecture.
    if config["model_type"] == "minimax" && config["architectures"][0] == "MiniMaxM2ForCausalLM" {
        return Ok("minimax_m2");
    }
    let given =
        ["model_type", "outer_model_type"].map(|key| config[key].as_str().unwrap_or_default());
    let known = |name: &str| {
        let name = name.strip_suffix("_text").unwrap_or(name);
        ARCHITECTURES.iter().copied().find(|known| *known == name)
    };
    let name = given.into_iter().find(|name| !name.is_empty());
    name.and_then(known).ok_or_else(|| {
        let fault = name.map_or("is missing".into(), |name| {
            format!("{:?} is not supported", format!("{name:.100}"))
        });
        format!("model_type {fault}; these are: {}", ARCHITECTURES.join(", "))
    })
}
