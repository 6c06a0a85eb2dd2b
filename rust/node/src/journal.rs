//! The log's lines about the cluster: one for each thing that happened.

use std::mem::discriminant;

use exo_cluster::Machine;
use exo_types::{
    Download, DownloadKind, EventKind, InstanceId, NodeId, NodeIdentity, RunnerStatus, State,
};

/// With the start of its id, since several nodes may share a host and so a name.
pub(crate) fn name(state: &State, node: &NodeId) -> String {
    let name = state.node_identities.get(node).map(|identity| &identity.friendly_name);
    match name.filter(|name| **name != NodeIdentity::default().friendly_name) {
        Some(name) => format!("{name:.64} ({node:.8})"),
        None => format!("node {node:.8}"),
    }
}

/// As in `A, B and C`.
pub(crate) fn names<'a>(state: &State, nodes: impl IntoIterator<Item = &'a NodeId>) -> String {
    let all: Vec<_> = nodes.into_iter().map(|node| name(state, node)).collect();
    match all.split_last() {
        Some((last, others)) if !others.is_empty() => format!("{} and {last}", others.join(", ")),
        _ => all.concat(),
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
pub(crate) struct Checkpoint {
    master: NodeId,
    last_event: i64,
    node_count: usize,
    serving: Vec<InstanceId>,
}

impl Checkpoint {
    pub fn of(machine: &Machine) -> Self {
        let state = &machine.replica().state;
        let serving = state.instances.iter().filter(|(_, instance)| state.is_serving(instance));
        Self {
            master: machine.master().clone(),
            last_event: state.last_event_applied_idx,
            node_count: state.topology.nodes.len(),
            serving: serving.map(|(id, _)| id.clone()).collect(),
        }
    }

    pub fn entries_since(self, machine: &Machine) -> Vec<Entry> {
        let now = Self::of(machine);
        let state = &machine.replica().state;
        let count = usize::try_from(now.last_event.saturating_sub(self.last_event)).unwrap_or(0);
        let events = machine.events().rev().take(count);
        let mut entries: Vec<_> = events.filter_map(|event| describe(state, &event.kind)).collect();
        entries.reverse();
        if now.master != self.master {
            entries.push(Entry::Info(format!("the master is now {}", name(state, &now.master))));
        }
        if now.node_count > self.node_count.max(1) {
            entries.push(Entry::Info(format!("the cluster now has {} nodes", now.node_count)));
        }
        for id in now.serving.iter().filter(|id| !self.serving.contains(id)) {
            let model = state.instances[id].model_id();
            entries.push(Entry::Info(format!("instance {id:.8} of {model} is ready")));
        }
        entries
    }
}

/// The line for a change in one of this node's downloads, progress aside.
pub(crate) fn download_entry(before: Option<&Download>, now: &Download) -> Option<Entry> {
    if before.is_some_and(|before| discriminant(&before.kind) == discriminant(&now.kind)) {
        return None;
    }
    let model = now.model_id();
    Some(match &now.kind {
        DownloadKind::Pending { .. } => return None,
        DownloadKind::Ongoing { .. } => Entry::Info(format!("downloading {model}")),
        DownloadKind::Completed { total, .. } => {
            Entry::Info(format!("{model} is downloaded ({total})"))
        }
        DownloadKind::Failed { error_message } => {
            Entry::Warning(format!("the download of {model} failed: {error_message}"))
        }
    })
}

fn describe(state: &State, event: &EventKind) -> Option<Entry> {
    Some(match event {
        EventKind::InstanceCreated { instance } => {
            let (id, model) = (&instance.instance_id, instance.model_id());
            let nodes = names(state, instance.ranks().iter().map(|rank| rank.node));
            Entry::Info(format!("instance {id:.8} of {model} is placed on {nodes}"))
        }
        EventKind::InstanceWaiting { instance_id, waiting } => {
            Entry::Info(format!("instance {instance_id:.8} is to be placed: {}", waiting.reason))
        }
        EventKind::InstanceDeleted { instance_id, was_idle: true } => {
            Entry::Info(format!("instance {instance_id:.8} was idle, and is unloaded"))
        }
        EventKind::InstanceDeleted { instance_id, .. } => {
            Entry::Info(format!("instance {instance_id:.8} is gone"))
        }
        EventKind::RunnerStatusUpdated {
            runner_id,
            runner_status: RunnerStatus::Failed { error_message: Some(message), .. },
        } => Entry::Warning(format!("runner {runner_id:.8} failed: {message}")),
        EventKind::NodeTimedOut { node_id } => {
            Entry::Warning(format!("node {node_id:.8} has left"))
        }
        _ => return None,
    })
}
