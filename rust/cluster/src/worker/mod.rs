//! Keeps this node's runners in step with the instances that the master assigned to it.
//!
//! A runner id is used for one attempt. After a failure the worker only reports; it is the master
//! that decides whether to try again, under new ids.

mod setbacks;
mod staging;

use std::collections::{BTreeMap, BTreeSet};
use std::mem::discriminant;
use std::sync::Arc;

use exo_types::runner::{Heartbeat, Phase};
use exo_types::{
    CommandId, Download, DownloadKind, Instance, KeepAlive, LinkStatus, ModelId, ModelTask, NodeId,
    RunnerId, RunnerStatus, State, TaskId, Timestamp,
};

use self::setbacks::{FailedStart, Setbacks};
use self::staging::StagedRank;
use crate::action::Action;
use crate::files::{FileSource, NodeAccess};
use crate::lease::IdleTimer;
use crate::protocol::{Report, RunnerReport};
use crate::replica::{Replica, failure};
use crate::timing::{Time, reload_grace};
use crate::watchdog::Watchdog;

/// What the driver has seen of a runner, from `Action::Prepare` until `Exited`.
#[derive(Clone, Debug)]
pub enum RunnerEvent {
    /// The rank's files are on disk.
    Prepared,
    Phase(Phase),
    Heartbeat(Heartbeat),
    Link(LinkStatus),
    TaskStarted(TaskId, CommandId, ModelTask),
    TaskEnded(TaskId),
    /// A use of rank 0, with the keep-alive that it gives. It follows a request's `TaskStarted`.
    Renewed(Option<KeepAlive>),
    /// Its files have been replaced by another revision's.
    Outdated,
    /// Holds a `RunnerStatus::Failed`.
    Failed(RunnerStatus),
    /// Always the last, whether or not a process was started.
    Exited,
}

enum Stage {
    /// The rank's files are being fetched.
    Preparing,
    /// It waits for the other ranks to have their files.
    Prepared,
    Launched(Box<Watchdog>),
    /// It has exited or been told to. It is kept for its report until the master replaces it.
    Halted,
}

struct Runner {
    report: RunnerReport,
    stage: Stage,
    has_been_ready: bool,
    /// For rank 0 of an instance that was loaded on demand.
    timer: Option<IdleTimer>,
}

pub(crate) struct Worker {
    node: NodeId,
    file_source: FileSource,
    /// For the instances whose intents give no keep-alive.
    idle_unload: Option<KeepAlive>,
    /// The wall clock at time zero.
    started_at: Timestamp,
    runners: BTreeMap<RunnerId, Runner>,
    /// This node's ranks of successors, which only fetch their files.
    staged: BTreeMap<RunnerId, StagedRank>,
    setbacks: Setbacks,
    /// How often each model's files have arrived or been repaired.
    arrivals: BTreeMap<ModelId, u32>,
    /// Told to stop, but perhaps still holding memory and ports.
    stopping: BTreeSet<RunnerId>,
    /// The report has changed in a way that others wait for, so it must go out now. Progress
    /// within a phase waits for the next tick.
    pub has_urgent_change: bool,
}

impl Worker {
    pub fn new(
        node: NodeId,
        file_source: FileSource,
        idle_unload: Option<KeepAlive>,
        started_at: Timestamp,
    ) -> Self {
        Self {
            node,
            file_source,
            idle_unload,
            started_at,
            runners: BTreeMap::new(),
            staged: BTreeMap::new(),
            setbacks: Setbacks::default(),
            arrivals: BTreeMap::new(),
            stopping: BTreeSet::new(),
            has_urgent_change: false,
        }
    }

    /// Sets the parts of the node's report that are the worker's.
    pub fn write_report(&self, report: &mut Report) {
        let runners = self.runners.iter().map(|(id, runner)| (id.clone(), runner.report.clone()));
        report.runners = runners.collect();
        report.access = self.access();
        report.arrivals.clone_from(&self.arrivals);
        self.write_staged(report);
    }

    /// Whether the report shows the changes that are not urgent.
    pub fn is_reported_in(&self, report: &Report) -> bool {
        let runners = self.runners.iter().map(|(id, runner)| (id, &runner.report));
        runners.eq(&report.runners) && report.access == self.access()
    }

    fn access(&self) -> NodeAccess {
        NodeAccess { source: self.file_source, failed: self.setbacks.report() }
    }

    pub fn on_downloads(
        &mut self,
        before: &[Arc<Download>],
        now: &[Arc<Download>],
        out: &mut Vec<Action>,
    ) {
        for old in before {
            let new = now.iter().find(|new| new.model_id() == old.model_id());
            if has_lost_files(old, new.map(Arc::as_ref)) {
                self.abandon_fetched(old.model_id(), out);
            }
        }
        self.arrivals.retain(|model, _| now.iter().any(|download| download.model_id() == model));
        for model in now.iter().filter(|it| it.is_complete()).map(|it| it.model_id()) {
            if !before.iter().any(|it| it.model_id() == model && it.is_complete()) {
                self.on_files_arrived(model);
            }
        }
    }

