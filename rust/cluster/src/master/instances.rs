//! Keeps every intent placed: notices losses and failures, and places again with backoff.

use std::collections::BTreeSet;
use std::sync::Arc;

use exo_types::{
    DownloadKind, EventKind, Instance, InstanceId, NodeId, RunnerStatus, WaitingInstance,
};

use super::Round;
use super::placing::{Found, LastSearch, SearchDue};
use crate::PlacementGoal;
use crate::files::Candidates;
use crate::intent::Intent;
use crate::protocol::{Change, OUTDATED, RunnerReport};
use crate::replica::{Failure, failure};
use crate::timing::{
    BRIEF_MEASUREMENT_WAIT, DISCOVERY_WAIT, MAX_FAILED_STARTS, STABLE_AFTER, Time, backoff,
    reload_grace,
};

/// What the master remembers of an instance. The next master starts afresh.
#[derive(Default)]
pub(super) struct InstanceTracker {
    pub attempt: Attempt,
    /// Failures since it was last stable, which set the backoff.
    failures: u32,
    /// Failures since it was last ready, which are capped.
    failed_starts: u32,
    /// The nodes that were present when it failed for good, since it was last ready.
    failed_among: BTreeSet<NodeId>,
    /// Those of them that had the model.
    failed_among_holders: BTreeSet<NodeId>,
    /// The nodes of its last placement.
    ran_on: Vec<NodeId>,
    pub last_search: Option<LastSearch>,
    pub successor_failed_at: Option<Time>,
}

/// The part that concerns one placement.
#[derive(Default)]
pub(super) struct Attempt {
    /// A node that came back without its runner.
    pub lost_node: Option<NodeId>,
    /// A placement that was adopted has left no room for this one, which had yet to load.
    pub is_displaced: bool,
    pub failed_at: Option<Time>,
    /// Since when one of its nodes has not been a member.
    missing_since: Option<Time>,
    pub ready_at: Option<Time>,
    pub used_at: Option<Time>,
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

    fn reconcile_placed(&mut self, intent: &Intent, instance: &Arc<Instance>) {
        if let Some(node) = self.lost_node(intent, instance) {
            let name = self.view.names.of(&node);
            let reason = if self.view.members.contains(&node) {
                format!("its runner on {name} was lost")
            } else {
                format!("it ran on {name}, which has left")
            };
            self.on_loss(intent, reason);
        } else if self.tracker(&intent.instance_id).attempt.is_displaced {
            self.on_loss(intent, "another instance has taken its room".into());
        } else if let Some(reason) = self.dead_link(instance) {
            self.on_dead_link(intent, reason);
        } else if self.any_rank_reports(instance, |runner| runner.is_outdated) {
            self.place_again(intent, OUTDATED.into());
        } else if let Some(failure) = failure(self.state(), instance) {
            self.on_failure(intent, instance, failure);
        } else if self.state().is_serving(instance) {
            self.on_serving(intent, instance);
        }
    }

    fn any_rank_reports(&self, instance: &Instance, fact: impl Fn(&RunnerReport) -> bool) -> bool {
        instance.ranks().iter().any(|rank| {
            let follower = self.master.followers.get(rank.node);
            follower.and_then(|it| it.report.runners.get(rank.runner)).is_some_and(&fact)
        })
    }

