//! How far each instance has come, as one word for all of its runners.

use std::fmt;

use exo_cluster::placement::needs;
use exo_cluster::{Replica, failure, is_ongoing};
use exo_types::{Backend, Instance, InstanceId, ModelId, NodeId, RunnerStatus, State, Timestamp};
use serde::{Serialize, Serializer};

/// What the state alone says of an instance.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct InstanceSummary {
    pub id: InstanceId,
    pub model: ModelId,
    /// None while it waits.
    pub nodes: Vec<NodeId>,
    pub status: InstanceStatus,
}

/// An entry of `/v1/instances`, and a row of `exo ps`.
#[derive(Clone, Debug, Serialize)]
pub struct InstanceListing {
    #[serde(flatten)]
    pub summary: InstanceSummary,
    /// What its ranks reserve together. Unset while it waits, as is the next.
    pub memory_bytes: Option<u64>,
    /// The part that is reserved by ranks on GPUs.
    pub gpu_memory_bytes: Option<u64>,
    /// The most tokens that a request may have, if the memory allows.
    pub context_length: Option<u32>,
    pub on_demand: bool,
    /// Unless it is used again. For one that is not idle yet, the earliest that this can be.
    pub expires_at: Option<Timestamp>,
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

pub(crate) fn instance_listings(replica: &Replica, now: Timestamp) -> Vec<InstanceListing> {
    let Replica { state, intents, leases, .. } = replica;
    let listing = |summary: InstanceSummary| {
        let card = &intents.get(&summary.id)?.card;
        let has_gpu = |node: &NodeId| {
            let own = state.node_backends.get(node).into_iter().flatten();
            own.filter(|backend| card.backends.contains(backend))
                .any(|backend| matches!(backend, Backend::MlxMetal | Backend::MlxCuda))
        };
        let reserved = state.instances.get(&summary.id).map(|instance| needs(instance));
        let has_failed = matches!(summary.status, InstanceStatus::Failed(_));
        let lease = leases.get(&summary.id).filter(|_| !has_failed);
        Some(InstanceListing {
            memory_bytes: reserved.as_ref().map(|by_node| by_node.values().sum()),
            gpu_memory_bytes: reserved.as_ref().map(|by_node| {
                by_node.iter().filter(|(node, _)| has_gpu(node)).map(|(_, bytes)| bytes).sum()
            }),
            context_length: card.context().filter(|_| !card.makes_images()),
            on_demand: intents[&summary.id].on_demand,
            expires_at: lease.and_then(|lease| {
                lease.expires_at.or_else(|| Some(now.after(lease.keep_alive.duration()?)))
            }),
            summary,
        })
    };
    instance_summaries(state).into_iter().filter_map(listing).collect()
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
