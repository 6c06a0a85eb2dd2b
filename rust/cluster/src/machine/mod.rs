//! One node's part in the cluster: inputs and time in, actions out.

mod exchange;
mod pace;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;

use exo_types::{
    CommandId, Download, Event, KeepAlive, LinkPath, ModelId, NodeId, NodeInfo, NodeNames,
    RunnerId, State, Timestamp,
};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::Capacity;
use crate::action::Action;
use crate::files::FileSource;
use crate::history::{History, Scene};
use crate::intent::StoredState;
use crate::master::{ClusterView, Master, is_linked};
use crate::membership::{Departure, Membership};
use crate::protocol::{Command, Introduction, Message, Outcome, Report, ReportId, Term};
use crate::replica::{Replica, ReplicaLog};
use crate::roster::{Movement, Roster};
use crate::telemetry::Telemetry;
use crate::timing::{ARRIVAL_TIME, PAUSE_THRESHOLD, SILENCE_LIMIT, Time};
use crate::worker::{RunnerEvent, Worker};

pub struct Config {
    pub id: NodeId,
    pub introduction: Introduction,
    pub force_master: bool,
    pub file_source: FileSource,
    /// The node is up only to answer one question. Its files and memory count in estimates, but no
    /// rank is placed on it: a load would be wasted, and a handover would interrupt what serves.
    pub is_visitor: bool,
    /// For the instances loaded on demand whose rank 0 is here, unless their intents say.
    pub idle_unload: Option<KeepAlive>,
    /// The wall clock at time zero. It is only shown, and decides nothing.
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
    Stored(StoredState),
    /// Replaces all of this node's facts. A node that gives none is not a worker.
    Facts(Vec<NodeInfo>),
    Edges(BTreeSet<(NodeId, SocketAddr)>),
    /// Those of the state's failed links from this node that work again, by sink.
    RestoredLinks(BTreeSet<(NodeId, LinkPath)>),
    Downloads(Vec<Arc<Download>>),
    /// A pull has replaced some of the model's files on this node, which `Downloads` may not show.
    FilesArrived(ModelId),
    Runner(RunnerId, RunnerEvent),
    /// Ends in exactly one `Action::Answer`.
    Command(Command),
    /// Asks the master, once, to undo a command that this node could not store.
    Withdraw(CommandId),
}

/// This node's place in its master's log. A master follows itself.
struct Following {
    report_id: ReportId,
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
    pace: pace::BeaconPace,
    membership: Membership,
    roster: Roster,
    history: History,
    is_leaving: bool,
    /// Nodes known to have ended, for as long as an instance names them.
    closed: BTreeSet<NodeId>,
    master: NodeId,
    /// Set while this node is master.
    leading: Option<Master>,
    /// Unset while the master has not begun its term.
    following: Option<Following>,
    log: ReplicaLog,
    stored: StoredState,
    /// Each node's last reading, and when it arrived.
    telemetry: BTreeMap<NodeId, (Time, Telemetry)>,
    worker: Worker,
    report: Report,
    commands: BTreeMap<CommandId, OpenCommand>,
    /// Messages from this node to itself.
    loopback: VecDeque<Message>,
    /// Something happened that the worker or the master may have to act on.
    needs_reconcile: bool,
    actions: Vec<Action>,
}

impl Machine {
    pub fn new(config: Config) -> Self {
        let Config {
            id,
            introduction,
            force_master,
            file_source,
            is_visitor,
            idle_unload,
            started_at,
            seed,
        } = config;
        let mut rng = StdRng::seed_from_u64(seed);
        Self {
            started_at,
            incarnation: rng.r#gen(),
            rng,
            now: Time::ZERO,
            last_tick: Time::ZERO,
            sequence: 0,
            pace: pace::BeaconPace::default(),
            membership: Membership::new(id.clone(), force_master),
            roster: Roster::new(id.clone(), introduction),
            history: History::new(id.clone()),
            is_leaving: false,
            closed: BTreeSet::new(),
            master: id.clone(),
            leading: None,
            following: None,
            log: ReplicaLog::default(),
            stored: StoredState::default(),
            telemetry: BTreeMap::new(),
            worker: Worker::new(id.clone(), file_source, idle_unload, started_at),
            report: Report { is_visitor, ..Report::default() },
            commands: BTreeMap::new(),
            loopback: VecDeque::new(),
            needs_reconcile: true,
            actions: Vec::new(),
            id,
        }
    }

    /// The actions are to be carried out in order.
    pub fn handle(&mut self, now: Time, input: Input) -> Vec<Action> {
        // Some hypervisors let the monotonic clock step back.
        let now = now.max(self.now);
        self.now = now;
        // Checked on every input, since what queued up during a pause may come before the tick.
        let was_paused = now > self.last_tick + PAUSE_THRESHOLD;
        if was_paused {
            self.membership.on_resume(now);
            self.worker.on_resume(now);
        }
        if was_paused || matches!(input, Input::Tick) {
            self.on_tick();
        }
        self.on_input(input);
        self.run_election();
        let movements = self.roster.update(now, &self.membership, &self.log);
        self.reconcile();
        self.close_commands();
        self.update_history(movements);
        std::mem::take(&mut self.actions)
    }

