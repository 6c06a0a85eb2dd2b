//! The replies that are open on this node, and where each was sent.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::atomic::{AtomicBool, Ordering};

use exo_types::generation::{ErrorKind, GenerationError};
use exo_types::{CommandId, RunnerId};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::affinity::{Affinity, Fingerprint};
use crate::error::{NodeError, Result};

const MAX_OPEN_REQUESTS: usize = 4096;

#[derive(Default)]
pub(super) struct Requests {
    open: Mutex<HashMap<CommandId, OpenRequest>>,
    affinity: Mutex<Affinity>,
    /// Since `take_activity` was last called.
    has_closed_any: AtomicBool,
}

struct OpenRequest {
    cancel: CancellationToken,
    runner: Option<RunnerId>,
}

impl Requests {
    /// Returns the token that `cancel` sets off.
    pub fn open(&self, id: &CommandId) -> Result<CancellationToken, GenerationError> {
        let mut open = self.open.lock();
        if open.len() >= MAX_OPEN_REQUESTS {
            let message = format!("this node already has {MAX_OPEN_REQUESTS} requests");
            return Err(GenerationError::new(ErrorKind::Overloaded, message));
        }
        let Entry::Vacant(slot) = open.entry(id.clone()) else {
            return Err(GenerationError::invalid("command_id", format!("{id} is already in use")));
        };
        let cancel = CancellationToken::new();
        slot.insert(OpenRequest { cancel: cancel.clone(), runner: None });
        Ok(cancel)
    }

    pub fn close(&self, id: &CommandId) {
        let request = self.open.lock().remove(id);
        assert!(request.is_some(), "a request is closed once");
        self.has_closed_any.store(true, Ordering::Relaxed);
    }

    pub fn take_activity(&self) -> bool {
        self.has_closed_any.swap(false, Ordering::Relaxed) || !self.open.lock().is_empty()
    }

    pub fn cancel(&self, id: &CommandId) -> Result<()> {
        let open = self.open.lock();
        let Some(request) = open.get(id) else {
            return Err(NodeError::NotFound(format!("there is no request {id:.100} on this node")));
        };
        request.cancel.cancel();
        Ok(())
    }

    /// Records that an open request goes to this runner, which will then have its prompt cached.
    pub fn assign(&self, id: &CommandId, runner: &RunnerId, prompt: &Fingerprint) {
        let mut open = self.open.lock();
        open.get_mut(id).expect("a request is routed while it is open").runner =
            Some(runner.clone());
        self.affinity.lock().remember(runner, prompt);
    }

    pub fn count_on(&self, runner: &RunnerId) -> usize {
        self.open.lock().values().filter(|request| request.runner.as_ref() == Some(runner)).count()
    }

    /// The percentage of the prompt that the runner has been sent before.
    pub fn percent_cached(&self, runner: &RunnerId, prompt: &Fingerprint) -> usize {
        self.affinity.lock().percent_known(runner, prompt)
    }
}
