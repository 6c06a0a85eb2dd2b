//! Takes the node's requests to the service. Each is tokenized on a thread of its own, so that a
//! long prompt delays neither a short one nor a cancellation.

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::thread;

use exo_types::generation::{
    ErrorKind, Finish, FinishReason, GenerationError, GenerationEvent, GenerationRequest, Stats,
    Usage,
};
use exo_types::prefill::{Ask, Frame};
use exo_types::runner::{FromRunner, RequestId};
use parking_lot::Mutex;

use crate::generate::{Command, Leader};
use crate::output::Outbox;
use crate::service::{AnyClient, Client, MAX_WAITING, Request, Submit, does_not_generate};
use crate::trace::Recording;

pub(super) struct Requests {
    /// Set once the model is ready.
    client: OnceLock<Arc<dyn AnyClient>>,
    /// Those being tokenized and not cancelled.
    preparing: Mutex<HashSet<RequestId>>,
    outbox: Outbox,
}

impl Requests {
    pub(super) fn new(outbox: Outbox) -> Arc<Self> {
        Arc::new(Self { client: OnceLock::new(), preparing: Mutex::default(), outbox })
    }

    pub(super) fn open(&self, client: Arc<dyn AnyClient>) {
        assert!(self.client.set(client).is_ok(), "a runner has one model");
    }

    fn client(&self) -> Result<&dyn AnyClient, GenerationError> {
        let client = self.client.get().map(Arc::as_ref);
        client.ok_or_else(|| GenerationError::new(ErrorKind::Unavailable, "the model is not ready"))
    }

    fn leader(&self) -> Result<&Client<Leader>, GenerationError> {
        let client = self.client()?;
        client.of::<Leader>().ok_or_else(|| does_not_generate(client.model_kind()))
    }

    pub(super) fn submit(
        self: &Arc<Self>,
        id: RequestId,
        body: Box<GenerationRequest>,
        is_linked: bool,
        trace: Option<String>,
    ) {
        let recording = trace.map(|name| Recording::new(name, self.outbox.clone()));
        let link = is_linked.then(|| self.outbox.clone());
        let this = Arc::clone(self);
        let work = move || {
            let outbox = this.outbox.clone();
            let sink = Box::new(move |event| {
                outbox.send(FromRunner::Event { id, event });
                ControlFlow::Continue(())
            });
            this.prepare_and_submit(Request { id, body: &body, sink, link, recording });
        };
        // Held meanwhile, so that the thread cannot finish before the request is listed.
        let mut preparing = self.preparing.lock();
        if preparing.len() < MAX_WAITING && thread::Builder::new().spawn(work).is_ok() {
            preparing.insert(id);
        } else {
            let message = "too many prompts are being read at once; try again later";
            let error = GenerationError::new(ErrorKind::Overloaded, message);
            self.send(id, GenerationEvent::Failed(error));
        }
    }

    fn prepare_and_submit(&self, request: Request<'_>) {
        let id = request.id;
        // A template or tokenizer that panics on one prompt must fail that request alone.
        let prepared =
            catch_unwind(AssertUnwindSafe(|| self.prepare(request))).unwrap_or_else(|_| {
                Err(GenerationError::new(ErrorKind::Internal, "the prompt could not be read"))
            });
        // Held while submitting, so that a cancellation comes either before this or after it.
        let mut preparing = self.preparing.lock();
        let was_cancelled = !preparing.remove(&id);
        if !was_cancelled && let Err(error) = prepared.and_then(|submit| submit()) {
            self.send(id, GenerationEvent::Failed(error));
        }
    }

    fn prepare(&self, request: Request<'_>) -> Result<Submit<'_>, GenerationError> {
        if !request.body.count_only {
            return self.client()?.prepare(request);
        }
        let id = request.id;
        let prompt_tokens = self.leader()?.preprocessor.count_tokens(request.body)? as u32;
        let finish = Finish {
            reason: FinishReason::Stop,
            stop_sequence: None,
            tool_calls: Vec::new(),
            usage: Usage { prompt_tokens, ..Usage::default() },
            stats: Stats::default(),
        };
        Ok(Box::new(move || {
            self.send(id, GenerationEvent::Started { prompt_tokens });
            self.send(id, GenerationEvent::Finished(finish));
            Ok(())
        }))
    }

    pub(super) fn cancel(&self, id: RequestId) {
        let was_preparing = self.preparing.lock().remove(&id);
        if !was_preparing && let Ok(client) = self.client() {
            client.cancel(id);
        }
    }

    pub(super) fn on_kv_frame(&self, id: RequestId, frame: Frame) {
        match frame {
            Frame::Ask(ask) => {
                if let Err(error) = self.export(id, ask) {
                    tracing::warn!("cannot prefill for the linked instance: {error}");
                    self.outbox.send(FromRunner::Prefill { id, frame: Frame::Closed });
                }
            }
            // Without a leader there is no transfer for it to belong to.
            frame => {
                self.leader().and_then(|leader| leader.send(Command::KvFrame(id, frame))).ok();
            }
        }
    }

    fn export(&self, id: RequestId, ask: Ask) -> Result<(), GenerationError> {
        let leader = self.leader()?;
        leader.send(leader.preprocessor.prepare_export(id, ask, self.outbox.clone())?)
    }

    fn send(&self, id: RequestId, event: GenerationEvent) {
        self.outbox.send(FromRunner::Event { id, event });
    }
}
