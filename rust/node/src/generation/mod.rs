//! Replies, as the node that was asked sees them: it finds or loads an instance, and when a runner
//! is lost it carries on elsewhere from the tokens that the client already has.

mod affinity;
mod pictures;
mod routing;
mod session;

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use exo_types::generation::{ErrorKind, GenerationError, GenerationEvent, GenerationRequest};
use exo_types::{CommandId, RunnerId};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use self::affinity::Affinity;
pub(crate) use self::routing::{Target, ready};
pub(crate) use self::session::unless_lost;
use crate::error::{NodeError, Result};
use crate::node::Node;

const MAX_OPEN_REQUESTS: usize = 4096;
/// Beyond this, a slow reader holds up only its own reply.
const MAX_UNREAD_EVENTS: usize = 256;

/// The replies that were asked of this node.
#[derive(Default)]
pub(crate) struct Requests {
    open: Mutex<HashMap<CommandId, Open>>,
    affinity: Mutex<Affinity>,
}

struct Open {
    cancel: CancellationToken,
    runner: Option<RunnerId>,
}

impl Requests {
    fn open(&self, id: &CommandId) -> Result<CancellationToken, GenerationError> {
        let mut requests = self.open.lock();
        if requests.len() >= MAX_OPEN_REQUESTS {
            let message = format!("this node already has {MAX_OPEN_REQUESTS} requests");
            return Err(GenerationError::new(ErrorKind::Overloaded, message));
        }
        let Entry::Vacant(slot) = requests.entry(id.clone()) else {
            return Err(GenerationError::invalid("command_id", format!("{id} is already in use")));
        };
        Ok(slot.insert(Open { cancel: CancellationToken::new(), runner: None }).cancel.clone())
    }
}

/// The events of one reply. Dropping it cancels the reply.
pub struct Generation {
    events: mpsc::Receiver<GenerationEvent>,
}

impl Generation {
    /// Unset after the last event. Cancel-safe.
    pub async fn next(&mut self) -> Option<GenerationEvent> {
        self.events.recv().await
    }

    /// Waits for an event and returns all that have come; none after the last. Cancel-safe.
    pub async fn next_batch(&mut self) -> Vec<GenerationEvent> {
        let mut events = Vec::new();
        self.events.recv_many(&mut events, MAX_UNREAD_EVENTS).await;
        events
    }
}

impl Node {
    /// Starts a reply, loading the model first if it is downloaded and has no instance. Every
    /// failure is the reply's last event, and a refusal comes before `Started`.
    pub fn generate(&self, command_id: CommandId, request: GenerationRequest) -> Generation {
        let (sender, events) = mpsc::channel(MAX_UNREAD_EVENTS);
        // Set aside, so that the ending is never held up behind unread tokens.
        let ending = sender.clone().try_reserve_owned().expect("a new channel has room");
        let driver = self.driver.clone();
        match driver.requests.open(&command_id) {
            Err(error) => _ = ending.send(GenerationEvent::Failed(error)),
            Ok(cancel) => self.driver.spawn_to_completion(async move {
                let cancelled =
                    GenerationError::new(ErrorKind::Cancelled, "the request was cancelled");
                let result = tokio::select! {
                    biased;
                    () = driver.stop.cancelled() => Err(NodeError::Stopped.into()),
                    () = cancel.cancelled() => Err(cancelled),
                    () = sender.closed() => Err(cancelled),
                    result = session::run(&driver, &command_id, request, &sender) => result,
                };
                driver.requests.open.lock().remove(&command_id);
                ending.send(result.map_or_else(GenerationEvent::Failed, GenerationEvent::Finished));
            }),
        }
        Generation { events }
    }

    /// Cancels a reply that was started on this node.
    pub fn cancel(&self, command_id: &CommandId) -> Result<()> {
        let unknown = || format!("there is no request {command_id:.100} on this node");
        let requests = self.driver.requests.open.lock();
        requests.get(command_id).ok_or_else(|| NodeError::NotFound(unknown()))?.cancel.cancel();
        Ok(())
    }
}
