//! Keeps this node's runners in step with the instances that the master assigned to it.
//!
//! A runner id is used for one attempt. After a failure the worker only reports; it is the master
//! that decides whether to try again, under new ids.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use exo_types::runner::{Heartbeat, Phase};
use exo_types::{CommandId, Instance, NodeId, RunnerId, RunnerStatus, State, TaskId};

use crate::machine::Action;
use crate::protocol::RunnerReport;
use crate::replica::Replica;
use crate::timing::{Time, reload_grace};
use crate::watchdog::Watchdog;

/// What the driver has seen of a runner, from `Action::Prepare` until `Exited`.
#[derive(Clone, Debug)]
pub enum RunnerEvent {
    /// The rank's files are on disk.
    Prepared,
    Phase(Phase),
    Heartbeat(Heartbeat),
    TaskStarted(TaskId, CommandId),
    TaskEnded(TaskId),
    /// Holds a `RunnerStatus::Failed`.
    Failed(RunnerStatus),
    /// Always the last, whether or not a process was started.
    Exited,
}

enum Stage {
    Preparing,
    Prepared,
    Launched(Watchdog),
    Halted,
}

struct Runner {
    report: RunnerReport,
    stage: Stage,
}

pub(crate) struct Worker {
    node: NodeId,
    runners: BTreeMap<RunnerId, Runner>,
    /// Told to stop, but perhaps still holding memory and ports.
    stopping: BTreeSet<RunnerId>,
    /// Something has changed that others are waiting for, unlike progress within a phase.
    pub has_news: bool,
}

impl Worker {
    pub fn new(node: NodeId) -> Self {
        Self { node, runners: BTreeMap::new(), stopping: BTreeSet::new(), has_news: false }
    }

    pub fn reports(&self) -> BTreeMap<RunnerId, RunnerReport> {
        self.runners.iter().map(|(id, runner)| (id.clone(), runner.report.clone())).collect()
    }

    pub fn observe(&mut self, now: Time, id: &RunnerId, event: RunnerEvent, out: &mut Vec<Action>) {
        if matches!(event, RunnerEvent::Exited) && self.stopping.remove(id) {
            return;
        }
        let Some(Runner { report, stage }) = self.runners.get_mut(id) else { return };
        let before = std::mem::discriminant(&report.status);
        match (event, &mut *stage) {
            (RunnerEvent::Prepared, Stage::Preparing) => {
                *stage = Stage::Prepared;
                // Tells the other ranks that this one can start.
                if report.instance.nodes().count() > 1 {
                    report.status = RunnerStatus::Connecting;
                }
            }
            (RunnerEvent::Phase(phase), Stage::Launched(watchdog)) => {
                watchdog.phase(now, phase);
                report.status = phase.into();
            }
            (RunnerEvent::Heartbeat(heartbeat), Stage::Launched(watchdog)) => {
                watchdog.heartbeat(now, heartbeat);
            }
            (RunnerEvent::TaskStarted(task, command), Stage::Launched(_)) => {
                report.tasks.insert(task, command);
            }
            (RunnerEvent::TaskEnded(task), _) => {
                report.tasks.remove(&task);
            }
            // A rank that was halted for its partner's failure may yet turn out to be the cause.
            (RunnerEvent::Failed(status), Stage::Halted) if !is_permanent(&status) => {}
            (RunnerEvent::Failed(status), _) => return self.halt(id, status, out),
            (RunnerEvent::Exited, Stage::Preparing | Stage::Prepared | Stage::Launched(_)) => {
                *stage = Stage::Halted;
                report.status = RunnerStatus::failed("the runner stopped", false);
                report.tasks.clear();
            }
            _ => {}
        }
        if report.status.is_serving() {
            let idle = report.tasks.is_empty();
            report.status = if idle { Phase::Ready.into() } else { RunnerStatus::Running };
        }
        self.has_news |= before != std::mem::discriminant(&report.status);
    }

    pub fn tick(&mut self, now: Time, was_paused: bool, out: &mut Vec<Action>) {
        let mut stuck = Vec::new();
        for (id, runner) in &mut self.runners {
            if let Stage::Launched(watchdog) = &mut runner.stage {
                if was_paused {
                    watchdog.forgive(now);
                }
                stuck.extend(watchdog.verdict(now).map(|verdict| (id.clone(), verdict)));
            }
        }
        for (id, verdict) in stuck {
            self.halt(&id, RunnerStatus::failed(verdict, false), out);
        }
    }

    /// Call only with a replica from the current master, which has seen this node's runners.
    pub fn plan(&mut self, now: Time, replica: &Replica, out: &mut Vec<Action>) {
        self.stop_unwanted(&replica.state, out);
        self.prepare_assigned(replica, out);
        if self.stopping.is_empty() {
            self.launch_prepared(now, &replica.state, out);
        }
    }

    fn stop_unwanted(&mut self, state: &State, out: &mut Vec<Action>) {
        for id in self.runners.keys().cloned().collect::<Vec<_>>() {
            let Runner { report, stage } = &self.runners[&id];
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
                Some(_) => {}
            }
        }
    }

    fn prepare_assigned(&mut self, Replica { state, intents }: &Replica, out: &mut Vec<Action>) {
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
            let report = RunnerReport {
                instance: instance.clone(),
                intent: intent.clone(),
                status: RunnerStatus::Idle,
                tasks: BTreeMap::new(),
            };
            self.runners.insert(rank.runner.clone(), Runner { report, stage });
            self.has_news = true;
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
                runner.stage = Stage::Launched(Watchdog::new(now, grace));
                out.push(Action::Launch(id.clone()));
            }
        }
    }

    fn halt(&mut self, id: &RunnerId, status: RunnerStatus, out: &mut Vec<Action>) {
        let Some(runner) = self.runners.get_mut(id) else { return };
        if !matches!(std::mem::replace(&mut runner.stage, Stage::Halted), Stage::Halted) {
            self.stopping.insert(id.clone());
            out.push(Action::Stop(id.clone()));
        }
        runner.report.status = status;
        runner.report.tasks.clear();
        self.has_news = true;
    }
}

pub(crate) fn is_permanent(status: &RunnerStatus) -> bool {
    matches!(status, RunnerStatus::Failed { permanent: true, .. })
}

fn has_failed(state: &State, instance: &Instance) -> bool {
    crate::failure(state, instance).is_some()
}
