//! `exo_rs.Tokenizer`: a model's text side, without its weights.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use exo_text::TextModel;
use pyo3::prelude::*;
use pyo3_stub_gen::derive::{gen_stub_pyclass, gen_stub_pyfunction, gen_stub_pymethods};
use serde_json::Value;

use crate::error::{Error, Kind};
use crate::json::Json;
use crate::package::{PACKAGE, add_private};
use crate::request::{self, Keywords};
use crate::runtime::blocking;

/// Takes the package's folder, since a notebook may have found it through its own `sys.path`.
const RUN_SANDBOX: &str = "import os, sys; sys.path.append(os.path.dirname(sys.argv[1])); \
                           from exo_rs._native import _run_sandbox; _run_sandbox()";

/// A model's tokenizer and chat template. It needs neither weights nor MLX.
#[gen_stub_pyclass]
#[pyclass(frozen, module = "exo_rs")]
struct Tokenizer(Arc<TextModel>, PathBuf);

#[gen_stub_pymethods]
#[pymethods]
impl Tokenizer {
    /// Reads the tokenizer and chat template in a model's folder.
    #[staticmethod]
    fn load(py: Python<'_>, folder: PathBuf) -> PyResult<Self> {
        let source = folder.clone();
        let model = blocking(py, move || TextModel::load(source))?;
        Ok(Self(Arc::new(model.map_err(|cause| Kind::Unavailable.raise(cause))?), folder))
    }

    /// The template's prompt for these messages and tools, which are in OpenAI's form.
    ///
    /// As in transformers, `enable_thinking` and `reasoning_effort` do not imply each other, as
    /// they do in a request; `Model.render` shows that prompt. The options are
    /// `chat_template_kwargs`, `add_generation_prompt` and `continue_final_message`.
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
        let chat = request::with_options(chat, options)?;
        let model = self.0.clone();
        Ok(blocking(py, move || model.render(&chat))?.map_err(Error::from)?)
    }

    /// The ids of a text. A rendered prompt already has its special tokens; plain text may need
    /// `add_special_tokens` for its BOS.
    #[pyo3(signature = (text, *, add_special_tokens=false))]
    fn encode(&self, py: Python<'_>, text: String, add_special_tokens: bool) -> PyResult<Vec<u32>> {
        let model = self.0.clone();
        Ok(blocking(py, move || model.encode(&text, add_special_tokens))?.map_err(Error::from)?)
    }

    /// The text of these ids, special tokens included.
    fn decode(&self, py: Python<'_>, tokens: Vec<u32>) -> PyResult<String> {
        let model = self.0.clone();
        blocking(py, move || model.decode(&tokens))
    }

    /// The ids that end a reply.
    #[getter]
    fn stop_tokens(&self) -> Vec<u32> {
        self.0.stop_tokens().to_vec()
    }

    /// One more than the highest id.
    #[getter]
    fn vocab_size(&self) -> usize {
        self.0.vocab_size()
    }

    fn __repr__(&self) -> String {
        format!("<exo_rs.Tokenizer {:?}: {} tokens>", self.1, self.0.vocab_size())
    }
}

/// As JSON, what a GGUF model has in place of `tokenizer_config.json`. None for any other model.
#[gen_stub_pyfunction]
#[pyfunction]
fn _gguf_tokenizer_config(py: Python<'_>, path: PathBuf) -> PyResult<Option<String>> {
    let config = py.detach(|| exo_text::gguf_tokenizer_config(&path));
    Ok(config.map_err(|cause| Kind::Unavailable.raise(cause))?.map(|it| it.to_string()))
}

/// Renders templates and compiles grammars for the process that started this one, then exits.
#[pyfunction]
fn _run_sandbox(py: Python<'_>) {
    py.detach(|| exo_text::serve_sandbox())
}

fn set_sandbox_command(py: Python<'_>) -> PyResult<()> {
    // A program that embeds Python may have none. Only loading a template then fails.
    let python: Option<OsString> = py.import("sys")?.getattr("executable")?.extract()?;
    let folder: OsString = py.import(PACKAGE)?.getattr("__path__")?.get_item(0)?.extract()?;
    // Without `site`, it starts in a few milliseconds and runs nobody's start-up code.
    let mut arguments = ["-P", "-S", "-c", RUN_SANDBOX].map(OsString::from).to_vec();
    arguments.push(folder);
    exo_text::set_sandbox_command(python.unwrap_or_default(), arguments);
    Ok(())
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    set_sandbox_command(module.py())?;
    add_private(module, wrap_pyfunction!(_run_sandbox, module)?)?;
    add_private(module, wrap_pyfunction!(_gguf_tokenizer_config, module)?)?;
    module.add_class::<Tokenizer>()
}
