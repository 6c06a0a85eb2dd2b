//! The master: makes the state agree with the nodes' reports, and the instances with intent.
//!
//! It keeps nothing that a successor could not learn from its replica and the reports, so a
//! change of master unloads nothing.

mod admission;
mod commands;
mod handover;
mod instances;
mod links;
mod mirror;
mod placing;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use exo_types::{
    CommandId, Event, EventId, EventKind, InstanceId, NodeId, NodeInfo, NodeNames, State,
    Timestamp, Topology,
};
use rand::Rng;
use rand::rngs::StdRng;

use crate::intent::StoredState;
use crate::protocol::{Beacon, Change, Message, Outcome, Report, ReportId, Term};
use crate::replica::{Replica, ReplicaLog};
use crate::telemetry::Telemetry;
use crate::timing::{JOIN_WAIT, Time};

/// A follower that is further behind than this gets a snapshot.
const BATCH_TAIL: usize = 64;

/// What the master is told of its surroundings.
pub(crate) struct ClusterView<'a> {
    pub now: Time,
    pub wall_clock: Timestamp,
    pub members: BTreeSet<NodeId>,
    /// Nodes whose process is known to have ended.
    pub closed: &'a BTreeSet<NodeId>,
    pub names: &'a NodeNames,
    pub stored: &'a StoredState,
    pub telemetry: &'a BTreeMap<NodeId, (Time, Telemetry)>,
}

/// A member that has reported in this term.
struct Follower {
    report_id: ReportId,
    report: Arc<Report>,
    /// When its present follower epoch was first reported.
    since: Time,
    /// Its runners have been compared with the state, so it may be sent the state.
    admitted: bool,
    /// Its facts as the state has them.
    mirrored_facts: Vec<NodeInfo>,
}

pub(crate) struct Master {
    pub term: Term,
    /// A command for the next round to undo.
    pub withdrawn: Option<CommandId>,
    next_batch: u64,
    /// The last batches before `next_batch`, for followers that missed one.
    batches: VecDeque<Arc<[Change]>>,
    /// When each member joined, or last began a follower epoch.
    arrivals: BTreeMap<NodeId, Time>,
    followers: BTreeMap<NodeId, Follower>,
    /// The replica's version when it last agreed with the nodes' reports. Unset once one arrives.
    mirrored_version: Option<u64>,
    trackers: BTreeMap<InstanceId, instances::InstanceTracker>,
    links: links::LinkTracker,
    queue: Vec<commands::QueuedCommand>,
    /// The latest outcomes, for commands that arrive again.
    answers: VecDeque<(CommandId, Outcome)>,
}

/// The batch goes out before the messages.
pub(crate) struct Decisions {
    pub batch: Option<Message>,
    pub messages: Vec<(NodeId, Message)>,
}

/// One pass of reconciliation. Its changes reach followers as one batch.
struct Round<'a> {
    master: &'a mut Master,
    view: &'a ClusterView<'a>,
    log: &'a mut ReplicaLog,
    rng: &'a mut StdRng,
    changes: Vec<Change>,
    answers: Vec<(NodeId, Message)>,
}

impl Master {
    pub fn new(term: Term) -> Self {
        Self {
            term,
            withdrawn: None,
            next_batch: 0,
            batches: VecDeque::new(),
            arrivals: BTreeMap::new(),
            followers: BTreeMap::new(),
            mirrored_version: None,
            trackers: BTreeMap::new(),
            links: links::LinkTracker::default(),
            queue: Vec::new(),
            answers: VecDeque::new(),
        }
    }

    pub fn on_report(&mut self, now: Time, from: NodeId, report_id: ReportId, report: Arc<Report>) {
        if report_id.term != self.term {
            return;
        }
        self.mirrored_version = None;
        if let Some(follower) = self.followers.get_mut(&from) {
            let known = follower.report_id;
            if known.incarnation == report_id.incarnation && known.version >= report_id.version {
                return;
            }
            if known.is_same_epoch(&report_id) {
                follower.report_id = report_id;
                follower.report = report;
                return;
            }
        }
        let follower =
            Follower { report_id, report, since: now, admitted: false, mirrored_facts: Vec::new() };
        self.arrivals.insert(from.clone(), now);
        self.followers.insert(from, follower);
    }

