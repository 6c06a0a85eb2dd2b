//! Takes in a node that has just joined, restarted or changed master, with whatever it runs.

use exo_types::{EventKind, Instance, NodeId, RunnerStatus};

use super::{Follower, Round};
use crate::protocol::{Change, RunnerReport, Stamp};
use crate::timing::JOIN_WAIT;

impl Round<'_> {
    /// Returns the nodes that are now due a snapshot.
    pub(super) fn admit(&mut self) -> Vec<(NodeId, Stamp)> {
        let followers = self.master.followers.iter();
        let due = followers.filter(|(_, follower)| !follower.admitted && self.can_judge(follower));
        let due: Vec<_> = due.map(|(id, it)| (id.clone(), it.stamp, it.report.clone())).collect();
        for (node, _, report) in &due {
            for instance in self.state().instances.clone().values() {
                let rank = instance.rank_on(node);
                if rank.is_some_and(|rank| !report.runners.contains_key(rank.runner)) {
                    self.track(&instance.instance_id).attempt.lost = Some(node.clone());
                }
            }
            report.runners.values().for_each(|runner| self.adopt_if_better(runner));
            self.master.followers.entry(node.clone()).and_modify(|it| it.admitted = true);
        }
        due.into_iter().map(|(node, stamp, _)| (node, stamp)).collect()
    }

    /// An instance that is new to us can be judged only once all of its nodes have reported.
    fn can_judge(&self, follower: &Follower) -> bool {
        let is_known = |instance: &Instance| {
            self.is_current(instance)
                || instance.nodes().all(|node| self.master.followers.contains_key(node))
        };
        self.world.now > follower.since + JOIN_WAIT
            || follower.report.runners.values().all(|runner| is_known(&runner.instance))
    }

    fn is_current(&self, instance: &Instance) -> bool {
        let current = self.state().instances.get(&instance.instance_id);
        current.is_some_and(|current| current.runners().eq(instance.runners()))
    }

    /// After a split, both sides may have placed the same instance. The placement that is further
    /// along stays, and on a tie ours does.
    fn adopt_if_better(&mut self, RunnerReport { instance, intent, .. }: &RunnerReport) {
        let id = &instance.instance_id;
        let is_sound = intent.instance_id == *id && !instance.ranks().is_empty();
        if !is_sound
            || self.is_current(instance)
            || self.world.stored.deleted.contains(&intent.serial)
        {
            return;
        }
        let ours = self.state().instances.get(id).and_then(|ours| self.merit(ours));
        if self.merit(instance) > ours {
            self.change(Change::Intent(id.clone(), Some(intent.clone())));
            self.emit(EventKind::InstanceCreated { instance: instance.clone() });
            self.track(id).attempt = Default::default();
        }
    }

    /// Whether a placement is ready, then whether it is in use; unset if a rank is missing or dead.
    fn merit(&self, instance: &Instance) -> Option<(bool, bool)> {
        instance.ranks().iter().try_fold((true, false), |(ready, busy), rank| {
            match &self.master.followers.get(rank.node)?.report.runners.get(rank.runner)?.status {
                RunnerStatus::Failed { .. } => None,
                status => {
                    Some((ready && status.is_serving(), busy || *status == RunnerStatus::Running))
                }
            }
        })
    }
}
