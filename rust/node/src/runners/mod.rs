//! This node's runner processes, and the requests that they serve.

mod log;
mod process;
mod tunnel;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use exo_cluster::{Input, Intent, RunnerEvent};
use exo_types::generation::{ErrorKind, GenerationError, GenerationEvent};
use exo_types::prefill::Frame;
use exo_types::runner::{RequestId, ToRunner};
use exo_types::{Instance, RunnerId, TaskId};
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};
use tokio_util::sync::CancellationToken;

pub(crate) use self::tunnel::Tunnel;
use crate::config::NodeConfig;
use crate::driver::Driver;
use crate::relay::Call;
use crate::{prefill, traces};

/// Requests that one runner holds, running or queued. It also bounds the runner's outbox.
const MAX_OPEN_REQUESTS: usize = 1024;
/// A reply whose reader is this far behind is cut off, and resumes when the reader catches up.
const MAX_UNREAD_EVENTS: usize = 16_384;

pub(crate) struct Runners {
    by_id: Mutex<HashMap<RunnerId, Arc<Runner>>>,
    log: log::StderrLog,
    next_request: AtomicU64,
}

struct Runner {
    id: RunnerId,
    instance: Arc<Instance>,
    launch: Notify,
    stop: CancellationToken,
    outbox: mpsc::UnboundedSender<ToRunner>,
    /// Unset once the process is gone.
    replies: Mutex<Option<HashMap<RequestId, mpsc::Sender<GenerationEvent>>>>,
    /// Unset likewise. What is in flight is bounded by the runners, which wait for each other.
    tunnels: Mutex<Option<HashMap<RequestId, mpsc::UnboundedSender<Frame>>>>,
    footprint: Mutex<Option<Footprint>>,
}

/// What a running process has taken, and what it was promised.
#[derive(Clone, Copy)]
pub(crate) struct Footprint {
    pub pid: u32,
    pub reserved_bytes: u64,
}

impl Runners {
    pub fn new(config: &NodeConfig) -> Self {
        let log = log::StderrLog::new(config.folders.logs().join("runner_log/stderr.log"));
        Self { by_id: Mutex::default(), log, next_request: AtomicU64::new(0) }
    }

    pub fn prepare(&self, driver: &Arc<Driver>, id: RunnerId, instance: Arc<Instance>) {
        let (outbox, outgoing) = mpsc::unbounded_channel();
        let runner = Arc::new(Runner {
            id: id.clone(),
            instance,
            launch: Notify::new(),
            stop: driver.stop.child_token(),
            outbox,
            replies: Mutex::new(Some(HashMap::new())),
            tunnels: Mutex::new(Some(HashMap::new())),
            footprint: Mutex::new(None),
        });
        self.by_id.lock().insert(id.clone(), runner.clone());
        let owner = driver.clone();
        driver.spawn_to_completion(async move {
            process::supervise(&owner, &runner, outgoing).await;
            owner.runners.by_id.lock().remove(&id);
            owner.input(Input::Runner(id, RunnerEvent::Exited));
            let model = runner.instance.model_id();
            let is_wanted = |intent: &Arc<Intent>| intent.card.model_id == *model;
            if !owner.read(|machine| machine.replica().intents.values().any(is_wanted)) {
                owner.downloads.release(model);
            }
        });
    }

    pub fn launch(&self, id: &RunnerId) {
        self.by_id.lock().get(id).inspect(|runner| runner.launch.notify_one());
    }

    pub fn stop(&self, id: &RunnerId) {
        self.by_id.lock().get(id).inspect(|runner| runner.stop.cancel());
    }

    pub fn footprints(&self) -> Vec<Footprint> {
        self.by_id.lock().values().filter_map(|runner| *runner.footprint.lock()).collect()
    }
}

/// A request on a runner of this node. Dropping it cancels the request.
pub(crate) struct LocalReply {
    driver: Arc<Driver>,
    runner: Arc<Runner>,
    id: RequestId,
    task: TaskId,
    events: mpsc::Receiver<GenerationEvent>,
}

impl LocalReply {
    /// Unset if the runner is gone.
    pub fn open(driver: &Arc<Driver>, call: Call) -> Option<Self> {
        let Call { runner, command, request, traced } = call;
        let runner = driver.runners.by_id.lock().get(&runner)?.clone();
        let task = TaskId::from_random(rand::random());
        let trace = (traced || driver.config.tracing).then(|| traces::name(&command, &task));
        let linked = prefill::choose(driver, &runner.instance.instance_id).is_some();
        let id = driver.runners.next_request.fetch_add(1, Ordering::Relaxed);
        let (sender, events) = mpsc::channel(MAX_UNREAD_EVENTS);
        {
            let mut replies = runner.replies.lock();
            let replies = replies.as_mut()?;
            if replies.len() < MAX_OPEN_REQUESTS {
                runner
                    .outbox
                    .send(ToRunner::Generate { id, request: Box::new(request), linked, trace })
                    .ok()?;
                replies.insert(id, sender);
            } else {
                let message = format!("the model already has {MAX_OPEN_REQUESTS} requests");
                let error = GenerationError::new(ErrorKind::Overloaded, message);
                sender.try_send(GenerationEvent::Failed(error)).ok()?;
            }
        }
        let started = RunnerEvent::TaskStarted(task.clone(), command);
        driver.input(Input::Runner(runner.id.clone(), started));
        Some(Self { driver: driver.clone(), runner, id, task, events })
    }

    /// The events that have come since the last call; none once there can be no more.
    pub async fn next(&mut self) -> Vec<GenerationEvent> {
        const MOST_AT_ONCE: usize = 64;
        let mut events = Vec::new();
        self.events.recv_many(&mut events, MOST_AT_ONCE).await;
        events
    }
}

impl Drop for LocalReply {
    fn drop(&mut self) {
        self.runner.cancel(self.id);
        let ended = RunnerEvent::TaskEnded(self.task.clone());
        self.driver.input(Input::Runner(self.runner.id.clone(), ended));
    }
}

impl Runner {
    fn deliver(&self, id: RequestId, event: GenerationEvent) {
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

    fn cancel(&self, id: RequestId) {
        if self.replies.lock().as_mut().and_then(|replies| replies.remove(&id)).is_some() {
            // A closed outbox means that the process has ended, and the request with it.
            let _ = self.outbox.send(ToRunner::Cancel { id });
        }
    }
}
