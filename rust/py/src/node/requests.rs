//! `Node`'s methods for requests to models.

use exo_node::SharedRequest;
use exo_types::generation::{GenerationRequest, Prompt};
use pyo3::prelude::*;
use pyo3_stub_gen::derive::gen_stub_pymethods;
use serde_json::Value;

use super::{Node, generate_image};
use crate::error::Error;
use crate::generation::Generation;
use crate::image::Collector;
use crate::json::Json;
use crate::request::{self, Keywords};
use crate::runtime::{self, Coroutine};

#[gen_stub_pymethods]
#[pymethods]
impl Node {
    /// Answers a conversation in OpenAI's form, with the options of `Model.chat`. A downloaded model
    /// that has no instance is loaded first.
    #[pyo3(signature = (model, messages, *, tools=None, enable_thinking=None, reasoning_effort=None, **options))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keyword arguments")]
    fn chat(
        &self,
        py: Python<'_>,
        model: &str,
        messages: Json<Vec<Value>>,
        tools: Option<Json<Vec<Value>>>,
        enable_thinking: Option<bool>,
        reasoning_effort: Option<String>,
        options: Option<Keywords>,
    ) -> PyResult<Generation> {
        let chat = request::chat(messages, tools, enable_thinking, reasoning_effort);
        let request = request::build(model, Prompt::Chat(chat), options)?;
        self.generate(py, Json(request), None, 0)
    }

    /// Continues a text, or a list of token ids, with the options of `Model.complete`.
    #[pyo3(signature = (model, prompt, **options))]
    fn complete(
        &self,
        py: Python<'_>,
        model: &str,
        prompt: Json<Value>,
        options: Option<Keywords>,
    ) -> PyResult<Generation> {
        let request = request::build(model, request::continuation(prompt)?, options)?;
        self.generate(py, Json(request), None, 0)
    }

    /// An image model's picture, with the arguments of `Model.generate_image`. A downloaded model
    /// that has no instance is loaded first. The callbacks run on the event loop.
    #[pyo3(signature = (model, prompt, *, images=None, on_progress=None, on_preview=None, **options))]
    #[gen_stub(override_return_type(
        type_repr = "typing.Coroutine[typing.Any, typing.Any, Image]"
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keyword arguments")]
    fn generate_image<'py>(
        &self,
        py: Python<'py>,
        model: &str,
        prompt: String,
        images: Option<Bound<'py, PyAny>>,
        on_progress: Option<Py<PyAny>>,
        on_preview: Option<Py<PyAny>>,
        options: Option<Keywords>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let collector = Collector::new(on_progress, on_preview);
        let request = collector.request(model, prompt, images.as_ref(), options)?;
        generate_image::picture(py, &self.0, request, collector)
    }

    /// Starts a reply to a request with every field; `exo_rs.types.Request` lists them.
    ///
    /// For several replies to one request, give each its own `choice`, from 0: they then differ
    /// even if the request has a seed.
    #[pyo3(signature = (request, command_id = None, *, choice = 0))]
    fn generate(
        &self,
        py: Python<'_>,
        #[gen_stub(override_type(type_repr = "types.Request"))] request: Json<GenerationRequest>,
        command_id: Option<String>,
        choice: u32,
    ) -> PyResult<Generation> {
        let command_id = command_id.unwrap_or_else(|| uuid::Uuid::new_v4().to_string());
        let _context = runtime::tokio(py)?.enter();
        let events = py.detach(|| {
            let request = SharedRequest::new(request.0);
            self.0.generator().generate(command_id.as_str().into(), request, choice)
        });
        Generation::new(command_id, events)
    }

    /// The number of tokens in the prompt of a request to `generate`, even past the context. The
    /// model is loaded if need be, but computes nothing.
    fn count_tokens<'py>(
        &self,
        py: Python<'py>,
        #[gen_stub(override_type(type_repr = "types.Request"))] request: Json<GenerationRequest>,
    ) -> PyResult<Coroutine<'py, u32>> {
        let request = py.detach(|| SharedRequest::new(request.0));
        self.call(py, async move |node| node.generator().count_tokens(request).await)
    }

    /// Cancels a reply that was started on this node, or raises `NotFoundError`.
    fn cancel(&self, command_id: &str) -> PyResult<()> {
        Ok(self.0.generator().cancel(&command_id.into()).map_err(Error::from)?)
    }
}
