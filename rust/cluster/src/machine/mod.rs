//! One node's part in the cluster: inputs and time in, actions out.

mod exchange;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;

use exo_types::{
    CommandId, Download, Event, Instance, NodeId, NodeInfo, RunnerId, State, Timestamp,
};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::intent::Stored;
use crate::master::{Master, World, is_linked};
use crate::membership::{Departure, Membership};
use crate::protocol::{Command, Message, Outcome, Reign, Report, Seniority, Stamp};
use crate::replica::{Ledger, Replica};
use crate::telemetry::Telemetry;
use crate::timing::{OWN_PAUSE, SILENCE_LIMIT, Time};
use crate::worker::{RunnerEvent, Worker};

pub struct Config {
    pub id: NodeId,
    pub force_master: bool,
    /// The wall clock at time zero.
    pub started_at: Timestamp,
    /// Must differ between starts of a node.
    pub seed: u64,
}

#[derive(Debug)]
pub enum Input {
    /// Due every [`crate::timing::TICK`]. Only deadlines and repairs wait for it.
    Tick,
    Message {
        from: NodeId,
        message: Message,
    },
    PeerUp(NodeId),
    PeerDown(NodeId, Departure),
    /// Any node's, this one's included.
    Telemetry(NodeId, Box<Telemetry>),
    Stored(Stored),
    /// Replaces all of this node's facts. A node that gives none is not a worker.
    Facts(Vec<NodeInfo>),
    Edges(BTreeSet<(NodeId, SocketAddr)>),
    Downloads(Vec<Arc<Download>>),
    Runner(RunnerId, RunnerEvent),
    /// Ends in exactly one `Action::Answer`.
    Command(Command),
    /// Asks the master, once, to undo a command that this node could not store.
    Withdraw(CommandId),
}

#[derive(Debug)]
pub enum Action {
    Send(NodeId, Message),
    /// To every other node.
    Broadcast(Message),
    /// Fetch this rank's files. Its `RunnerEvent`s follow.
    Prepare {
        runner: RunnerId,
        instance: Arc<Instance>,
    },
    Launch(RunnerId),
    /// End the fetch or the process, by force if need be.
    Stop(RunnerId),
    /// A success is given only once this node's replica shows the instance.
    Answer(CommandId, Outcome),
}

/// This node's place in its master's log. A master follows itself.
struct Following {
    stamp: Stamp,
    /// Unset until the snapshot has come.
    next_batch: Option<u64>,
    /// The gap that the master was last told of, so that a run of batches asks only once.
    reported_gap: Option<u64>,
}

struct OpenCommand {
    command: Command,
    since: Time,
    outcome: Option<Outcome>,
}

pub struct Machine {
    id: NodeId,
    started_at: Timestamp,
    incarnation: u64,
    rng: StdRng,
    now: Time,
    last_tick: Time,
    /// Numbers both beacons and reports.
    sequence: u64,
    membership: Membership,
    /// Nodes known to have ended, for as long as an instance names them.
    closed: BTreeSet<NodeId>,
    master: NodeId,
    leading: Option<Master>,
    following: Option<Following>,
    ledger: Ledger,
    stored: Stored,
    telemetry: BTreeMap<NodeId, (Time, Telemetry)>,
    worker: Worker,
    report: Report,
    commands: BTreeMap<CommandId, OpenCommand>,
    /// Messages from this node to itself.
    loopback: VecDeque<Message>,
    /// Something happened that the worker or the master may have to act on.
    unsettled: bool,
    actions: Vec<Action>,
}