    /// The messages that make up for what the beacon's sender, or this master, has missed.
    pub fn catch_up(&self, from: &NodeId, beacon: &Beacon, replica: &Replica) -> Vec<Message> {
        let Some(report_id) = beacon.report_id.filter(|id| id.term == self.term) else {
            return Vec::new();
        };
        let follower = self.followers.get(from);
        let Some(follower) = follower.filter(|it| it.report_id.is_same_epoch(&report_id)) else {
            return vec![Message::AskReport];
        };
        let mut messages = Vec::new();
        if follower.report_id.version < report_id.version {
            messages.push(Message::AskReport);
        }
        if !follower.admitted {
            return messages;
        }
        let oldest_kept = self.next_batch - self.batches.len() as u64;
        match beacon.next_batch {
            Some(needed) if needed >= oldest_kept => {
                for (index, changes) in (oldest_kept..).zip(&self.batches) {
                    if index >= needed {
                        messages.push(self.batch(index, changes));
                    }
                }
            }
            _ => messages.push(self.snapshot(report_id, replica)),
        }
        messages
    }

    pub fn reconcile(
        &mut self,
        view: &ClusterView,
        log: &mut ReplicaLog,
        rng: &mut StdRng,
    ) -> Decisions {
        self.followers.retain(|node, _| view.members.contains(node));
        self.arrivals.retain(|node, _| view.members.contains(node));
        for node in &view.members {
            self.arrivals.entry(node.clone()).or_insert(view.now);
        }
        let mut round =
            Round { master: self, view, log, rng, changes: Vec::new(), answers: Vec::new() };
        round.apply_stored_intents();
        let admitted = round.admit_followers();
        round.mirror_nodes();
        round.mirror_runners();
        round.review_leases();
        round.review_links();
        round.reconcile_instances();
        round.answer_commands();
        round.mirror_tasks();
        round.mirror_stored();
        let Round { changes, answers, .. } = round;

        let batch = if changes.is_empty() { None } else { Some(self.append(changes.into())) };
        let mut messages = Vec::new();
        for (node, report_id) in admitted {
            messages.push((node, self.snapshot(report_id, &log.replica)));
        }
        messages.extend(answers);
        Decisions { batch, messages }
    }

    fn append(&mut self, changes: Arc<[Change]>) -> Message {
        let message = self.batch(self.next_batch, &changes);
        self.next_batch += 1;
        if self.batches.len() == BATCH_TAIL {
            self.batches.pop_front();
        }
        self.batches.push_back(changes);
        message
    }

    fn batch(&self, index: u64, changes: &Arc<[Change]>) -> Message {
        Message::Batch { term: self.term, index, changes: changes.clone() }
    }

    fn snapshot(&self, report_id: ReportId, replica: &Replica) -> Message {
        assert_eq!(report_id.term, self.term, "only this term's followers get a snapshot");
        Message::Snapshot {
            term: self.term,
            follower_epoch: report_id.follower_epoch,
            next_batch: self.next_batch,
            replica: Box::new(replica.clone()),
        }
    }
}

impl Round<'_> {
    fn state(&self) -> &State {
        &self.log.replica.state
    }

    fn change(&mut self, change: Change) {
        self.log.apply(&change);
        self.changes.push(change);
    }

    fn emit(&mut self, kind: EventKind) {
        let event_id = EventId::from_random(self.rng.r#gen());
        self.change(Change::Event(Event { event_id, kind }));
    }

    fn admitted_reports(&self) -> Vec<(NodeId, Arc<Report>)> {
        let admitted = self.master.followers.iter().filter(|(_, follower)| follower.admitted);
        admitted.map(|(node, follower)| (node.clone(), follower.report.clone())).collect()
    }

    /// Whether placement would see every member, with its memory and its links, or has waited
    /// long enough for those that it would not.
    fn is_informed(&self) -> bool {
        let is_overdue = |arrived: Time| self.view.now > arrived + JOIN_WAIT;
        let mut arrivals = self.master.arrivals.iter();
        arrivals.all(|(node, &arrived)| is_overdue(arrived) || self.is_fully_known(node))
    }

    fn is_fully_known(&self, node: &NodeId) -> bool {
        let Some(follower) = self.master.followers.get(node) else { return false };
        if !follower.admitted {
            return false;
        }
        if !follower.report.is_worker() {
            return true;
        }
        self.view.telemetry.contains_key(node) && is_linked(&self.state().topology, node)
    }
}

/// Whether the node has an edge to and from every other.
pub(crate) fn is_linked(topology: &Topology, node: &NodeId) -> bool {
    let reaches = |source, sink| source == sink || !topology.edges(source, sink).is_empty();
    topology.contains(node)
        && topology.nodes.iter().all(|it| reaches(node, it) && reaches(it, node))
}