    pub fn master(&self) -> &NodeId {
        &self.master
    }

    /// The nodes of this cluster, workers or not, in order of id.
    pub fn members(&self) -> BTreeSet<NodeId> {
        self.membership.members(self.now).cloned().collect()
    }

    /// Those of the members that run models.
    pub fn workers(&self) -> BTreeSet<NodeId> {
        let mut members = self.members();
        members.retain(|node| {
            let introduction = match self.membership.beacon(node) {
                Some(beacon) => beacon.introduction.as_ref(),
                None => Some(&self.roster.own),
            };
            let is_in_topology = || self.log.replica.state.topology.contains(node);
            introduction.map_or_else(is_in_topology, |it| it.is_worker)
        });
        members
    }

    /// Of the members, and of the nodes that have left lately.
    pub fn names(&self) -> &NodeNames {
        &self.roster.names
    }

    pub fn history(&self) -> &History {
        &self.history
    }

    /// Whether the replica comes from the current master. Until then it is the last one known.
    pub fn is_synced(&self) -> bool {
        self.following.as_ref().is_some_and(|following| following.next_batch.is_some())
    }

    /// Whether the state is current and shows the memory and links of every node just met.
    pub fn is_informed(&self) -> bool {
        let topology = &self.log.replica.state.topology;
        let is_known = |node| self.telemetry.contains_key(node) && is_linked(topology, node);
        self.is_synced() && self.membership.new_peers(self.now).all(is_known)
    }

    /// Whether a node joined so lately that a waiting instance may be about to be placed on it.
    pub fn has_newcomer(&self) -> bool {
        self.membership.last_arrival().is_some_and(|at| self.now <= at + ARRIVAL_TIME)
    }

    pub fn replica(&self) -> &Replica {
        &self.log.replica
    }

    pub fn stored(&self) -> &StoredState {
        &self.stored
    }

    /// Grows whenever the replica changes.
    pub fn version(&self) -> u64 {
        self.log.version
    }

    /// The latest events, oldest first.
    pub fn events(&self) -> impl DoubleEndedIterator<Item = &Event> {
        self.log.tail.iter()
    }

    /// The replica's state with telemetry laid over it.
    pub fn observed_state(&self) -> State {
        let mut state = self.log.replica.state.clone();
        for node in &self.log.replica.state.topology.nodes {
            if let Some((_, telemetry)) = self.telemetry.get(node) {
                telemetry.lay_over(node, &mut state);
            }
            let last_heard =
                if *node == self.id { Some(self.now) } else { self.membership.last_heard(node) };
            if let Some(last_heard) = last_heard {
                state.last_seen.insert(node.clone(), self.wall_clock(last_heard));
            }
        }
        state
    }

    /// What placement works from, for previews that must agree with the master.
    pub fn capacity(&self) -> Capacity {
        let members = self.members();
        let telemetry = self.telemetry.iter().filter(|(node, _)| members.contains(*node));
        Capacity::new(&self.log.replica, telemetry.map(|(node, (_, it))| (node, it)))
            .with_names(self.names())
    }

    /// The bytes that this node's runners can have together: what is available, plus what they hold.
    pub fn room(&self) -> Option<u64> {
        self.telemetry.get(&self.id).map(|(_, telemetry)| telemetry.room())
    }

    /// False for a runner of this node that has been idle for too long, or has been stopped. Asked
    /// after a request's `TaskStarted`, the answer holds until that request ends.
    pub fn admits_requests(&self, runner: &RunnerId) -> bool {
        self.worker.admits_requests(runner)
    }

    fn wall_clock(&self, time: Time) -> Timestamp {
        self.started_at.after(time)
    }

    fn update_history(&mut self, movements: Vec<Movement>) {
        let scene = Scene {
            now: self.now,
            wall_clock: self.wall_clock(self.now),
            names: &self.roster.names,
            movements,
            master: &self.master,
            term: self.term().filter(|_| self.is_synced()),
            log: &self.log,
        };
        self.history.observe(&scene);
    }

