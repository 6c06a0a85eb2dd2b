//! Ministral 3, whose queries grow with their position, and `mistral3`, the wrapper that joins it
//! or Mistral Small to a vision tower.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::llama;
use super::stack::Stack;
use crate::keys::{Keys, Result, SizeIfUsed};
use crate::layers::QueryScaling;

#[derive(Deserialize)]
struct ScalingKeys {
    llama_4_scaling_beta: Option<f32>,
    original_max_position_embeddings: SizeIfUsed,
}

pub(super) fn parse_ministral(keys: Keys, num_layers: usize) -> Result<Stack> {
    let mut stack = llama::parse_mistral(keys, num_layers)?;
    let scaling = query_scaling(keys)?;
    for attention in stack.attentions_mut() {
        attention.query_scaling = scaling;
    }
    Ok(stack)
}

pub(super) fn query_scaling(keys: Keys) -> Result<Option<QueryScaling>> {
    let section = keys.section("rope_scaling").or(keys.section("rope_parameters"));
    let scaling: ScalingKeys = section.unwrap_or(Keys(&Value::Null)).read()?;
    let Some(beta) = scaling.llama_4_scaling_beta else { return Ok(None) };
    let period =
        scaling.original_max_position_embeddings.get("original_max_position_embeddings")?;
    Ok(Some(QueryScaling { beta, period, first: 0 }))
}

pub(super) fn complete_ministral(config: &mut Map<String, Value>) {
    let rope_parameters = json!({
        "rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "mscale": 1.0,
        "mscale_all_dim": 1.0, "original_max_position_embeddings": 16384,
        "llama_4_scaling_beta": 0.1,
    });
    config.entry("rms_norm_eps").or_insert(json!(1e-5));
    if !config.contains_key("rope_theta") {
        config.entry("rope_parameters").or_insert(rope_parameters);
    }
}

/// transformers saves the wrapper as tied by default, even round a model with a head of its own.
/// Without the key, the tensors decide.
pub(super) fn complete_wrapper(config: &mut Map<String, Value>) {
    if config.get("text_config").is_some_and(|text| text["tie_word_embeddings"].is_null()) {
        config.remove("tie_word_embeddings");
    }
}
