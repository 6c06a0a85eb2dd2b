//! Where a request's events, and a runner's other messages, go.

use std::ops::ControlFlow;
use std::sync::mpsc::Sender;

use exo_types::generation::GenerationEvent;
use exo_types::runner::FromRunner;

/// Takes a request's events, and breaks when nobody listens any more.
pub(crate) type EventSink = Box<dyn FnMut(GenerationEvent) -> ControlFlow<()> + Send>;

/// A runner's messages to its node. Sending never blocks: the queue is bounded by the tokens that
/// the open requests may still produce, and by the chunks of caches that may be in flight.
#[derive(Clone)]
pub(crate) struct Outbox(Sender<FromRunner>);

impl Outbox {
    pub(crate) fn new(sender: Sender<FromRunner>) -> Self {
        Self(sender)
    }

    pub(crate) fn send(&self, message: FromRunner) {
        // The receiver ends only with the process.
        self.0.send(message).ok();
    }
}
