//! The handle through which the rest of the node talks to a runner.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use exo_cluster::{Input, RunnerEvent};
use exo_types::generation::GenerationEvent;
use exo_types::prefill::Frame;
use exo_types::runner::{RequestId, ToRunner};
use exo_types::{Instance, RunnerId};
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};
use tokio_util::sync::CancellationToken;

use super::suspects::Suspects;
use crate::cluster::Cluster;
use crate::peer::Interruption;

/// This node's runners, from when they are prepared until they have exited.
#[derive(Default)]
pub(crate) struct Runners(Mutex<HashMap<RunnerId, Arc<Runner>>>);

pub(crate) struct Runner {
    pub id: RunnerId,
    pub instance: Arc<Instance>,
    pub suspects: Suspects,
    pub(super) launch: Notify,
    pub(super) stop: CancellationToken,
    /// Unset once the process is gone.
    pub(super) replies: Mutex<Option<HashMap<RequestId, mpsc::Sender<GenerationEvent>>>>,
    /// Unset likewise. What is in flight is bounded by the runners, which wait for each other.
    pub(super) tunnels: Mutex<Option<HashMap<RequestId, mpsc::UnboundedSender<Frame>>>>,
    pub(super) footprint: Mutex<Option<Footprint>>,
    cluster: Arc<Cluster>,
    outbox: mpsc::UnboundedSender<ToRunner>,
    next_request: AtomicU64,
}

/// What a running process has taken, and what it was promised.
#[derive(Clone, Copy)]
pub(crate) struct Footprint {
    pub pid: u32,
    pub reserved_bytes: u64,
}

impl Runners {
    pub fn get(&self, id: &RunnerId) -> Result<Arc<Runner>, Interruption> {
        self.0.lock().get(id).cloned().ok_or(Interruption::RunnerGone)
    }

    pub fn footprints(&self) -> Vec<Footprint> {
        self.0.lock().values().filter_map(|runner| *runner.footprint.lock()).collect()
    }

    pub(super) fn insert(&self, runner: Arc<Runner>) {
        let earlier = self.0.lock().insert(runner.id.clone(), runner);
        debug_assert!(earlier.is_none(), "a runner is prepared again only after it has exited");
    }

    pub(super) fn remove(&self, id: &RunnerId) {
        self.0.lock().remove(id);
    }
}

impl Runner {
    /// Also returns the messages that are to be written to the process.
    pub(super) fn new(
        id: RunnerId,
        instance: Arc<Instance>,
        cluster: Arc<Cluster>,
        stop: CancellationToken,
    ) -> (Arc<Self>, mpsc::UnboundedReceiver<ToRunner>) {
        let (outbox, outgoing) = mpsc::unbounded_channel();
        let runner = Self {
            id,
            instance,
            suspects: Suspects::default(),
            launch: Notify::new(),
            stop,
            replies: Mutex::new(Some(HashMap::new())),
            tunnels: Mutex::new(Some(HashMap::new())),
            footprint: Mutex::new(None),
            cluster,
            outbox,
            next_request: AtomicU64::new(0),
        };
        (Arc::new(runner), outgoing)
    }

    pub(super) fn report(&self, event: RunnerEvent) {
        self.cluster.input(Input::Runner(self.id.clone(), event));
    }

    pub(super) fn new_request_id(&self) -> RequestId {
        self.next_request.fetch_add(1, Ordering::Relaxed)
    }

    pub(super) fn send(&self, message: ToRunner) -> Result<(), Interruption> {
        self.outbox.send(message).map_err(|_| Interruption::RunnerGone)
    }

    /// Passes an event to its reply, and cancels a request whose reader is too far behind.
    pub(super) fn deliver(&self, id: RequestId, event: GenerationEvent) {
        self.suspects.on_event(id, &event);
        let is_last = event.is_last();
        let mut guard = self.replies.lock();
        let Some(replies) = guard.as_mut() else { return };
        let is_delivered = replies.get(&id).is_some_and(|reply| reply.try_send(event).is_ok());
        if is_last {
            replies.remove(&id);
        } else if !is_delivered {
            drop(guard);
            self.cancel(id);
        }
    }

    pub(super) fn cancel(&self, id: RequestId) {
        self.suspects.on_ended(id);
        let reply = self.replies.lock().as_mut().and_then(|replies| replies.remove(&id));
        if reply.is_some() {
            // If the process has ended, so has the request.
            let _ = self.send(ToRunner::Cancel { id });
        }
    }
}
