//! Which of the known models fit the cluster, and how fast each would run.

use exo_cluster::placement::{Placement, PlacementError};
use exo_types::ModelId;
use serde::Serialize;

use crate::driver::blocking;
use crate::error::Result;
use crate::instances::intent_for;
use crate::node::Node;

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
    fn new(model_id: ModelId, placed: Result<Placement, PlacementError>) -> Self {
        let (error, placed) = (placed.as_ref().err().map(ToString::to_string), placed.ok());
        Self {
            model_id,
            nodes: placed.as_ref().map(|it| it.memory_by_node.len()),
            tokens_per_second: placed.as_ref().map(|it| it.tokens_per_second),
            context_tokens: placed.map(|it| it.context_tokens),
            error,
        }
    }
}

impl Node {
    /// One for each of `models`. They go by the cards alone, since reading a hundred checkpoints'
    /// headers from the Hub would take minutes.
    pub async fn estimates(&self) -> Result<Vec<Estimate>> {
        let (cards, capacity) = (self.models(false).await?, self.capacity().await);
        blocking(move || {
            let intents: Vec<_> = cards.into_iter().map(|card| intent_for(card.into())).collect();
            let placed = intents.iter().zip(capacity.each_alone(&intents));
            placed.map(|(intent, it)| Estimate::new(intent.card.model_id.clone(), it)).collect()
        })
        .await
    }
}
