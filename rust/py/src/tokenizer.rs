//! `exo_rs.Tokenizer`: a model's text side, without its weights.

use std::ffi::OsString;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use exo_hub::{HubError, TokenizerFiles};
use exo_text::TextModel;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyBytes, PyTuple, PyType};
use pyo3_stub_gen::derive::{gen_stub_pyclass, gen_stub_pyfunction, gen_stub_pymethods};
use serde_json::Value;

use crate::download::{download, hub_error};
use crate::error::{Error, Kind};
use crate::json::Json;
use crate::package::{PACKAGE, add_private};
use crate::pickle;
use crate::request::{self, Keywords};
use crate::runtime::blocking;

/// Takes the package's folder, since a notebook may have found it through its own `sys.path`.
const RUN_SANDBOX: &str = "import os, sys; sys.path.append(os.path.dirname(sys.argv[1])); \
                           from exo_rs._native import _run_sandbox; _run_sandbox()";

/// Its contents are the tokenizer's name, and a list of its files' names and bytes.
const PICKLE_VERSION: u32 = 1;

/// A model's tokenizer and chat template. It needs neither weights nor MLX, and its pickle needs
/// no files.
#[gen_stub_pyclass]
#[pyclass(frozen, module = "exo_rs")]
struct Tokenizer {
    model: Arc<TextModel>,
    /// As it was given to `load`.
    name: PathBuf,
    /// Kept from the load, since the folder may change. A fault here prevents only pickling.
    files: Result<TokenizerFiles, HubError>,
}

#[gen_stub_pymethods]
#[pymethods]
impl Tokenizer {
    /// Reads the tokenizer and chat template of a folder, a GGUF file, a Hub id or a short name
    /// such as "smollm2-135m". For a model that is not on this machine, only they are downloaded.
    #[staticmethod]
    #[pyo3(signature = (folder, *, offline=false))]
    fn load(py: Python<'_>, folder: PathBuf, offline: bool) -> PyResult<Self> {
        let place = if folder.exists() {
            folder.clone()
        } else {
            let name = folder.to_string_lossy().into_owned();
            download(py, move |go_on| exo_hub::fetch_tokenizer_blocking(&name, offline, go_on))?
                .map_err(hub_error)?
        };
        let (model, files) = blocking(py, move || (open(&place), TokenizerFiles::read(&place)))?;
        Ok(Self { model: model?, name: folder, files })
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
        let model = self.model.clone();
        Ok(blocking(py, move || model.render(&chat))?.map_err(Error::from)?)
    }

    /// The ids of a text. A rendered prompt already has its special tokens; plain text may need
    /// `add_special_tokens` for its BOS.
    #[pyo3(signature = (text, *, add_special_tokens=false))]
    fn encode(&self, py: Python<'_>, text: String, add_special_tokens: bool) -> PyResult<Vec<u32>> {
        let model = self.model.clone();
        Ok(blocking(py, move || model.encode(&text, add_special_tokens))?.map_err(Error::from)?)
    }

    /// The text of these ids, special tokens included.
    fn decode(&self, py: Python<'_>, tokens: Vec<u32>) -> PyResult<String> {
        let model = self.model.clone();
        blocking(py, move || model.decode(&tokens))
    }

    /// The ids that end a reply.
    #[getter]
    fn stop_tokens(&self) -> Vec<u32> {
        self.model.stop_tokens().to_vec()
    }

    /// One more than the highest id.
    #[getter]
    fn vocab_size(&self) -> usize {
        self.model.vocab_size()
    }

    fn __repr__(&self) -> String {
        format!("<exo_rs.Tokenizer {:?}: {} tokens>", self.name, self.model.vocab_size())
    }
}

#[pymethods]
impl Tokenizer {
    fn __reduce__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyTuple>> {
        let Self { name, files, .. } = this.get();
        let files = files.as_ref().map_err(|cause| Kind::Unavailable.raise(cause))?;
        let files: Vec<_> =
            files.iter().map(|(name, bytes)| (name, PyBytes::new(this.py(), bytes))).collect();
        pickle::reduce(this.as_any(), PICKLE_VERSION, (name.to_string_lossy().into_owned(), files))
    }

    #[classmethod]
    fn _unpickle(
        class: &Bound<'_, PyType>,
        version: u32,
        contents: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        pickle::check_version("Tokenizer", version, PICKLE_VERSION)?;
        let (name, files): (PathBuf, Vec<(String, PyBackedBytes)>) = contents.extract()?;
        let files = files.into_iter().map(|(name, bytes)| (name, bytes.to_vec())).collect();
        let files = TokenizerFiles::new(files).map_err(hub_error)?;
        let py = class.py();
        let temporary = py.import("tempfile")?.call_method0("TemporaryDirectory")?;
        let dir: PathBuf = temporary.getattr("name")?.extract()?;
        // Not `blocking`, which fails after a fork: a pool waits for ever if its worker cannot
        // read a task. The task's first call reports that instead.
        let model = py.detach(|| files.write(&dir).map_err(unavailable).and_then(|()| open(&dir)));
        temporary.call_method0("cleanup")?;
        Ok(Self { model: model?, name, files: Ok(files) })
    }

    fn __copy__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __deepcopy__(this: Py<Self>, _memo: &Bound<'_, PyAny>) -> Py<Self> {
        this
    }
}

/// Blocks.
fn open(place: &Path) -> Result<Arc<TextModel>, Error> {
    let model = match exo_hub::gguf_of_headers(place).map_err(unavailable)? {
        Some(gguf) => TextModel::of_gguf(place, gguf),
        None => TextModel::load(place),
    };
    model.map(Arc::new).map_err(unavailable)
}

fn unavailable(cause: impl Display) -> Error {
    Kind::Unavailable.error(cause)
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
