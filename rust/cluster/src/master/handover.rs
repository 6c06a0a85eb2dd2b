//! Moves an instance that serves on too few nodes back onto enough, make before break.
//!
//! The successor's nodes fetch their files while the instance serves. It takes over once they all
//! have them and the instance is idle. If it then fails to start, the instance returns to the
//! placement that worked, and the nodes that were added are left out for a while.

use std::collections::BTreeSet;
use std::sync::Arc;

use exo_types::{Instance, InstanceId, ModelId, NodeId};

use super::Round;
use super::placing::SearchDue;
use crate::PlacementGoal;
use crate::files::Candidates;
use crate::handover::{FilesVersion, Handover, HandoverPhase};
use crate::intent::Intent;
use crate::protocol::Change;
use crate::timing::{MEASUREMENT_WAIT, PLACEMENT_RETRY, handover_backoff};

/// After this many failed successors, a node's restart no longer earns it another try: it may be
/// the load that brings the node down.
const MAX_PROMPT_RETRIES: u32 = 3;

impl Round<'_> {
    pub(super) fn handover(&self, id: &InstanceId) -> Handover {
        self.log.replica.handovers.get(id).map(|it| Handover::clone(it)).unwrap_or_default()
    }

    pub(super) fn set_handover(&mut self, id: &InstanceId, handover: Handover) {
        if handover != self.handover(id) {
            let handover = (handover != Handover::default()).then(|| Arc::new(handover));
            self.change(Change::Handover(id.clone(), handover));
        }
    }

    /// For an instance that serves.
    pub(super) fn advance_handover(&mut self, intent: &Intent, instance: &Arc<Instance>) {
        if instance.nodes().count() >= intent.min_nodes {
            self.set_handover(&intent.instance_id, Handover::default());
            return;
        }
        match self.handover(&intent.instance_id).successor() {
            Some(successor) => self.take_over_when_ready(intent, instance, successor),
            None => self.choose_successor(intent),
        }
    }

    fn choose_successor(&mut self, intent: &Intent) {
        let id = &intent.instance_id;
        let mut handover = self.handover(id);
        if self.state().topology.nodes.len() < intent.min_nodes {
            self.set_handover(id, Handover { obstacle: None, ..handover });
            return;
        }
        if self.awaits_measurement() {
            return;
        }
        let due = self.begin_search(id);
        if due == SearchDue::No {
            return;
        }
        let rejected = self.still_rejected(intent, &handover);
        let capacity = self.capacity().without_nodes(&rejected);
        let anywhere = Intent { nodes: Vec::new(), ..intent.clone() };
        let goal = PlacementGoal::Exact(&anywhere);
        let found = self
            .search(&capacity, PlacementGoal::Exact(intent), Candidates::Unfailed)
            .or_else(|_| self.search(&capacity, goal, Candidates::Unfailed));
        match found {
            Ok(found) => {
                handover.phase = HandoverPhase::Fetching { successor: Arc::new(found.instance) };
                handover.obstacle = None;
            }
            // The failed start says more than a search without its nodes can.
            Err(_) if !rejected.is_empty() && handover.obstacle.is_some() => {}
            Err(_) if !rejected.is_empty() => {
                handover.obstacle = Some("it has failed to start on more".into());
            }
            Err(error) if due == SearchDue::ClusterChanged || handover.obstacle.is_none() => {
                let error = capacity.explain(goal, Candidates::Unfailed, error);
                handover.obstacle = Some(error.to_string());
            }
            Err(_) => {}
        }
        self.set_handover(id, handover);
    }

    /// Shares depend on speed, and an instance that serves can afford to wait for it.
    fn awaits_measurement(&self) -> bool {
        self.view.telemetry.keys().any(|node| self.is_being_measured(node, MEASUREMENT_WAIT))
    }

    fn still_rejected(&mut self, intent: &Intent, handover: &Handover) -> BTreeSet<NodeId> {
        if handover.rejected.is_empty() {
            return BTreeSet::new();
        }
        let now = self.view.now;
        let failed_at = *self.tracker(&intent.instance_id).successor_failed_at.get_or_insert(now);
        if now >= failed_at + handover_backoff(handover.failures) {
            return BTreeSet::new();
        }
        let mut rejected = BTreeSet::new();
        for (node, version) in &handover.rejected {
            let is_unchanged = *version == self.files_version(node, &intent.card.model_id);
            if is_unchanged || handover.failures >= MAX_PROMPT_RETRIES {
                rejected.insert(node.clone());
            }
        }
        rejected
    }

    fn files_version(&self, node: &NodeId, model: &ModelId) -> Option<FilesVersion> {
        let follower = self.master.followers.get(node)?;
        let arrivals = follower.report.arrivals.get(model).copied().unwrap_or(0);
        Some(FilesVersion { incarnation: follower.report_id.incarnation, arrivals })
    }

    fn take_over_when_ready(
        &mut self,
        intent: &Intent,
        instance: &Arc<Instance>,
        successor: &Instance,
    ) {
        if !self.is_informed() {
            return;
        }
        let id = &intent.instance_id;
        let mut has_files = true;
        for rank in successor.ranks() {
            let report = self.master.followers.get(rank.node).map(|follower| &follower.report);
            match report {
                Some(report) if !report.abandoned.contains(rank.runner) => {
                    has_files &= report.fetched.contains(rank.runner);
                }
                _ => return self.abandon_successor(id),
            }
        }
        let now = self.view.now;
        let used_at = self.tracker(id).attempt.used_at;
        if !has_files || used_at.is_some_and(|used_at| now < used_at + PLACEMENT_RETRY) {
            return;
        }
        // Memory and links may have changed during the download.
        match self.search(&self.capacity(), PlacementGoal::Again(successor), Candidates::All) {
            Ok(found) => {
                let phase = HandoverPhase::Starting { predecessor: instance.clone() };
                let handover = Handover { phase, ..self.handover(id) };
                self.commit(found);
                self.set_handover(id, handover);
            }
            Err(_) => self.abandon_successor(id),
        }
    }

    /// Keeps what earlier failures have shown.
    pub(super) fn abandon_successor(&mut self, id: &InstanceId) {
        self.set_handover(id, Handover { phase: HandoverPhase::Idle, ..self.handover(id) });
    }

    /// For a successor that has failed or lost a node before it was ready.
    pub(super) fn go_back(&mut self, intent: &Intent, predecessor: &Instance, reason: String) {
        let id = &intent.instance_id;
        let mut handover = self.handover(id);
        handover.phase = HandoverPhase::Idle;
        handover.failures = handover.failures.saturating_add(1);
        handover.obstacle = Some(format!("it has failed to start on more: {reason}"));
        handover.rejected.retain(|node, _| self.view.members.contains(node));
        for node in self.state().instances[id].nodes() {
            if predecessor.rank_on(node).is_none() {
                let version = self.files_version(node, &intent.card.model_id);
                handover.rejected.insert(node.clone(), version);
            }
        }
        self.set_handover(id, handover);
        self.tracker(id).successor_failed_at = Some(self.view.now);

        match self.search(&self.capacity(), PlacementGoal::Again(predecessor), Candidates::All) {
            Ok(found) => self.commit(found),
            Err(_) => self.place_again(intent, reason),
        }
    }
}
