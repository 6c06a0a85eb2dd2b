//! One file for each architecture, and the table that finds them by `model_type`.

mod bert;
mod deepseek_v3;
mod deepseek_v4;
mod deepseek_v41;
mod defaults;
mod gemma3;
mod gemma4;
mod glm4_moe;
mod gpt_oss;
mod granite;
mod kimi_linear;
mod lfm2;
mod llama;
mod llama4;
mod mimo_v2_flash;
mod minimax_m2;
mod minimax_m3;
mod mistral3;
mod mistral4;
mod mixtral;
mod mpnet;
mod nemotron_h;
mod nomic_bert;
mod phi3;
mod qwen;
mod qwen3_next;
mod smollm3;
mod stack;
mod step3p5;

use serde_json::{Map, Value};

pub(crate) use self::gemma4::parse_assistant;
pub(crate) use self::stack::Stack;
use crate::keys::{Keys, Result};

const TABLE: &[Architecture] = &[
    encoder("bert", bert::parse),
    decoder("deepseek_v3", deepseek_v3::parse),
    decoder("deepseek_v32", deepseek_v3::parse_v32),
    decoder("deepseek_v4", deepseek_v4::parse),
    decoder("deepseek_v41", deepseek_v41::parse),
    decoder("gemma3", gemma3::parse).completed_by(gemma3::complete),
    decoder("gemma4", gemma4::parse),
    decoder("gemma4_unified", gemma4::parse_unified),
    decoder("glm4_moe", glm4_moe::parse),
    decoder("glm4_moe_lite", deepseek_v3::parse_glm_lite),
    decoder("glm_moe_dsa", deepseek_v3::parse_glm_dsa),
    decoder("gpt_oss", gpt_oss::parse),
    decoder("granite", granite::parse),
    decoder("granitemoehybrid", granite::parse_hybrid),
    decoder("kimi_k2", deepseek_v3::parse),
    decoder("kimi_k25", deepseek_v3::parse),
    decoder("kimi_k3", kimi_linear::parse),
    decoder("kimi_linear", kimi_linear::parse).completed_by(kimi_linear::complete),
    decoder("lfm2", lfm2::parse),
    decoder("lfm2_moe", lfm2::parse_moe),
    decoder("llama", llama::parse),
    decoder("llama4", llama4::parse),
    decoder("mimo", qwen::parse_2),
    decoder("mimo_v2_flash", mimo_v2_flash::parse),
    decoder("minimax_m2", minimax_m2::parse),
    decoder("minimax_m3", minimax_m3::parse),
    decoder("minimax_m3_vl", minimax_m3::parse),
    decoder("ministral3", mistral3::parse_ministral).completed_by(mistral3::complete_ministral),
    decoder("mistral", llama::parse_mistral),
    decoder("mistral3", llama::parse_mistral).completed_by(mistral3::complete_wrapper),
    decoder("mistral4", mistral4::parse),
    decoder("mixtral", mixtral::parse),
    encoder("mpnet", mpnet::parse),
    decoder("nemotron_h", nemotron_h::parse).completed_by(nemotron_h::complete),
    encoder("nomic_bert", nomic_bert::parse).completed_by(nomic_bert::complete),
    decoder("phi3", phi3::parse),
    decoder("qwen2", qwen::parse_2),
    decoder("qwen3", qwen::parse_3),
    decoder("qwen3_5", qwen3_next::parse),
    decoder("qwen3_5_moe", qwen3_next::parse),
    decoder("qwen3_moe", qwen::parse_3),
    decoder("qwen3_next", qwen3_next::parse),
    decoder("qwen3_vl", qwen::parse_3),
    decoder("qwen3_vl_moe", qwen::parse_3),
    encoder("roberta", bert::parse_roberta),
    decoder("smollm3", smollm3::parse),
    decoder("step3p5", step3p5::parse),
    encoder("xlm-roberta", bert::parse_roberta),
];

/// The values of `model_type` that can run. Others are refused before their weights are fetched.
pub const ARCHITECTURES: &[&str] = &{
    let mut names = [""; TABLE.len()];
    let mut row = 0;
    while row < names.len() {
        names[row] = TABLE[row].model_type;
        row += 1;
    }
    names
};

/// Takes the config's keys and its number of layers.
type Parse = fn(Keys, usize) -> Result<Stack>;

/// Writes into a config what its publisher leaves to transformers' defaults.
type Complete = fn(&mut Map<String, Value>);

pub(crate) struct Architecture {
    pub(crate) model_type: &'static str,
    pub(crate) parse: Parse,
    is_encoder: bool,
    complete: Option<Complete>,
}

impl Architecture {
    const fn completed_by(self, complete: Complete) -> Self {
        Self { complete: Some(complete), ..self }
    }
}

/// Has a wrapper's row complete a config, and then its text model's. Everything that reads the
/// config then finds the same values, the catalogue included.
pub(crate) fn complete(config: &mut Map<String, Value>) {
    for key in ["outer_model_type", "model_type"] {
        let given = config.get(key).and_then(Value::as_str).unwrap_or_default();
        let name = given.strip_suffix("_text").unwrap_or(given);
        let row = TABLE.iter().find(|row| row.model_type == name);
        if let Some(complete) = row.and_then(|row| row.complete) {
            complete(config);
        }
    }
    if let Some(name) = config.get("model_type").and_then(Value::as_str).map(str::to_owned) {
        defaults::fill_in(config, name.strip_suffix("_text").unwrap_or(&name));
    }
}

const fn decoder(model_type: &'static str, parse: Parse) -> Architecture {
    Architecture { model_type, parse, is_encoder: false, complete: None }
}

const fn encoder(model_type: &'static str, parse: Parse) -> Architecture {
    Architecture { model_type, parse, is_encoder: true, complete: None }
}

/// Whether the model's tokens see later ones too, so that it cannot generate.
pub fn is_encoder(config: &Value) -> bool {
    // EmbeddingGemma has the type of the language model that it was made from.
    find(config).is_ok_and(|architecture| {
        architecture.is_encoder
            || architecture.model_type == "gemma3" && config["use_bidirectional_attention"] == true
    })
}

/// The entry of [`ARCHITECTURES`] for a config from [`crate::parse_config`], or why there is none.
/// A multimodal model counts by its text part.
pub fn architecture(config: &Value) -> Result<&'static str> {
    Ok(find(config)?.model_type)
}

pub(crate) fn find(config: &Value) -> Result<&'static Architecture> {
    let unsupported =
        |fault| format!("model_type {fault}; these are: {}", ARCHITECTURES.join(", "));
    let Some(given) = model_type(config) else {
        return Err(unsupported("is missing".to_owned()));
    };
    let name = given.strip_suffix("_text").unwrap_or(given);
    TABLE.iter().find(|row| row.model_type == name).ok_or_else(|| {
        let shortened = format!("{given:.100}");
        unsupported(format!("{shortened:?} is not supported"))
    })
}

fn model_type(config: &Value) -> Option<&str> {
    // Early conversions of M2 have the type that transformers gives to another architecture.
    if config["model_type"] == "minimax" && config["architectures"][0] == "MiniMaxM2ForCausalLM" {
        return Some("minimax_m2");
    }
    let given = |key: &str| config[key].as_str().filter(|name| !name.is_empty());
    given("model_type").or_else(|| given("outer_model_type"))
}
