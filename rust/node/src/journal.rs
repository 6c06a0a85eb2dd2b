//! The log's lines about the cluster: one for each thing that happened.

use std::mem::discriminant;

use exo_cluster::{HistoryEntry, HistoryKind, HistoryLevel, Machine};
use exo_types::{Download, DownloadKind, EventKind, InstanceId, NodeNames, RunnerStatus};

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
    history_count: u64,
    last_event: i64,
    serving: Vec<InstanceId>,
}

impl Checkpoint {
    pub fn of(machine: &Machine) -> Self {
        let state = &machine.replica().state;
        let serving = state.instances.iter().filter(|(_, instance)| state.is_serving(instance));
        Self {
            history_count: machine.history().count(),
            last_event: state.last_event_applied_idx,
            serving: serving.map(|(id, _)| id.clone()).collect(),
        }
    }

    pub fn entries_since(self, machine: &Machine) -> Vec<Entry> {
        let now = Self::of(machine);
        let state = &machine.replica().state;
        let count = usize::try_from(now.last_event.saturating_sub(self.last_event)).unwrap_or(0);
        let events = machine.events().rev().take(count);
        let events: Vec<_> = events.filter_map(|it| describe(machine.names(), &it.kind)).collect();
        let history = machine.history().entries_since(self.history_count);
        let mut entries: Vec<_> = history.filter_map(about_nodes).collect();
        entries.extend(events.into_iter().rev());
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

/// The log has lines of its own for models and downloads, with more steps and with ids.
fn about_nodes(entry: &HistoryEntry) -> Option<Entry> {
    use HistoryKind::{MasterChanged, NodeJoined, NodeLeft};
    matches!(entry.kind, NodeJoined | NodeLeft | MasterChanged).then(|| match entry.level {
        HistoryLevel::Info => Entry::Info(entry.message.clone()),
        HistoryLevel::Warning => Entry::Warning(entry.message.clone()),
    })
}

fn describe(names: &NodeNames, event: &EventKind) -> Option<Entry> {
    Some(match event {
        EventKind::InstanceCreated { instance } => {
            let (id, model) = (&instance.instance_id, instance.model_id());
            let nodes = names.list(instance.ranks().iter().map(|rank| rank.node));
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
        _ => return None,
    })
}
