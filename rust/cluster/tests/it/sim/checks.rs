//! What must hold at every moment, and what must hold once the faults have stopped.

use std::collections::BTreeSet;

use exo_cluster::timing::{COMMAND_DEADLINE, TICK};
use exo_cluster::{PlacementGoal, failure};

use super::runners::Stage;
use super::{BROKEN, FLAKY, Sim};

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
        assert!(state.tasks.values().all(|task| is_owned(&task.instance_id)), "a task has leaked");
    }

    /// Every live host agrees on one master and one state, that state is what really runs and
    /// what users asked for, and it stays as it is.
    pub fn check_converged(&mut self) {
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

        let before = (self.machine(master).version(), self.launches.len());
        self.run(5.0);
        assert_eq!((self.machine(master).version(), self.launches.len()), before, "it never rests");
    }

    fn check_runners(&self, host: usize) {
        let state = self.state(host);
        let live = state.instances.values().filter(|it| failure(state, it).is_none());
        let ranks = live.filter_map(|instance| instance.rank_on(&self.hosts[host].id));
        let expected: BTreeSet<_> = ranks.map(|rank| rank.runner).collect();
        let runners = &self.hosts[host].process.as_ref().expect("the host is down").runners;
        assert_eq!(BTreeSet::from_iter(runners.keys()), expected, "host {host}'s processes");
        assert!(runners.values().all(|runner| runner.stage == Stage::Ready));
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
            } else {
                assert!(state.is_serving(instance), "{id}: {:?}", failure(state, instance));
            }
        }
    }
}
