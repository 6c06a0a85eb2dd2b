//! The master: makes the state agree with the nodes' reports, and the instances with intent.
//!
//! It keeps nothing that a successor could not learn from its replica and the reports, so a
//! change of master unloads nothing.

mod admission;
mod commands;
mod instances;
mod mirror;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use exo_types::{
    CommandId, Event, EventId, EventKind, InstanceId, NodeId, NodeInfo, State, Timestamp, Topology,
};
use rand::Rng;
use rand::rngs::StdRng;

use crate::intent::Stored;
use crate::protocol::{Beacon, Change, Message, Outcome, Reign, Report, Stamp};
use crate::replica::{Ledger, Replica};
use crate::telemetry::Telemetry;
use crate::timing::{JOIN_WAIT, Time};

/// A follower that is further behind than this gets a snapshot.
const BATCH_TAIL: usize = 64;

/// What the master is told of its surroundings.
pub(crate) struct World<'a> {
    pub now: Time,
    pub when: Timestamp,
    pub members: BTreeSet<NodeId>,
    pub closed: &'a BTreeSet<NodeId>,
    pub stored: &'a Stored,
    pub telemetry: &'a BTreeMap<NodeId, (Time, Telemetry)>,
}

/// A member that has reported in this reign.
struct Follower {
    stamp: Stamp,
    report: Arc<Report>,
    /// When its present spell was first reported.
    since: Time,
    /// Its runners have been weighed against the state, so it may be sent the state.
    admitted: bool,
    /// Its facts as the state has them.
    mirrored_facts: Vec<NodeInfo>,
}

pub(crate) struct Master {
    pub reign: Reign,
    /// A command for the next round to undo.
    pub withdrawn: Option<CommandId>,
    next_batch: u64,
    batches: VecDeque<Arc<[Change]>>,
    arrivals: BTreeMap<NodeId, Time>,
    followers: BTreeMap<NodeId, Follower>,
    tracks: BTreeMap<InstanceId, instances::Track>,
    queue: Vec<commands::Queued>,
    answers: VecDeque<(CommandId, Outcome)>,
}

/// The batch goes out before the messages.
pub(crate) struct Decisions {
    pub batch: Option<Message>,
    pub messages: Vec<(NodeId, Message)>,
}

/// One pass over everything. Its changes reach followers as one batch.
struct Round<'a> {
    master: &'a mut Master,
    world: &'a World<'a>,
    ledger: &'a mut Ledger,
    rng: &'a mut StdRng,
    changes: Vec<Change>,
    messages: Vec<(NodeId, Message)>,
}

impl Master {
    pub fn new(reign: Reign) -> Self {
        Self {
            reign,
            withdrawn: None,
            next_batch: 0,
            batches: VecDeque::new(),
            arrivals: BTreeMap::new(),
            followers: BTreeMap::new(),
            tracks: BTreeMap::new(),
            queue: Vec::new(),
            answers: VecDeque::new(),
        }
    }

    pub fn receive_report(&mut self, now: Time, from: NodeId, stamp: Stamp, report: Arc<Report>) {
        if stamp.reign != self.reign {
            return;
        }
        let known = self.followers.get_mut(&from);
        match known.filter(|known| known.stamp.incarnation == stamp.incarnation) {
            Some(known) if known.stamp.version >= stamp.version => {}
            Some(known) if known.stamp.spell == stamp.spell => {
                (known.stamp, known.report) = (stamp, report);
            }
            _ => {
                let mirrored_facts = Vec::new();
                let follower =
                    Follower { stamp, report, since: now, admitted: false, mirrored_facts };
                self.arrivals.insert(from.clone(), now);
                self.followers.insert(from, follower);
            }
        }
    }

    /// Whatever the beacon shows that its sender, or this master, has missed.
    pub fn repair(&self, from: &NodeId, beacon: &Beacon, replica: &Replica) -> Vec<Message> {
        let Some(stamp) = beacon.stamp.filter(|stamp| stamp.reign == self.reign) else {
            return Vec::new();
        };
        let spell = |stamp: Stamp| (stamp.incarnation, stamp.spell);
        let follower = self.followers.get(from).filter(|it| spell(it.stamp) == spell(stamp));
        let mut repairs = Vec::new();
        if follower.is_none_or(|follower| follower.stamp.version < stamp.version) {
            repairs.push(Message::AskReport);
        }
        if follower.is_some_and(|follower| follower.admitted) {
            let first = self.next_batch - self.batches.len() as u64;
            match beacon.next_batch.filter(|&next| next >= first) {
                None => repairs.push(self.snapshot(stamp, replica)),
                Some(next) => {
                    let missed = (first..).zip(&self.batches).filter(|(index, _)| *index >= next);
                    repairs.extend(missed.map(|(index, changes)| self.batch(index, changes)));
                }
            }
        }
        repairs
    }

    pub fn reconcile(&mut self, world: &World, ledger: &mut Ledger, rng: &mut StdRng) -> Decisions {
        self.followers.retain(|node, _| world.members.contains(node));
        self.arrivals.retain(|node, _| world.members.contains(node));
        for node in &world.members {
            self.arrivals.entry(node.clone()).or_insert(world.now);
        }
        let (changes, messages) = (Vec::new(), Vec::new());
        let mut round = Round { master: self, world, ledger, rng, changes, messages };
        round.follow_stored_intents();
        let admitted = round.admit();
        round.mirror_nodes();
        round.mirror_runners();
        round.tend_instances();
        round.answer_commands();
        round.mirror_tasks();
        round.mirror_stored();
        let Round { changes, messages: answers, .. } = round;

        let batch = (!changes.is_empty()).then(|| self.append(changes.into()));
        let snapshot = |(node, stamp)| (node, self.snapshot(stamp, &ledger.replica));
        Decisions { batch, messages: admitted.into_iter().map(snapshot).chain(answers).collect() }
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
        Message::Batch { reign: self.reign, index, changes: changes.clone() }
    }

    fn snapshot(&self, Stamp { reign, spell, .. }: Stamp, replica: &Replica) -> Message {
        let replica = Box::new(replica.clone());
        Message::Snapshot { reign, spell, next_batch: self.next_batch, replica }
    }
}

impl Round<'_> {
    fn state(&self) -> &State {
        &self.ledger.replica.state
    }

    fn change(&mut self, change: Change) {
        self.ledger.apply(&change);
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
        let topology = &self.state().topology;
        self.master.arrivals.iter().all(|(node, &arrived)| {
            let is_known = |follower: &Follower| {
                follower.admitted
                    && (follower.report.facts.is_empty()
                        || self.world.telemetry.contains_key(node) && is_linked(topology, node))
            };
            self.world.now > arrived + JOIN_WAIT
                || self.master.followers.get(node).is_some_and(is_known)
        })
    }
}

/// Whether the node has an edge to and from every other.
pub(crate) fn is_linked(topology: &Topology, node: &NodeId) -> bool {
    let reaches = |source, sink| source == sink || !topology.edges(source, sink).is_empty();
    topology.contains(node)
        && topology.nodes.iter().all(|it| reaches(node, it) && reaches(it, node))
}
