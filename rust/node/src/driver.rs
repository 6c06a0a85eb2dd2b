//! Joins the cluster machine to the world: feeds it inputs and carries out its actions.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use exo_cluster::{Action, Command, Input, Machine, Message, Outcome};
use exo_hub::Hub;
use exo_net::Net;
use exo_types::{CommandId, NodeId, Timestamp};
use parking_lot::Mutex;
use serde::Serialize;
use tokio::runtime::Handle;
use tokio::sync::{oneshot, watch};
use tokio_util::sync::CancellationToken;

use crate::config::NodeConfig;
use crate::downloads::Downloads;
use crate::error::{NodeError, Result};
use crate::generation::Requests;
use crate::journal;
use crate::runners::Runners;
use crate::store::Store;
use crate::warnings::Warnings;

pub(crate) const CLUSTER_TOPIC: &str = "cluster";

/// Everything that the node's tasks share.
pub(crate) struct Driver {
    pub id: NodeId,
    pub config: NodeConfig,
    pub net: Net,
    pub hub: Hub,
    pub downloads: Downloads,
    pub store: Store,
    pub runners: Runners,
    pub requests: Requests,
    pub warnings: Warnings,
    pub stop: CancellationToken,
    /// The replica's version.
    pub version: watch::Sender<u64>,
    /// Each task that shutdown waits for holds a receiver.
    tasks: watch::Sender<()>,
    runtime: Handle,
    started: Instant,
    /// Held only while the machine decides and its actions are queued, never across an await.
    machine: Mutex<Machine>,
    answers: Mutex<HashMap<CommandId, oneshot::Sender<Outcome>>>,
}

impl Driver {
    pub fn new(id: NodeId, config: NodeConfig, net: Net, hub: Hub, downloads: Downloads) -> Self {
        let machine = Machine::new(exo_cluster::Config {
            id: id.clone(),
            force_master: config.force_master,
            started_at: wall_clock(),
            seed: rand::random(),
        });
        Self {
            id,
            store: Store::new(net.clone()),
            runners: Runners::new(&config),
            config,
            net,
            hub,
            downloads,
            requests: Requests::default(),
            warnings: Warnings::default(),
            stop: CancellationToken::new(),
            version: watch::Sender::new(0),
            tasks: watch::Sender::new(()),
            runtime: Handle::current(),
            started: Instant::now(),
            machine: Mutex::new(machine),
            answers: Mutex::default(),
        }
    }

    pub fn uptime(&self) -> Duration {
        self.started.elapsed()
    }

    pub fn read<T>(&self, read: impl FnOnce(&Machine) -> T) -> T {
        read(&self.machine.lock())
    }

    pub fn input(self: &Arc<Self>, input: Input) {
        // The runners that shutdown ends have not failed, and must not be placed here again.
        if self.stop.is_cancelled() {
            return;
        }
        let mut machine = self.machine.lock();
        let before = journal::Mark::of(&machine);
        for action in machine.handle(self.uptime(), input) {
            self.perform(action);
        }
        self.version.send_if_modified(|it| std::mem::replace(it, machine.version()) != *it);
        let news = before.news(&machine);
        // A log handler may be slow, or call back into the node.
        drop(machine);
        news.into_iter().for_each(journal::Entry::log);
    }

    /// Must not block or call `input`. A message that cannot be sent counts as lost, which the
    /// machine repairs.
    fn perform(self: &Arc<Self>, action: Action) {
        let bytes = |message: Message| encode(&message);
        match action {
            Action::Send(to, it) => _ = self.net.send(to.as_str(), CLUSTER_TOPIC, bytes(it)),
            Action::Broadcast(it) => _ = self.net.broadcast(CLUSTER_TOPIC, bytes(it)),
            Action::Prepare { runner, instance } => self.runners.prepare(self, runner, instance),
            Action::Launch(runner) => self.runners.launch(&runner),
            Action::Stop(runner) => self.runners.stop(&runner),
            Action::Answer(id, outcome) => {
                // The caller may have gone.
                _ = self.answers.lock().remove(&id).map(|caller| caller.send(outcome));
            }
        }
    }

    pub async fn command(self: &Arc<Self>, command: Command) -> Result<Outcome> {
        let (sender, answer) = oneshot::channel();
        self.answers.lock().insert(command.intent.serial.clone(), sender);
        self.input(Input::Command(command));
        self.stop.run_until_cancelled(answer).await.and_then(|it| it.ok()).ok_or(NodeError::Stopped)
    }

    /// Waits for the condition, which is tried whenever the replica changes and on every tick.
    pub async fn wait_for(&self, limit: Duration, holds: impl Fn(&Machine) -> bool) -> bool {
        let mut changes = self.version.subscribe();
        let wait = async {
            while !self.read(&holds) {
                _ = tokio::time::timeout(exo_cluster::timing::TICK, changes.changed()).await;
            }
        };
        matches!(
            self.stop.run_until_cancelled(tokio::time::timeout(limit, wait)).await,
            Some(Ok(()))
        )
    }

    /// Runs a task until it ends or the node stops.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let stop = self.stop.clone();
        self.spawn_to_completion(async move { _ = stop.run_until_cancelled(task).await });
    }

    /// Gives each stream that a peer opens to `service` a task of its own.
    pub fn serve<F: Future<Output = Option<()>> + Send + 'static>(
        self: &Arc<Self>,
        service: &str,
        answer: fn(Arc<Self>, exo_net::Stream) -> F,
    ) -> Result<()> {
        let (mut listener, driver) = (self.net.listen(service)?, self.clone());
        self.spawn(async move {
            while let Some(stream) = listener.accept().await {
                let answering = answer(driver.clone(), stream);
                driver.spawn(async move { _ = answering.await });
            }
        });
        Ok(())
    }

    /// Runs a task that ends by itself soon after the node stops.
    pub fn spawn_to_completion(&self, task: impl Future<Output = ()> + Send + 'static) {
        let running = self.tasks.subscribe();
        self.runtime.spawn(async move {
            task.await;
            drop(running);
        });
    }

    /// For a change in several steps, which a caller that hangs up must not leave half made.
    pub async fn see_through<T: Send + 'static>(
        &self,
        change: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let (sender, result) = oneshot::channel();
        self.spawn(async move { _ = sender.send(change.await) });
        result.await.unwrap_or(Err(NodeError::Stopped))
    }

    pub async fn tasks_ended(&self) {
        self.tasks.closed().await;
    }
}

pub(crate) fn encode(value: &impl Serialize) -> Bytes {
    serde_json::to_vec(value).expect("messages have only text keys").into()
}

pub(crate) fn wall_clock() -> Timestamp {
    let micros = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros();
    Timestamp::from_unix_micros(i64::try_from(micros).unwrap_or(i64::MAX))
}

pub(crate) fn new_command_id() -> CommandId {
    CommandId::from_random(rand::random())
}

/// Runs `work` on a thread that may block.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| match error.try_into_panic() {
        Ok(panic) => std::panic::resume_unwind(panic),
        Err(_) => NodeError::Stopped,
    })
}
