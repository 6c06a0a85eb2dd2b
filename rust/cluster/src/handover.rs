//! How far an instance has come in moving back onto as many nodes as its user asked for.

use std::collections::BTreeMap;
use std::sync::Arc;

use exo_types::{Instance, NodeId};
use serde::{Deserialize, Serialize};

/// Part of the replica, and of each of the instance's runner reports, so that any master can go on
/// with it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Handover {
    pub phase: HandoverPhase,
    /// Successors that have failed to start since one last succeeded.
    pub failures: u32,
    /// The nodes that those successors would have added, as each was when it failed. Unset for a
    /// node that had left by then.
    pub rejected: BTreeMap<NodeId, Option<FilesVersion>>,
    /// Why the instance stays on too few nodes, although enough are present.
    pub obstacle: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum HandoverPhase {
    #[default]
    Idle,
    /// The successor's nodes fetch their files, while the present placement serves.
    Fetching { successor: Arc<Instance> },
    /// The successor is the placement now, and has yet to become ready.
    Starting { predecessor: Arc<Instance> },
}

/// Changes when a node restarts, and when a model's files arrive on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FilesVersion {
    pub incarnation: u64,
    pub arrivals: u32,
}

impl Handover {
    pub fn successor(&self) -> Option<&Arc<Instance>> {
        match &self.phase {
            HandoverPhase::Fetching { successor } => Some(successor),
            HandoverPhase::Idle | HandoverPhase::Starting { .. } => None,
        }
    }

    pub fn predecessor(&self) -> Option<&Arc<Instance>> {
        match &self.phase {
            HandoverPhase::Starting { predecessor } => Some(predecessor),
            HandoverPhase::Idle | HandoverPhase::Fetching { .. } => None,
        }
    }
}
