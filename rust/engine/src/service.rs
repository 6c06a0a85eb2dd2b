//! A kind of work that a model does, such as generating or embedding, and the loop that drives it.
//!
//! A [`Service`] runs on rank 0's MLX thread. Other threads reach it through a [`Client`], which
//! has the service's [`Preprocessor`] turn each request into a command, and queues that.

use std::any::Any;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};

use exo_models::{Model, ModelInfo};
use exo_types::generation::{ErrorKind, GenerationError, GenerationRequest};
use exo_types::runner::{EngineSettings, RequestId};

use crate::budget::BudgetChange;
use crate::error::{Error, Result};
use crate::executor::{LoadSpec, Probe};
use crate::output::{EventSink, Outbox};
use crate::progress::ProgressMeter;
use crate::ring::{Packet, Ring};
use crate::trace::Recording;

/// Requests that may wait for a model.
pub(crate) const MAX_WAITING: usize = 256;

pub(crate) trait Service: Sized + 'static {
    /// Completes "this is …".
    const MODEL_KIND: &'static str;

    /// The weights and the tokenizer.
    type Loaded;
    /// A prepared request, or anything else that only this kind of work is told.
    type Command: Send + 'static;
    type Preprocessor: Preprocessor<Command = Self::Command>;

    /// Reads and evaluates every weight that rank 0 needs.
    fn load(spec: LoadSpec<'_>) -> Result<(Self::Loaded, ModelInfo)>;

    /// Waits for the other ranks, if there are any.
    fn start(
        loaded: Self::Loaded,
        ring: Option<Ring>,
        settings: &EngineSettings,
        event_loop: &EventLoop<Self>,
    ) -> Result<(Self, Self::Preprocessor)>;

    /// Runs a tiny request, so that faults show now and kernels are built.
    fn warm_up(&mut self, event_loop: &EventLoop<Self>) -> Result<()>;

    fn handle(&mut self, command: Self::Command) -> Result<()>;

    /// What a [`Probe`] runs on. Unset unless the model reads tokens.
    fn model(&self) -> Option<&Model> {
        None
    }

    /// Takes a message from the last rank.
    fn on_packet(&mut self, _packet: Packet) -> Result<()> {
        Err(Error::ring(format!("{} has only one rank", Self::MODEL_KIND)))
    }

    /// Frees what no longer fits, now or in the next steps, and then confirms the change.
    fn set_budget(&mut self, change: BudgetChange) -> Result<()>;

    /// The request may have ended already.
    fn cancel(&mut self, id: RequestId);

    /// Does one short piece of work. Commands and cancellations wait for it.
    fn step(&mut self) -> Result<Activity>;

    fn fail_all(self, error: &GenerationError);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Activity {
    /// It has done something, and may have more to do.
    Busy,
    /// It can go on once the other ranks answer. The watchdog counts this time.
    WaitingForRanks,
    Idle,
}

/// Checks, renders and tokenizes requests. That can take a second, so it never runs on the thread
/// that owns MLX.
pub(crate) trait Preprocessor: Send + Sync + 'static {
    type Command;

    /// The longest sequence that the model and the memory allow.
    fn context_length(&self) -> usize;

    /// The request has passed the checks that need no model.
    fn prepare(&self, request: Request<'_>) -> Result<Self::Command, GenerationError>;
}

pub(crate) struct Request<'a> {
    pub(crate) id: RequestId,
    pub(crate) body: &'a GenerationRequest,
    pub(crate) sink: EventSink,
    /// The way to a linked instance, if one may prefill the prompt.
    pub(crate) link: Option<Outbox>,
    pub(crate) recording: Option<Recording>,
}

enum Message<C> {
    Command(C),
    Probe(Probe),
    Packet(Packet),
    Cancel(RequestId),
    Budget(BudgetChange),
    /// Another thread has finished something that a step waits for.
    Wake,
    Stop,
}

pub(crate) struct EventLoop<S: Service> {
    sender: Sender<Message<S::Command>>,
    inbox: Receiver<Message<S::Command>>,
    pub(crate) progress: ProgressMeter,
}

impl<S: Service> EventLoop<S> {
    pub(crate) fn new(progress: ProgressMeter) -> Self {
        let (sender, inbox) = mpsc::channel();
        Self { sender, inbox, progress }
    }

    pub(crate) fn client(&self, preprocessor: S::Preprocessor) -> Client<S> {
        Client { preprocessor, sender: self.sender.clone() }
    }

    /// For the ring, which calls it on a thread of the network's.
    pub(crate) fn packet_sink(&self) -> impl Fn(Packet) + Send + Sync + use<S> {
        let sender = self.sender.clone();
        // The loop ends only just before the process.
        move |packet| drop(sender.send(Message::Packet(packet)))
    }

    pub(crate) fn budget_sink(&self) -> impl Fn(BudgetChange) + Send + use<S> {
        let sender = self.sender.clone();
        move |change| drop(sender.send(Message::Budget(change)))
    }

