//! The node's background tasks, and the signal that ends them.

use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::error::{NodeError, Result};

/// Clones share the tasks. Any thread may spawn one.
#[derive(Clone)]
pub(crate) struct Tasks {
    pub stop: CancellationToken,
    tracker: TaskTracker,
    runtime: Handle,
}

impl Tasks {
    pub fn on_current_runtime() -> Self {
        Self {
            stop: CancellationToken::new(),
            tracker: TaskTracker::new(),
            runtime: Handle::current(),
        }
    }

    /// Runs a task until it ends or the node stops.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let stop = self.stop.clone();
        self.spawn_to_completion(async move {
            stop.run_until_cancelled(task).await;
        });
    }

    /// Runs a task that ends by itself soon after the node stops.
    pub fn spawn_to_completion(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tracker.spawn_on(task, &self.runtime);
    }

    /// Runs `change` on even if the caller is dropped, so that a client which hangs up cannot leave
    /// a change of several steps half made.
    pub async fn run_detached<T: Send + 'static>(
        &self,
        change: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let (sender, result) = oneshot::channel();
        self.spawn(async move {
            // The caller may have gone.
            let _ = sender.send(change.await);
        });
        result.await.unwrap_or(Err(NodeError::Stopped))
    }

    /// Waits for every task to end. The node must be stopping.
    pub async fn join(&self) {
        assert!(self.stop.is_cancelled(), "tasks are joined only after they were told to stop");
        self.tracker.close();
        self.tracker.wait().await;
    }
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
