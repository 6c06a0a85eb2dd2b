//! The handle through which the rest of the node talks to a runner.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use exo_cluster::{Input, RunnerEvent};
use exo_types::generation::GenerationEvent;
use exo_types::prefill::Frame;
use exo_types::runner::{RequestId, SchedulerStats, ToRunner};
use exo_types::{Instance, KeepAlive, RunnerId};
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};
use tokio_util::sync::CancellationToken;

use super::budgets::Budgets;
use super::suspects::Suspects;
use crate::cluster::Cluster;
use crate::event_queue;
use crate::peer::Interruption;

/// This node's runners, from when they are prepared until they have exited.
#[derive(Default)]
pub(crate) struct Runners {
    by_id: Mutex<HashMap<RunnerId, Arc<Runner>>>,
    pub(super) budgets: Budgets,
}

pub(crate) struct Runner {
    pub id: RunnerId,
    pub instance: Arc<Instance>,
    pub suspects: Suspects,
    pub(super) launch: Notify,
    pub(super) stop: CancellationToken,
    /// Unset once the process is gone.
    pub(super) replies: Mutex<Option<HashMap<RequestId, event_queue::Sender>>>,
    /// Unset likewise. What is in flight is bounded by the runners, which wait for each other.
    pub(super) tunnels: Mutex<Option<HashMap<RequestId, mpsc::UnboundedSender<Frame>>>>,
    /// Set while there is a process.
    pub(super) pid: Mutex<Option<u32>>,
    /// As the process last reported it.
    pub(super) gpu_bytes: AtomicU64,
    /// Likewise.
    pub(super) scheduler_stats: Mutex<Option<SchedulerStats>>,
    cluster: Arc<Cluster>,
    outbox: mpsc::UnboundedSender<Line>,
    next_request: AtomicU64,
}

/// A message as it goes down the pipe. Whoever sends it encodes it, so that a large request does
/// not hold up the task that reads the runner's events.
pub(super) struct Line(pub Vec<u8>);

impl Line {
    pub fn of(message: &ToRunner) -> Self {
        Self(message.to_line().expect("only a runner's spec holds a path"))
    }
}

/// What a running process has taken, and what it was promised.
#[derive(Clone, Copy)]
pub(crate) struct Footprint {
    pub pid: u32,
    /// Its budget, and the allowance for the process itself.
    pub granted_bytes: u64,
    /// Of a GPU that has memory of its own.
    pub gpu_bytes: u64,
}

impl Runners {
    pub fn get(&self, id: &RunnerId) -> Result<Arc<Runner>, Interruption> {
        self.by_id.lock().get(id).cloned().ok_or(Interruption::RunnerGone)
    }

    pub fn is_empty(&self) -> bool {
        self.by_id.lock().is_empty()
    }

    pub fn footprints(&self) -> Vec<Footprint> {
        let runners: Vec<_> = self.by_id.lock().values().cloned().collect();
        let footprint = |runner: &Arc<Runner>| {
            let pid = (*runner.pid.lock())?;
            let granted_bytes = self.budgets.granted_bytes(&runner.id);
            let gpu_bytes = runner.gpu_bytes.load(Ordering::Relaxed);
            Some(Footprint { pid, granted_bytes, gpu_bytes })
        };
        runners.iter().filter_map(footprint).collect()
    }

    pub fn scheduler_stats(&self) -> Vec<(Arc<Instance>, SchedulerStats)> {
        let stats = |runner: &Arc<Runner>| {
            runner.scheduler_stats.lock().map(|stats| (runner.instance.clone(), stats))
        };
        self.by_id.lock().values().filter_map(stats).collect()
    }

    pub(super) fn insert(&self, runner: Arc<Runner>) {
        let earlier = self.by_id.lock().insert(runner.id.clone(), runner);
        debug_assert!(earlier.is_none(), "a runner is prepared again only after it has exited");
    }

    pub(super) fn remove(&self, id: &RunnerId) {
        self.by_id.lock().remove(id);
        self.budgets.on_exited(id);
    }
}

impl Runner {
    /// Also returns the messages that are to be written to the process.
    pub(super) fn new(
        id: RunnerId,
        instance: Arc<Instance>,
        cluster: Arc<Cluster>,
        stop: CancellationToken,
    ) -> (Arc<Self>, mpsc::UnboundedReceiver<Line>) {
        let (outbox, outgoing) = mpsc::unbounded_channel();
        let runner = Self {
            id,
            instance,
            suspects: Suspects::default(),
            launch: Notify::new(),
            stop,
            replies: Mutex::new(Some(HashMap::new())),
            tunnels: Mutex::new(Some(HashMap::new())),
            pid: Mutex::new(None),
            gpu_bytes: AtomicU64::new(0),
            scheduler_stats: Mutex::new(None),
            cluster,
            outbox,
            next_request: AtomicU64::new(0),
        };
        (Arc::new(runner), outgoing)
    }

    pub(super) fn report(&self, event: RunnerEvent) {
        self.cluster.input(Input::Runner(self.id.clone(), event));
    }

    /// Counts a use against the idle timer. It fails if that has run out, and the runner is to go.
    pub fn renew(&self, keep_alive: Option<KeepAlive>) -> Result<(), Interruption> {
        self.report(RunnerEvent::Renewed(keep_alive));
        let is_admitted = self.cluster.read(|machine| machine.admits_requests(&self.id));
        is_admitted.then_some(()).ok_or(Interruption::RunnerGone)
    }

    pub(super) fn new_request_id(&self) -> RequestId {
        self.next_request.fetch_add(1, Ordering::Relaxed)
    }

    pub(super) fn send(&self, message: &ToRunner) -> Result<(), Interruption> {
        self.send_line(Line::of(message))
    }

    pub(super) fn send_line(&self, line: Line) -> Result<(), Interruption> {
        self.outbox.send(line).map_err(|_| Interruption::RunnerGone)
    }

    /// Passes an event to its reply, and cancels a request whose reader is too far behind.
    pub(super) fn deliver(&self, id: RequestId, event: GenerationEvent) {
        self.suspects.on_event(id, &event);
        let mut guard = self.replies.lock();
        let Some(replies) = guard.as_mut() else { return };
        if event.is_last() {
            if let Some(reply) = replies.remove(&id) {
                reply.finish(event);
            }
        } else if !replies.get(&id).is_some_and(|reply| reply.try_send(event)) {
            drop(guard);
            self.cancel(id);
        }
    }

    pub(super) fn cancel(&self, id: RequestId) {
        self.suspects.on_cancelled(id);
        let reply = self.replies.lock().as_mut().and_then(|replies| replies.remove(&id));
        if reply.is_some() {
            // If the process has ended, so has the request.
            let _ = self.send(&ToRunner::Cancel { id });
        }
    }
}
