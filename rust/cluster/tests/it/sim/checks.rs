//! What must hold at every moment, and what must hold once the faults have stopped.

use std::collections::{BTreeMap, BTreeSet};

use exo_cluster::timing::{COMMAND_DEADLINE, TICK};
use exo_cluster::{Failure, Intent, PlacementGoal, failure};
use exo_types::Instance;

use super::runners::Stage;
use super::{BROKEN, FLAKY, Files, GIB, Sim};

const REST_SECONDS: u32 = 13;
const MAX_SETTLING_SECONDS: u32 = 180;

impl Sim {
    /// Called after each tick.
    pub(super) fn check_host(&self, host: usize) {
        let process = self.hosts[host].process.as_ref().expect("the host is down");
        for (id, (since, _)) in &process.commands {
            let waited = (self.now - *since).mul_f64(process.clock_rate);
            assert!(waited <= COMMAND_DEADLINE + TICK, "command {id} hangs");
        }
        let (replica, state) = (process.machine.replica(), self.state(host));
        let instances = state.instances.keys().chain(state.waiting_instances.keys());
        let mut instances: Vec<_> = instances.collect();
        instances.sort();
        assert!(instances.into_iter().eq(replica.intents.keys()), "instances and intents differ");
        let runners: BTreeSet<_> = state.instances.values().flat_map(|it| it.runners()).collect();
        assert!(state.runners.keys().all(|id| runners.contains(id)), "a runner has leaked");
        let is_owned = |id| state.instances.contains_key(id);
        let has_intent = |id| replica.intents.contains_key(id);
        assert!(replica.handovers.keys().all(has_intent), "a handover has leaked");
        assert!(replica.leases.keys().all(has_intent), "a lease has leaked");
        assert!(state.tasks.values().all(|task| is_owned(&task.instance_id)), "a task has leaked");
    }

    /// Called as a rank is prepared. Once it has replaced a working placement, it must not have to
    /// download anything.
    pub(super) fn check_successor_has_files(&self, host: usize, instance: &Instance) {
        let handover = self.machine(host).replica().handovers.get(&instance.instance_id);
        if handover.is_some_and(|handover| handover.predecessor().is_some()) {
            let has_files = self.hosts[host].library.is_complete(instance.model_id());
            assert!(has_files, "a working placement was stopped before host {host} had the files");
        }
    }

    /// Every live host agrees on one master and one state, that state is what really runs and
    /// what users asked for, and it stays as it is.
    pub fn check_converged(&mut self) {
        self.check_agreement();
        let before = self.activity();
        self.run(5.0);
        assert_eq!(self.activity(), before, "it never rests");
    }

    /// Runs until nothing has changed for longer than any backoff or grace period.
    pub fn run_until_at_rest(&mut self) {
        let mut quiet_seconds = 0;
        for _ in 0..MAX_SETTLING_SECONDS {
            let before = self.activity();
            // A frozen host is quiet, but its deadlines start only when it wakes.
            let is_frozen = |host| self.is_up(host) && !self.is_awake(host);
            let was_any_frozen = (0..self.hosts.len()).any(is_frozen);
            self.run(1.0);
            let is_quiet = !was_any_frozen && self.activity() == before;
            quiet_seconds = if is_quiet { quiet_seconds + 1 } else { 0 };
            if quiet_seconds == REST_SECONDS {
                return;
            }
        }
        panic!("it never rests");
    }

    /// Grows with each launch, and with each change to a host's replica.
    fn activity(&self) -> (usize, u64) {
        let processes = self.hosts.iter().filter_map(|host| host.process.as_ref());
        (self.launches.len(), processes.map(|process| process.machine.version()).sum())
    }

    pub fn check_agreement(&self) {
        let up: Vec<_> = (0..self.hosts.len()).filter(|&host| self.is_up(host)).collect();
        let ids: BTreeSet<_> = up.iter().map(|&host| self.hosts[host].id.clone()).collect();
        let master = self.index(self.machine(up[0]).master());
        for &host in &up {
            let machine = self.machine(host);
            assert_eq!(machine.master(), &self.hosts[master].id, "host {host}'s master");
            assert!(machine.is_synced() && machine.is_informed(), "host {host} is behind");
            assert_eq!(machine.members(), ids, "host {host}'s members");
            assert!(machine.replica() == self.machine(master).replica(), "host {host}'s replica");
            self.check_runners(host);
        }
        assert_eq!(BTreeSet::from_iter(self.state(master).topology.nodes.clone()), ids);
        self.check_intents(master);
        self.check_links(master);
    }