    pub fn on_files_arrived(&mut self, model: &ModelId) {
        let arrivals = self.arrivals.entry(model.clone()).or_default();
        *arrivals = arrivals.wrapping_add(1);
        self.invite_retry(model);
    }

    pub fn on_free_disk(&mut self, bytes: u64, downloads: &[Arc<Download>]) {
        for model in self.setbacks.on_free_disk(bytes) {
            // A download that a user has cancelled or deleted shows as pending, and stays so.
            let has_failed = |download: &Arc<Download>| {
                *download.model_id() == model
                    && matches!(download.kind, DownloadKind::Failed { .. })
            };
            if downloads.iter().any(has_failed) {
                self.invite_retry(&model);
            }
        }
    }

    /// What made the model fail here may be gone.
    fn invite_retry(&mut self, model: &ModelId) {
        self.setbacks.remove(model);
        for Runner { report, .. } in self.runners.values_mut() {
            let has_failed = matches!(report.status, RunnerStatus::Failed { .. });
            report.is_worth_retrying |= has_failed && report.instance.model_id() == model;
        }
        self.has_urgent_change = true;
    }

    pub fn expire_setbacks(&mut self, now: Time, replica: &Replica) {
        let Replica { state, intents, .. } = replica;
        let is_serving = |id| state.instances.get(id).is_some_and(|it| state.is_serving(it));
        self.setbacks.expire(now, |model| {
            intents.iter().any(|(id, intent)| intent.card.model_id == *model && !is_serving(id))
        });
    }

    pub fn on_event(
        &mut self,
        now: Time,
        id: &RunnerId,
        event: RunnerEvent,
        out: &mut Vec<Action>,
    ) {
        if matches!(event, RunnerEvent::Exited) && self.stopping.remove(id) {
            return;
        }
        let Some(Runner { report, stage, has_been_ready, timer }) = self.runners.get_mut(id) else {
            self.on_staged_event(now, id, event, out);
            return;
        };
        let status_before = discriminant(&report.status);
        match (event, &mut *stage) {
            (RunnerEvent::Prepared, Stage::Preparing) => {
                *stage = Stage::Prepared;
                // Tells the other ranks that this one can start.
                if report.instance.nodes().count() > 1 {
                    report.status = RunnerStatus::Connecting;
                }
            }
            (RunnerEvent::Phase(phase), Stage::Launched(watchdog)) => {
                watchdog.on_phase(now, phase);
                report.status = phase.into();
            }
            (RunnerEvent::Heartbeat(heartbeat), Stage::Launched(watchdog)) => {
                watchdog.on_heartbeat(now, heartbeat);
            }
            (RunnerEvent::Link(link), Stage::Launched(_)) => {
                report.link = link;
                self.has_urgent_change = true;
            }
            (RunnerEvent::TaskStarted(task, command, kind), Stage::Launched(_)) => {
                if kind == ModelTask::ImageToImage {
                    report.edits.insert(task.clone());
                }
                report.tasks.insert(task, command);
            }
            (RunnerEvent::TaskEnded(task), _) => {
                report.tasks.remove(&task);
                report.edits.remove(&task);
            }
            (RunnerEvent::Renewed(keep_alive), Stage::Launched(_)) => {
                if let Some(timer) = timer {
                    timer.renew(keep_alive);
                }
            }
            // The master stops every rank at once. To stop this one first would fail the others.
            (RunnerEvent::Outdated, Stage::Launched(_)) if *has_been_ready => {
                report.is_outdated = true;
                self.has_urgent_change = true;
            }
            // It could load some files of each revision.
            (RunnerEvent::Outdated, Stage::Preparing | Stage::Prepared | Stage::Launched(_)) => {
                report.is_outdated = true;
                self.halt(id, RunnerStatus::ShuttingDown, out);
                return;
            }
            // A rank that was halted for its partner's failure may yet turn out to be the cause.
            (RunnerEvent::Failed(status), Stage::Halted) if !is_permanent(&status) => {}
            (RunnerEvent::Failed(status), _) => {
                self.fail(now, id, status, out);
                return;
            }
            (RunnerEvent::Exited, Stage::Preparing | Stage::Prepared | Stage::Launched(_)) => {
                *stage = Stage::Halted;
                self.fail(now, id, RunnerStatus::failed("the runner stopped", false), out);
                return;
            }
            // The rest crossed with a stop, or come from a runner that is out of step.
            _ => {}
        }
        if report.status.is_serving() {
            if !*has_been_ready {
                *has_been_ready = true;
                self.setbacks.remove(report.instance.model_id());
            }
            let idle = report.tasks.is_empty();
            report.status = if idle { Phase::Ready.into() } else { RunnerStatus::Running };
        }
        if discriminant(&report.status) != status_before {
            self.has_urgent_change = true;
        }
        if let Some(timer) = timer {
            timer.observe(now, matches!(report.status, RunnerStatus::Ready { .. }));
            let lease = timer.lease(self.started_at);
            self.has_urgent_change |= std::mem::replace(&mut report.lease, lease) != lease;
        }
    }