impl Machine {
    pub fn new(config: Config) -> Self {
        let Config { id, force_master, started_at, seed } = config;
        let since_ms = u64::try_from(started_at.unix_micros() / 1000).unwrap_or(0);
        let mut rng = StdRng::seed_from_u64(seed);
        Self {
            started_at,
            incarnation: rng.r#gen(),
            rng,
            now: Time::ZERO,
            last_tick: Time::ZERO,
            sequence: 0,
            membership: Membership::new(id.clone(), Seniority { forced: force_master, since_ms }),
            closed: BTreeSet::new(),
            master: id.clone(),
            leading: None,
            following: None,
            ledger: Ledger::default(),
            stored: Stored::default(),
            telemetry: BTreeMap::new(),
            worker: Worker::new(id.clone()),
            report: Report::default(),
            commands: BTreeMap::new(),
            loopback: VecDeque::new(),
            unsettled: true,
            actions: Vec::new(),
            id,
        }
    }

    /// `now` must never go back. The actions are to be carried out in order.
    pub fn handle(&mut self, now: Time, input: Input) -> Vec<Action> {
        self.now = now;
        // Checked on every input, since what queued up during a pause may come before the tick.
        let was_paused = now > self.last_tick + OWN_PAUSE;
        if was_paused {
            self.membership.wake(now);
        }
        if was_paused || matches!(input, Input::Tick) {
            self.tick(was_paused);
        }
        self.take(input);
        self.settle();
        std::mem::take(&mut self.actions)
    }

    pub fn master(&self) -> &NodeId {
        &self.master
    }

    /// The nodes of this cluster, workers or not, in order of id.
    pub fn members(&self) -> BTreeSet<NodeId> {
        self.membership.members(self.now).cloned().collect()
    }

    /// Whether the replica comes from the current master. Until then it is the last one known.
    pub fn is_synced(&self) -> bool {
        self.following.as_ref().is_some_and(|following| following.next_batch.is_some())
    }

    /// Whether the state is current and shows the memory and links of every node just met.
    pub fn is_informed(&self) -> bool {
        let topology = &self.ledger.replica.state.topology;
        let is_known = |node| self.telemetry.contains_key(node) && is_linked(topology, node);
        self.is_synced() && self.membership.newcomers(self.now).all(is_known)
    }

    pub fn replica(&self) -> &Replica {
        &self.ledger.replica
    }

    pub fn stored(&self) -> &Stored {
        &self.stored
    }

    /// Grows whenever the replica changes.
    pub fn version(&self) -> u64 {
        self.ledger.version
    }

    /// The latest events, oldest first.
    pub fn events(&self) -> impl DoubleEndedIterator<Item = &Event> {
        self.ledger.tail.iter()
    }

    /// The replica's state with telemetry laid over it.
    pub fn observed_state(&self) -> State {
        let mut state = self.ledger.replica.state.clone();
        for node in &self.ledger.replica.state.topology.nodes {
            if let Some((_, telemetry)) = self.telemetry.get(node) {
                telemetry.lay_over(node, &mut state);
            }
            let heard = self.membership.last_heard(node).or((*node == self.id).then_some(self.now));
            state.last_seen.extend(heard.map(|heard| (node.clone(), self.wall_clock(heard))));
        }
        state
    }

    /// What placement works from, for previews that must agree with the master.
    pub fn capacity(&self) -> crate::Capacity {
        let members = self.members();
        let telemetry = self.telemetry.iter().filter(|(node, _)| members.contains(*node));
        crate::Capacity::new(&self.ledger.replica, telemetry.map(|(node, (_, it))| (node, it)))
    }

    fn wall_clock(&self, time: Time) -> Timestamp {
        let micros = i64::try_from(time.as_micros()).unwrap_or(i64::MAX);
        Timestamp::from_unix_micros(self.started_at.unix_micros().saturating_add(micros))
    }

