//! Adds to a refusal what the user can do about it.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use exo_types::InstanceId;

use super::{Capacity, PlacementGoal};
use crate::files::Candidates;
use crate::placement::{self, PlacementError, Refusal};

impl Capacity {
    /// `error` is what a search among the candidates gave. This searches again, once for each
    /// instance, so it is only for a message that will be shown.
    pub(crate) fn explain(
        &self,
        goal: PlacementGoal<'_>,
        candidates: Candidates,
        mut error: PlacementError,
    ) -> PlacementError {
        let Some(card) = goal.card().filter(|_| !error.is_permanent()) else { return error };
        let is_busy = self.fits_without_on_demand(goal, candidates);
        let obstacles = self.files(card).obstacles(candidates);
        if !is_busy && !obstacles.is_empty() && self.fits_without_on_demand(goal, Candidates::All) {
            let model = &card.model_id;
            error = Refusal::Nodes.because(format!(
                "Cannot place {model}: too few nodes can get and load its files."
            ));
        }
        for obstacle in obstacles {
            error.add_sentence(&format!("Node {obstacle}"));
        }
        for (_, name) in self.departed.iter().filter(|_| !is_busy) {
            error.add_sentence(&format!(
                "Node {name} has left: start exo there again, or check its network"
            ));
        }

        let mut in_the_way = self.in_the_way(goal, candidates);
        // Unless they are busy, those loaded on demand give way by themselves.
        in_the_way.retain(|id| is_busy || !self.on_demand.contains(id));
        let models: BTreeSet<_> =
            in_the_way.iter().map(|id| self.state.instances[id].model_id()).collect();
        let stops: Vec<_> = models.iter().map(|model| format!("`exo stop {model}`")).collect();
        if !stops.is_empty() {
            error.add_sentence(&format!("To make room, run {}", stops.join(" and ")));
        }
        error
    }

    /// Instances that must all go for the goal to fit, small ones rather than large. None if it
    /// would not fit anyway.
    fn in_the_way(&self, goal: PlacementGoal<'_>, candidates: Candidates) -> Vec<InstanceId> {
        let fits = |gone: &[InstanceId]| self.place_without(goal, candidates, gone, 0).is_ok();
        let mut gone: Vec<_> = self.state.instances.keys().cloned().collect();
        gone.retain(|id| id != goal.instance_id());
        if gone.is_empty() || !fits(&gone) {
            return Vec::new();
        }
        gone.sort_by_cached_key(|id| {
            let bytes: u64 = placement::needs(&self.state.instances[id]).values().sum();
            (self.on_demand.contains(id), Reverse(bytes))
        });
        for id in gone.clone() {
            let others: Vec<_> = gone.iter().filter(|other| **other != id).cloned().collect();
            if fits(&others) {
                gone = others;
            }
        }
        gone
    }
}
