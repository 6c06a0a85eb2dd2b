//! Which runner takes an instance's requests, and whether it is still there.

use std::sync::Arc;

use exo_cluster::timing::TICK;
use exo_cluster::{Machine, failure};
use exo_types::{Instance, InstanceId, NodeId, RunnerId};

use crate::cluster::Cluster;
use crate::peer::Interruption;

/// Ticks in a row that a runner must be missing from the state to count as lost.
const MISSES_UNTIL_LOST: usize = 2;

/// Rank 0 of an instance that is ready.
pub(crate) struct Target {
    pub node: NodeId,
    pub runner: RunnerId,
    pub instance: Arc<Instance>,
}

/// An instance, as far as a request is concerned.
pub(crate) enum Availability {
    Ready(Target),
    /// It is downloading, loading or restarting.
    Loading,
    /// It has no nodes, for this reason.
    Unplaced(String),
}

impl Target {
    pub fn is_alive(&self, machine: &Machine) -> bool {
        let state = &machine.replica().state;
        state.runners.contains_key(&self.runner) && failure(state, &self.instance).is_none()
    }

    /// Gives up on `work` if the runner has left the state and stays quiet. A frozen node closes no
    /// stream, while a runner that still talks is only missing from a new master's first state.
    pub async fn unless_lost<T>(
        &self,
        cluster: &Cluster,
        work: impl Future<Output = Result<T, Interruption>>,
    ) -> Result<T, Interruption> {
        let lost = async {
            let mut misses = 0;
            while misses < MISSES_UNTIL_LOST {
                tokio::time::sleep(TICK).await;
                if cluster.read(|machine| self.is_alive(machine)) {
                    misses = 0;
                } else {
                    misses += 1;
                }
            }
        };
        tokio::select! {
            biased;
            result = work => result,
            () = lost => Err(Interruption::RunnerLost),
        }
    }
}

/// Unset for an instance that is unknown, or has failed for good.
pub(crate) fn availability(machine: &Machine, id: &InstanceId) -> Option<Availability> {
    let state = &machine.replica().state;
    let Some(instance) = state.instances.get(id) else {
        return Some(Availability::Unplaced(state.waiting_instances.get(id)?.reason.clone()));
    };
    if failure(state, instance).is_some_and(|failure| failure.permanent) {
        return None;
    }
    if !state.is_serving(instance) || !instance.nodes().all(|node| state.topology.contains(node)) {
        return Some(Availability::Loading);
    }
    let first = *instance.ranks().first()?;
    Some(Availability::Ready(Target {
        node: first.node.clone(),
        runner: first.runner.clone(),
        instance: instance.clone(),
    }))
}

pub(crate) fn is_on_demand(machine: &Machine, id: &InstanceId) -> bool {
    machine.replica().intents.get(id).is_some_and(|intent| intent.on_demand)
}

/// The least busy instance that prefills for `decoder` and is ready.
pub(crate) fn prefiller_for(machine: &Machine, decoder: &InstanceId) -> Option<Target> {
    let state = &machine.replica().state;
    let links = || state.instance_links.values();
    // Two instances that prefilled for each other could each fill up waiting for the other.
    if links().any(|link| link.prefill_instances.contains(decoder)) {
        return None;
    }
    let own_links = links().filter(|link| link.decode_instances.contains(decoder));
    let ready = own_links.flat_map(|link| &link.prefill_instances).filter_map(|id| {
        let Availability::Ready(target) = availability(machine, id)? else { return None };
        Some(target)
    });
    // The state lags, so without the random tie-break a burst would all go to the first.
    ready.min_by_key(|target| (task_count(machine, target), rand::random::<u32>()))
}

/// The requests that the state shows the target's instance to have.
pub(crate) fn task_count(machine: &Machine, target: &Target) -> usize {
    let tasks = machine.replica().state.tasks.values();
    tasks.filter(|task| task.instance_id == target.instance.instance_id).count()
}
