//! Finds the request that crashes a runner, so that it is not given to the next one.
//!
//! A crash says nothing of its cause, and most come from a step that several requests share. So a
//! request that has lost a runner before its next token is a suspect, and is prefilled while no
//! other request is. A crash is put down to a request that has had no token from this runner, if it
//! is such a suspect, or if it is the runner's only request and the crash is a [`Crash::Bug`].

use std::collections::HashMap;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use exo_types::generation::{ErrorKind, GenerationError, GenerationEvent};
use exo_types::runner::RequestId;
use parking_lot::Mutex;
use rustix::process::Signal;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// A request takes one until its first token, and a suspect takes all. They are given in order.
const PERMITS: u32 = 1 << 20;

pub(crate) struct Suspects {
    permits: Arc<Semaphore>,
    /// The runner's requests, each with its permit until it has had a token.
    requests: Mutex<HashMap<RequestId, Option<Permit>>>,
    /// A cancelled request stays in its step, until the runner next reports on any request.
    may_run_cancelled: AtomicBool,
}

/// How a runner ended by itself.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Crash {
    Bug,
    /// Such as a GPU's timeout or a failed allocation, which another program may have caused.
    Error,
}

/// Lets a request go to the runner.
pub(crate) struct Permit(OwnedSemaphorePermit);

impl Permit {
    fn is_exclusive(&self) -> bool {
        self.0.num_permits() == PERMITS as usize
    }
}

impl Default for Suspects {
    fn default() -> Self {
        Self {
            permits: Arc::new(Semaphore::new(PERMITS as usize)),
            requests: Mutex::default(),
            may_run_cancelled: AtomicBool::new(false),
        }
    }
}

impl Suspects {
    /// Waits only while a suspect is ahead, or if this is one. Unset once the runner has gone.
    pub async fn admit(&self, is_suspect: bool) -> Option<Permit> {
        let count = if is_suspect { PERMITS } else { 1 };
        self.permits.clone().acquire_many_owned(count).await.ok().map(Permit)
    }

    pub(super) fn on_sent(&self, id: RequestId, permit: Permit) {
        self.requests.lock().insert(id, Some(permit));
    }

    pub(super) fn on_event(&self, id: RequestId, event: &GenerationEvent) {
        self.may_run_cancelled.store(false, Ordering::Relaxed);
        match event {
            GenerationEvent::Started { .. }
            | GenerationEvent::PrefillProgress { .. }
            | GenerationEvent::ImageProgress(_)
            | GenerationEvent::ImagePreview(_)
            | GenerationEvent::PromptTokens { .. } => {}
            GenerationEvent::Token(_)
            | GenerationEvent::Embedding(_)
            | GenerationEvent::Image(_)
            | GenerationEvent::Score { .. } => {
                if let Some(permit) = self.requests.lock().get_mut(&id) {
                    *permit = None;
                }
            }
            GenerationEvent::Finished(_) | GenerationEvent::Failed(_) => {
                self.requests.lock().remove(&id);
            }
        }
    }

    pub(super) fn on_cancelled(&self, id: RequestId) {
        if self.requests.lock().remove(&id).is_some() {
            self.may_run_cancelled.store(true, Ordering::Relaxed);
        }
    }

    /// Admits no more requests.
    pub(super) fn close(&self) {
        self.permits.close();
    }

    /// The request to blame for a crash, if there is one.
    pub(super) fn culprit(&self, crash: Crash) -> Option<RequestId> {
        if self.may_run_cancelled.load(Ordering::Relaxed) {
            return None;
        }
        let requests = self.requests.lock();
        let is_evident = requests.len() == 1 && crash == Crash::Bug;
        requests.iter().find_map(|(&id, permit)| {
            let is_to_blame = permit.as_ref().is_some_and(|it| is_evident || it.is_exclusive());
            is_to_blame.then_some(id)
        })
    }
}

impl Crash {
    /// For a runner that ended without a word. `SIGKILL` and the like come from outside, and a rank
    /// may abort or exit because it has lost another.
    pub fn of_exit(status: ExitStatus, world_size: usize) -> Option<Self> {
        match status.signal().and_then(Signal::from_named_raw) {
            Some(Signal::SEGV | Signal::BUS | Signal::ILL | Signal::FPE | Signal::TRAP) => {
                Some(Self::Bug)
            }
            _ if world_size > 1 => None,
            Some(Signal::ABORT) => Some(Self::Error),
            _ => status.code().is_some_and(|code| code != 0).then_some(Self::Bug),
        }
    }

    pub fn refusal(self, cause: &str) -> GenerationEvent {
        GenerationEvent::Failed(match self {
            // Clients retry a server's error by themselves, which would crash the next runner too.
            Self::Bug => GenerationError::new(
                ErrorKind::InvalidRequest,
                format!("this request crashed the model's runner, and was not retried: {cause}"),
            ),
            Self::Error => GenerationError::new(
                ErrorKind::Unavailable,
                format!("a second runner failed on this request, so it was given up: {cause}"),
            ),
        })
    }
}
