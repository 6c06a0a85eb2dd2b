//! Stand-ins for runner processes: they load, beat, need their partners, and die.

use std::sync::Arc;

use exo_cluster::{Input, RunnerEvent};
use exo_types::runner::{Heartbeat, Phase};
use exo_types::{
    Instance, InstanceId, KeepAlive, LinkStatus, ModelId, RunnerId, RunnerStatus, TaskId,
};
use rand::Rng;

use super::files::{Fetch, Files};
use super::{Sim, SimEvent, seconds};

/// The last rank of this model fails for good.
pub const BROKEN: &str = "test/broken";
/// This model crashes whenever it loads.
pub const FLAKY: &str = "test/flaky";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Fetching,
    Fetched,
    Connecting,
    Ready,
    Frozen,
    Exiting,
}

pub(super) struct Runner {
    pub instance: Arc<Instance>,
    pub stage: Stage,
    /// As last reported.
    pub link: LinkStatus,
    /// Its reservation, from its launch.
    held: u64,
}

impl Sim {
    pub fn kill_runner(&mut self, host: usize, instance: &InstanceId) {
        if let Some(id) = self.runner_of(host, instance) {
            self.fail(host, &id, "killed", false);
        }
    }

    pub fn freeze_runner(&mut self, host: usize, instance: &InstanceId) {
        if let Some(id) = self.runner_of(host, instance) {
            self.runner(host, &id).stage = Stage::Frozen;
        }
    }

    /// Starts or ends a request on the instance's runner on this host.
    pub fn set_busy(&mut self, host: usize, instance: &InstanceId, busy: bool) {
        if let Some(id) = self.runner_of(host, instance) {
            let task = TaskId::from(id.as_str());
            let event = match busy {
                true => RunnerEvent::TaskStarted(
                    task,
                    "request".into(),
                    exo_types::ModelTask::TextGeneration,
                ),
                false => RunnerEvent::TaskEnded(task),
            };
            self.input(host, Input::Runner(id, event));
        }
    }

    /// Starts a request as the driver does. False if the host does not admit it.
    pub fn begin_request(
        &mut self,
        host: usize,
        instance: &InstanceId,
        keep_alive: Option<KeepAlive>,
    ) -> bool {
        let Some(id) = self.runner_of(host, instance) else { return false };
        self.set_busy(host, instance, true);
        self.send_runner_event(host, &id, RunnerEvent::Renewed(keep_alive));
        let is_admitted = self.machine(host).admits_requests(&id);
        if !is_admitted {
            self.set_busy(host, instance, false);
        }
        is_admitted
    }

    /// The instance's runner on this host, if it is ready.
    pub fn runner_of(&self, host: usize, instance: &InstanceId) -> Option<RunnerId> {
        let runners = &self.hosts[host].process.as_ref()?.runners;
        let is_it = |it: &Runner| it.instance.instance_id == *instance && it.stage == Stage::Ready;
        runners.iter().find(|(_, runner)| is_it(runner)).map(|(id, _)| id.clone())
    }

    pub(super) fn held(&self, host: usize) -> u64 {
        self.hosts[host].process.iter().flat_map(|it| it.runners.values()).map(|it| it.held).sum()
    }

    pub(super) fn prepare(&mut self, host: usize, id: RunnerId, instance: Arc<Instance>) {
        self.check_successor_has_files(host, &instance);
        let runner = Runner { instance, stage: Stage::Fetching, link: LinkStatus::Closed, held: 0 };
        assert!(self.process(host).runners.insert(id.clone(), runner).is_none(), "{id} runs twice");
        self.schedule_runner(host, id);
    }

    pub(super) fn launch(&mut self, host: usize, id: &RunnerId) {
        let runner = self.runner(host, id);
        if runner.stage == Stage::Exiting {
            return;
        }
        assert_eq!(std::mem::replace(&mut runner.stage, Stage::Connecting), Stage::Fetched);
        let shard = &runner.instance.shard_assignments.runner_to_shard[id];
        runner.held = shard.reserved_memory.expect("no reservation").in_bytes;
        let model = runner.instance.model_id().to_string();
        self.launches.push(model);
        assert!(self.held(host) <= self.hosts[host].memory, "host {host} is out of memory");
    }

    pub(super) fn stop(&mut self, host: usize, id: &RunnerId) {
        self.runner(host, id).stage = Stage::Exiting;
    }

