//! `exo_rs.Model`: a model inside this process, with no node.

mod arrays;
mod load;
mod pooling;

use std::sync::Arc;

use exo_engine::LocalEngine;
use exo_types::ModelCard;
use exo_types::generation::{MAX_COUNTED_TOKENS, Prompt};
use pyo3::prelude::*;
use pyo3_stub_gen::derive::{gen_stub_pyclass, gen_stub_pymethods};
use serde_json::Value;

use crate::error::Error;
use crate::image::{Collector, Image};
use crate::json::Json;
use crate::reply::Reply;
use crate::request::{self, Keywords};
use crate::runtime::{blocking, interruptible};

/// A model that runs in this process. Replies that are read at the same time, from any threads,
/// are computed in one batch, and prompts that start alike share their work. A `with` block
/// closes it at its end.
#[gen_stub_pyclass]
#[pyclass(frozen, module = "exo_rs")]
struct Model {
    name: String,
    /// For its sampling defaults.
    card: Option<ModelCard>,
    engine: Arc<LocalEngine>,
}

#[gen_stub_pymethods]
#[pymethods]
impl Model {
    /// Starts a reply to messages in OpenAI's form. A vision model takes `image_url` parts that
    /// hold `data:` URLs.
    ///
    /// The options are `max_tokens`, `min_tokens`, `stop`, `stop_token_ids`, `ignore_eos`, `seed`,
    /// `temperature`, `top_p`, `top_k`, `min_p`, `repetition_penalty`, `repetition_context_size`,
    /// `presence_penalty`, `frequency_penalty`, `logit_bias`, `top_logprobs`, `use_prefix_cache`
    /// and `speculate`. Unset sampling options take the model's own values, as on a node.
    ///
    /// One of `json_schema` (a dict or a Pydantic class), `regex`, `grammar` (Lark or GBNF) and
    /// `choices` constrains the text.
    /// `tool_choice` is "auto", "required" or `{"name": NAME}`, and `parallel_tool_calls=False`
    /// allows one call. `chat_template_kwargs`, `add_generation_prompt`, `continue_final_message`
    /// and `truncate` shape the prompt. `echo` and `prompt_logprobs` fill `Reply.prompt_tokens`.
    #[pyo3(signature = (messages, *, tools=None, enable_thinking=None, reasoning_effort=None, **options))]
    fn chat(
        &self,
        py: Python<'_>,
        messages: Json<Vec<Value>>,
        tools: Option<Json<Vec<Value>>>,
        enable_thinking: Option<bool>,
        reasoning_effort: Option<String>,
        options: Option<Keywords>,
    ) -> PyResult<Reply> {
        let chat = request::chat(messages, tools, enable_thinking, reasoning_effort);
        self.generate(py, Prompt::Chat(chat), options)
    }

    /// Continues a text, or a list of token ids, with no template. The options are `chat`'s,
    /// `add_special_tokens`, and `suffix`, which asks for the text between the prompt and it.
    #[pyo3(signature = (prompt, **options))]
    fn complete(
        &self,
        py: Python<'_>,
        prompt: Json<Value>,
        options: Option<Keywords>,
    ) -> PyResult<Reply> {
        self.generate(py, request::continuation(prompt)?, options)
    }

    /// An image model's picture for a prompt. `images` are those to edit: one or a list, each a
    /// path, a file's bytes, an `Image` or one of Pillow's.
    ///
    /// The options are `size` ("1024x768" or a pair), `steps` or `quality`, `seed`, `guidance`,
    /// `negative_prompt`, `sync_steps`, `format` ("png", "jpeg" or "webp") and `compression`.
    /// `on_progress` gets a dict with `stage`, `steps_done` and `steps`. `on_preview` gets an
    /// `Image` of the noisy picture, `previews` times or else 3. If either raises, the work stops.
    #[pyo3(signature = (prompt, *, images=None, on_progress=None, on_preview=None, **options))]
    fn generate_image(
        &self,
        py: Python<'_>,
        prompt: String,
        images: Option<Bound<'_, PyAny>>,
        on_progress: Option<Py<PyAny>>,
        on_preview: Option<Py<PyAny>>,
        options: Option<Keywords>,
    ) -> PyResult<Image> {
        let mut collector = Collector::new(on_progress, on_preview);
        let request = collector.request(&self.name, prompt, images.as_ref(), options)?;
        let engine = Arc::clone(&self.engine);
        let mut generation =
            blocking(py, move || engine.generate(&request))?.map_err(Error::from)?;
        loop {
            // Only a unique borrow of it may go to another thread.
            let events = &mut generation;
            let event = interruptible(py, move |period| events.next(period))?;
            if let Some(image) = collector.take(py, event)? {
                return Ok(image);
            }
            py.check_signals()?;
        }
    }