    /// Call on each tick.
    pub fn expire_idle(&mut self, now: Time) {
        for Runner { report, timer, .. } in self.runners.values_mut() {
            let Some(timer) = timer else { continue };
            timer.observe(now, matches!(report.status, RunnerStatus::Ready { .. }));
            timer.expire_if_due(now);
            report.lease = timer.lease(self.started_at);
        }
    }

    pub fn admits_requests(&self, id: &RunnerId) -> bool {
        self.runners.get(id).is_some_and(|it| !it.report.has_expired() && !it.report.is_outdated)
    }

    /// Call when this node was frozen, before the next [`Worker::stop_hung`].
    pub fn on_resume(&mut self, now: Time) {
        for runner in self.runners.values_mut() {
            if let Stage::Launched(watchdog) = &mut runner.stage {
                watchdog.on_resume(now);
            }
        }
    }

    pub fn stop_hung(&mut self, now: Time, out: &mut Vec<Action>) {
        let mut hung = Vec::new();
        for (id, runner) in &self.runners {
            if let Stage::Launched(watchdog) = &runner.stage
                && let Err(hang) = watchdog.check(now)
            {
                hung.push((id.clone(), hang));
            }
        }
        for (id, hang) in hung {
            self.fail(now, &id, RunnerStatus::failed(hang.to_string(), false), out);
        }
    }

    /// Call only with a replica from the current master, which has seen this node's runners.
    pub fn reconcile(&mut self, now: Time, replica: &Replica, out: &mut Vec<Action>) {
        self.stop_unwanted(&replica.state, out);
        self.prepare_assigned(replica, out);
        self.stage_successors(replica, out);
        for Runner { report, .. } in self.runners.values_mut() {
            report.handover = replica.handovers.get(&report.instance.instance_id).cloned();
        }
        if self.stopping.is_empty() {
            self.launch_prepared(now, &replica.state, out);
        }
    }

    fn stop_unwanted(&mut self, state: &State, out: &mut Vec<Action>) {
        let ids: Vec<_> = self.runners.keys().cloned().collect();
        for id in ids {
            let Runner { report, stage, .. } = &self.runners[&id];
            let instance = state.instances.get(&report.instance.instance_id);
            match instance.filter(|instance| instance.runners().any(|runner| *runner == id)) {
                None => {
                    self.halt(&id, RunnerStatus::Idle, out);
                    self.runners.remove(&id);
                }
                Some(instance) if has_failed(state, instance) => {
                    if !matches!(stage, Stage::Halted) {
                        self.halt(&id, RunnerStatus::Idle, out);
                    }
                }
                // It was halted for a failure that a new master has not heard of. Reported as idle,
                // it would be waited for without end.
                Some(_)
                    if matches!(stage, Stage::Halted) && report.status == RunnerStatus::Idle =>
                {
                    self.halt(&id, RunnerStatus::failed("another rank had failed", false), out);
                }
                Some(_) => {}
            }
        }
    }

    fn prepare_assigned(&mut self, replica: &Replica, out: &mut Vec<Action>) {
        let Replica { state, intents, .. } = replica;
        for (instance_id, instance) in &state.instances {
            let Some(rank) = instance.rank_on(&self.node) else { continue };
            let Some(intent) = intents.get(instance_id) else { continue };
            if self.runners.contains_key(rank.runner) || self.stopping.contains(rank.runner) {
                continue;
            }
            let stage = if has_failed(state, instance) {
                Stage::Halted
            } else {
                out.push(Action::Prepare {
                    runner: rank.runner.clone(),
                    instance: Arc::clone(instance),
                });
                Stage::Preparing
            };
            // The lease of an earlier placement has what requests have asked for since the load.
            let asked = replica.leases.get(instance_id).map(|lease| lease.keep_alive);
            let timer = (intent.on_demand && rank.shard.device_rank == 0)
                .then(|| IdleTimer::new(asked.or(intent.keep_alive).or(self.idle_unload)));
            let report = RunnerReport {
                instance: instance.clone(),
                intent: intent.clone(),
                status: RunnerStatus::Idle,
                link: LinkStatus::Closed,
                tasks: BTreeMap::new(),
                edits: BTreeSet::new(),
                handover: None,
                is_worth_retrying: false,
                is_outdated: false,
                lease: timer.as_ref().and_then(|timer| timer.lease(self.started_at)),
            };
            self.runners.insert(
                rank.runner.clone(),
                Runner { report, stage, has_been_ready: false, timer },
            );
            self.has_urgent_change = true;
        }
    }

