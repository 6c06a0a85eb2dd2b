//! What nodes say to each other. Any message may be lost, late or repeated: beacons tell the
//! master what a follower lacks, and commands are sent again until they are answered.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;

use exo_types::{
    CommandId, Download, Event, Instance, InstanceId, NodeId, NodeInfo, RunnerId, RunnerStatus,
    TaskId,
};
use serde::{Deserialize, Serialize};

use crate::intent::Intent;
use crate::replica::Replica;

/// Names one node's unbroken spell as master, and so one log.
pub type Reign = u64;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Message {
    /// To everyone, on each tick and whenever the sender's master changes.
    Beacon(Beacon),
    /// To the master, whenever it changes and whenever the master asks.
    Report {
        stamp: Stamp,
        report: Arc<Report>,
    },
    AskReport,
    /// From the master, in order.
    Batch {
        reign: Reign,
        index: u64,
        changes: Arc<[Change]>,
    },
    /// From the master, once it has taken in the follower's report for this `spell`.
    Snapshot {
        reign: Reign,
        spell: u64,
        next_batch: u64,
        replica: Box<Replica>,
    },
    Command(Command),
    Answer {
        id: CommandId,
        outcome: Outcome,
    },
    /// Takes back a command whose sender could not store its intent.
    Withdraw(CommandId),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Beacon {
    /// Drawn anew each time that the node starts.
    pub incarnation: u64,
    pub sequence: u64,
    pub seniority: Seniority,
    pub master: NodeId,
    /// The sender's latest report; unset until its master has begun a reign.
    pub stamp: Option<Stamp>,
    /// The batch that the sender needs next; unset until it has a snapshot.
    pub next_batch: Option<u64>,
}

/// A forced master wins, then the node that has been up longest. A wrong clock changes who wins,
/// but not that everyone agrees.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seniority {
    pub forced: bool,
    pub since_ms: u64,
}

/// Identifies one version of a node's report.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub incarnation: u64,
    pub reign: Reign,
    /// The version at which the node began to follow this reign.
    pub spell: u64,
    pub version: u64,
}

/// Everything that is true of one node. Only the newest report matters.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// Slow-changing facts about the machine; none for a node that is not a worker.
    pub facts: Vec<NodeInfo>,
    /// The peers' addresses that answer this node.
    pub edges: BTreeSet<(NodeId, SocketAddr)>,
    pub downloads: Vec<Arc<Download>>,
    pub runners: BTreeMap<RunnerId, RunnerReport>,
}

/// Carries enough for a master that has never heard of the instance to take it over.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunnerReport {
    pub instance: Arc<Instance>,
    pub intent: Arc<Intent>,
    pub status: RunnerStatus,
    pub tasks: BTreeMap<TaskId, CommandId>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Change {
    Event(Event),
    /// Sets or withdraws the reason for an instance to exist.
    Intent(InstanceId, Option<Arc<Intent>>),
}

/// Asks the master for an instance. Its id is the intent's serial.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Command {
    pub intent: Arc<Intent>,
    /// A placement chosen by the caller.
    pub layout: Option<Arc<Instance>>,
    /// The serial of an instance that vanished under a request. If a user deleted it, the model
    /// is not loaded again.
    pub replaces: Option<CommandId>,
}

/// The instance that serves a command, which for loading on demand may be an existing one.
pub type Outcome = Result<InstanceId, Refusal>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("{0}")]
    Impossible(String),
    /// It would fit if models that were loaded on demand were idle.
    #[error("the models that are in use leave no room: {0}")]
    Busy(String),
    /// The model has failed in a way that would recur.
    #[error("{0}")]
    Failed(String),
    #[error("the instance was deleted")]
    Deleted,
    #[error("too many commands are waiting for the master")]
    Overloaded,
    #[error("no master answered in time")]
    Unanswered,
}
