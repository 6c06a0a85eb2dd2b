//! Keeps every intent placed: notices losses and failures, and places again with backoff.

use std::collections::BTreeSet;
use std::sync::Arc;

use exo_types::{EventKind, Instance, InstanceId, NodeId, RunnerStatus, WaitingInstance};
use rand::Rng;

use super::Round;
use crate::intent::Intent;
use crate::protocol::{Change, Refusal};
use crate::replica::{Failure, failure};
use crate::timing::{
    DISCOVERY_WAIT, EVICTION_GRACE, MAX_FAILED_STARTS, PLACEMENT_RETRY, STABLE_AFTER, Time,
    backoff, reload_grace,
};
use crate::{Capacity, PlacementGoal};

/// What the master remembers of an instance. A successor starts afresh.
#[derive(Default)]
pub(super) struct InstanceTracker {
    pub attempt: Attempt,
    /// Failures since it was last stable, which set the backoff.
    failures: u32,
    /// Failures since it was last ready, which are capped.
    failed_starts: u32,
    /// The nodes that were present when it failed for good, since it was last ready.
    failed_among: BTreeSet<NodeId>,
    /// The last search for a placement, which limits how often another is made.
    last_search: Option<Search>,
}

struct Search {
    at: Time,
    nodes: Vec<NodeId>,
}

/// Whether to search for a placement now, and why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum SearchDue {
    No,
    /// It is the first search, or the nodes differ from the last one's.
    NodesChanged,
    RetryElapsed,
}

/// The part that concerns one placement.
#[derive(Default)]
pub(super) struct Attempt {
    /// A node that came back without its runner.
    pub lost_node: Option<NodeId>,
    pub failed_at: Option<Time>,
    /// Since when one of its nodes has not been a member.
    missing_since: Option<Time>,
    ready_at: Option<Time>,
    used_at: Option<Time>,
}

