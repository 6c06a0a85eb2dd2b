//! Searches for a placement, and carries it out.

use std::collections::BTreeSet;
use std::sync::Arc;

use exo_types::{EventKind, Instance, InstanceId, NodeId, RunnerStatus};
use rand::Rng;

use super::Round;
use super::instances::Attempt;
use crate::files::Candidates;
use crate::placement::PlacementError;
use crate::protocol::Refusal;
use crate::timing::{EVICTION_GRACE, PLACEMENT_RETRY, Time};
use crate::{Capacity, PlacementGoal};

/// The last search for an instance's placement, which limits how often another is made.
pub(super) struct LastSearch {
    at: Time,
    nodes: Vec<NodeId>,
    instances: Vec<InstanceId>,
}

/// Whether to search for a placement now, and why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SearchDue {
    No,
    /// It is the first search, or the nodes or instances differ from the last one's.
    ClusterChanged,
    RetryElapsed,
}

/// A placement, and the instances that must give way to it.
pub(super) struct Found {
    pub instance: Instance,
    evicted: Vec<InstanceId>,
}

impl Round<'_> {
    /// If a search is due, records it as the last one.
    pub(super) fn begin_search(&mut self, id: &InstanceId) -> SearchDue {
        if !self.is_informed() {
            return SearchDue::No;
        }
        let (now, state) = (self.view.now, &self.log.replica.state);
        let last_search = &mut self.master.trackers.entry(id.clone()).or_default().last_search;
        let is_same_cluster = |last: &LastSearch| {
            last.nodes == state.topology.nodes && last.instances.iter().eq(state.instances.keys())
        };
        let due = match last_search {
            Some(last) if is_same_cluster(last) && now < last.at + PLACEMENT_RETRY => {
                return SearchDue::No;
            }
            Some(last) if is_same_cluster(last) => SearchDue::RetryElapsed,
            _ => SearchDue::ClusterChanged,
        };
        let instances = state.instances.keys().cloned().collect();
        *last_search = Some(LastSearch { at: now, nodes: state.topology.nodes.clone(), instances });
        due
    }

    /// Whether the node arrived less than `limit` ago, and has yet to say how fast it is.
    pub(super) fn is_being_measured(&self, node: &NodeId, limit: Time) -> bool {
        let telemetry = self.view.telemetry.get(node);
        telemetry.is_some_and(|(_, telemetry)| telemetry.compute.bytes_per_second.is_none())
            && self.master.arrivals.get(node).is_some_and(|&at| self.view.now < at + limit)
    }

    /// Places the goal, or says what is in the way.
    pub(super) fn place(&mut self, goal: PlacementGoal<'_>) -> Result<(), Refusal> {
        let capacity = self.capacity();
        let candidates = capacity.candidates_for(goal);
        let error = match self.search(&capacity, goal, candidates) {
            Ok(found) => {
                self.commit(found);
                return Ok(());
            }
            Err(error) => error,
        };
        let is_busy = capacity.fits_without_on_demand(goal, candidates);
        let message = capacity.explain(goal, candidates, error).to_string();
        Err(if is_busy { Refusal::Busy(message) } else { Refusal::Impossible(message) })
    }

    /// Counts on as few idle on-demand instances as will do to give way, least recently used first.
    pub(super) fn search(
        &mut self,
        capacity: &Capacity,
        goal: PlacementGoal<'_>,
        candidates: Candidates,
    ) -> Result<Found, PlacementError> {
        let mut idle = self.evictable();
        idle.retain(|id| id != goal.instance_id());
        let seed = self.rng.r#gen();

        let mut num_evicted = 0;
        let instance = loop {
            match capacity.place_without(goal, candidates, &idle[..num_evicted], seed) {
                Ok(instance) => break instance,
                Err(_) if num_evicted < idle.len() => num_evicted += 1,
                Err(error) => return Err(error),
            }
        };
        idle.truncate(num_evicted);
        idle.retain(|id| {
            self.state().instances[id].nodes().any(|node| instance.rank_on(node).is_some())
        });
        Ok(Found { instance, evicted: idle })
    }

    pub(super) fn commit(&mut self, Found { instance, evicted }: Found) {
        for id in &evicted {
            self.remove(id);
        }
        let tracker = self.tracker(&instance.instance_id);
        tracker.attempt = Attempt::default();
        tracker.last_search = None;
        self.emit(EventKind::InstanceCreated { instance: Arc::new(instance) });
    }

    /// Of the admitted nodes only, and of no visitor.
    pub(super) fn capacity(&self) -> Capacity {
        let is_admitted = |node| self.master.followers.get(node).is_some_and(|it| it.admitted);
        let admitted = self.view.telemetry.iter().filter(|&(node, _)| is_admitted(node));
        Capacity::new(&self.log.replica, admitted.map(|(node, (_, telemetry))| (node, telemetry)))
            .without_nodes(&self.visitors())
            .with_names(self.view.names)
    }

    pub(super) fn has_only_visitors(&self) -> bool {
        let (visitors, workers) = (self.visitors(), &self.state().topology.nodes);
        !workers.is_empty() && workers.iter().all(|node| visitors.contains(node))
    }

    fn visitors(&self) -> BTreeSet<NodeId> {
        let visitors = self.master.followers.iter().filter(|(_, it)| it.report.is_visitor);
        visitors.map(|(node, _)| node.clone()).collect()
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

    pub(super) fn is_in_use(&self, instance: &Instance) -> bool {
        instance.runners().any(|id| self.state().runners.get(id) == Some(&RunnerStatus::Running))
    }
}
