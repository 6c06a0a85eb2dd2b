//! What `Model.chat` and `Model.complete` return.

use std::sync::Arc;

use exo_engine::{Generation, LocalEngine};
use exo_types::generation::{
    self, Finish, FinishReason, GenerationEvent, Stats, TokenLogprobs, ToolCall, ToolCallDelta,
    Usage,
};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3_stub_gen::derive::{gen_stub_pyclass, gen_stub_pymethods};

use crate::error::Error;
use crate::json::Json;
use crate::runtime::interruptible;

/// A reply in progress: an iterator of `Token`. Dropping it stops the work.
#[gen_stub_pyclass]
#[pyclass(frozen, module = "exo_rs")]
pub(crate) struct Reply {
    /// Unset once the last event has been read. The engine is held so that it outlives the reply.
    source: Mutex<Option<(Generation, Arc<LocalEngine>)>>,
    finish: Mutex<Option<Finish>>,
    prompt_tokens: Mutex<Vec<generation::Token>>,
    max_tool_calls: usize,
}

/// One token, with the text that it released. Text is held back while it is part of a character
/// or could be the start of a stop string, so a token may have none.
#[gen_stub_pyclass]
#[pyclass(frozen, module = "exo_rs")]
pub(crate) struct Token(generation::Token);

impl Reply {
    pub(crate) fn new(
        engine: Arc<LocalEngine>,
        generation: Generation,
        max_tool_calls: usize,
    ) -> Self {
        Self {
            source: Mutex::new(Some((generation, engine))),
            finish: Mutex::default(),
            prompt_tokens: Mutex::default(),
            max_tool_calls,
        }
    }

    fn finished<T>(&self, read: impl FnOnce(&Finish) -> T) -> Option<T> {
        self.finish.lock().as_ref().map(read)
    }
}

#[gen_stub_pymethods]
#[pymethods]
impl Reply {
    fn __iter__(this: PyRef<'_, Self>) -> PyRef<'_, Self> {
        this
    }

    #[gen_stub(override_return_type(type_repr = "Token"))]
    fn __next__(&self, py: Python<'_>) -> PyResult<Option<Token>> {
        let next = interruptible(py, |period| {
            let mut source = self.source.try_lock_for(period)?;
            let Some((generation, _)) = source.as_ref() else { return Some(Ok(None)) };
            let event = generation.next(period)?;
            if event.is_last() {
                *source = None;
            }
            match event {
                GenerationEvent::Started { .. }
                | GenerationEvent::PrefillProgress { .. }
                | GenerationEvent::Embedding(_)
                | GenerationEvent::ImageProgress(_)
                | GenerationEvent::ImagePreview(_)
                | GenerationEvent::Image(_)
                | GenerationEvent::Score { .. } => None,
                GenerationEvent::PromptTokens { tokens, .. } => {
                    self.prompt_tokens.lock().extend(tokens);
                    None
                }
                GenerationEvent::Token(mut token) => {
                    token.tool_calls.retain(|delta| (delta.index as usize) < self.max_tool_calls);
                    Some(Ok(Some(Token(token))))
                }
                GenerationEvent::Failed(error) => Some(Err(Error::from(error))),
                GenerationEvent::Finished(mut finish) => {
                    finish.tool_calls.truncate(self.max_tool_calls);
                    *self.finish.lock() = Some(finish);
                    Some(Ok(None))
                }
            }
        });
        Ok(next??)
    }

    /// Waits for the end, and returns the text that has not been iterated over.
    fn read(&self, py: Python<'_>) -> PyResult<String> {
        let tokens = std::iter::from_fn(|| self.__next__(py).transpose());
        tokens.map(|token| Ok(token?.0.text)).collect()
    }

    /// With `echo` or `prompt_logprobs`, the prompt's tokens, once the reply's first token or its
    /// end has been read. With the latter, all but the first have `logprobs`.
    #[getter]
    fn prompt_tokens(&self) -> Vec<Token> {
        self.prompt_tokens.lock().iter().cloned().map(Token).collect()
    }

    /// "stop", "length" or "tool_calls". Like the rest below, None until the reply has ended.
    #[getter]
    fn finish_reason(&self) -> Json<Option<FinishReason>> {
        Json(self.finished(|finish| finish.reason))
    }

    /// Each with its `name`, and its `arguments` as JSON text. One that is `incomplete` was cut off,
    /// and must not be run.
    #[getter]
    fn tool_calls(&self) -> Json<Option<Vec<ToolCall>>> {
        Json(self.finished(|finish| finish.tool_calls.clone()))
    }

    /// `prompt_tokens`, `cached_tokens`, `completion_tokens` and `reasoning_tokens`.
    #[getter]
    fn usage(&self) -> Json<Option<Usage>> {
        Json(self.finished(|finish| finish.usage))
    }

    /// `prompt_tps`, `generation_tps` and `peak_memory_bytes`.
    #[getter]
    fn stats(&self) -> Json<Option<Stats>> {
        Json(self.finished(|finish| finish.stats))
    }

    fn __repr__(&self) -> String {
        let ended =
            self.finished(|finish| format!("<Reply of {} tokens>", finish.usage.completion_tokens));
        ended.unwrap_or_else(|| "<Reply in progress: iterate over it, or call read()>".into())
    }
}

#[gen_stub_pymethods]
#[pymethods]
impl Token {
    #[getter]
    fn text(&self) -> &str {
        &self.0.text
    }

    /// The model's thinking, which is kept out of `text`.
    #[getter]
    fn reasoning(&self) -> &str {
        &self.0.reasoning
    }

    /// The token's id.
    #[getter]
    fn token(&self) -> u32 {
        self.0.id
    }

    /// With `top_logprobs`: `chosen`, and the likeliest tokens as `top`. Otherwise None.
    #[getter]
    fn logprobs(&self) -> Json<Option<TokenLogprobs>> {
        Json(self.0.logprobs.clone())
    }

    /// More of the tool calls that are being written: each call's `index`, the next piece of its
    /// `arguments`, and in its first piece its `name`.
    #[getter]
    fn tool_calls(&self) -> Json<Vec<ToolCallDelta>> {
        Json(self.0.tool_calls.clone())
    }

    fn __repr__(&self) -> String {
        format!("<Token {}: {:?}>", self.0.id, self.0.text)
    }
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Reply>()?;
    module.add_class::<Token>()?;
    // Its earlier name.
    module.add("Piece", module.getattr("Token")?)
}
