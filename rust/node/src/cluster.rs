//! Runs the cluster machine: gives it inputs, sends its messages, and lets others read it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use exo_cluster::timing::{COMMAND_DEADLINE, DISCOVERY_WAIT, TICK};
use exo_cluster::{Action, Command, FileSource, Input, Introduction, Machine, Message, Outcome};
use exo_net::Net;
use exo_types::{CommandId, Instance, NodeId, RunnerId, Timestamp};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::clock::since_boot;
use crate::config::NodeConfig;
use crate::error::{NodeError, Result};
use crate::journal;
use crate::names::Names;
use crate::peer::encode;

pub(crate) const CLUSTER_TOPIC: &str = "cluster";

/// What the machine asks of this node's runners, to be done in order.
pub(crate) enum RunnerAction {
    Prepare(RunnerId, Arc<Instance>),
    Launch(RunnerId),
    Stop(RunnerId),
}

/// How a wait for a condition ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wait {
    Met,
    /// The time ran out, or the node stopped.
    GaveUp,
}

pub(crate) struct Cluster {
    /// This node's.
    pub id: NodeId,
    names: Names,
    net: Net,
    stop: CancellationToken,
    /// By [`since_boot`].
    started: Duration,
    /// Held only while the machine decides and its actions are queued, never across an await.
    machine: Mutex<Machine>,
    /// The replica's version.
    version: watch::Sender<u64>,
    answers: Mutex<HashMap<CommandId, oneshot::Sender<Outcome>>>,
    /// The machine asks a few things of each runner, which bounds the queue.
    runner_actions: mpsc::UnboundedSender<RunnerAction>,
}

impl Cluster {
    pub fn new(
        id: NodeId,
        name: String,
        names: Names,
        config: &NodeConfig,
        is_offline: bool,
        net: Net,
        stop: CancellationToken,
    ) -> (Arc<Self>, mpsc::UnboundedReceiver<RunnerAction>) {
        let file_source = match (config.downloads, is_offline) {
            (false, _) => FileSource::None,
            (true, true) => FileSource::Peers,
            (true, false) => FileSource::HubOrPeers,
        };
        let machine = Machine::new(exo_cluster::Config {
            id: id.clone(),
            introduction: Introduction { name, is_worker: config.worker },
            force_master: config.force_master,
            file_source,
            is_visitor: config.visitor,
            idle_unload: config.idle_unload,
            started_at: wall_clock(),
            seed: rand::random(),
        });
        names.set(machine.names());
        let (runner_actions, receiver) = mpsc::unbounded_channel();
        let cluster = Self {
            id,
            names,
            net,
            stop,
            started: since_boot(),
            machine: Mutex::new(machine),
            version: watch::Sender::new(0),
            answers: Mutex::default(),
            runner_actions,
        };
        (Arc::new(cluster), receiver)
    }

    pub fn uptime(&self) -> Duration {
        since_boot().saturating_sub(self.started)
    }

    pub fn read<T>(&self, read: impl FnOnce(&Machine) -> T) -> T {
        read(&self.machine.lock())
    }

    /// What the node is called in messages.
    pub fn name(&self, node: &NodeId) -> String {
        self.names.of(node.as_str())
    }

    /// The member that a user means by a name or an id, or by the start of one.
    pub fn find_member(&self, query: &str) -> Result<NodeId> {
        self.read(|machine| {
            let (names, members) = (machine.names(), machine.members());
            let departed = names.nodes().filter(|node| !members.contains(*node));
            let known: Vec<_> = members.iter().chain(departed).collect();
            match names.matching(query, &known)[..] {
                [node] if members.contains(node) => Ok(node.clone()),
                [node] => Err(NodeError::NotFound(format!("{} has left", names.of(node)))),
                [] => Err(NodeError::NotFound(format!(
                    "there is no node \"{query:.100}\"; the cluster has {}",
                    names.list(&members)
                ))),
                ref several => Err(NodeError::Invalid(format!(
                    "\"{query}\" matches {}; give the start of one's id",
                    names.list(several.iter().copied())
                ))),
            }
        })
    }

