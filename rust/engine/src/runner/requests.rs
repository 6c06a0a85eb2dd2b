//! Takes the node's requests to the leader. Each is tokenized on a thread of its own, so that a
//! long prompt delays neither a short one nor a cancellation.

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::sync::mpsc::Sender;
use std::sync::{Arc, OnceLock};
use std::thread;

use exo_types::generation::{ErrorKind, GenerationError, GenerationEvent, GenerationRequest};
use exo_types::prefill::Frame;
use exo_types::runner::{FromRunner, RequestId};
use parking_lot::Mutex;

use super::pipe::Outbox;
use crate::intake::Intake;
use crate::leader::{Input, Request};
use crate::linked::Tunnel;
use crate::scheduler::{Link, MAX_WAITING};
use crate::trace::Recording;

pub(super) struct Requests {
    /// Set once the model is ready.
    pub(super) intake: OnceLock<Intake>,
    /// Those being tokenized and not cancelled.
    preparing: Mutex<HashSet<RequestId>>,
    inbox: Sender<Input>,
    outbox: Outbox,
}

impl Requests {
    pub(super) fn new(inbox: Sender<Input>, outbox: Outbox) -> Arc<Self> {
        Arc::new(Self { intake: OnceLock::new(), preparing: Mutex::default(), inbox, outbox })
    }

    pub(super) fn generate(
        self: &Arc<Self>,
        id: RequestId,
        request: Box<GenerationRequest>,
        linked: bool,
        trace: Option<String>,
    ) {
        let recording = self.record(trace);
        let mut preparing = self.preparing.lock();
        let this = Arc::clone(self);
        if preparing.len() < MAX_WAITING
            && thread::Builder::new()
                .spawn(move || this.prepare(id, &request, linked, recording))
                .is_ok()
        {
            preparing.insert(id);
        } else {
            self.refuse(
                id,
                GenerationError::new(
                    ErrorKind::Overloaded,
                    "too many prompts are being read at once; try again later",
                ),
            );
        }
    }

    pub(super) fn cancel(&self, id: RequestId) {
        if !self.preparing.lock().remove(&id) && self.intake.get().is_some() {
            // The leader outlives every request.
            self.inbox.send(Input::Cancel(id)).ok();
        }
    }

    pub(super) fn take_frame(&self, id: RequestId, frame: Frame) {
        let Frame::Ask(mut ask) = frame else {
            if self.intake.get().is_some() {
                self.inbox.send(Input::Frame(id, frame)).ok();
            }
            return;
        };
        let tunnel = Tunnel::exporting(self.outbox.clone(), ask.from);
        let recording = self.record(ask.trace.take());
        let Some(job) = self.intake.get().and_then(|intake| intake.export(id, ask)) else {
            return tunnel.close(id);
        };
        let request = Request { job, replier: None, tunnel: Some(tunnel), recording };
        self.inbox.send(Input::Admit(Box::new(request))).ok();
    }

    fn record(&self, trace: Option<String>) -> Option<Recording> {
        trace.map(|name| Recording::new(name, self.outbox.clone()))
    }

    fn prepare(
        &self,
        id: RequestId,
        request: &GenerationRequest,
        linked: bool,
        recording: Option<Recording>,
    ) {
        let outbox = self.outbox.clone();
        let sink = move |event| {
            outbox.send(FromRunner::Event { id, event });
            ControlFlow::Continue(())
        };
        if request.count_only
            && let Some(intake) = self.intake.get()
        {
            let events = intake.count(request);
            if self.preparing.lock().remove(&id) {
                for event in events {
                    self.outbox.send(FromRunner::Event { id, event });
                }
            }
            return;
        }
        let prepare = |intake: &Intake| {
            // A template or tokenizer that panics on one prompt must fail that request alone.
            let attempt =
                std::panic::AssertUnwindSafe(|| intake.prepare(id, request, Box::new(sink)));
            std::panic::catch_unwind(attempt).unwrap_or_else(|_| {
                Err(GenerationError::new(ErrorKind::Internal, "the prompt could not be read"))
            })
        };
        let mut prepared = self.intake.get().map_or_else(
            || Err(GenerationError::new(ErrorKind::Unavailable, "the model is not ready")),
            prepare,
        );
        if let (Ok(Input::Admit(request)), Some(intake)) = (&mut prepared, self.intake.get()) {
            // The other instance is sent tokens alone.
            if linked && request.job.images.marks.is_empty() {
                let trace = recording.as_ref().map(Recording::name);
                request.job.link = Link::Available { least: intake.least_linked_tokens };
                request.tunnel = Some(Tunnel::importing(self.outbox.clone(), trace));
            }
            request.recording = recording;
        }
        // Held while sending, so that a cancellation comes either before this or after it.
        let mut preparing = self.preparing.lock();
        match prepared {
            _ if !preparing.remove(&id) => {}
            Ok(input) => drop(self.inbox.send(input)),
            Err(error) => self.refuse(id, error),
        }
    }

    fn refuse(&self, id: RequestId, error: GenerationError) {
        self.outbox.send(FromRunner::Event { id, event: GenerationEvent::Failed(error) });
    }
}