    pub(super) fn advance_runner(&mut self, host: usize, id: &RunnerId) {
        let Runner { instance, stage, .. } = self.runner(host, id);
        let (instance, stage) = (instance.clone(), *stage);
        if stage == Stage::Exiting {
            self.process(host).runners.remove(id);
            return self.send_runner_event(host, id, RunnerEvent::Exited);
        }
        self.schedule_runner(host, id.clone());
        if matches!(stage, Stage::Connecting | Stage::Ready) {
            self.report_link(host, id, &instance);
            // The report may have led to a stop.
            if self.runner(host, id).stage != stage {
                return;
            }
        }
        let ranks = instance.ranks();
        let stage_of = |node, runner| {
            let process = self.hosts[self.index(node)].process.as_ref()?;
            Some(process.runners.get(runner)?.stage)
        };
        let stages: Vec<_> = ranks.iter().map(|rank| stage_of(rank.node, rank.runner)).collect();
        let all_in =
            |wanted: &[Stage]| stages.iter().all(|it| it.is_some_and(|it| wanted.contains(&it)));
        let model = instance.model_id();
        let is_damaged = self.hosts[host].library.files(model) == Files::Damaged;
        let is_blocked = ranks.len() > 1
            && ranks.iter().any(|rank| self.hosts[self.index(rank.node)].blocks_ranks);
        let is_last = ranks.last().is_some_and(|rank| rank.runner == id);
        match (stage, model.as_str()) {
            (Stage::Fetching, _) => self.advance_fetch(host, id, &instance),
            (Stage::Connecting, _) if is_damaged => self.fail(host, id, "damaged file", true),
            (Stage::Connecting, _) if is_blocked => self.fail(host, id, "cannot connect", false),
            (Stage::Connecting, BROKEN) if is_last => self.fail(host, id, "bad tensor", true),
            (Stage::Connecting, FLAKY) => self.fail(host, id, "crashed", false),
            (Stage::Connecting, model)
                if model != BROKEN
                    && all_in(&[Stage::Connecting, Stage::Ready])
                    && self.is_ring_whole(&instance) =>
            {
                self.runner(host, id).stage = Stage::Ready;
                self.send_runner_event(host, id, RunnerEvent::Phase(Phase::Ready));
            }
            (Stage::Ready, _) if !all_in(&[Stage::Connecting, Stage::Ready, Stage::Frozen]) => {
                self.fail(host, id, "lost a neighbour", false);
            }
            (Stage::Connecting | Stage::Ready, _) => {
                self.send_runner_event(host, id, RunnerEvent::Heartbeat(Heartbeat::default()));
            }
            (Stage::Fetched | Stage::Frozen | Stage::Exiting, _) => {}
        }
    }

    fn advance_fetch(&mut self, host: usize, id: &RunnerId, instance: &Instance) {
        let fetch = self.fetch(host, instance.card().expect("it has no shards"));
        // The news of the download may have led to a stop.
        if self.runner(host, id).stage != Stage::Fetching {
            return;
        }
        match fetch {
            Fetch::Done => {
                self.runner(host, id).stage = Stage::Fetched;
                self.send_runner_event(host, id, RunnerEvent::Prepared);
            }
            Fetch::Waiting => {}
            Fetch::Failed(reason) => self.fail(host, id, reason, true),
        }
    }

    pub(super) fn fail_fetches(&mut self, host: usize, model: &ModelId, reason: &str) {
        let runners = self.hosts[host].process.iter().flat_map(|it| &it.runners);
        let fetching = runners
            .filter(|(_, it)| it.stage == Stage::Fetching && it.instance.model_id() == model);
        for id in fetching.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
            self.fail(host, &id, reason, true);
        }
    }

    fn runner(&mut self, host: usize, id: &RunnerId) -> &mut Runner {
        self.process(host).runners.get_mut(id).expect("no such runner")
    }

    fn schedule_runner(&mut self, host: usize, id: RunnerId) {
        let after = seconds(self.rng.gen_range(0.1..0.6));
        self.schedule(host, after, SimEvent::Runner(id));
    }

    fn send_runner_event(&mut self, host: usize, id: &RunnerId, event: RunnerEvent) {
        self.input(host, Input::Runner(id.clone(), event));
    }

    fn fail(&mut self, host: usize, id: &RunnerId, message: &str, permanent: bool) {
        self.stop(host, id);
        self.send_runner_event(
            host,
            id,
            RunnerEvent::Failed(RunnerStatus::failed(message, permanent)),
        );
    }
}
