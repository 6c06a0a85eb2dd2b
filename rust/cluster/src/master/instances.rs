//! Keeps every intent placed: notices losses and failures, and places again with backoff.

use std::collections::BTreeSet;
use std::sync::Arc;

use exo_types::{EventKind, Instance, InstanceId, NodeId, RunnerStatus, WaitingInstance};
use rand::Rng;

use super::Round;
use crate::capacity::{Capacity, Wish};
use crate::intent::Intent;
use crate::protocol::{Change, Refusal};
use crate::timing::{
    DISCOVERY_WAIT, EVICTION_SHELTER, MAX_FAILED_STARTS, PLACEMENT_RETRY, STABLE_AFTER, Time,
    backoff, reload_grace,
};
use crate::{Failure, failure};

/// What the master remembers of an instance. A successor starts afresh.
#[derive(Default)]
pub(super) struct Track {
    pub attempt: Attempt,
    /// Failures since it was last stable, which set the backoff.
    failures: u32,
    /// Failures since it was last ready, which are capped.
    failed_starts: u32,
    /// The nodes that were present when it failed for good, since it was last ready.
    failed_among: BTreeSet<NodeId>,
    /// When placement last found nothing better, and among which nodes.
    last_search: Option<(Time, Vec<NodeId>)>,
}

/// The part that concerns one placement.
#[derive(Default)]
pub(super) struct Attempt {
    /// A node that came back without its runner.
    pub lost: Option<NodeId>,
    pub failed_at: Option<Time>,
    missing_since: Option<Time>,
    ready_at: Option<Time>,
    used_at: Option<Time>,
}

