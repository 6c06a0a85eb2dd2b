//! A whole model inside the caller's process, with the same loop that a runner has.

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use exo_models::{Backend, Location, ModelInfo, Shard};
use exo_text::TextModel;
use exo_types::generation::{ErrorKind, GenerationError, GenerationEvent, GenerationRequest};
use exo_types::runner::{EngineSettings, RequestId};
use parking_lot::Mutex;

use crate::drafter::Drafter;
use crate::intake::Intake;
use crate::leader::Input;
use crate::loading::load;
use crate::runner::Pulse;
use crate::{Error, Result};

/// Usable from any thread. MLX lives on a thread of the engine's own.
pub struct LocalEngine {
    inbox: Sender<Input>,
    intake: Intake,
    info: ModelInfo,
    backend: String,
    requests: AtomicU64,
    thread: Mutex<Option<JoinHandle<()>>>,
}

/// A reply in progress. Dropping it cancels the request.
pub struct Generation {
    id: RequestId,
    events: Receiver<GenerationEvent>,
    inbox: Sender<Input>,
}

impl LocalEngine {
    /// Blocks until the model is ready. `kernels` overrides `EXO_CPU_KERNELS`.
    pub fn start(
        location: Location,
        folder: PathBuf,
        kernels: Option<String>,
        settings: EngineSettings,
    ) -> Result<Self> {
        let (inbox, inputs) = mpsc::channel();
        let (report, started) = mpsc::channel();
        let prepare = move || -> Result<_> {
            let backend = match kernels {
                Some(kernels) => Backend::with_setting(&location, &kernels, settings.threads)?,
                None => Backend::start(&location, settings.threads)?,
            };
            let (mut loaded, reader) =
                load(&folder, &backend, Shard::default(), &settings, true, |_, _| ())?;
            let info = loaded.stage.model.info().clone();
            if let Some(folder) = &settings.draft_model {
                loaded.drafter =
                    Some(Drafter::load(folder, &backend, &info, &mut loaded.capacity)?);
            }
            let reader = reader.ok_or(Error::Stopped)?;
            let (main, intake) =
                loaded.lead(reader, None, &settings, inputs, Pulse::unwatched())?;
            Ok((main, (intake, info, backend.to_string())))
        };
        let serve = move || match prepare() {
            Err(error) => drop(report.send(Err(error))),
            Ok((main, facts)) => {
                if report.send(Ok(facts)).is_ok() {
                    // Each open request has been told of any error.
                    main.serve().ok();
                }
            }
        };
        let thread = thread::Builder::new().name("exo-engine".into()).spawn(serve);
        let thread = thread
            .map_err(|error| Error::Memory(format!("cannot start the engine's thread: {error}")))?;
        let (intake, info, backend) = started.recv().map_err(|_| Error::Stopped)??;
        Ok(Self {
            inbox,
            intake,
            info,
            backend,
            requests: AtomicU64::new(0),
            thread: Mutex::new(Some(thread)),
        })
    }

    pub fn info(&self) -> &ModelInfo {
        &self.info
    }

    /// Says what computes, such as "avx2 kernels, 8 threads".
    pub fn backend(&self) -> &str {
        &self.backend
    }

    /// The model's context length, or less if memory is short.
    pub fn context(&self) -> usize {
        self.intake.context
    }

    /// Fails for an embedding model.
    pub fn text(&self) -> Result<&TextModel, GenerationError> {
        self.intake.text()
    }

    /// Tokenizes on the calling thread. Requests from several threads share steps.
    pub fn generate(&self, request: &GenerationRequest) -> Result<Generation, GenerationError> {
        let id = self.requests.fetch_add(1, Ordering::Relaxed);
        // Bounded by the context, since a reply has about one event a token.
        let (sender, events) = mpsc::channel();
        let sink =
            move |event| sender.send(event).map_or(ControlFlow::Break(()), ControlFlow::Continue);
        let input = self.intake.prepare(id, request, Box::new(sink))?;
        self.inbox.send(input).map_err(|_| stopped())?;
        Ok(Generation { id, events, inbox: self.inbox.clone() })
    }

    /// The logits after each token, row by row.
    pub fn logits(&self, tokens: Vec<u32>) -> Result<Vec<f32>, GenerationError> {
        self.text()?;
        if tokens.is_empty() || tokens.len() > self.context() {
            let message =
                format!("there must be 1 to {} tokens, not {}", self.context(), tokens.len());
            return Err(GenerationError::invalid("tokens", message));
        }
        self.intake.check_tokens("tokens", &tokens)?;
        let (reply, logits) = mpsc::channel();
        self.inbox.send(Input::Logits(tokens, reply)).map_err(|_| stopped())?;
        logits
            .recv()
            .map_err(|_| stopped())?
            .map_err(|error| GenerationError::new(ErrorKind::Internal, error.to_string()))
    }

    /// Ends every open reply and frees the weights. Waits for the step in progress.
    pub fn stop(&self) {
        if let Some(thread) = self.thread.lock().take() {
            // Either fails only if the thread has already ended.
            self.inbox.send(Input::Stop).ok();
            thread.join().ok();
        }
    }
}

impl Drop for LocalEngine {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Generation {
    /// `None` if no event came in time. Not to be called after the last event.
    pub fn next(&self, timeout: Duration) -> Option<GenerationEvent> {
        match self.events.recv_timeout(timeout) {
            Ok(event) => Some(event),
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => Some(GenerationEvent::Failed(stopped())),
        }
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        // A stopped engine has nothing to cancel.
        self.inbox.send(Input::Cancel(self.id)).ok();
    }
}

fn stopped() -> GenerationError {
    GenerationError::new(ErrorKind::Unavailable, Error::Stopped.to_string())
}
