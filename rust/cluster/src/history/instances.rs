//! The history's entries about models.

use std::collections::{BTreeMap, BTreeSet};

use exo_types::{EventKind, Instance, InstanceId, ModelId, NodeId, RunnerId, State};

use super::HistoryKind::{ModelFailed, ModelLoaded, ModelMoved, ModelUnloaded, ModelWaiting};
use super::{Knowledge, News};
use crate::protocol::OUTDATED;
use crate::replica::{ReplicaLog, failure};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Waiting,
    Loading,
    Ready,
    Failed,
    GivenUp,
}

/// An instance as the history last told of it.
struct Told {
    model: ModelId,
    runners: Vec<RunnerId>,
    stage: Stage,
    /// Where it was last ready; nowhere if it never was.
    served_on: Vec<NodeId>,
}

/// What the events since the last comparison add. The master often replaces a placement in the
/// round in which it loses it, so no state shows why.
#[derive(Default)]
struct Causes<'a> {
    unplaced: BTreeMap<&'a InstanceId, &'a str>,
    deleted: BTreeSet<&'a InstanceId>,
    expired: BTreeSet<&'a InstanceId>,
}

#[derive(Default)]
pub(super) struct Instances {
    told: BTreeMap<InstanceId, Told>,
    /// The index of the first event that the last comparison did not see.
    next_event: i64,
}

impl Instances {
    pub fn compare(&mut self, log: &ReplicaLog, knowledge: Knowledge, news: &mut News<'_>) {
        let state = &log.replica.state;
        let causes = self.causes(log);
        self.told.retain(|id, told| {
            let exists =
                state.instances.contains_key(id) || state.waiting_instances.contains_key(id);
            let is_gone = !exists && (knowledge == Knowledge::Whole || causes.deleted.contains(id));
            if is_gone {
                told.on_gone(id, &causes, news);
            }
            !is_gone
        });
        for (id, waiting) in &state.waiting_instances {
            let was_seen_to_stop = self.told.contains_key(id) && causes.unplaced.contains_key(id);
            if knowledge == Knowledge::Whole || was_seen_to_stop {
                self.entry(id, &waiting.model_id).on_waiting(&waiting.reason, news);
            }
        }
        for (id, instance) in &state.instances {
            // An upgrade deletes an instance and makes it again under its id, which is no fault.
            let cause = causes.unplaced.get(id).copied().filter(|_| !causes.deleted.contains(id));
            self.entry(id, instance.model_id()).on_placed(state, instance, cause, news);
        }
    }

    fn causes<'a>(&mut self, log: &'a ReplicaLog) -> Causes<'a> {
        let next_event = log.replica.state.last_event_applied_idx.saturating_add(1);
        let count = usize::try_from(next_event.saturating_sub(self.next_event)).unwrap_or(0);
        self.next_event = next_event;
        let mut causes = Causes::default();
        for event in log.tail.iter().skip(log.tail.len().saturating_sub(count)) {
            match &event.kind {
                EventKind::InstanceWaiting { instance_id, waiting } => {
                    causes.unplaced.entry(instance_id).or_insert(&waiting.reason);
                }
                EventKind::InstanceDeleted { instance_id, was_idle } => {
                    causes.deleted.insert(instance_id);
                    causes.expired.extend(was_idle.then_some(instance_id));
                }
                _ => {}
            }
        }
        causes
    }

    fn entry(&mut self, id: &InstanceId, model: &ModelId) -> &mut Told {
        self.told.entry(id.clone()).or_insert_with(|| Told {
            model: model.clone(),
            runners: Vec::new(),
            stage: Stage::Loading,
            served_on: Vec::new(),
        })
    }
}

impl Told {
    fn on_gone(&self, id: &InstanceId, causes: &Causes<'_>, news: &mut News<'_>) {
        let model = &self.model;
        match causes.unplaced.get(id) {
            _ if causes.expired.contains(id) => {
                news.info(ModelUnloaded, format!("{model} is unloaded, since it was idle"));
            }
            Some(cause) => news.warn(ModelUnloaded, format!("{model} is unloaded: {cause}")),
            None if self.stage == Stage::GivenUp => {
                news.info(ModelUnloaded, format!("{model} had failed, and is removed"));
            }
            None if self.served_on.is_empty() => {
                news.info(ModelUnloaded, format!("{model} was stopped before it had loaded"));
            }
            None => news.info(ModelUnloaded, format!("{model} is unloaded")),
        }
    }

    /// Only the first reason, since the sums in the later ones change with every other instance.
    fn on_waiting(&mut self, reason: &str, news: &mut News<'_>) {
        if self.stage != Stage::Waiting && reason == OUTDATED {
            news.info(ModelUnloaded, format!("{} reloads, since {OUTDATED}", self.model));
        } else if self.stage != Stage::Waiting {
            news.warn(ModelWaiting, format!("{} is waiting: {reason}", self.model));
        }
        self.stage = Stage::Waiting;
        self.runners.clear();
    }

    fn on_placed(
        &mut self,
        state: &State,
        instance: &Instance,
        cause: Option<&str>,
        news: &mut News<'_>,
    ) {
        let (model, names) = (&self.model, news.names);
        if !instance.runners().eq(&self.runners) {
            let was_alive =
                matches!(self.stage, Stage::Loading | Stage::Ready) && !self.runners.is_empty();
            match cause.filter(|_| was_alive) {
                Some(OUTDATED) => {
                    news.info(ModelUnloaded, format!("{model} reloads, since {OUTDATED}"));
                }
                Some(cause) => news.warn(ModelFailed, format!("{model} was interrupted: {cause}")),
                None => {}
            }
            self.runners = instance.runners().cloned().collect();
            self.stage = Stage::Loading;
        }
        if let Some(failure) = failure(state, instance) {
            let (stage, sequel) = match failure.permanent {
                true => (Stage::GivenUp, ""),
                false => (Stage::Failed, ", and will be tried again"),
            };
            if self.stage != stage {
                self.stage = stage;
                let ranks = instance.ranks().into_iter();
                let failed = ranks.filter(|rank| *rank.runner == failure.runner);
                let (node, cause) = (names.list(failed.map(|rank| rank.node)), failure.message);
                news.warn(ModelFailed, format!("{model} has failed on {node}{sequel}: {cause}"));
            }
        } else if state.is_serving(instance) && self.stage != Stage::Ready {
            self.stage = Stage::Ready;
            let mut nodes: Vec<_> = instance.nodes().cloned().collect();
            nodes.sort_by_cached_key(|node| names.of(node));
            let (from, to) = (names.list(&self.served_on), names.list(&nodes));
            if self.served_on.is_empty() {
                news.info(ModelLoaded, format!("{model} is loaded on {to}"));
            } else if nodes.iter().collect::<BTreeSet<_>>() == self.served_on.iter().collect() {
                news.info(ModelLoaded, format!("{model} is loaded again on {to}"));
            } else {
                news.info(ModelMoved, format!("{model} has moved from {from} to {to}"));
            }
            self.served_on = nodes;
        }
    }
}
