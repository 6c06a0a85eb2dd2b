//! A runner's end of one transfer between linked instances.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use exo_cluster::{Input, RunnerEvent};
use exo_types::prefill::Frame;
use exo_types::runner::{RequestId, ToRunner};
use exo_types::{RunnerId, TaskId};
use tokio::sync::mpsc;

use super::Runner;
use crate::driver::{Driver, new_command_id};
use crate::prefill;

/// Dropping it tells the runner that the transfer is over.
pub(crate) struct Tunnel {
    driver: Arc<Driver>,
    runner: Arc<Runner>,
    id: RequestId,
    /// Shows a prefilling instance as busy.
    task: Option<TaskId>,
    frames: mpsc::UnboundedReceiver<Frame>,
}

impl Tunnel {
    fn open(driver: &Arc<Driver>, runner: Arc<Runner>, id: RequestId) -> Option<Self> {
        let (sender, frames) = mpsc::unbounded_channel();
        runner.tunnels.lock().as_mut()?.insert(id, sender);
        Some(Self { driver: driver.clone(), runner, id, task: None, frames })
    }

    /// To a runner that is to be asked for a prompt. Unset if it is gone.
    pub fn to_prefill(driver: &Arc<Driver>, runner: &RunnerId) -> Option<Self> {
        let found = driver.runners.by_id.lock().get(runner)?.clone();
        let id = driver.runners.next_request.fetch_add(1, Ordering::Relaxed);
        let (mut tunnel, task) =
            (Self::open(driver, found, id)?, TaskId::from_random(rand::random()));
        let started = RunnerEvent::TaskStarted(task.clone(), new_command_id());
        driver.input(Input::Runner(runner.clone(), started));
        tunnel.task = Some(task);
        Some(tunnel)
    }

    pub fn send(&self, frame: Frame) -> Option<()> {
        self.runner.outbox.send(ToRunner::Prefill { id: self.id, frame }).ok()
    }

    /// Unset once the runner is gone. Cancel-safe.
    pub async fn receive(&mut self) -> Option<Frame> {
        self.frames.recv().await
    }
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        self.runner.tunnels.lock().as_mut().map(|tunnels| tunnels.remove(&self.id));
        self.send(Frame::Closed);
        if let Some(task) = self.task.take() {
            self.driver.input(Input::Runner(self.runner.id.clone(), RunnerEvent::TaskEnded(task)));
        }
    }
}

/// Passes on what a runner has for a linked instance.
pub(super) fn forward(driver: &Arc<Driver>, runner: &Arc<Runner>, id: RequestId, frame: Frame) {
    if matches!(frame, Frame::Ask(_)) {
        let Some(tunnel) = Tunnel::open(driver, runner.clone(), id) else { return };
        driver.spawn(prefill::fetch(driver.clone(), runner.instance.instance_id.clone(), tunnel));
    }
    if let Some(tunnel) = runner.tunnels.lock().as_ref().and_then(|tunnels| tunnels.get(&id)) {
        // A tunnel that has closed has told the runner so.
        _ = tunnel.send(frame);
    }
}
