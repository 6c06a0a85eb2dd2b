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
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seconds_per_image: Option<f64>,
    pub error: Option<String>,
}

impl Estimate {
    pub(crate) fn new(model_id: ModelId, placed: Result<Placement, PlacementError>) -> Self {
        match placed {
            Ok(placement) => Self {
                model_id,
                nodes: Some(placement.memory_by_node.len()),
                // It is the speed of decoding, which a model that pools never does.
                tokens_per_second: placement.text_figures().0.filter(|_| !pools(&placement)),
                context_tokens: placement.text_figures().1,
                seconds_per_image: placement.seconds_per_image,
                error: None,
            },
            Err(error) => Self {
                model_id,
                nodes: None,
                tokens_per_second: None,
                context_tokens: None,
                seconds_per_image: None,
                error: Some(error.to_string()),
            },
        }
    }
}

fn pools(placement: &Placement) -> bool {
    placement.instance.card().is_some_and(|card| card.pools())
}
