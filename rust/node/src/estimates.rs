//! Which of the known models fit the cluster, and how fast each would run.

use exo_cluster::placement::{Placement, PlacementError};
use exo_types::ModelId;
use serde::Serialize;

/// The figures of a model's default placement, or the reason that it has none.
#[derive(Clone, Debug, Serialize)]
pub struct Estimate {
    pub model_id: ModelId,
    pub nodes: Option<usize>,
    pub tokens_per_second: Option<f64>,
    pub context_tokens: Option<u32>,
    pub error: Option<String>,
}

impl Estimate {
    pub(crate) fn new(model_id: ModelId, placed: Result<Placement, PlacementError>) -> Self {
        match placed {
            Ok(placement) => Self {
                model_id,
                nodes: Some(placement.memory_by_node.len()),
                tokens_per_second: Some(placement.tokens_per_second),
                context_tokens: Some(placement.context_tokens),
                error: None,
            },
            Err(error) => Self {
                model_id,
                nodes: None,
                tokens_per_second: None,
                context_tokens: None,
                error: Some(error.to_string()),
            },
        }
    }
}
