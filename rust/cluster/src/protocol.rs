//! What nodes say to each other. Any message may be lost, late or repeated: beacons tell the
//! master what a follower lacks, and commands are sent again until they are answered.
//!
//! Nodes of different releases exchange these, so a renamed field keeps its name on the wire.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;

use exo_types::{
    CommandId, Download, Event, Instance, InstanceId, LinkPath, LinkStatus, ModelId, NodeId,
    NodeInfo, RunnerId, RunnerStatus, TaskId,
};
use serde::{Deserialize, Serialize};

use crate::files::NodeAccess;
use crate::handover::Handover;
use crate::intent::Intent;
use crate::lease::Lease;
use crate::replica::Replica;

/// Identifies one node's unbroken time as master, and so one log. Unlike Raft's terms, these are
/// drawn at random and have no order.
pub type Term = u64;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Message {
    /// To everyone, every tick or two and whenever the sender's master changes.
    Beacon(Beacon),
    /// To the master, whenever it changes and whenever the master asks.
    Report {
        #[serde(rename = "stamp")]
        report_id: ReportId,
        report: Arc<Report>,
    },
    AskReport,
    /// From the master, in order.
    Batch {
        #[serde(rename = "reign")]
        term: Term,
        index: u64,
        changes: Arc<[Change]>,
    },
    /// From the master, once it has taken in the follower's report for this `follower_epoch`.
    Snapshot {
        #[serde(rename = "reign")]
        term: Term,
        #[serde(rename = "spell")]
        follower_epoch: u64,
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
    /// Since the sender started, or last woke from a pause.
    pub uptime_ms: u64,
    pub master: NodeId,
    /// The sender's latest report; unset until its master has begun a term.
    #[serde(rename = "stamp")]
    pub report_id: Option<ReportId>,
    /// The batch that the sender needs next; unset until it has a snapshot.
    pub next_batch: Option<u64>,
    /// Unset from a node of an earlier release.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub introduction: Option<Introduction>,
    /// Set in the last beacon of a node that is being shut down.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_leaving: bool,
}

/// What a node is. The state says so only of workers, and only once the master has admitted them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Introduction {
    pub name: String,
    pub is_worker: bool,
}

/// A forced master wins, then the node with the lowest position.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seniority {
    pub forced: bool,
    /// Starts at 0, and moves behind that of each older node that this one meets.
    pub position: u64,
}

impl Seniority {
    pub fn move_behind(&mut self, other: Self) {
        self.position = self.position.max(other.position.saturating_add(1));
    }
}

/// Identifies one version of a node's report.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReportId {
    pub incarnation: u64,
    #[serde(rename = "reign")]
    pub term: Term,
    /// The version at which the node began to follow this term. It changes if the node leaves the
    /// term and returns, so that the master admits it anew.
    #[serde(rename = "spell")]
    pub follower_epoch: u64,
    pub version: u64,
}

impl ReportId {
    /// Whether both come from one run of a node, with no change of master in between.
    pub fn is_same_epoch(&self, other: &Self) -> bool {
        self.incarnation == other.incarnation && self.follower_epoch == other.follower_epoch
    }
}

/// Everything that is true of one node. Only the newest report matters.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// Slow-changing facts about the machine; none for a node that is not a worker.
    pub facts: Vec<NodeInfo>,
    /// The peers' addresses that answer this node.
    pub edges: BTreeSet<(NodeId, SocketAddr)>,
    /// The state's failed links from this node that work again, by sink.
    pub restored_links: BTreeSet<(NodeId, LinkPath)>,
    pub downloads: Vec<Arc<Download>>,
    pub runners: BTreeMap<RunnerId, RunnerReport>,
    pub access: NodeAccess,
    /// See [`crate::Config::is_visitor`].
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_visitor: bool,
    /// How often each model's files have arrived or been repaired since the node started.
    pub arrivals: BTreeMap<ModelId, u32>,
    /// This node's ranks of successors: those that have their files, and those that will not.
    pub fetched: BTreeSet<RunnerId>,
    pub abandoned: BTreeSet<RunnerId>,
}

impl Report {
    pub fn is_worker(&self) -> bool {
        !self.facts.is_empty()
    }
}

/// Why an instance waits once a rank [is outdated](RunnerReport::is_outdated).
pub(crate) const OUTDATED: &str = "its files are of another revision now";

/// Carries enough for a master that has never heard of the instance to take it over.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunnerReport {
    pub instance: Arc<Instance>,
    pub intent: Arc<Intent>,
    pub status: RunnerStatus,
    pub link: LinkStatus,
    pub tasks: BTreeMap<TaskId, CommandId>,
    /// Those of the tasks that edit pictures.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub edits: BTreeSet<TaskId>,
    pub handover: Option<Arc<Handover>>,
    /// Since it failed, the model's files have arrived or the disk has gained room for them.
    pub is_worth_retrying: bool,
    /// Its files have been replaced by another revision's, so its instance is to be placed again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_outdated: bool,
    /// From rank 0 of an instance that was loaded on demand and has a keep-alive.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lease: Option<Lease>,
}

impl RunnerReport {
    pub fn has_expired(&self) -> bool {
        self.lease.is_some_and(|lease| lease.has_expired)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Change {
    Event(Event),
    /// Sets or withdraws the reason for an instance to exist.
    Intent(InstanceId, Option<Arc<Intent>>),
    Handover(InstanceId, Option<Arc<Handover>>),
    Access(NodeId, NodeAccess),
    Lease(InstanceId, Lease),
}

/// Asks the master for an instance. The intent holds the command's id.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Command {
    pub intent: Arc<Intent>,
    /// A placement chosen by the caller.
    pub layout: Option<Arc<Instance>>,
    /// The command that made an instance which vanished under a request. If a user deleted that
    /// instance, the model is not loaded again.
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

#[cfg(test)]
mod tests {
    use exo_types::ModelCard;
    use serde_json::{Value, json};

    use super::*;

    fn assert_round_trips(wire: Value) {
        let message: Message = serde_json::from_value(wire.clone()).unwrap();
        assert_eq!(serde_json::to_value(message).unwrap(), wire);
    }

    #[test]
    fn renamed_fields_keep_their_names_on_the_wire() {
        let report_id = json!({"incarnation": 1, "reign": 2, "spell": 3, "version": 4});
        assert_round_trips(json!({"Beacon": {
            "incarnation": 1,
            "sequence": 5,
            "seniority": {"forced": false, "position": 6},
            "uptime_ms": 8,
            "master": "a",
            "stamp": report_id,
            "next_batch": 7,
        }}));
        assert_round_trips(json!({"Report": {"stamp": report_id, "report": Report::default()}}));
        assert_round_trips(json!({"Batch": {"reign": 2, "index": 7, "changes": []}}));
        assert_round_trips(json!({"Snapshot": {
            "reign": 2,
            "spell": 3,
            "next_batch": 7,
            "replica": Replica::default(),
        }}));
        // An intent is also stored on disk in this form.
        let intent = json!({
            "serial": "command",
            "instance_id": "instance",
            "card": ModelCard::new("a/b".parse().unwrap(), 100, 2, 8),
            "sharding": "Pipeline",
            "instance_meta": "MlxRing",
            "min_nodes": 1,
            "nodes": [],
            "on_demand": false,
        });
        let command = json!({"intent": intent, "layout": null, "replaces": null});
        assert_round_trips(json!({"Command": command}));
    }
}