    /// Ranks start together, so that none spends its deadline waiting for another's download.
    fn launch_prepared(&mut self, now: Time, state: &State, out: &mut Vec<Action>) {
        let is_prepared = |id| state.runners.get(id).is_some_and(|it| *it != RunnerStatus::Idle);
        for (id, runner) in &mut self.runners {
            let RunnerReport { instance, intent, .. } = &runner.report;
            if matches!(runner.stage, Stage::Prepared)
                && instance.runners().all(|other| other == id || is_prepared(other))
            {
                let grace = reload_grace(intent.card.storage_size.in_bytes);
                runner.stage = Stage::Launched(Box::new(Watchdog::new(now, grace)));
                out.push(Action::Launch(id.clone()));
            }
        }
    }

    /// A runner that has served and then crashes says nothing against this node.
    fn fail(&mut self, now: Time, id: &RunnerId, status: RunnerStatus, out: &mut Vec<Action>) {
        let runner = &self.runners[id];
        if is_permanent(&status) || !runner.has_been_ready {
            let card = &runner.report.intent.card;
            let was_fetching = matches!(runner.stage, Stage::Preparing);
            self.setbacks.add(now, FailedStart { runner: id, card, status: &status, was_fetching });
        }
        self.halt(id, status, out);
    }

    fn halt(&mut self, id: &RunnerId, status: RunnerStatus, out: &mut Vec<Action>) {
        let runner = self.runners.get_mut(id).expect("only known runners are halted");
        if !matches!(runner.stage, Stage::Halted) {
            runner.stage = Stage::Halted;
            let is_first_stop = self.stopping.insert(id.clone());
            assert!(is_first_stop, "runner {id} was started again before it had exited");
            out.push(Action::Stop(id.clone()));
        }
        runner.report.status = status;
        runner.report.tasks.clear();
        runner.report.edits.clear();
        self.has_urgent_change = true;
    }
}

pub(crate) fn is_permanent(status: &RunnerStatus) -> bool {
    matches!(status, RunnerStatus::Failed { permanent: true, .. })
}

fn has_lost_files(before: &Download, now: Option<&Download>) -> bool {
    match now {
        None => true,
        Some(now) if matches!(now.kind, DownloadKind::Pending { .. }) => {
            now.fraction() < before.fraction()
        }
        Some(now) => before.is_complete() && !now.is_complete(),
    }
}

fn has_failed(state: &State, instance: &Instance) -> bool {
    failure(state, instance).is_some()
}

#[cfg(test)]
mod tests {
    use exo_types::{InstanceKind, ModelCard, Shard, ShardAssignments};

    use super::*;
    use crate::Intent;

    #[test]
    fn a_halted_runner_is_reported_as_failed_to_a_master_that_knows_of_no_failure() {
        let (node, runner) = (NodeId::from("node"), RunnerId::from("runner"));
        let card = Arc::new(ModelCard::new("a/model".parse().unwrap(), 100, 2, 8));
        let instance = Instance {
            instance_id: "instance".into(),
            shard_assignments: ShardAssignments {
                model_id: card.model_id.clone(),
                runner_to_shard: [(runner.clone(), Shard::whole(card.clone()))].into(),
                node_to_runner: [(node.clone(), runner.clone())].into(),
            },
            kind: InstanceKind::Ring { hosts_by_node: BTreeMap::new(), ephemeral_port: 0 },
        };
        let intent = Intent {
            command_id: "command".into(),
            instance_id: "instance".into(),
            card,
            sharding: Default::default(),
            instance_meta: Default::default(),
            min_nodes: 1,
            nodes: Vec::new(),
            on_demand: false,
            keep_alive: None,
        };
        let mut replica = Replica::default();
        replica.state.instances.insert("instance".into(), Arc::new(instance));
        replica.intents.insert("instance".into(), Arc::new(intent));
        let mut worker = Worker::new(node, FileSource::default(), None, Timestamp::default());
        let mut status_given = |replica: &Replica| {
            worker.reconcile(Time::ZERO, replica, &mut Vec::new());
            worker.runners[&runner].report.status.clone()
        };

        replica.state.runners.insert(runner.clone(), RunnerStatus::failed("crashed", false));
        assert_eq!(status_given(&replica), RunnerStatus::Idle);
        replica.state.runners.clear();
        assert!(matches!(status_given(&replica), RunnerStatus::Failed { permanent: false, .. }));
    }
}
