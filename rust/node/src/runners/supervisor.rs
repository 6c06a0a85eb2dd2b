//! Does what the machine asks of runners, and sees each from its download to its exit.

use std::sync::Arc;

use exo_cluster::{Intent, RunnerEvent};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};

use super::launch::Launcher;
use super::log::StderrLog;
use super::process::Process;
use super::runner::{Line, Runner, Runners};
use super::tunnel::Tunnel;
use crate::catalog::Catalog;
use crate::cluster::{Cluster, RunnerAction};
use crate::config::NodeConfig;
use crate::downloads::Downloads;
use crate::revisions::Revisions;
use crate::tasks::Tasks;
use crate::traces::Traces;

pub(crate) struct Supervisor {
    pub config: Arc<NodeConfig>,
    pub cluster: Arc<Cluster>,
    pub catalog: Arc<Catalog>,
    pub downloads: Downloads,
    pub revisions: Arc<Revisions>,
    pub traces: Arc<Traces>,
    pub runners: Arc<Runners>,
    pub log: StderrLog,
    /// Takes the tunnel of each runner that asks a linked instance to prefill.
    pub prefill_asks: UnboundedSender<Tunnel>,
}

impl Supervisor {
    pub fn start(self, tasks: &Tasks, mut actions: UnboundedReceiver<RunnerAction>) {
        let supervisor = Arc::new(self);
        let (runners, cluster) = (supervisor.runners.clone(), supervisor.cluster.clone());
        tasks.spawn(async move { runners.budgets.follow_the_room(&cluster).await });
        let spawner = tasks.clone();
        tasks.spawn(async move {
            while let Some(action) = actions.recv().await {
                supervisor.perform(action, &spawner);
            }
        });
    }

    /// A runner may have exited by the time that it is to be launched or stopped.
    fn perform(self: &Arc<Self>, action: RunnerAction, tasks: &Tasks) {
        match action {
            RunnerAction::Prepare(id, instance) => {
                let stop = tasks.stop.child_token();
                let (runner, outgoing) = Runner::new(id, instance, self.cluster.clone(), stop);
                self.runners.insert(runner.clone());
                tasks.spawn_to_completion(self.clone().supervise(runner, outgoing));
            }
            RunnerAction::Launch(id) => {
                if let Ok(runner) = self.runners.get(&id) {
                    runner.launch.notify_one();
                }
            }
            RunnerAction::Stop(id) => {
                if let Ok(runner) = self.runners.get(&id) {
                    runner.stop.cancel();
                    self.runners.budgets.on_stopping(&id);
                }
            }
        }
    }

    async fn supervise(self: Arc<Self>, runner: Arc<Runner>, outgoing: UnboundedReceiver<Line>) {
        let launcher = Launcher {
            config: &self.config,
            cluster: &self.cluster,
            catalog: &self.catalog,
            downloads: &self.downloads,
            revisions: &self.revisions,
            budgets: &self.runners.budgets,
        };
        let process = Process {
            runner: &runner,
            budgets: &self.runners.budgets,
            log: &self.log,
            traces: &self.traces,
            prefill_asks: &self.prefill_asks,
        };
        let failure = match runner.stop.run_until_cancelled(launcher.launch(&runner)).await {
            None => None,
            Some(Err(failure)) => Some(failure),
            Some(Ok((child, spec))) => process.run(child, spec, outgoing).await,
        };
        *runner.pid.lock() = None;
        if let Some(failure) = failure {
            runner.report(RunnerEvent::Failed(failure));
        }
        // Only now, so that the requests that this ends find the failure already in the state.
        runner.suspects.close();
        *runner.replies.lock() = None;
        *runner.tunnels.lock() = None;
        self.runners.remove(&runner.id);
        self.revisions.dismiss(&runner.id).await;
        runner.report(RunnerEvent::Exited);

        let model = runner.instance.model_id();
        let is_wanted = |intent: &Arc<Intent>| intent.card.model_id == *model;
        if !self.cluster.read(|machine| machine.replica().intents.values().any(is_wanted)) {
            self.downloads.release(model);
        }
    }
}