    fn on_serving(&mut self, intent: &Intent, instance: &Arc<Instance>) {
        let now = self.view.now;
        let is_in_use = self.is_in_use(instance);
        let tracker = self.tracker(&intent.instance_id);
        tracker.failed_starts = 0;
        tracker.failed_among.clear();
        tracker.failed_among_holders.clear();
        let ready_at = *tracker.attempt.ready_at.get_or_insert(now);
        if now > ready_at + STABLE_AFTER {
            tracker.failures = 0;
        }
        if is_in_use {
            tracker.attempt.used_at = Some(now);
        }
        self.advance_handover(intent, instance);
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

    fn on_failure(&mut self, intent: &Intent, instance: &Instance, failure: Failure) {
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
        let is_out_of_attempts = tracker.failed_starts >= MAX_FAILED_STARTS;
        let is_successor = self.handover(&intent.instance_id).predecessor().is_some();
        match (failure.permanent, is_successor) {
            (true, true) => self.on_loss(intent, failure.message),
            (true, false) => self.on_permanent_failure(intent, instance, failure),
            (false, false) if is_out_of_attempts => self.give_up(failure),
            (false, _) if now >= failed_at + pause => self.on_loss(intent, failure.message),
            (false, _) => {}
        }
    }

    /// Replaces a placement that is of no more use.
    pub(super) fn on_loss(&mut self, intent: &Intent, reason: String) {
        match self.handover(&intent.instance_id).predecessor() {
            Some(predecessor) => self.go_back(intent, predecessor, reason),
            None => self.place_again(intent, reason),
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

    /// The instance stays as it is, with its error on show, until something gives cause for hope.
    fn on_permanent_failure(&mut self, intent: &Intent, instance: &Instance, failure: Failure) {
        let (id, model) = (&intent.instance_id, &intent.card.model_id);
        let ranks = instance.ranks();
        if self.any_rank_reports(instance, |runner| runner.is_worth_retrying) {
            self.tracker(id).failed_starts = 0;
            self.place_again(intent, failure.message);
            return;
        }

        let Some(rank) = ranks.iter().find(|rank| *rank.runner == failure.runner) else { return };
        let download = self.state().download(rank.node, model);
        let could_not_fetch =
            download.is_some_and(|it| matches!(it.kind, DownloadKind::Failed { .. }));
        let access = self.log.replica.access.get(rank.node);
        let is_passed_over = access.is_some_and(|access| access.failed.contains_key(model));
        if is_passed_over && self.begin_search(id) != SearchDue::No {
            // A model that does not load, or whose download a user has stopped, is not worth
            // downloading to another node.
            let candidates =
                if could_not_fetch { Candidates::Fetchers } else { Candidates::Holders };
            let goal = PlacementGoal::Nearest(intent);
            if let Ok(found) = self.search(&self.capacity(), goal, candidates) {
                self.abandon_successor(id);
                self.commit(found);
                return;
            }
        }
        if self.has_new_source(intent, could_not_fetch) {
            self.place_again(intent, failure.message);
        }
    }

    /// A node that was away may have what was missing, and one that has got the files can pass
    /// them on. Each node earns one more try for each, however often it comes and goes.
    fn has_new_source(&mut self, intent: &Intent, could_not_fetch: bool) -> bool {
        let state = &self.log.replica.state;
        let tracker = self.master.trackers.entry(intent.instance_id.clone()).or_default();
        let is_first_failure = tracker.failed_among.is_empty();
        let mut has_new_source = false;
        for node in &state.topology.nodes {
            has_new_source |= tracker.failed_among.insert(node.clone());
            if state.download(node, &intent.card.model_id).is_some_and(|it| it.is_complete()) {
                let is_new_holder = tracker.failed_among_holders.insert(node.clone());
                has_new_source |= is_new_holder && could_not_fetch;
            }
        }
        has_new_source && !is_first_failure
    }

    pub(super) fn place_again(&mut self, intent: &Intent, reason: String) {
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
        let (capacity, goal) = (self.capacity(), PlacementGoal::Nearest(intent));
        let candidates = capacity.candidates_for(goal);
        match self.search(&capacity, goal, candidates) {
            Ok(found) if self.has_guessed_shares(&found.instance) => {
                match self.search_without_newcomers(intent) {
                    Some(found) => self.commit(found),
                    None => self.tracker(&intent.instance_id).last_search = None,
                }
            }
            Ok(found) => self.commit(found),
            Err(_) if intent.on_demand => self.remove(&intent.instance_id),
            Err(_) if due == SearchDue::ClusterChanged && self.has_only_visitors() => {
                self.set_waiting(intent, "no node that runs models is up".into());
            }
            Err(error) if due == SearchDue::ClusterChanged => {
                let error = capacity.explain(goal, candidates, error);
                let loss = self.note_on_loss(&intent.instance_id);
                self.set_waiting(intent, format!("{loss}{error}"));
            }
            // The sums in a reason drift with every reading, which is not worth an event.
            Err(_) => {}
        }
    }

    /// Shares are chosen once, so a split is worth a short wait for a node's speed.
    fn has_guessed_shares(&self, instance: &Instance) -> bool {
        instance.nodes().count() > 1
            && instance.nodes().any(|node| self.is_being_measured(node, BRIEF_MEASUREMENT_WAIT))
    }

    /// Recovery from a fault does not wait for a node that only happens to be joining.
    fn search_without_newcomers(&mut self, intent: &Intent) -> Option<Found> {
        let mut newcomers = self.view.members.clone();
        newcomers.retain(|node| self.is_being_measured(node, BRIEF_MEASUREMENT_WAIT));
        let ran_on = &self.tracker(&intent.instance_id).ran_on;
        if ran_on.is_empty() || ran_on.iter().any(|node| newcomers.contains(node)) {
            return None;
        }
        let capacity = self.capacity().without_nodes(&newcomers);
        let goal = PlacementGoal::Nearest(intent);
        self.search(&capacity, goal, capacity.candidates_for(goal)).ok()
    }

    /// Begins the reason for waiting with its real cause, of which a lack of room only follows.
    fn note_on_loss(&mut self, id: &InstanceId) -> String {
        let view = self.view;
        let ran_on = self.tracker(id).ran_on.iter();
        let gone: Vec<_> = ran_on.filter(|node| !view.members.contains(*node)).collect();
        match gone.len() {
            0 => String::new(),
            1 => format!("It ran on {}, which has left. ", view.names.list(gone)),
            _ => format!("It ran on {}, which have left. ", view.names.list(gone)),
        }
    }

    /// Takes away the instance's placement, if it has one.
    fn unplace(&mut self, intent: &Intent, reason: String) {
        let instance = self.state().instances.get(&intent.instance_id);
        let ran_on = instance.into_iter().flat_map(|it| it.nodes()).cloned().collect();
        let tracker = self.tracker(&intent.instance_id);
        tracker.ran_on = ran_on;
        tracker.last_search = None;
        self.abandon_successor(&intent.instance_id);
        self.set_waiting(intent, reason);
    }

    fn set_waiting(&mut self, intent: &Intent, reason: String) {
        let waiting = WaitingInstance { model_id: intent.card.model_id.clone(), reason };
        self.emit(EventKind::InstanceWaiting { instance_id: intent.instance_id.clone(), waiting });
    }

    /// Shares the leases that nodes report, and removes the instances whose leases have run out.
    pub(super) fn review_leases(&mut self) {
        for (_, report) in self.admitted_reports() {
            for runner in report.runners.values() {
                let id = &runner.instance.instance_id;
                let Some(lease) = runner.lease else { continue };
                if !self.is_current(&runner.instance) {
                    continue;
                }
                if lease.has_expired {
                    self.delete(id, true);
                } else if self.log.replica.leases.get(id) != Some(&lease) {
                    self.change(Change::Lease(id.clone(), lease));
                }
            }
        }
    }

    pub(super) fn remove(&mut self, id: &InstanceId) {
        self.delete(id, false);
    }

    fn delete(&mut self, id: &InstanceId, was_idle: bool) {
        self.master.trackers.remove(id);
        self.emit(EventKind::InstanceDeleted { instance_id: id.clone(), was_idle });
        self.change(Change::Intent(id.clone(), None));
    }
}