    fn take(&mut self, input: Input) {
        match input {
            Input::Tick => {}
            Input::Message { from, message } if from != self.id => self.receive(from, message),
            Input::Message { .. } => {}
            Input::PeerUp(node) => self.send_beacon(Some(node)),
            Input::PeerDown(node, departure) => {
                self.membership.forget(&node);
                if departure == Departure::Closed {
                    self.closed.insert(node);
                }
                self.unsettled = true;
            }
            Input::Telemetry(node, telemetry) => {
                self.unsettled |= self.telemetry.insert(node, (self.now, *telemetry)).is_none();
            }
            Input::Stored(stored) => (self.stored, self.unsettled) = (stored, true),
            Input::Facts(facts) => self.amend_report(|report| &mut report.facts, facts),
            Input::Edges(edges) => self.amend_report(|report| &mut report.edges, edges),
            Input::Downloads(all) => self.amend_report(|report| &mut report.downloads, all),
            Input::Runner(id, event) => {
                self.unsettled |= matches!(event, RunnerEvent::Prepared | RunnerEvent::Exited);
                self.worker.observe(self.now, &id, event, &mut self.actions);
            }
            Input::Command(command) => self.open_command(command),
            Input::Withdraw(serial) => self.send(self.master.clone(), Message::Withdraw(serial)),
        }
    }

    fn tick(&mut self, was_paused: bool) {
        let now = self.now;
        self.last_tick = now;
        self.membership.forget_silent(now);
        self.telemetry.retain(|node, (heard, _)| {
            *node == self.id
                || self.membership.beacon(node).is_some()
                || now <= *heard + SILENCE_LIMIT
        });
        let instances = &self.ledger.replica.state.instances;
        self.closed.retain(|node| instances.values().any(|it| it.rank_on(node).is_some()));
        self.worker.tick(now, was_paused, &mut self.actions);
        if self.worker.reports() != self.report.runners {
            self.publish_report();
        }
        self.send_beacon(None);
        self.resend_commands();
        self.unsettled = true;
    }

    /// Lets the election, the worker and the master answer each other until none has more to say.
    fn settle(&mut self) {
        self.follow_the_elected();
        loop {
            while let Some(message) = self.loopback.pop_front() {
                self.receive(self.id.clone(), message);
            }
            if !std::mem::take(&mut self.unsettled) && !self.worker.has_news {
                break;
            }
            self.lead();
            if self.is_synced() {
                self.worker.plan(self.now, &self.ledger.replica, &mut self.actions);
            }
            if self.worker.has_news {
                self.publish_report();
            }
        }
        self.close_commands();
    }

    fn follow_the_elected(&mut self) {
        let master = self.membership.elect(self.now);
        let reign = if master == self.id {
            Some(self.leading.get_or_insert_with(|| Master::new(self.rng.r#gen())).reign)
        } else {
            self.leading = None;
            let beacon = self.membership.beacon(&master).filter(|beacon| beacon.master == master);
            beacon.and_then(|beacon| beacon.stamp).map(|stamp| stamp.reign)
        };
        if master == self.master && reign == self.reign() {
            return;
        }
        self.master = master;
        self.sequence += 1;
        let (incarnation, spell) = (self.incarnation, self.sequence);
        self.following = reign.map(|reign| Following {
            stamp: Stamp { incarnation, reign, spell, version: spell },
            next_batch: None,
            reported_gap: None,
        });
        self.send_beacon(None);
        self.publish_report();
        self.resend_commands();
    }

    fn reign(&self) -> Option<Reign> {
        self.following.as_ref().map(|following| following.stamp.reign)
    }

    fn lead(&mut self) {
        let when = self.wall_clock(self.now);
        let Some(master) = &mut self.leading else { return };
        let world = World {
            now: self.now,
            when,
            members: self.membership.members(self.now).cloned().collect(),
            closed: &self.closed,
            stored: &self.stored,
            telemetry: &self.telemetry,
        };
        let round = master.reconcile(&world, &mut self.ledger, &mut self.rng);
        self.actions.extend(round.batch.map(Action::Broadcast));
        for (to, message) in round.messages {
            match (message, &mut self.following) {
                // The master's own ledger is the original.
                (Message::Snapshot { next_batch, .. }, Some(following)) if to == self.id => {
                    following.next_batch = Some(next_batch);
                }
                (message, _) => self.send(to, message),
            }
        }
        self.unsettled |= !self.loopback.is_empty();
    }
}
