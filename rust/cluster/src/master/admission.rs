//! Takes in a node that has just joined, restarted or changed master, with whatever it runs.

use exo_types::{EventKind, Instance, NodeId, Rank, RunnerStatus};

use super::instances::Attempt;
use super::{Follower, Round};
use crate::placement::needs;
use crate::protocol::{Change, ReportId, RunnerReport};
use crate::replica::failure;
use crate::timing::JOIN_WAIT;

/// How far along a placement is, from worst to best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Readiness {
    /// A rank is missing, has failed or has expired.
    Broken,
    Starting,
    /// One rank has a request, while another has not yet reported that it is ready.
    StartingInUse,
    Ready,
    ReadyInUse,
}

impl Round<'_> {
    /// Returns the nodes that are now due a snapshot.
    pub(super) fn admit_followers(&mut self) -> Vec<(NodeId, ReportId)> {
        let mut due = Vec::new();
        for (node, follower) in &self.master.followers {
            if !follower.admitted && self.can_admit(follower) {
                due.push((node.clone(), follower.report_id));
            }
        }
        for (node, _) in &due {
            self.admit(node);
        }
        due
    }

    fn admit(&mut self, node: &NodeId) {
        let follower = self.master.followers.get_mut(node).expect("only followers are admitted");
        follower.admitted = true;
        self.master.mirrored_version = None;
        let report = follower.report.clone();
        for instance in self.state().instances.clone().values() {
            if let Some(rank) = instance.rank_on(node)
                && !report.runners.contains_key(rank.runner)
            {
                self.tracker(&instance.instance_id).attempt.lost_node = Some(node.clone());
            }
        }
        for runner in report.runners.values() {
            self.adopt_if_better(runner);
        }
    }

    /// A placement that is new to us can be compared only once all of its nodes have reported.
    fn can_admit(&self, follower: &Follower) -> bool {
        let is_known = |instance: &Instance| {
            self.is_current(instance)
                || instance.nodes().all(|node| self.master.followers.contains_key(node))
        };
        self.view.now > follower.since + JOIN_WAIT
            || follower.report.runners.values().all(|runner| is_known(&runner.instance))
    }

    pub(super) fn is_current(&self, instance: &Instance) -> bool {
        let current = self.state().instances.get(&instance.instance_id);
        current.is_some_and(|current| current.runners().eq(instance.runners()))
    }

    /// After a split, both sides may have placed the same instance. The placement that is further
    /// along stays, and on a tie ours does.
    fn adopt_if_better(&mut self, runner: &RunnerReport) {
        let RunnerReport { instance, intent, handover, .. } = runner;
        let id = &instance.instance_id;
        let is_well_formed = intent.instance_id == *id && !instance.ranks().is_empty();
        let is_deleted = self.view.stored.deleted.contains(&intent.command_id);
        if !is_well_formed || is_deleted || self.is_current(instance) {
            return;
        }
        let ours = match self.state().instances.get(id) {
            Some(ours) => self.readiness(ours),
            None => Readiness::Broken,
        };
        // A successor that has failed still knows the way back to what worked.
        let has_way_back = handover.as_ref().is_some_and(|it| it.predecessor().is_some());
        if self.readiness(instance) > ours || (ours == Readiness::Broken && has_way_back) {
            self.change(Change::Intent(id.clone(), Some(intent.clone())));
            self.emit(EventKind::InstanceCreated { instance: instance.clone() });
            self.change(Change::Handover(id.clone(), handover.clone()));
            self.tracker(id).attempt = Attempt::default();
            self.tracker(id).attempt.lost_node = self.node_without_its_runner(instance);
            for node in instance.nodes() {
                self.displace_overflow(node);
            }
        }
    }

    /// One that was admitted earlier, and would start the runner afresh in room that it may lack.
    fn node_without_its_runner(&self, instance: &Instance) -> Option<NodeId> {
        let lacks_runner = |rank: &Rank<'_>| {
            let follower = self.master.followers.get(rank.node);
            follower.is_some_and(|it| it.admitted && !it.report.runners.contains_key(rank.runner))
        };
        instance.ranks().into_iter().find(lacks_runner).map(|rank| rank.node.clone())
    }

    /// The room of an adopted placement may have been given to another meanwhile. Those that have
    /// yet to load then give way, until the rest fit.
    fn displace_overflow(&mut self, node: &NodeId) {
        let Some((_, telemetry)) = self.view.telemetry.get(node) else { return };
        let mut reserved = 0_u64;
        let mut starting = Vec::new();
        for (id, instance) in &self.state().instances {
            let Some(&bytes) = needs(instance).get(node) else { continue };
            let is_displaced =
                self.master.trackers.get(id).is_some_and(|it| it.attempt.is_displaced);
            if is_displaced || failure(self.state(), instance).is_some_and(|it| it.permanent) {
                continue;
            }
            reserved = reserved.saturating_add(bytes);
            let readiness = self.readiness(instance);
            if readiness < Readiness::Ready && !self.state().is_serving(instance) {
                starting.push((readiness, id.clone(), bytes));
            }
        }
        starting.sort();
        for (_, id, bytes) in starting {
            if reserved > telemetry.room() {
                self.tracker(&id).attempt.is_displaced = true;
                reserved = reserved.saturating_sub(bytes);
            }
        }
    }

    fn readiness(&self, instance: &Instance) -> Readiness {
        let mut is_ready = true;
        let mut is_in_use = false;
        for rank in instance.ranks() {
            let follower = self.master.followers.get(rank.node);
            let runner = follower.and_then(|follower| follower.report.runners.get(rank.runner));
            let runner = runner.filter(|runner| !runner.has_expired());
            match runner.map(|runner| &runner.status) {
                None | Some(RunnerStatus::Failed { .. }) => return Readiness::Broken,
                Some(status) => {
                    is_ready &= status.is_serving();
                    is_in_use |= *status == RunnerStatus::Running;
                }
            }
        }
        match (is_ready, is_in_use) {
            (false, false) => Readiness::Starting,
            (false, true) => Readiness::StartingInUse,
            (true, false) => Readiness::Ready,
            (true, true) => Readiness::ReadyInUse,
        }
    }
}