    /// Tells the others that this node is shutting down, rather than failing.
    pub fn say_farewell(&self) {
        let farewell = self.machine.lock().farewell();
        let _ = self.net.broadcast(CLUSTER_TOPIC, encode(&farewell));
    }

    pub fn input(&self, input: Input) {
        // The runners that shutdown ends have not failed, and must not be placed here again.
        if self.stop.is_cancelled() {
            return;
        }
        let mut machine = self.machine.lock();
        let before = journal::Checkpoint::of(&machine);
        for action in machine.handle(self.uptime(), input) {
            self.perform(action);
        }
        self.names.set(machine.names());
        if self.version() != machine.version() {
            self.version.send_replace(machine.version());
        }
        let entries = before.entries_since(&machine);
        // A log handler may be slow, or call back into the node.
        drop(machine);
        for entry in entries {
            entry.log();
        }
    }

    /// Must not block or call `input`. A message that cannot be sent counts as lost, which the
    /// machine repairs.
    fn perform(&self, action: Action) {
        match action {
            Action::Send(to, message) => {
                let _ = self.net.send(to.as_str(), CLUSTER_TOPIC, encode(&message));
            }
            Action::Broadcast(beacon @ Message::Beacon(_)) => {
                let _ = self.net.broadcast_with_heartbeat(CLUSTER_TOPIC, encode(&beacon));
            }
            Action::Broadcast(message) => {
                let _ = self.net.broadcast(CLUSTER_TOPIC, encode(&message));
            }
            Action::Prepare { runner, instance } => {
                self.queue(RunnerAction::Prepare(runner, instance));
            }
            Action::Launch(runner) => self.queue(RunnerAction::Launch(runner)),
            Action::Stop(runner) => self.queue(RunnerAction::Stop(runner)),
            Action::Answer(id, outcome) => {
                if let Some(caller) = self.answers.lock().remove(&id) {
                    // The caller may have gone.
                    let _ = caller.send(outcome);
                }
            }
        }
    }

    fn queue(&self, action: RunnerAction) {
        // The queue closes only when the node stops, and every runner stops with it.
        let _ = self.runner_actions.send(action);
    }

    pub async fn command(&self, command: Command) -> Result<Outcome> {
        let (sender, answer) = oneshot::channel();
        let earlier = self.answers.lock().insert(command.intent.command_id.clone(), sender);
        assert!(earlier.is_none(), "each command has an id of its own");
        self.input(Input::Command(command));
        match self.stop.run_until_cancelled(answer).await {
            Some(Ok(outcome)) => Ok(outcome),
            Some(Err(_)) | None => Err(NodeError::Stopped),
        }
    }

    /// Grows whenever the state changes, telemetry aside.
    pub fn version(&self) -> u64 {
        *self.version.borrow()
    }

    /// Waits until the version is past `since`, and returns it.
    pub async fn changed(&self, since: u64) -> Result<u64> {
        let mut versions = self.version.subscribe();
        match self.stop.run_until_cancelled(versions.wait_for(|&version| version > since)).await {
            Some(Ok(version)) => Ok(*version),
            Some(Err(_)) | None => Err(NodeError::Stopped),
        }
    }

    /// Gives a node that has just started or changed master time to know its peers.
    pub async fn settle(&self) {
        let is_settled = |machine: &Machine| machine.is_synced() && self.uptime() >= DISCOVERY_WAIT;
        self.wait_for(COMMAND_DEADLINE, is_settled).await;
    }

    /// Waits for the condition, which is tried whenever the replica changes and on every tick.
    pub async fn wait_for(&self, limit: Duration, holds: impl Fn(&Machine) -> bool) -> Wait {
        let mut changes = self.version.subscribe();
        let wait = async {
            while !self.read(&holds) {
                let _ = timeout(TICK, changes.changed()).await;
            }
        };
        match self.stop.run_until_cancelled(timeout(limit, wait)).await {
            Some(Ok(())) => Wait::Met,
            Some(Err(_)) | None => Wait::GaveUp,
        }
    }
}

pub(crate) fn wall_clock() -> Timestamp {
    let micros = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros();
    Timestamp::from_unix_micros(i64::try_from(micros).unwrap_or(i64::MAX))
}

pub(crate) fn new_command_id() -> CommandId {
    CommandId::from_random(rand::random())
}
