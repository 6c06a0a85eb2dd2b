//! A cluster in one thread. Everything that happens follows from the seed.

mod checks;
mod files;
mod links;
mod runners;
mod trace;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use exo_cluster::timing::{TICK, Time};
use exo_cluster::{
    Action, Command, Config, Departure, Input, Intent, Introduction, Machine, Message, Outcome,
    StoredState, Telemetry,
};
use exo_types::{
    Backend, CommandId, InstanceId, KeepAlive, MemoryUsage, ModelCard, NodeCompute, NodeId,
    NodeInfo, RunnerId, State, Timestamp,
};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

pub use files::Files;
pub use runners::{BROKEN, FLAKY};

pub const GIB: u64 = 1 << 30;
const DAY_MICROS: f64 = 86_400e6;
/// A host has no figure for its speed until this long after its start.
const MEASURING_TIME: Duration = Duration::from_millis(1500);

pub fn seconds(count: f64) -> Duration {
    Duration::from_secs_f64(count)
}

#[derive(Clone, Copy, Default)]
pub struct Faults {
    pub loss: f64,
    pub duplication: f64,
    /// Each message takes a random part of this, so they overtake each other.
    pub delay: Duration,
    /// Wall clocks differ by up to a day, and the others run up to a tenth fast or slow.
    pub skew: bool,
}

enum SimEvent {
    Input(Input),
    Tick,
    /// Each second: telemetry, link probes, storage and runners.
    Periodic,
    Runner(RunnerId),
}

pub struct Host {
    pub id: NodeId,
    pub name: String,
    pub memory: u64,
    pub force_master: bool,
    pub idle_unload: Option<KeepAlive>,
    /// How many days its wall clock is ahead.
    pub clock_error: f64,
    /// Bytes a second, as it measures them.
    pub speed: u64,
    /// A firewall lets nodes talk to it, but not other ranks.
    pub blocks_ranks: bool,
    pub library: files::Library,
    disk: StoredState,
    process: Option<Process>,
    starts: u32,
}

struct Process {
    machine: Machine,
    started: Time,
    clock_rate: f64,
    frozen_until: Time,
    runners: BTreeMap<RunnerId, runners::Runner>,
    /// With the time at which each was given.
    commands: BTreeMap<CommandId, (Time, Arc<Intent>)>,
}

pub struct Sim {
    pub rng: StdRng,
    pub faults: Faults,
    pub hosts: Vec<Host>,
    /// Pairs of sender and receiver.
    pub cuts: BTreeSet<(usize, usize)>,
    /// Likewise, for the ranks' ports only.
    pub rank_cuts: BTreeSet<(usize, usize)>,
    pub answers: BTreeMap<CommandId, Outcome>,
    /// Every runner process ever started, by model.
    pub launches: Vec<String>,
    /// Passes each message through its JSON, which is slow.
    pub encode: bool,
    /// Prints what each master decides.
    pub trace: bool,
    now: Time,
    sequence: u64,
    /// By time; for one start of one host.
    queue: BTreeMap<(Time, u64), (usize, u32, SimEvent)>,
}

