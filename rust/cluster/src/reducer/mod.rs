//! Folds events into a `State`. The same events in the same order give the same state anywhere.

mod bridges;
mod nodes;

use std::sync::Arc;

use exo_types::{
    Download, Event, EventKind, IndexedEvent, Instance, InstanceId, RunnerId, RunnerStatus, State,
    Task, TaskStatus,
};

pub use nodes::apply_info;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("event {actual} is out of order: the state needs event {expected} next")]
pub struct OutOfOrder {
    pub expected: i64,
    pub actual: i64,
}

/// Applies the event if it is the next one, and otherwise leaves the state as it is.
pub fn apply_indexed(state: &mut State, indexed: &IndexedEvent) -> Result<(), OutOfOrder> {
    let expected = state.last_event_applied_idx.saturating_add(1);
    if indexed.idx != expected {
        return Err(OutOfOrder { expected, actual: indexed.idx });
    }
    apply(state, &indexed.event);
    Ok(())
}

/// Applies the event as the next one. An event about something unknown only advances the index.
pub fn apply(state: &mut State, event: &Event) {
    state.last_event_applied_idx = state.last_event_applied_idx.saturating_add(1);
    match &event.kind {
        EventKind::TaskCreated { task_id, task } => {
            state.tasks.insert(task_id.clone(), task.clone());
        }
        EventKind::TaskDeleted { task_id } => {
            state.tasks.remove(task_id);
        }
        EventKind::TaskStatusUpdated { task_id, task_status } => {
            if let Some(task) = state.tasks.get_mut(task_id) {
                task.task_status = *task_status;
                if *task_status != TaskStatus::Failed {
                    set_error(task, None, None);
                }
            }
        }
        EventKind::TaskFailed { task_id, error_type, error_message } => {
            if let Some(task) = state.tasks.get_mut(task_id) {
                set_error(task, Some(error_type), Some(error_message));
            }
        }
        EventKind::InstanceCreated { instance } => {
            replace_placement(state, &instance.instance_id, Some(instance));
        }
        EventKind::InstanceWaiting { instance_id, waiting } => {
            replace_placement(state, instance_id, None);
            state.waiting_instances.insert(instance_id.clone(), waiting.clone());
        }
        EventKind::InstanceDeleted { instance_id, .. } => {
            replace_placement(state, instance_id, None);
            unlink(state, instance_id);
        }
        EventKind::RunnerStatusUpdated { runner_id, runner_status } => {
            set_runner_status(state, runner_id, runner_status);
        }
        EventKind::NodeDownloadProgress { download_progress } => {
            apply_download(state, Arc::clone(download_progress));
        }
        EventKind::NodeDownloadRemoved { node_id, model_id } => {
            if let Some(downloads) = state.downloads.get_mut(node_id) {
                downloads.retain(|download| download.model_id() != model_id);
            }
        }
        EventKind::NodeGatheredInfo { node_id, when, info } => {
            state.topology.add_node(node_id);
            state.last_seen.insert(node_id.clone(), *when);
            apply_info(state, node_id, info);
        }
        EventKind::NodeTimedOut { node_id } => nodes::remove(state, node_id),
        EventKind::TopologyEdgeCreated { conn } => {
            if state.topology.add_edge(conn) {
                bridges::edge_changed(state, conn);
            }
        }
        EventKind::TopologyEdgeDeleted { conn } => {
            if state.topology.remove_edge(conn) {
                bridges::edge_changed(state, conn);
            }
        }
        EventKind::FailedLinksChanged { links } => state.failed_links = links.clone(),
        EventKind::CustomModelCardAdded { model_card } => {
            state.custom_model_cards.insert(model_card.model_id.clone(), Arc::clone(model_card));
        }
        EventKind::CustomModelCardDeleted { model_id } => {
            state.custom_model_cards.remove(model_id);
        }
        EventKind::InstanceLinkCreated { link } => {
            state.instance_links.insert(link.link_id.clone(), link.clone());
        }
        EventKind::InstanceLinkDeleted { link_id } => {
            state.instance_links.remove(link_id);
        }
        EventKind::TestEvent
        | EventKind::TaskAcknowledged { .. }
        | EventKind::ChunkGenerated { .. }
        | EventKind::InputChunkReceived { .. }
        | EventKind::TracesCollected { .. }
        | EventKind::TracesMerged { .. } => {}
    }
}

/// Replaces the node's entry for the model. Also lays live progress over a state being read.
pub fn apply_download(state: &mut State, download: Arc<Download>) {
    let downloads = state.downloads.entry(download.node_id.clone()).or_default();
    match downloads.iter_mut().find(|other| other.model_id() == download.model_id()) {
        Some(entry) => *entry = download,
        None => downloads.push(download),
    }
}

fn set_error(task: &mut Task, error_type: Option<&String>, message: Option<&String>) {
    if let Some(generation) = task.kind.generation_mut() {
        generation.error_type = error_type.cloned();
        generation.error_message = message.cloned();
    }
}

fn set_runner_status(state: &mut State, runner: &RunnerId, status: &RunnerStatus) {
    match status {
        RunnerStatus::Shutdown => {
            forget_runner(state, runner);
            return;
        }
        RunnerStatus::Ready { prefill_server_port: Some(port) } => {
            state.prefill_server_ports.insert(runner.clone(), *port);
        }
        _ => {}
    }
    state.runners.insert(runner.clone(), status.clone());
}

fn forget_runner(state: &mut State, runner: &RunnerId) {
    state.runners.remove(runner);
    state.prefill_server_ports.remove(runner);
}

/// A dead node reports nothing, so the runners and worker tasks of the old placement go with it.
/// Generation tasks stay: they end with their requests, which may resume on the new placement.
fn replace_placement(state: &mut State, id: &InstanceId, new: Option<&Arc<Instance>>) {
    state.waiting_instances.remove(id);
    let old = match new {
        Some(instance) => state.instances.insert(id.clone(), Arc::clone(instance)),
        None => state.instances.remove(id),
    };
    let is_kept = |runner| new.is_some_and(|new| new.runners().any(|kept| kept == runner));
    let Some(old) = &old else { return };
    for runner in old.runners().filter(|&runner| !is_kept(runner)) {
        forget_runner(state, runner);
    }
    if !old.runners().any(is_kept) {
        state.tasks.retain(|_, task| {
            let is_generation = task.kind.generation_mut().is_some();
            is_generation || task.instance_id != *id
        });
    }
}

fn unlink(state: &mut State, instance: &InstanceId) {
    state.instance_links.retain(|_, link| {
        link.prefill_instances.retain(|other| other != instance);
        link.decode_instances.retain(|other| other != instance);
        !link.prefill_instances.is_empty() && !link.decode_instances.is_empty()
    });
}

#[cfg(test)]
mod tests;
