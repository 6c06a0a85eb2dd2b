//! A whole model inside the caller's process, with the same loop that a runner has.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use exo_models::{Backend, Location, ModelInfo};
use exo_text::TextModel;
use exo_types::generation::{ErrorKind, GenerationError, GenerationEvent, GenerationRequest};
use exo_types::runner::{EngineSettings, RequestId};
use parking_lot::Mutex;

use super::probing::{Probing, state_numbers};
use super::start::{Setup, Started, start};
use crate::diffusion;
use crate::error::{Error, Result};
use crate::executor::{DraftModel, ProbeOutput};
use crate::generate::{Command, Leader};
use crate::service::{AnyClient, Client, Request, check_tokens, does_not_generate, stopped};

/// More than any step drafts.
const MAX_DRAFT_LOGITS: usize = 64;

/// Usable from any thread. MLX lives on a thread of the engine's own.
pub struct LocalEngine {
    client: Arc<dyn AnyClient>,
    info: ModelInfo,
    backend: String,
    next_id: AtomicU64,
    thread: Mutex<Option<JoinHandle<()>>>,
}

/// A reply in progress. Dropping it cancels the request.
pub struct Generation {
    id: RequestId,
    events: Receiver<GenerationEvent>,
    client: Arc<dyn AnyClient>,
}

impl LocalEngine {
    /// Blocks until the model is ready. `kernels` overrides `EXO_CPU_KERNELS`.
    pub fn start(
        location: Location,
        folder: PathBuf,
        kernels: Option<String>,
        settings: EngineSettings,
    ) -> Result<Self> {
        let (report, reported) = mpsc::channel();
        let run = move || match load(&location, &folder, kernels.as_deref(), &settings) {
            Ok((Started { client, info, serve }, backend)) => {
                if report.send(Ok((client, info, backend))).is_ok()
                    && let Err(error) = serve()
                {
                    tracing::error!("the model has stopped: {error}");
                }
            }
            Err(error) => {
                report.send(Err(error)).ok();
            }
        };
        let thread = thread::Builder::new().name("exo-engine".into()).spawn(run);
        let thread = thread
            .map_err(|error| Error::Memory(format!("cannot start the engine's thread: {error}")))?;
        let (client, info, backend) = reported.recv().map_err(|_| Error::Stopped)??;
        let thread = Mutex::new(Some(thread));
        Ok(Self { client, info, backend, next_id: AtomicU64::new(0), thread })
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
        self.client.context_length()
    }

    /// Fails unless the model generates text.
    pub fn text(&self) -> Result<&TextModel, GenerationError> {
        Ok(self.leader()?.preprocessor.text())
    }

    fn leader(&self) -> Result<&Client<Leader>, GenerationError> {
        self.client.of::<Leader>().ok_or_else(|| does_not_generate(self.client.model_kind()))
    }

    /// Tokenizes on the calling thread. Requests from several threads share steps.
    pub fn generate(&self, body: &GenerationRequest) -> Result<Generation, GenerationError> {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        // Bounded by the context, since a reply has about one event a token.
        let (sender, events) = mpsc::channel();
        let sink = Box::new(move |event| match sender.send(event) {
            Ok(()) => ControlFlow::Continue(()),
            Err(_) => ControlFlow::Break(()),
        });
        let submit =
            self.client.prepare(Request { id, body, sink, link: None, recording: None })?;
        submit()?;
        Ok(Generation { id, events, client: Arc::clone(&self.client) })
    }

    /// The logits after each token of each sequence, row by row.
    pub fn logits(&self, sequences: Vec<Vec<u32>>) -> Result<Probing, GenerationError> {
        self.leader()?;
        Probing::new(Arc::clone(&self.client), &self.info, sequences, ProbeOutput::Logits)
    }

    /// `[layers, tokens, hidden_size]` for each sequence. The `layers` index transformers'
    /// `hidden_states`, from its end if they are negative.
    pub fn hidden_states(
        &self,
        sequences: Vec<Vec<u32>>,
        layers: &[i64],
    ) -> Result<Probing, GenerationError> {
        if self.client.of::<diffusion::Leader>().is_some() {
            let kind = self.client.model_kind();
            let message = format!("this is {kind}, which has no hidden states for tokens");
            return Err(GenerationError::invalid("model", message));
        }
        let output = ProbeOutput::HiddenStates(state_numbers(layers, self.info.layers)?);
        Probing::new(Arc::clone(&self.client), &self.info, sequences, output)
    }

    /// The draft head's logits after each of `following`, row by row, when the model has computed
    /// only `prompt`.
    pub fn draft_logits(
        &self,
        prompt: Vec<u32>,
        following: Vec<u32>,
    ) -> Result<Vec<f32>, GenerationError> {
        let leader = self.leader()?;
        let limits =
            [("prompt", &prompt, self.context()), ("following", &following, MAX_DRAFT_LOGITS)];
        for (name, tokens, most) in limits {
            if !(1..=most).contains(&tokens.len()) {
                let message = format!("{name} must have 1 to {most} tokens, not {}", tokens.len());
                return Err(GenerationError::invalid(name, message));
            }
            check_tokens(name, tokens, self.info.vocab_size)?;
        }
        let (reply, logits) = mpsc::channel();
        leader.send(Command::DraftLogits { prompt, following, reply })?;
        let no_head = || GenerationError::invalid("model", "this model has no draft head loaded");
        let logits = logits.recv().map_err(|_| stopped())?.ok_or_else(no_head)?;
        logits.map_err(|error| GenerationError::new(ErrorKind::Internal, error.to_string()))
    }

    /// Ends every open reply and frees the weights. Waits for the step in progress.
    pub fn stop(&self) {
        if let Some(thread) = self.thread.lock().take() {
            self.client.stop();
            // A panic there has been printed, and its replies have seen their channels close.
            thread.join().ok();
        }
    }
}

/// Also says what computes.
fn load(
    location: &Location,
    folder: &Path,
    kernels: Option<&str>,
    settings: &EngineSettings,
) -> Result<(Started, String)> {
    let backend = match kernels {
        Some(kernels) => Backend::with_setting(location, kernels, settings.threads)?,
        None => Backend::start(location, settings.threads)?,
    };
    let draft_model =
        settings.draft_model.as_deref().map_or(DraftModel::None, DraftModel::Required);
    let started = start(&Setup { folder, backend: &backend, settings, draft_model, node: None })?;
    Ok((started, backend.to_string()))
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
        self.client.cancel(self.id);
    }
}