    /// Makes an idle loop try a step.
    pub(crate) fn waker(&self) -> impl Fn() + Send + Sync + use<S> {
        let sender = self.sender.clone();
        move || drop(sender.send(Message::Wake))
    }

    /// For [`Service::start`], when there is no client yet.
    pub(crate) fn next_packet(&self) -> Packet {
        match self.wait() {
            Message::Packet(packet) => packet,
            _ => unreachable!("nothing else comes before the service has started"),
        }
    }

    /// Returns [`Error::Stopped`] when it is told to stop, and otherwise what went wrong.
    pub(crate) fn run(&self, service: &mut S) -> Error {
        loop {
            if let Err(error) = self.run_until_idle(service) {
                return error;
            }
            if let Err(error) = dispatch(service, self.wait()) {
                return error;
            }
        }
    }

    /// Messages come before work, so that a cancellation waits for one step at most.
    pub(crate) fn run_until_idle(&self, service: &mut S) -> Result<()> {
        loop {
            match self.inbox.try_recv() {
                Ok(message) => dispatch(service, message)?,
                Err(TryRecvError::Empty | TryRecvError::Disconnected) => match service.step()? {
                    Activity::Busy => {}
                    Activity::WaitingForRanks => dispatch(service, self.wait())?,
                    Activity::Idle => {
                        self.progress.idle();
                        return Ok(());
                    }
                },
            }
        }
    }

    fn wait(&self) -> Message<S::Command> {
        self.inbox.recv().expect("the loop holds a sender itself")
    }
}

fn dispatch<S: Service>(service: &mut S, message: Message<S::Command>) -> Result<()> {
    match message {
        Message::Command(command) => service.handle(command),
        Message::Probe(probe) => {
            if let Some(model) = service.model() {
                probe.run(model);
            }
            Ok(())
        }
        Message::Packet(packet) => service.on_packet(packet),
        Message::Cancel(id) => {
            service.cancel(id);
            Ok(())
        }
        Message::Budget(change) => service.set_budget(change),
        Message::Wake => Ok(()),
        Message::Stop => Err(Error::Stopped),
    }
}

pub(crate) struct Client<S: Service> {
    pub(crate) preprocessor: S::Preprocessor,
    sender: Sender<Message<S::Command>>,
}

impl<S: Service> Client<S> {
    pub(crate) fn send(&self, command: S::Command) -> Result<(), GenerationError> {
        self.sender.send(Message::Command(command)).map_err(|_| stopped())
    }
}

/// Queues a request that has been prepared.
pub(crate) type Submit<'a> = Box<dyn FnOnce() -> Result<(), GenerationError> + 'a>;

/// A [`Client`] of whichever service the model has.
pub(crate) trait AnyClient: Any + Send + Sync {
    fn model_kind(&self) -> &'static str;
    fn context_length(&self) -> usize;
    /// Does the slow part, so that the caller can still drop a request that is cancelled meanwhile.
    fn prepare(&self, request: Request<'_>) -> Result<Submit<'_>, GenerationError>;
    /// Only for a lone rank. The probe's channel closes if it is never run.
    fn probe(&self, probe: Probe);
    fn cancel(&self, id: RequestId);
    fn stop(&self);
}

impl<S: Service> AnyClient for Client<S> {
    fn model_kind(&self) -> &'static str {
        S::MODEL_KIND
    }

    fn context_length(&self) -> usize {
        self.preprocessor.context_length()
    }

    fn prepare(&self, request: Request<'_>) -> Result<Submit<'_>, GenerationError> {
        request.body.validate()?;
        let command = self.preprocessor.prepare(request)?;
        Ok(Box::new(move || self.send(command)))
    }

    fn probe(&self, probe: Probe) {
        self.sender.send(Message::Probe(probe)).ok();
    }

    fn cancel(&self, id: RequestId) {
        // A loop that has ended has nothing to cancel or to stop.
        self.sender.send(Message::Cancel(id)).ok();
    }

    fn stop(&self) {
        self.sender.send(Message::Stop).ok();
    }
}

impl dyn AnyClient {
    /// For what only one kind of work does.
    pub(crate) fn of<S: Service>(&self) -> Option<&Client<S>> {
        (self as &dyn Any).downcast_ref()
    }
}

pub(crate) fn stopped() -> GenerationError {
    GenerationError::new(ErrorKind::Unavailable, Error::Stopped.to_string())
}

pub(crate) fn does_not_generate(model_kind: &str) -> GenerationError {
    GenerationError::invalid("model", format!("this is {model_kind}, which does not generate text"))
}

/// Refuses a token that would index past the embedding table or the logits.
pub(crate) fn check_tokens<'a>(
    field: &str,
    tokens: impl IntoIterator<Item = &'a u32>,
    vocab_size: usize,
) -> Result<(), GenerationError> {
    match tokens.into_iter().find(|&&token| token as usize >= vocab_size) {
        Some(token) => {
            let message =
                format!("{field} has token {token}, but the model has {vocab_size} tokens");
            Err(GenerationError::invalid(field, message))
        }
        None => Ok(()),
    }
}