    /// The text of the prompt that `chat` would make.
    #[pyo3(signature = (messages, *, tools=None, enable_thinking=None, reasoning_effort=None, **options))]
    fn render(
        &self,
        py: Python<'_>,
        messages: Json<Vec<Value>>,
        tools: Option<Json<Vec<Value>>>,
        enable_thinking: Option<bool>,
        reasoning_effort: Option<String>,
        options: Option<Keywords>,
    ) -> PyResult<String> {
        let chat = request::chat(messages, tools, enable_thinking, reasoning_effort);
        let mut chat = request::with_options(chat, options)?;
        let engine = Arc::clone(&self.engine);
        let render = move || {
            chat.normalize();
            engine.text()?.render(&chat)
        };
        Ok(blocking(py, render)?.map_err(Error::from)?)
    }

    /// The number of tokens in the prompt that `chat` would make, even past `context_length`.
    #[pyo3(signature = (messages, *, tools=None, enable_thinking=None, reasoning_effort=None, **options))]
    fn count_tokens(
        &self,
        py: Python<'_>,
        messages: Json<Vec<Value>>,
        tools: Option<Json<Vec<Value>>>,
        enable_thinking: Option<bool>,
        reasoning_effort: Option<String>,
        options: Option<Keywords>,
    ) -> PyResult<usize> {
        let chat = request::chat(messages, tools, enable_thinking, reasoning_effort);
        let mut request = request::build(&self.name, Prompt::Chat(chat), options)?;
        let engine = Arc::clone(&self.engine);
        let prepare = move || {
            request.validate()?;
            request.normalize(None);
            engine.text()?.prepare(&request.prompt, MAX_COUNTED_TOKENS)
        };
        Ok(blocking(py, prepare)?.map_err(Error::from)?.tokens.len())
    }

    /// The token ids of a text. Special tokens that are spelled out in it become their ids.
    #[pyo3(signature = (text, *, add_special_tokens=false))]
    fn encode(&self, py: Python<'_>, text: String, add_special_tokens: bool) -> PyResult<Vec<u32>> {
        let engine = Arc::clone(&self.engine);
        Ok(blocking(py, move || engine.text()?.encode(&text, add_special_tokens))?
            .map_err(Error::from)?)
    }

    /// The text of token ids, special tokens included.
    fn decode(&self, py: Python<'_>, tokens: Vec<u32>) -> PyResult<String> {
        let text = self.engine.text().map_err(Error::from)?;
        Ok(py.detach(|| text.decode(&tokens)))
    }

    /// Ends any open reply and frees the weights now, rather than when the model is collected.
    fn close(&self, py: Python<'_>) {
        py.detach(|| self.engine.stop());
    }

    fn __enter__(model: Py<Self>) -> Py<Self> {
        model
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyAny>) {
        self.close(py);
    }

    /// What computes, such as "avx2 kernels, 8 threads" or "MLX on the GPU".
    #[getter]
    fn backend(&self) -> &str {
        self.engine.backend()
    }

    /// The most tokens in a prompt and its reply together: the model's limit, or memory's.
    #[getter]
    fn context_length(&self) -> usize {
        self.engine.context()
    }

    #[getter]
    fn vocab_size(&self) -> usize {
        self.engine.info().vocab_size
    }

    fn __repr__(&self) -> String {
        let info = self.engine.info();
        let (architecture, layers, megabytes) =
            (&info.architecture, info.layers, info.weight_bytes / 1_000_000);
        format!(
            "<Model {:?}: {architecture}, {layers} layers, {megabytes} MB, {}>",
            self.name,
            self.backend()
        )
    }
}

impl Model {
    fn generate(
        &self,
        py: Python<'_>,
        prompt: Prompt,
        options: Option<Keywords>,
    ) -> PyResult<Reply> {
        let mut request = request::build(&self.name, prompt, options)?;
        py.detach(|| request.normalize(self.card.as_ref()));
        let max_tool_calls = request.max_tool_calls();
        let engine = Arc::clone(&self.engine);
        let generation = blocking(py, move || engine.generate(&request))?.map_err(Error::from)?;
        Ok(Reply::new(Arc::clone(&self.engine), generation, max_tool_calls))
    }
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let hook = wrap_pyfunction!(load::stop_engines, module)?;
    module.py().import("atexit")?.call_method1("register", (hook,))?;
    module.add_class::<Model>()
}
