//! The state that the master's log builds on every node.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use exo_types::{Event, EventKind, Instance, InstanceId, NodeId, RunnerId, RunnerStatus, State};
use serde::{Deserialize, Serialize};

use crate::files::NodeAccess;
use crate::handover::Handover;
use crate::intent::Intent;
use crate::lease::Lease;
use crate::placement::label;
use crate::protocol::Change;
use crate::reducer;

/// How many events `/events` can show.
pub const EVENT_TAIL: usize = 1000;
/// How many of the nodes that have left a refusal names.
const DEPARTED_KEPT: usize = 3;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Replica {
    pub state: State,
    /// One for each instance, placed or waiting.
    pub intents: BTreeMap<InstanceId, Arc<Intent>>,
    /// For the instances that are moving back onto `min_nodes`, or cannot.
    pub handovers: BTreeMap<InstanceId, Arc<Handover>>,
    /// For the instances that were loaded on demand and have a keep-alive.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub leases: BTreeMap<InstanceId, Lease>,
    /// A node that is not listed has the default.
    pub access: BTreeMap<NodeId, NodeAccess>,
    /// The last workers to leave that have not returned, newest first, with their names.
    pub departed: Vec<(NodeId, String)>,
}

impl Replica {
    /// Call before the reducer, which forgets the name of a node that leaves.
    fn follow_membership(&mut self, event: &EventKind) {
        match event {
            EventKind::NodeTimedOut { node_id } => {
                self.access.remove(node_id);
                self.departed.retain(|(node, _)| node != node_id);
                self.departed.insert(0, (node_id.clone(), label(&self.state, node_id)));
                self.departed.truncate(DEPARTED_KEPT);
            }
            EventKind::NodeGatheredInfo { node_id, .. } => {
                self.departed.retain(|(node, _)| node != node_id);
            }
            _ => {}
        }
    }
}

/// A replica and the events that last changed it.
#[derive(Default)]
pub(crate) struct ReplicaLog {
    pub replica: Replica,
    pub tail: VecDeque<Event>,
    /// Grows with every change, across masters.
    pub version: u64,
}

impl ReplicaLog {
    pub fn apply(&mut self, change: &Change) {
        self.version += 1;
        match change {
            Change::Event(event) => {
                self.replica.follow_membership(&event.kind);
                reducer::apply(&mut self.replica.state, event);
                if self.tail.len() == EVENT_TAIL {
                    self.tail.pop_front();
                }
                self.tail.push_back(event.clone());
            }
            Change::Intent(id, Some(intent)) => {
                self.replica.intents.insert(id.clone(), intent.clone());
            }
            Change::Intent(id, None) => {
                self.replica.intents.remove(id);
                self.replica.leases.remove(id);
                self.replica.handovers.remove(id);
            }
            Change::Handover(id, Some(handover)) => {
                self.replica.handovers.insert(id.clone(), handover.clone());
            }
            Change::Handover(id, None) => {
                self.replica.handovers.remove(id);
            }
            Change::Lease(id, lease) => {
                self.replica.leases.insert(id.clone(), *lease);
            }
            Change::Access(node, access) => {
                self.replica.access.insert(node.clone(), access.clone());
            }
        }
    }

    pub fn install_snapshot(&mut self, replica: Replica) {
        self.replica = replica;
        self.tail.clear();
        self.version += 1;
    }
}

/// Why an instance does not run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    pub runner: RunnerId,
    pub message: String,
    pub permanent: bool,
}

/// The failure of one of the instance's runners, a permanent one if there is any.
pub fn failure(state: &State, instance: &Instance) -> Option<Failure> {
    let failure = |runner: &RunnerId| match state.runners.get(runner)? {
        RunnerStatus::Failed { error_message, permanent, .. } => Some(Failure {
            runner: runner.clone(),
            message: error_message.clone().unwrap_or_else(|| "the runner failed".into()),
            permanent: *permanent,
        }),
        _ => None,
    };
    instance.runners().filter_map(failure).max_by_key(|failure| failure.permanent)
}