impl Round<'_> {
    pub(super) fn tracker(&mut self, id: &InstanceId) -> &mut InstanceTracker {
        self.master.trackers.entry(id.clone()).or_default()
    }

    /// Removes the instances that were deleted or withdrawn, and restores the stored ones.
    pub(super) fn apply_stored_intents(&mut self) {
        let stored = self.view.stored;
        let withdrawn = self.master.withdrawn.take();
        for (id, intent) in self.log.replica.intents.clone() {
            let command_id = &intent.command_id;
            if stored.deleted.contains(command_id) || withdrawn.as_ref() == Some(command_id) {
                self.remove(&id);
            }
        }
        for intent in stored.intents.values() {
            if !self.log.replica.intents.contains_key(&intent.instance_id)
                && !stored.deleted.contains(&intent.command_id)
            {
                self.change(Change::Intent(intent.instance_id.clone(), Some(intent.clone())));
                self.unplace(intent, "looking for the cluster's nodes".into());
            }
        }
    }

    pub(super) fn reconcile_instances(&mut self) {
        for (id, intent) in self.log.replica.intents.clone() {
            // An earlier instance may have evicted it.
            if !self.log.replica.intents.contains_key(&id) {
                continue;
            }
            match self.state().instances.get(&id).cloned() {
                Some(instance) => self.reconcile_placed(&intent, &instance),
                None => self.place_waiting(&intent),
            }
        }
    }

    fn reconcile_placed(&mut self, intent: &Intent, instance: &Instance) {
        if let Some(node) = self.lost_node(intent, instance) {
            self.place_again(intent, format!("its runner on node {node} was lost"));
        } else if let Some(reason) = self.dead_link(instance) {
            self.place_again(intent, reason);
        } else if let Some(failure) = failure(self.state(), instance) {
            self.on_failure(intent, failure);
        } else if self.state().is_serving(instance) {
            self.on_serving(intent, instance);
        }
    }

    fn on_serving(&mut self, intent: &Intent, instance: &Instance) {
        let now = self.view.now;
        let is_in_use = self.is_in_use(instance);
        let tracker = self.tracker(&intent.instance_id);
        tracker.failed_starts = 0;
        tracker.failed_among.clear();
        let ready_at = *tracker.attempt.ready_at.get_or_insert(now);
        if now > ready_at + STABLE_AFTER {
            tracker.failures = 0;
        }
        if is_in_use {
            tracker.attempt.used_at = Some(now);
        } else if instance.nodes().count() < intent.min_nodes {
            self.restore_min_nodes(intent);
        }
    }

    /// A node that ended is lost at once; one that fell silent, after the time a reload takes.
    fn lost_node(&mut self, intent: &Intent, instance: &Instance) -> Option<NodeId> {
        let view = self.view;
        let absent: Vec<_> =
            instance.nodes().filter(|node| !view.members.contains(*node)).collect();
        let attempt = &mut self.tracker(&intent.instance_id).attempt;
        if absent.is_empty() {
            attempt.missing_since = None;
        } else {
            attempt.missing_since.get_or_insert(view.now);
        }
        if let Some(node) = &attempt.lost_node {
            return Some(node.clone());
        }
        let grace = reload_grace(intent.card.storage_size.in_bytes);
        let is_overdue = attempt.missing_since.is_some_and(|since| view.now >= since + grace);
        absent.into_iter().find(|node| is_overdue || view.closed.contains(*node)).cloned()
    }

    fn on_failure(&mut self, intent: &Intent, failure: Failure) {
        let now = self.view.now;
        let tracker = self.tracker(&intent.instance_id);
        // The failure stays in the state for many rounds, and counts in the first.
        if tracker.attempt.failed_at.is_none() {
            tracker.failures = tracker.failures.saturating_add(1);
            if tracker.attempt.ready_at.is_none() {
                tracker.failed_starts += 1;
            }
        }
        let failed_at = *tracker.attempt.failed_at.get_or_insert(now);
        // A failed start always pauses, so that a rank which knows the real cause can be heard.
        let earlier_failures = tracker.failures.saturating_sub(1);
        let pause = backoff(earlier_failures.max(tracker.failed_starts));
        if failure.permanent {
            self.retry_if_a_node_is_new(intent, failure.message);
        } else if tracker.failed_starts >= MAX_FAILED_STARTS {
            self.give_up(failure);
        } else if now >= failed_at + pause {
            self.place_again(intent, failure.message);
        }
    }

    /// Makes the failure permanent, and keeps its diagnostics.
    fn give_up(&mut self, failure: Failure) {
        let Failure { runner: runner_id, message, .. } = failure;
        let Some(RunnerStatus::Failed { diagnostics, .. }) = self.state().runners.get(&runner_id)
        else {
            unreachable!("the failure of runner {runner_id} was read from this state");
        };
        let runner_status = RunnerStatus::Failed {
            error_message: Some(format!("gave up after {MAX_FAILED_STARTS} attempts: {message}")),
            diagnostics: diagnostics.clone(),
            permanent: true,
        };
        self.emit(EventKind::RunnerStatusUpdated { runner_id, runner_status });
    }

    /// A node that was away may have what was missing, such as the model's files. Each node earns
    /// one more try, however often it comes and goes.
    fn retry_if_a_node_is_new(&mut self, intent: &Intent, message: String) {
        let nodes = self.state().topology.nodes.clone();
        let failed_among = &mut self.tracker(&intent.instance_id).failed_among;
        let is_first_failure = failed_among.is_empty();
        let has_new_node = nodes.iter().any(|node| !failed_among.contains(node));
        failed_among.extend(nodes);
        if has_new_node && !is_first_failure {
            self.place_again(intent, message);
        }
    }

    fn place_again(&mut self, intent: &Intent, reason: String) {
        self.unplace(intent, reason);
        self.place_waiting(intent);
    }

    fn place_waiting(&mut self, intent: &Intent) {
        if self.view.now < DISCOVERY_WAIT && !intent.on_demand {
            return;
        }
        let due = self.begin_search(&intent.instance_id);
        if due == SearchDue::No {
            return;
        }
        match self.place(PlacementGoal::Nearest(intent)) {
            Ok(()) => {}
            Err(_) if intent.on_demand => self.remove(&intent.instance_id),
            Err(refusal) if due == SearchDue::NodesChanged => {
                self.set_waiting(intent, refusal.to_string());
            }
            // The sums in a reason drift with every reading, which is not worth an event.
            Err(_) => {}
        }
    }

    /// Moves an idle instance back onto as many nodes as its user asked for.
    fn restore_min_nodes(&mut self, intent: &Intent) {
        let now = self.view.now;
        let used_at = self.tracker(&intent.instance_id).attempt.used_at;
        let was_just_used = used_at.is_some_and(|used_at| now < used_at + PLACEMENT_RETRY);
        if was_just_used || self.state().topology.nodes.len() < intent.min_nodes {
            return;
        }
        if self.begin_search(&intent.instance_id) == SearchDue::No {
            return;
        }
        if self.place(PlacementGoal::Exact(intent)).is_err() {
            let anywhere = Intent { nodes: Vec::new(), ..intent.clone() };
            // If that does not fit either, the instance stays as it is.
            let _ = self.place(PlacementGoal::Exact(&anywhere));
        }
    }

    /// If a search is due, records it as the last one.
    fn begin_search(&mut self, id: &InstanceId) -> SearchDue {
        if !self.is_informed() {
            return SearchDue::No;
        }
        let now = self.view.now;
        let nodes = self.state().topology.nodes.clone();
        let tracker = self.tracker(id);
        let due = match &tracker.last_search {
            None => SearchDue::NodesChanged,
            Some(last) if last.nodes != nodes => SearchDue::NodesChanged,
            Some(last) if now >= last.at + PLACEMENT_RETRY => SearchDue::RetryElapsed,
            Some(_) => return SearchDue::No,
        };
        tracker.last_search = Some(Search { at: now, nodes });
        due
    }

    /// Places the goal, evicting as few idle on-demand instances as will do, least recently used
    /// first.
    pub(super) fn place(&mut self, goal: PlacementGoal<'_>) -> Result<(), Refusal> {
        let capacity = self.capacity();
        let idle = self.evictable();
        let seed = self.rng.r#gen();

        let mut num_evicted = 0;
        let instance = loop {
            match capacity.place_without(goal, &idle[..num_evicted], seed) {
                Ok(instance) => break instance,
                Err(_) if num_evicted < idle.len() => num_evicted += 1,
                Err(error) if capacity.place(goal, seed).is_ok() => {
                    return Err(Refusal::Busy(error.to_string()));
                }
                Err(error) => return Err(Refusal::Impossible(error.to_string())),
            }
        };
        for id in &idle[..num_evicted] {
            let candidate = &self.state().instances[id];
            let shares_a_node = candidate.nodes().any(|node| instance.rank_on(node).is_some());
            if shares_a_node {
                self.remove(id);
            }
        }
        self.tracker(&instance.instance_id).attempt = Attempt::default();
        self.emit(EventKind::InstanceCreated { instance: Arc::new(instance) });
        Ok(())
    }

    /// Of the admitted nodes only.
    fn capacity(&self) -> Capacity {
        let is_admitted = |node| self.master.followers.get(node).is_some_and(|it| it.admitted);
        let admitted = self.view.telemetry.iter().filter(|&(node, _)| is_admitted(node));
        Capacity::new(&self.log.replica, admitted.map(|(node, (_, telemetry))| (node, telemetry)))
    }

    /// The idle on-demand instances, least recently used first.
    fn evictable(&self) -> Vec<InstanceId> {
        let mut idle = Vec::new();
        for (id, instance) in &self.state().instances {
            let is_on_demand = self.log.replica.intents.get(id).is_some_and(|it| it.on_demand);
            if !is_on_demand || self.is_in_use(instance) {
                continue;
            }
            let Some(tracker) = self.master.trackers.get(id) else { continue };
            let Some(ready_at) = tracker.attempt.ready_at else { continue };
            match tracker.attempt.used_at {
                Some(used_at) => idle.push((used_at, id.clone())),
                None if self.view.now >= ready_at + EVICTION_GRACE => {
                    idle.push((ready_at, id.clone()));
                }
                None => {}
            }
        }
        idle.sort();
        idle.into_iter().map(|(_, id)| id).collect()
    }

    fn is_in_use(&self, instance: &Instance) -> bool {
        instance.runners().any(|id| self.state().runners.get(id) == Some(&RunnerStatus::Running))
    }

    /// Takes away the instance's placement, if it has one.
    fn unplace(&mut self, intent: &Intent, reason: String) {
        self.tracker(&intent.instance_id).last_search = None;
        self.set_waiting(intent, reason);
    }

    fn set_waiting(&mut self, intent: &Intent, reason: String) {
        let waiting = WaitingInstance { model_id: intent.card.model_id.clone(), reason };
        self.emit(EventKind::InstanceWaiting { instance_id: intent.instance_id.clone(), waiting });
    }

    pub(super) fn remove(&mut self, id: &InstanceId) {
        self.master.trackers.remove(id);
        self.emit(EventKind::InstanceDeleted { instance_id: id.clone() });
        self.change(Change::Intent(id.clone(), None));
    }
}