    fn check_runners(&self, host: usize) {
        let state = self.state(host);
        let live = state.instances.values().filter(|it| failure(state, it).is_none());
        let ranks = live.filter_map(|instance| instance.rank_on(&self.hosts[host].id));
        let mut expected: BTreeMap<_, _> = ranks.map(|rank| (rank.runner, Stage::Ready)).collect();
        // A successor has its files by now, and waits for a request to end.
        let handovers = self.machine(host).replica().handovers.values();
        for successor in handovers.filter_map(|handover| handover.successor()) {
            let rank = successor.rank_on(&self.hosts[host].id);
            expected.extend(rank.map(|rank| (rank.runner, Stage::Fetched)));
        }
        let runners = &self.hosts[host].process.as_ref().expect("the host is down").runners;
        let actual: BTreeMap<_, _> = runners.iter().map(|(id, it)| (id, it.stage)).collect();
        assert_eq!(actual, expected, "host {host}'s processes");
    }

    fn check_intents(&self, master: usize) {
        let (machine, state, disk) =
            (self.machine(master), self.state(master), &self.hosts[master].disk);
        let intents = &machine.replica().intents;
        for intent in disk.intents.values().filter(|it| !disk.deleted.contains(&it.command_id)) {
            assert!(intents.contains_key(&intent.instance_id), "an acknowledged instance is lost");
        }
        for (id, intent) in intents {
            assert!(!disk.deleted.contains(&intent.command_id), "deleted instance {id} is back");
            let Some(instance) = state.instances.get(id) else {
                let in_use = state.instances.keys().any(|id| intents[id].on_demand)
                    && !state.tasks.is_empty();
                let fits = machine.capacity().place(PlacementGoal::Nearest(intent), 0).is_ok();
                assert!(!intent.on_demand && (!fits || in_use), "{id} waits for nothing");
                continue;
            };
            assert!(instance.nodes().all(|node| state.topology.contains(node)));
            if [BROKEN, FLAKY].contains(&intent.card.model_id.as_str()) {
                assert!(failure(state, instance).is_some_and(|it| it.permanent), "{id} is retried");
            } else if let Some(failure) = failure(state, instance) {
                self.check_failure(master, intent, instance, &failure);
            } else {
                assert!(state.is_serving(instance), "{id} does not serve");
                self.check_node_count(master, intent, instance);
            }
        }
    }

    /// A sound model stays failed only for a fault that is still there, and with nowhere to go.
    fn check_failure(
        &self,
        master: usize,
        intent: &Intent,
        instance: &Instance,
        failure: &Failure,
    ) {
        let (id, model) = (&intent.instance_id, &intent.card.model_id);
        assert!(failure.permanent, "{id} is not retried: {failure:?}");
        let is_faulty = |node| {
            let host = &self.hosts[self.index(node)];
            host.blocks_ranks || host.library.files(model) != Files::Intact
        };
        assert!(instance.nodes().any(is_faulty), "{id} stays failed for nothing: {failure:?}");

        let access = &self.machine(master).replica().access;
        for (index, host) in self.hosts.iter().enumerate().filter(|(index, _)| self.is_up(*index)) {
            let has_failed = access.get(&host.id).is_some_and(|it| it.failed.contains_key(model));
            let has_room =
                host.memory >= self.held(index) + intent.card.storage_size.in_bytes + GIB;
            let could_serve = host.library.files(model) == Files::Intact && has_room && !has_failed;
            let is_split_by_firewall =
                instance.nodes().any(|it| self.hosts[self.index(it)].blocks_ranks);
            assert!(
                !could_serve || is_split_by_firewall,
                "{id} could run on host {index}: {failure:?}"
            );
        }
    }

    /// An instance has its `min_nodes`, or is busy, or says what keeps it from them.
    fn check_node_count(&self, master: usize, intent: &Intent, instance: &Instance) {
        let (id, replica) = (&intent.instance_id, self.machine(master).replica());
        let present = replica.state.topology.nodes.len();
        if instance.nodes().count() >= intent.min_nodes || present < intent.min_nodes {
            return;
        }
        let handover = replica.handovers.get(id).expect("an instance stays on too few nodes");
        let is_busy = replica.state.tasks.values().any(|task| task.instance_id == *id);
        let waits_until_idle = is_busy && handover.successor().is_some();
        assert!(waits_until_idle || handover.obstacle.is_some(), "{id} is stuck: {handover:?}");
    }
}