    fn on_input(&mut self, input: Input) {
        match input {
            Input::Tick => {}
            // A node with a copy of this node's id.
            Input::Message { from, .. } if from == self.id => {}
            Input::Message { from, message } => self.on_message(from, message),
            Input::PeerUp(node) => self.send_beacon(node),
            Input::PeerDown(node, departure) => {
                self.membership.remove(&node);
                if departure == Departure::Closed {
                    self.roster.on_closed(&node);
                    self.closed.insert(node);
                }
                self.needs_reconcile = true;
            }
            Input::Telemetry(node, telemetry) => {
                if let Some(disk) = telemetry.disk.filter(|_| node == self.id) {
                    self.worker.on_free_disk(disk.available.in_bytes, &self.report.downloads);
                }
                let previous = self.telemetry.insert(node, (self.now, *telemetry));
                // Placement waits for a node's first reading. Later ones can wait for the tick.
                if previous.is_none() {
                    self.needs_reconcile = true;
                }
            }
            Input::Stored(stored) => {
                self.stored = stored;
                self.needs_reconcile = true;
            }
            Input::Facts(facts) => self.update_report(|report| &mut report.facts, facts),
            Input::Edges(edges) => self.update_report(|report| &mut report.edges, edges),
            Input::RestoredLinks(all) => self.update_report(|it| &mut it.restored_links, all),
            Input::Downloads(all) => {
                self.worker.on_downloads(&self.report.downloads, &all, &mut self.actions);
                self.update_report(|report| &mut report.downloads, all);
            }
            Input::FilesArrived(model) => self.worker.on_files_arrived(&model),
            Input::Runner(id, event) => {
                if matches!(event, RunnerEvent::Prepared | RunnerEvent::Exited) {
                    self.needs_reconcile = true;
                }
                self.worker.on_event(self.now, &id, event, &mut self.actions);
            }
            Input::Command(command) => self.open_command(command),
            Input::Withdraw(command_id) => self.send_to_master(Message::Withdraw(command_id)),
        }
    }

    fn on_tick(&mut self) {
        let now = self.now;
        self.last_tick = now;
        self.membership.remove_silent(now);
        self.roster.forget_old(now);
        self.telemetry.retain(|node, (received_at, _)| {
            *node == self.id
                || self.membership.beacon(node).is_some()
                || now <= *received_at + SILENCE_LIMIT
        });
        let instances = &self.log.replica.state.instances;
        self.closed.retain(|node| instances.values().any(|it| it.rank_on(node).is_some()));
        self.worker.stop_hung(now, &mut self.actions);
        self.worker.expire_idle(now);
        self.worker.expire_setbacks(now, &self.log.replica);
        if !self.worker.is_reported_in(&self.report) {
            self.publish_report();
        }
        self.broadcast_beacon_if_due();
        self.resend_commands();
        self.needs_reconcile = true;
    }

    /// Takes up or gives up the master's role, and starts a follower epoch if the term changed.
    fn run_election(&mut self) {
        let master = self.membership.elect(self.now);
        let term = if master == self.id {
            let leading = self.leading.get_or_insert_with(|| Master::new(self.rng.r#gen()));
            Some(leading.term)
        } else {
            self.leading = None;
            self.term_led_by(&master)
        };
        if master == self.master && term == self.term() {
            return;
        }
        self.master = master;
        self.sequence += 1;
        self.following = term.map(|term| Following {
            report_id: ReportId {
                incarnation: self.incarnation,
                term,
                follower_epoch: self.sequence,
                version: self.sequence,
            },
            next_batch: None,
            reported_gap: None,
        });
        self.broadcast_beacon();
        self.publish_report();
        self.resend_commands();
    }

    /// The term that this node follows.
    fn term(&self) -> Option<Term> {
        self.following.as_ref().map(|following| following.report_id.term)
    }

    /// Unset until the peer's beacon shows that it regards itself as master.
    fn term_led_by(&self, peer: &NodeId) -> Option<Term> {
        let beacon = self.membership.beacon(peer)?;
        if beacon.master != *peer {
            return None;
        }
        beacon.report_id.map(|report_id| report_id.term)
    }

    /// Runs the master and the worker in turn, until neither gives the other anything to act on.
    fn reconcile(&mut self) {
        loop {
            while let Some(message) = self.loopback.pop_front() {
                self.on_message(self.id.clone(), message);
            }
            if !self.needs_reconcile && !self.worker.has_urgent_change {
                return;
            }
            self.needs_reconcile = false;
            self.run_master();
            if self.is_synced() {
                self.worker.reconcile(self.now, &self.log.replica, &mut self.actions);
            }
            if self.worker.has_urgent_change {
                self.publish_report();
            }
        }
    }

    fn run_master(&mut self) {
        let wall_clock = self.wall_clock(self.now);
        let Some(master) = &mut self.leading else { return };
        assert_eq!(self.master, self.id, "only the elected node orders changes");
        let view = ClusterView {
            now: self.now,
            wall_clock,
            members: self.membership.members(self.now).cloned().collect(),
            closed: &self.closed,
            names: &self.roster.names,
            stored: &self.stored,
            telemetry: &self.telemetry,
        };
        let decisions = master.reconcile(&view, &mut self.log, &mut self.rng);
        if let Some(batch) = decisions.batch {
            self.actions.push(Action::Broadcast(batch));
        }
        for (to, message) in decisions.messages {
            match message {
                // The master's own replica is the original, so there is nothing to install.
                Message::Snapshot { next_batch, .. } if to == self.id => {
                    let following = self.following.as_mut().expect("a master follows itself");
                    following.next_batch = Some(next_batch);
                }
                message => self.send(to, message),
            }
        }
        if !self.loopback.is_empty() {
            self.needs_reconcile = true;
        }
    }
}
