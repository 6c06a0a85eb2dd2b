//! A runner's end of one KV transfer between linked instances.

use std::sync::Arc;

use exo_cluster::RunnerEvent;
use exo_types::prefill::Frame;
use exo_types::runner::{RequestId, ToRunner};
use exo_types::{InstanceId, ModelTask, TaskId};
use tokio::sync::mpsc;

use super::runner::Runner;
use crate::cluster::new_command_id;
use crate::peer::Interruption;

/// Dropping it tells the runner that the transfer is over.
pub(crate) struct Tunnel {
    runner: Arc<Runner>,
    id: RequestId,
    /// Shows a prefilling instance as busy.
    task: Option<TaskId>,
    frames: mpsc::UnboundedReceiver<Frame>,
}

impl Tunnel {
    fn open(runner: Arc<Runner>, id: RequestId) -> Result<Self, Interruption> {
        let (sender, frames) = mpsc::unbounded_channel();
        runner.tunnels.lock().as_mut().ok_or(Interruption::RunnerGone)?.insert(id, sender);
        Ok(Self { runner, id, task: None, frames })
    }

    /// To a runner that is to be asked for a prompt.
    pub fn to_prefiller(runner: Arc<Runner>) -> Result<Self, Interruption> {
        runner.renew(None)?;
        let id = runner.new_request_id();
        let mut tunnel = Self::open(runner, id)?;
        let task = TaskId::from_random(rand::random());
        let kind = ModelTask::TextGeneration;
        tunnel.runner.report(RunnerEvent::TaskStarted(task.clone(), new_command_id(), kind));
        tunnel.task = Some(task);
        Ok(tunnel)
    }

    pub fn instance_id(&self) -> &InstanceId {
        &self.runner.instance.instance_id
    }

    pub fn send(&self, frame: Frame) -> Result<(), Interruption> {
        self.runner.send(&ToRunner::Prefill { id: self.id, frame })
    }

    /// Cancel-safe.
    pub async fn receive(&mut self) -> Result<Frame, Interruption> {
        self.frames.recv().await.ok_or(Interruption::RunnerGone)
    }
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        if let Some(tunnels) = self.runner.tunnels.lock().as_mut() {
            tunnels.remove(&self.id);
        }
        // A runner that is gone needs no telling.
        let _ = self.send(Frame::Closed);
        if let Some(task) = self.task.take() {
            self.runner.report(RunnerEvent::TaskEnded(task));
        }
    }
}

/// Passes on what a runner has for a linked instance. An `Ask` opens a tunnel, which goes to `asks`.
pub(super) fn forward(
    runner: &Arc<Runner>,
    id: RequestId,
    frame: Frame,
    asks: &mpsc::UnboundedSender<Tunnel>,
) {
    if matches!(frame, Frame::Ask(_)) {
        let Ok(tunnel) = Tunnel::open(runner.clone(), id) else { return };
        // If the node is stopping, the tunnel is dropped, which closes it.
        let _ = asks.send(tunnel);
    }
    if let Some(tunnel) = runner.tunnels.lock().as_ref().and_then(|tunnels| tunnels.get(&id)) {
        // A tunnel that has closed has told the runner so.
        let _ = tunnel.send(frame);
    }
}