impl Round<'_> {
    pub(super) fn track(&mut self, id: &InstanceId) -> &mut Track {
        self.master.tracks.entry(id.clone()).or_default()
    }

    pub(super) fn follow_stored_intents(&mut self) {
        let (stored, withdrawn) = (self.world.stored, self.master.withdrawn.take());
        for (id, intent) in self.ledger.replica.intents.clone() {
            if stored.deleted.contains(&intent.serial) || withdrawn.as_ref() == Some(&intent.serial)
            {
                self.remove(&id);
            }
        }
        for intent in stored.intents.values() {
            if !self.ledger.replica.intents.contains_key(&intent.instance_id)
                && !stored.deleted.contains(&intent.serial)
            {
                self.change(Change::Intent(intent.instance_id.clone(), Some(intent.clone())));
                self.wait(intent, "looking for the cluster's nodes".into());
            }
        }
    }

    pub(super) fn tend_instances(&mut self) {
        for (id, intent) in self.ledger.replica.intents.clone() {
            // An earlier instance may have evicted it.
            if !self.ledger.replica.intents.contains_key(&id) {
                continue;
            }
            match self.state().instances.get(&id).cloned() {
                Some(instance) => self.tend(&intent, &instance),
                None => self.place_waiting(&intent),
            }
        }
    }

    fn tend(&mut self, intent: &Intent, instance: &Instance) {
        if let Some(node) = self.lost_node(intent, instance) {
            self.wait(intent, format!("its runner on node {node} was lost"));
            self.place_waiting(intent);
        } else if let Some(failure) = failure(self.state(), instance) {
            self.retry(intent, failure);
        } else if self.state().is_serving(instance) {
            let (now, in_use) = (self.world.now, self.is_in_use(instance));
            let track = self.track(&intent.instance_id);
            track.failed_starts = 0;
            track.failed_among.clear();
            if now > *track.attempt.ready_at.get_or_insert(now) + STABLE_AFTER {
                track.failures = 0;
            }
            if in_use {
                track.attempt.used_at = Some(now);
            } else if instance.nodes().count() < intent.min_nodes {
                self.widen(intent);
            }
        }
    }

    /// A node that ended is lost at once; one that fell silent, after the time a reload takes.
    fn lost_node(&mut self, intent: &Intent, instance: &Instance) -> Option<NodeId> {
        let world = self.world;
        let mut absent = instance.nodes().filter(|node| !world.members.contains(*node)).peekable();
        let attempt = &mut self.track(&intent.instance_id).attempt;
        attempt.missing_since = absent.peek().map(|_| attempt.missing_since.unwrap_or(world.now));
        let grace = reload_grace(intent.card.storage_size.in_bytes);
        let overdue = attempt.missing_since.is_some_and(|since| world.now >= since + grace);
        let absent = absent.find(|node| overdue || world.closed.contains(*node));
        attempt.lost.as_ref().or(absent).cloned()
    }

    fn retry(&mut self, intent: &Intent, Failure { runner, message, permanent }: Failure) {
        let now = self.world.now;
        let track = self.track(&intent.instance_id);
        if track.attempt.failed_at.is_none() {
            track.failures = track.failures.saturating_add(1);
            track.failed_starts += u32::from(track.attempt.ready_at.is_none());
        }
        let failed_at = *track.attempt.failed_at.get_or_insert(now);
        // A failed start always pauses, so that a rank which knows the real cause can be heard.
        let pause = backoff(track.failures.saturating_sub(1).max(track.failed_starts));
        if permanent {
            return self.retry_if_a_node_is_new(intent, message);
        }
        if track.failed_starts >= MAX_FAILED_STARTS {
            let message = format!("gave up after {MAX_FAILED_STARTS} attempts: {message}");
            let mut runner_status = self.state().runners[&runner].clone();
            if let RunnerStatus::Failed { error_message, permanent, .. } = &mut runner_status {
                (*error_message, *permanent) = (Some(message), true);
            }
            self.emit(EventKind::RunnerStatusUpdated { runner_id: runner, runner_status });
        } else if now >= failed_at + pause {
            self.wait(intent, message);
            self.place_waiting(intent);
        }
    }

    /// A node that was away may have what was missing, such as the model's files. Each node earns
    /// one more try, however often it comes and goes.
    fn retry_if_a_node_is_new(&mut self, intent: &Intent, message: String) {
        let nodes = self.state().topology.nodes.clone();
        let track = self.track(&intent.instance_id);
        let known = track.failed_among.len();
        track.failed_among.extend(nodes);
        if known > 0 && track.failed_among.len() > known {
            self.wait(intent, message);
            self.place_waiting(intent);
        }
    }

    fn place_waiting(&mut self, intent: &Intent) {
        if self.world.now < DISCOVERY_WAIT && !intent.on_demand {
            return;
        }
        let Some(nodes_changed) = self.begin_search(&intent.instance_id) else { return };
        match self.place(Wish::Nearest(intent)) {
            Ok(()) => {}
            Err(_) if intent.on_demand => self.remove(&intent.instance_id),
            // The sums in a reason drift with every reading, which is not worth an event.
            Err(refusal) if nodes_changed => self.set_waiting(intent, refusal.to_string()),
            Err(_) => {}
        }
    }

    /// Moves an idle instance back onto as many nodes as its user asked for.
    fn widen(&mut self, intent: &Intent) {
        let now = self.world.now;
        let used_at = self.track(&intent.instance_id).attempt.used_at;
        if used_at.is_some_and(|used_at| now < used_at + PLACEMENT_RETRY)
            || self.state().topology.nodes.len() < intent.min_nodes
            || self.begin_search(&intent.instance_id).is_none()
        {
            return;
        }
        let anywhere = Intent { nodes: Vec::new(), ..intent.clone() };
        // Where neither fits, the instance stays as it is.
        let _ = self.place(Wish::Exact(intent)).or_else(|_| self.place(Wish::Exact(&anywhere)));
    }

    /// If a search is due, notes it and returns whether the nodes differ from the last one's.
    fn begin_search(&mut self, id: &InstanceId) -> Option<bool> {
        if !self.is_informed() {
            return None;
        }
        let (now, nodes) = (self.world.now, self.state().topology.nodes.clone());
        let last = &mut self.track(id).last_search;
        let nodes_changed = last.as_ref().is_none_or(|(_, among)| *among != nodes);
        let is_due =
            nodes_changed || last.as_ref().is_some_and(|(at, _)| now >= *at + PLACEMENT_RETRY);
        is_due.then(|| {
            *last = Some((now, nodes));
            nodes_changed
        })
    }

    /// Places the wish, evicting as few idle on-demand instances as will do, oldest use first.
    pub(super) fn place(&mut self, wish: Wish<'_>) -> Result<(), Refusal> {
        let followers = &self.master.followers;
        let usable = self.world.telemetry.iter().map(|(node, (_, telemetry))| (node, telemetry));
        let usable = usable.filter(|(node, _)| followers.get(*node).is_some_and(|it| it.admitted));
        let capacity = Capacity::new(&self.ledger.replica, usable);
        let (idle, seed) = (self.evictable(), self.rng.r#gen());

        let fits = |count| Some((capacity.place_without(wish, &idle[..count], seed).ok()?, count));
        let Some((instance, count)) = (0..=idle.len()).find_map(fits) else {
            let error = capacity.place_without(wish, &idle, seed).err();
            let reason = error.map(|error| error.to_string()).unwrap_or_default();
            let would_fit = capacity.place(wish, seed).is_ok();
            return Err(if would_fit {
                Refusal::Busy(reason)
            } else {
                Refusal::Impossible(reason)
            });
        };
        for id in &idle[..count] {
            let shares_a_node =
                |other: &Arc<Instance>| other.nodes().any(|node| instance.rank_on(node).is_some());
            if self.state().instances.get(id).is_some_and(shares_a_node) {
                self.remove(id);
            }
        }
        self.track(&instance.instance_id).attempt = Attempt::default();
        self.emit(EventKind::InstanceCreated { instance: Arc::new(instance) });
        Ok(())
    }

    fn evictable(&self) -> Vec<InstanceId> {
        let idle_since = |(id, instance): (&InstanceId, &Arc<Instance>)| {
            let attempt = &self.master.tracks.get(id)?.attempt;
            let ready_at = attempt.ready_at?;
            let is_idle = self.ledger.replica.intents.get(id)?.on_demand
                && !self.is_in_use(instance)
                && (attempt.used_at.is_some() || self.world.now >= ready_at + EVICTION_SHELTER);
            is_idle.then(|| (attempt.used_at.unwrap_or(ready_at), id.clone()))
        };
        let mut idle: Vec<_> = self.state().instances.iter().filter_map(idle_since).collect();
        idle.sort();
        idle.into_iter().map(|(_, id)| id).collect()
    }

    fn is_in_use(&self, instance: &Instance) -> bool {
        instance.runners().any(|id| self.state().runners.get(id) == Some(&RunnerStatus::Running))
    }

    /// Takes away the instance's placement, if it has one.
    fn wait(&mut self, intent: &Intent, reason: String) {
        self.track(&intent.instance_id).last_search = None;
        self.set_waiting(intent, reason);
    }

    fn set_waiting(&mut self, intent: &Intent, reason: String) {
        let waiting = WaitingInstance { model_id: intent.card.model_id.clone(), reason };
        self.emit(EventKind::InstanceWaiting { instance_id: intent.instance_id.clone(), waiting });
    }

    pub(super) fn remove(&mut self, id: &InstanceId) {
        self.master.tracks.remove(id);
        self.emit(EventKind::InstanceDeleted { instance_id: id.clone() });
        self.change(Change::Intent(id.clone(), None));
    }
}
