//! What the node tells its user: log lines as things happen, and warnings that stay on show.

use std::collections::VecDeque;

use exo_cluster::{Machine, failure};
use exo_types::{EventKind, NodeId, RunnerStatus, State};
use parking_lot::Mutex;

const MAX_WARNINGS: usize = 32;

/// The latest one-off warnings, each logged once.
#[derive(Default)]
pub(crate) struct Warnings(Mutex<VecDeque<String>>);

impl Warnings {
    pub fn add(&self, warning: String) {
        let mut warnings = self.0.lock();
        if warnings.contains(&warning) {
            return;
        }
        if warnings.len() == MAX_WARNINGS {
            warnings.pop_front();
        }
        warnings.push_back(warning.clone());
        drop(warnings);
        tracing::warn!("{warning}");
    }

    /// These, then whatever is wrong in the state now.
    pub fn with_those_of(&self, state: &State) -> Vec<String> {
        let mut all: Vec<_> = self.0.lock().iter().cloned().collect();
        all.extend(state.waiting_instances.iter().map(|(id, waiting)| {
            format!("instance {id} of {} is waiting: {}", waiting.model_id, waiting.reason)
        }));
        all.extend(state.instances.iter().filter_map(|(id, instance)| {
            let message = failure(state, instance)?.message;
            Some(format!("instance {id} of {} has failed: {message}", instance.model_id()))
        }));
        all.extend(state.thunderbolt_bridge_cycles.iter().map(|nodes| {
            format!("Thunderbolt Bridge forms a loop through {nodes:?}; turn it off on one of them")
        }));
        all
    }
}

pub(crate) enum Entry {
    Info(String),
    Warning(String),
}

impl Entry {
    pub fn log(self) {
        match self {
            Self::Info(line) => tracing::info!("{line}"),
            Self::Warning(line) => tracing::warn!("{line}"),
        }
    }
}

/// Where the machine stood before an input.
pub(crate) struct Mark {
    master: NodeId,
    event: i64,
    nodes: usize,
}

impl Mark {
    pub fn of(machine: &Machine) -> Self {
        let state = &machine.replica().state;
        let (event, nodes) = (state.last_event_applied_idx, state.topology.nodes.len());
        Self { master: machine.master().clone(), event, nodes }
    }

    pub fn news(self, machine: &Machine) -> Vec<Entry> {
        let now = Self::of(machine);
        let count = usize::try_from(now.event.saturating_sub(self.event)).unwrap_or(0);
        let mut news: Vec<_> =
            machine.events().rev().take(count).filter_map(|event| describe(&event.kind)).collect();
        news.reverse();
        if now.master != self.master {
            news.push(Entry::Info(format!("the master is now {}", now.master)));
        }
        if now.nodes > self.nodes.max(1) {
            news.push(Entry::Info(format!("the cluster now has {} nodes", now.nodes)));
        }
        news
    }
}

fn describe(event: &EventKind) -> Option<Entry> {
    Some(match event {
        EventKind::InstanceCreated { instance } => {
            let (id, model) = (&instance.instance_id, instance.model_id());
            let nodes: Vec<_> =
                instance.ranks().iter().map(|it| format!("{:.8}", it.node)).collect();
            Entry::Info(format!("instance {id} of {model} is placed on {}", nodes.join(", ")))
        }
        EventKind::InstanceWaiting { instance_id, waiting } => {
            Entry::Info(format!("instance {instance_id} is to be placed: {}", waiting.reason))
        }
        EventKind::InstanceDeleted { instance_id } => {
            Entry::Info(format!("instance {instance_id} is gone"))
        }
        EventKind::RunnerStatusUpdated {
            runner_id,
            runner_status: RunnerStatus::Failed { error_message: Some(message), .. },
        } => Entry::Warning(format!("runner {runner_id:.8} failed: {message}")),
        EventKind::NodeTimedOut { node_id } => Entry::Warning(format!("node {node_id} has left")),
        _ => return None,
    })
}
