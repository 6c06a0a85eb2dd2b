//! How far each instance has come, as one word for all of its runners.

use std::fmt;

use exo_cluster::{failure, is_ongoing};
use exo_types::{Instance, InstanceId, ModelId, NodeId, RunnerStatus, State};
use serde::{Serialize, Serializer};

/// A row of `exo ps`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct InstanceSummary {
    pub id: InstanceId,
    pub model: ModelId,
    /// None while it waits.
    pub nodes: Vec<NodeId>,
    pub status: InstanceStatus,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum InstanceStatus {
    /// It has no placement, for this reason.
    Waiting(String),
    Downloading,
    Loading,
    Ready,
    Generating,
    Failed(String),
}

/// The placed instances, then those that wait.
pub fn instance_summaries(state: &State) -> Vec<InstanceSummary> {
    let placed = state.instances.iter().map(|(id, instance)| InstanceSummary {
        id: id.clone(),
        model: instance.model_id().clone(),
        nodes: instance.nodes().cloned().collect(),
        status: status(state, instance),
    });
    let waiting = state.waiting_instances.iter().map(|(id, waiting)| InstanceSummary {
        id: id.clone(),
        model: waiting.model_id.clone(),
        nodes: Vec::new(),
        status: InstanceStatus::Waiting(waiting.reason.clone()),
    });
    placed.chain(waiting).collect()
}

fn status(state: &State, instance: &Instance) -> InstanceStatus {
    let is_running = |runner| state.runners.get(runner) == Some(&RunnerStatus::Running);
    let is_downloading = |node| {
        state.download(node, instance.model_id()).is_some_and(|download| is_ongoing(download))
    };
    if let Some(failure) = failure(state, instance) {
        InstanceStatus::Failed(failure.message)
    } else if state.is_serving(instance) && instance.runners().any(is_running) {
        InstanceStatus::Generating
    } else if state.is_serving(instance) {
        InstanceStatus::Ready
    } else if instance.nodes().any(is_downloading) {
        InstanceStatus::Downloading
    } else {
        InstanceStatus::Loading
    }
}

impl fmt::Display for InstanceStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Waiting(reason) => write!(f, "waiting: {reason}"),
            Self::Downloading => f.write_str("downloading"),
            Self::Loading => f.write_str("loading"),
            Self::Ready => f.write_str("ready"),
            Self::Generating => f.write_str("generating"),
            Self::Failed(message) => write!(f, "failed: {message}"),
        }
    }
}

impl Serialize for InstanceStatus {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(self)
    }
}