impl Sim {
    /// Hosts with these amounts of memory, none of them started.
    pub fn new(seed: u64, gibibytes: &[u64]) -> Self {
        let mut rng = StdRng::seed_from_u64(seed);
        let host = |(index, gibibytes): (usize, &u64)| Host {
            id: format!("{:x}", rng.r#gen::<u64>()).into(),
            name: format!("host{index}"),
            memory: gibibytes * GIB,
            force_master: false,
            idle_unload: None,
            clock_error: 0.0,
            speed: 5 * GIB,
            blocks_ranks: false,
            library: files::Library::default(),
            disk: StoredState::default(),
            process: None,
            starts: 0,
        };
        Self {
            hosts: gibibytes.iter().enumerate().map(host).collect(),
            rng,
            faults: Faults { delay: seconds(0.002), ..Faults::default() },
            cuts: BTreeSet::new(),
            rank_cuts: BTreeSet::new(),
            answers: BTreeMap::new(),
            launches: Vec::new(),
            encode: false,
            trace: false,
            now: Time::ZERO,
            sequence: 0,
            queue: BTreeMap::new(),
        }
    }

    /// A settled cluster in which host 0 is the most senior.
    pub fn formed(gibibytes: &[u64]) -> Self {
        Self::formed_with(gibibytes, |_| {})
    }

    /// The same, of hosts that `equip` has changed before they start.
    pub fn formed_with(gibibytes: &[u64], equip: impl FnOnce(&mut [Host])) -> Self {
        let mut sim = Self { encode: true, ..Self::new(1, gibibytes) };
        equip(&mut sim.hosts);
        for host in 0..gibibytes.len() {
            sim.start(host);
            sim.run(0.01);
        }
        sim.run(4.0);
        sim
    }

    pub fn start(&mut self, host: usize) {
        if self.is_up(host) {
            return;
        }
        let skew = if self.faults.skew { self.rng.gen_range(-1.0..1.0) } else { 0.0 };
        let Host {
            id,
            name,
            force_master,
            idle_unload,
            clock_error,
            library,
            disk,
            process,
            starts,
            ..
        } = &mut self.hosts[host];
        let micros = (10.0 + *clock_error + skew) * DAY_MICROS + self.now.as_micros() as f64;
        let machine = Machine::new(Config {
            id: id.clone(),
            introduction: Introduction { name: name.clone(), is_worker: true },
            force_master: *force_master,
            file_source: library.source,
            is_visitor: false,
            idle_unload: *idle_unload,
            started_at: Timestamp::from_unix_micros(micros as i64),
            seed: self.rng.r#gen(),
        });
        *starts += 1;
        *process = Some(Process {
            machine,
            started: self.now,
            clock_rate: 1.0 + skew / 10.0,
            frozen_until: Time::ZERO,
            runners: BTreeMap::new(),
            commands: BTreeMap::new(),
        });
        let (id, stored) = (id.clone(), disk.clone());
        let facts = vec![
            NodeInfo::NodeBackends { backends: vec![Backend::MlxCpu] },
            NodeInfo::MiscData { friendly_name: name.clone() },
            links::interfaces(host),
        ];
        self.input(host, Input::Facts(facts));
        self.report_downloads(host);
        self.input(host, Input::Stored(stored));
        self.schedule(host, TICK, SimEvent::Tick);
        self.run_periodic(host);
        for peer in self.peers_hearing(host) {
            self.schedule(peer, seconds(0.05), SimEvent::Input(Input::PeerUp(id.clone())));
        }
    }

    pub fn shut_down(&mut self, host: usize) {
        let farewell = self.process(host).machine.farewell();
        for peer in self.peers_hearing(host) {
            self.transmit(host, peer, &farewell);
        }
        self.kill(host);
    }

    pub fn kill(&mut self, host: usize) {
        if self.hosts[host].process.take().is_some() {
            for peer in self.peers_hearing(host) {
                let down = Input::PeerDown(self.hosts[host].id.clone(), Departure::Closed);
                self.schedule(peer, self.faults.delay, SimEvent::Input(down));
            }
        }
    }

    /// What is sent to the host meanwhile waits for it.
    pub fn freeze(&mut self, host: usize, duration: f64) {
        if let Some(process) = &mut self.hosts[host].process {
            process.frozen_until = process.frozen_until.max(self.now + seconds(duration));
        }
    }

    /// Cuts these hosts off from the others, both ways.
    pub fn split(&mut self, side: &[usize]) {
        for other in (0..self.hosts.len()).filter(|other| !side.contains(other)) {
            self.cuts.extend(side.iter().flat_map(|&host| [(host, other), (other, host)]));
        }
    }

    pub fn is_up(&self, host: usize) -> bool {
        self.hosts[host].process.is_some()
    }

    pub fn is_awake(&self, host: usize) -> bool {
        self.hosts[host].process.as_ref().is_some_and(|it| it.frozen_until <= self.now)
    }

    pub fn machine(&self, host: usize) -> &Machine {
        &self.hosts[host].process.as_ref().expect("the host is down").machine
    }

    pub fn state(&self, host: usize) -> &State {
        &self.machine(host).replica().state
    }

    pub fn intent(&mut self, model: &str, gibibytes: u64, min_nodes: usize) -> Intent {
        Intent {
            command_id: CommandId::from_random(self.rng.r#gen()),
            instance_id: InstanceId::from_random(self.rng.r#gen()),
            card: Arc::new(ModelCard::new(model.parse().unwrap(), gibibytes * GIB, 16, 64)),
            sharding: Default::default(),
            instance_meta: Default::default(),
            min_nodes,
            nodes: Vec::new(),
            on_demand: false,
            keep_alive: None,
        }
    }

    /// As the driver does, stores the intent once the master has agreed.
    pub fn command(&mut self, host: usize, intent: &Intent) {
        let (now, intent) = (self.now, Arc::new(intent.clone()));
        self.process(host).commands.insert(intent.command_id.clone(), (now, intent.clone()));
        self.input(host, Input::Command(Command { intent, layout: None, replaces: None }));
    }

    pub fn delete(&mut self, host: usize, intent: &Intent) {
        self.hosts[host].disk.deleted.insert(intent.command_id.clone());
        self.input(host, Input::Stored(self.hosts[host].disk.clone()));
    }

    /// As an upgrade does.
    pub fn replace(&mut self, host: usize, old: &Intent, new: Intent) {
        self.hosts[host].disk.intents.insert(new.command_id.clone(), Arc::new(new));
        self.delete(host, old);
    }

    pub fn run(&mut self, duration: f64) {
        let end = self.now + seconds(duration);
        while let Some(entry) = self.queue.first_entry().filter(|entry| entry.key().0 <= end) {
            let ((time, _), (host, start, event)) = entry.remove_entry();
            self.now = time;
            let Host { process: Some(process), starts, .. } = &self.hosts[host] else { continue };
            match event {
                _ if *starts != start => {}
                _ if process.frozen_until > time => {
                    self.schedule(host, process.frozen_until - time, event);
                }
                SimEvent::Input(input) => self.input(host, input),
                SimEvent::Tick => {
                    self.schedule(host, TICK, SimEvent::Tick);
                    self.input(host, Input::Tick);
                    self.check_host(host);
                }
                SimEvent::Periodic => self.run_periodic(host),
                SimEvent::Runner(id) => self.advance_runner(host, &id),
            }
        }
        self.now = end;
    }

    fn process(&mut self, host: usize) -> &mut Process {
        self.hosts[host].process.as_mut().expect("the host is down")
    }

    fn index(&self, id: &NodeId) -> usize {
        self.hosts.iter().position(|host| host.id == *id).expect("no such host")
    }

    fn peers_hearing(&self, host: usize) -> Vec<usize> {
        let hears = |&peer: &usize| peer != host && !self.cuts.contains(&(host, peer));
        (0..self.hosts.len()).filter(hears).filter(|&peer| self.is_up(peer)).collect()
    }

    fn schedule(&mut self, host: usize, after: Duration, event: SimEvent) {
        self.sequence += 1;
        let entry = (host, self.hosts[host].starts, event);
        self.queue.insert((self.now + after, self.sequence), entry);
    }

    fn run_periodic(&mut self, host: usize) {
        self.schedule(host, seconds(1.0), SimEvent::Periodic);
        let (id, total, held) =
            (self.hosts[host].id.clone(), self.hosts[host].memory, self.held(host));
        let (ram_total, ram_available) = (total.into(), total.saturating_sub(held).into());
        let memory = MemoryUsage { ram_total, ram_available, ..MemoryUsage::default() };
        let is_measured = self.process(host).started + MEASURING_TIME <= self.now;
        let bytes_per_second = is_measured.then_some(self.hosts[host].speed);
        let telemetry = Box::new(Telemetry {
            memory,
            held: held.into(),
            disk: Some(self.hosts[host].library.disk()),
            compute: NodeCompute { bytes_per_second, ..NodeCompute::default() },
            ..Telemetry::default()
        });
        self.input(host, Input::Telemetry(id.clone(), telemetry.clone()));

        let mut edges = BTreeSet::new();
        for peer in self.peers_hearing(host) {
            let input = Input::Telemetry(id.clone(), telemetry.clone());
            self.schedule(peer, self.faults.delay, SimEvent::Input(input));
            if self.is_awake(peer) && !self.cuts.contains(&(peer, host)) {
                let address = SocketAddr::from(([10, 0, 0, peer as u8 + 1], 52414));
                edges.insert((self.hosts[peer].id.clone(), address));
                self.replicate(host, peer);
            }
        }
        self.input(host, Input::Edges(edges));
        self.recheck_links(host);
    }

    fn replicate(&mut self, from: usize, to: usize) {
        if self.hosts[from].disk == self.hosts[to].disk {
            return;
        }
        let (source, disk) = (self.hosts[from].disk.clone(), &mut self.hosts[to].disk);
        let size = |disk: &StoredState| disk.intents.len() + disk.deleted.len();
        let before = size(disk);
        disk.intents.extend(source.intents);
        disk.deleted.extend(source.deleted);
        if size(disk) > before {
            let stored = disk.clone();
            self.input(to, Input::Stored(stored));
        }
    }

    fn input(&mut self, host: usize, input: Input) {
        let now = self.now;
        let process = self.process(host);
        let local = (now - process.started).mul_f64(process.clock_rate);
        let actions = process.machine.handle(local, input);
        if self.trace {
            self.print_actions(host, &actions);
        }
        for action in actions {
            match action {
                Action::Send(to, message) => self.transmit(host, self.index(&to), &message),
                Action::Broadcast(message) => {
                    for peer in self.peers_hearing(host) {
                        self.transmit(host, peer, &message);
                    }
                }
                Action::Prepare { runner, instance } => self.prepare(host, runner, instance),
                Action::Launch(runner) => self.launch(host, &runner),
                Action::Stop(runner) => self.stop(host, &runner),
                Action::Answer(id, outcome) => self.answer(host, id, outcome),
            }
        }
    }

    fn answer(&mut self, host: usize, id: CommandId, outcome: Outcome) {
        let (_, intent) = self.process(host).commands.remove(&id).expect("a second answer");
        if outcome.is_ok() && !intent.on_demand {
            self.hosts[host].disk.intents.insert(id.clone(), intent);
        }
        self.answers.insert(id, outcome);
        self.input(host, Input::Stored(self.hosts[host].disk.clone()));
    }

    fn transmit(&mut self, from: usize, to: usize, message: &Message) {
        if self.cuts.contains(&(from, to)) || self.rng.gen_bool(self.faults.loss) {
            return;
        }
        for _ in 0..=u8::from(self.rng.gen_bool(self.faults.duplication)) {
            let message = match self.encode {
                true => serde_json::from_slice(&serde_json::to_vec(message).unwrap()).unwrap(),
                false => message.clone(),
            };
            let input = Input::Message { from: self.hosts[from].id.clone(), message };
            let delay = self.faults.delay.mul_f64(self.rng.r#gen());
            self.schedule(to, delay, SimEvent::Input(input));
        }
    }
}
