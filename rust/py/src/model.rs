//! `exo_rs.Model`: a model inside this process, with no node.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Weak};
use std::time::Duration;

use exo_engine::LocalEngine;
use exo_hub::{Dirs, DownloadProgress, Hub, HubConfig, HubError};
use exo_types::generation::{
    Embed, EmbedInput, GenerationEvent, GenerationRequest, MAX_COUNTED_TOKENS, Prompt, Rerank,
};
use exo_types::runner::EngineSettings;
use exo_types::{ModelCard, ModelId};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyMemoryView};
use pyo3_stub_gen::derive::{gen_stub_pyclass, gen_stub_pymethods};
use serde_json::Value;

use crate::error::{Error, Kind};
use crate::image::{Collector, Image};
use crate::json::Json;
use crate::reply::Reply;
use crate::request::{self, Keywords};
use crate::runner::locate_mlx;
use crate::runtime::{blocking, interruptible};

/// A draft head only adds speed, so a load gives up on one whose download stalls for this long.
const DRAFT_HEAD_PATIENCE: Duration = Duration::from_secs(5);

/// Stopped before the interpreter exits, since MLX must not be torn down in the middle of a step.
static ENGINES: Mutex<Vec<Weak<LocalEngine>>> = Mutex::new(Vec::new());

/// A model that runs in this process. Replies that are read at the same time, from any threads,
/// are computed in one batch, and prompts that start alike share their work.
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
    /// Loads a folder, a GGUF file, a Hub id or a short name such as "smollm2-135m", downloading if
    /// need be. A LoRA adapter loads with the base that it names.
    ///
    /// `adapter` is the folder or Hub id of a LoRA adapter from PEFT or mlx-lm, to apply to `model`.
    /// `threads` defaults to every core. `kernels` overrides `EXO_CPU_KERNELS`: "on", "off" or an
    /// instruction set. `memory_budget` bounds weights and caches together, in bytes. `kv_bits` is
    /// 16 or 8. `draft` names a small model with the same vocabulary, which drafts tokens.
    /// `draft_head` is the folder of a multi-token prediction head that is published apart.
    /// Up to `max_concurrent_requests` replies share a step, and the rest wait.
    #[staticmethod]
    #[pyo3(signature = (model, *, adapter=None, threads=None, kernels=None, memory_budget=None, kv_bits=16, draft=None, draft_head=None, offline=false, max_concurrent_requests=8))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keyword arguments")]
    fn load(
        py: Python<'_>,
        model: PathBuf,
        adapter: Option<PathBuf>,
        threads: Option<usize>,
        kernels: Option<String>,
        memory_budget: Option<u64>,
        kv_bits: u32,
        draft: Option<PathBuf>,
        draft_head: Option<PathBuf>,
        offline: bool,
        max_concurrent_requests: usize,
    ) -> PyResult<Self> {
        if threads.is_some_and(|count| !(1..=1024).contains(&count)) {
            return Err(Kind::InvalidRequest.raise("threads must be between 1 and 1024"));
        }
        if max_concurrent_requests == 0 {
            return Err(Kind::InvalidRequest.raise("max_concurrent_requests must be at least 1"));
        }
        if !matches!(kv_bits, 8 | 16) {
            return Err(
                Kind::InvalidRequest.raise(format!("kv_bits must be 8 or 16, not {kv_bits}"))
            );
        }
        let location = locate_mlx(py)?.map_err(|remedy| Kind::Unavailable.raise(remedy))?;
        let own_name = model.to_string_lossy().into_owned();
        let adapter = adapter.map(|adapter| adapter.to_string_lossy().into_owned());
        let Files { name, folder, adapter_dir } = Files::fetch(py, &own_name, adapter, offline)?;
        let card = py.detach(|| find_card(&name, &folder));
        let tower_dir = fetch_part(
            py,
            name.clone(),
            "vision tower",
            ModelCard::tower_repo,
            Duration::MAX,
            offline,
        )?;
        let head_repo = |card: &ModelCard| card.draft_head_repo.clone();
        let draft_head_dir = match draft_head {
            Some(folder) if !folder.is_dir() => {
                let message =
                    format!("draft_head must be a folder, and {} is not", folder.display());
                return Err(Kind::InvalidRequest.raise(message));
            }
            Some(folder) => Some(folder),
            None => {
                fetch_part(py, name.clone(), "draft head", head_repo, DRAFT_HEAD_PATIENCE, offline)?
            }
        };
        let draft_model = draft
            .map(|draft| fetch(py, draft.to_string_lossy().into_owned(), offline))
            .transpose()?;
        let settings = EngineSettings {
            threads,
            memory_budget,
            draft_model,
            tower_dir,
            draft_head_dir,
            adapter_dir,
            kv_8bit: kv_bits == 8,
            max_concurrent_requests,
            ..EngineSettings::default()
        };
        let engine = blocking(py, move || LocalEngine::start(location, folder, kernels, settings))?;
        let engine = Arc::new(engine.map_err(|cause| Kind::Unavailable.raise(cause))?);
        let mut engines = ENGINES.lock();
        engines.retain(|engine| engine.strong_count() > 0);
        engines.push(Arc::downgrade(&engine));
        Ok(Self { name: own_name, card, engine })
    }

    /// Starts a reply to messages in OpenAI's form. A vision model takes `image_url` parts that
    /// hold `data:` URLs.
    ///
    /// The options are `max_tokens`, `min_tokens`, `stop`, `stop_token_ids`, `ignore_eos`, `seed`,
    /// `temperature`, `top_p`, `top_k`, `min_p`, `repetition_penalty`, `repetition_context_size`,
    /// `presence_penalty`, `frequency_penalty`, `logit_bias`, `top_logprobs`, `use_prefix_cache`
    /// and `speculate`. Unset sampling options take the model's own values, as on a node.
    ///
    /// One of `json_schema`, `regex`, `grammar` (Lark or GBNF) and `choices` constrains the text.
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
        let prompt = match prompt.0 {
            Value::String(text) => Prompt::Text(text),
            other => Prompt::Tokens(serde_json::from_value(other).map_err(|_| {
                Kind::InvalidRequest.raise("the prompt must be a string or a list of token ids")
            })?),
        };
        self.generate(py, prompt, options)
    }

    /// The logits after each token: float32 `[tokens, vocabulary]`, which `numpy.asarray` accepts.
    #[gen_stub(override_return_type(type_repr = "memoryview"))]
    fn logits<'py>(&self, py: Python<'py>, tokens: Vec<u32>) -> PyResult<Bound<'py, PyAny>> {
        let (engine, shape) = (Arc::clone(&self.engine), (tokens.len(), self.vocab_size()));
        let logits = blocking(py, move || engine.logits(tokens))?.map_err(Error::from)?;
        matrix(py, &logits, shape)
    }

    /// The logits of the model's multi-token prediction head after each of `following`, when the
    /// model has computed only `prompt`: float32 `[following, vocabulary]`.
    #[gen_stub(override_return_type(type_repr = "memoryview"))]
    fn draft_logits<'py>(
        &self,
        py: Python<'py>,
        prompt: Vec<u32>,
        following: Vec<u32>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (engine, shape) = (Arc::clone(&self.engine), (following.len(), self.vocab_size()));
        let logits = blocking(py, move || engine.draft_logits(prompt, following))?;
        matrix(py, &logits.map_err(Error::from)?, shape)
    }

    /// An embedding model's vector for each text, of length 1: float32 `[texts, dimensions]`,
    /// which `numpy.asarray` accepts. A text past `context_length` is refused unless `truncate`.
    #[pyo3(signature = (texts, *, dimensions=None, truncate=false))]
    #[gen_stub(override_return_type(type_repr = "memoryview"))]
    fn embed<'py>(
        &self,
        py: Python<'py>,
        texts: Json<Vec<EmbedInput>>,
        dimensions: Option<u32>,
        truncate: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (engine, count) = (Arc::clone(&self.engine), texts.0.len());
        let prompt =
            Prompt::Embed(Embed { inputs: texts.0, truncate, dimensions, ..Embed::default() });
        let request = GenerationRequest::new(&self.name, prompt);
        let generation = blocking(py, move || engine.generate(&request))?.map_err(Error::from)?;
        let mut values = Vec::new();
        let values = interruptible(py, move |period| match generation.next(period)? {
            GenerationEvent::Failed(error) => Some(Err(Error::from(error))),
            GenerationEvent::Finished(_) => Some(Ok(std::mem::take(&mut values))),
            GenerationEvent::Embedding(embedding) => {
                values.extend(embedding.values);
                None
            }
            _ => None,
        })??;
        matrix(py, &values, (count, values.len() / count))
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

    /// A reranker's `(index, score)` for each document, or for the best `top_n`, with the most
    /// relevant to the query first. A score is from 0 to 1, or a logit with `raw_scores`.
    ///
    /// `instruction` says what relevance means, to a model whose prompt has a place for that.
    /// A pair that is too long is cut, or refused without `truncate`.
    #[pyo3(signature = (query, documents, *, top_n=None, instruction=None, truncate=true, max_tokens_per_doc=None, raw_scores=false))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keyword arguments")]
    fn rerank(
        &self,
        py: Python<'_>,
        query: String,
        documents: Vec<String>,
        top_n: Option<usize>,
        instruction: Option<String>,
        truncate: bool,
        max_tokens_per_doc: Option<u32>,
        raw_scores: bool,
    ) -> PyResult<Vec<(u32, f64)>> {
        let prompt = Prompt::Rerank(Rerank {
            query,
            documents,
            instruction,
            truncate,
            max_tokens_per_doc,
            max_tokens_per_pair: None,
            raw_scores,
        });
        let (engine, request) =
            (Arc::clone(&self.engine), GenerationRequest::new(&self.name, prompt));
        let generation = blocking(py, move || engine.generate(&request))?.map_err(Error::from)?;
        let mut scores = Vec::new();
        let mut scores: Vec<(u32, f64)> =
            interruptible(py, move |period| match generation.next(period)? {
                GenerationEvent::Failed(error) => Some(Err(Error::from(error))),
                GenerationEvent::Finished(_) => Some(Ok(std::mem::take(&mut scores))),
                GenerationEvent::Score { index, score } => {
                    scores.push((index, score));
                    None
                }
                _ => None,
            })??;
        scores.sort_by(|(_, a), (_, b)| b.total_cmp(a));
        scores.truncate(top_n.filter(|&count| count > 0).unwrap_or(usize::MAX));
        Ok(scores)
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

fn matrix<'py>(
    py: Python<'py>,
    values: &[f32],
    shape: (usize, usize),
) -> PyResult<Bound<'py, PyAny>> {
    let bytes = PyByteArray::new(py, bytemuck::cast_slice(values));
    PyMemoryView::from(bytes.as_any())?.call_method1("cast", ("f", shape))
}

/// The card that a node would use for a model that was asked for as `name` and lies in `folder`.
/// A folder has one if it is called as a model's download would be. Blocks.
fn find_card(name: &str, folder: &Path) -> Option<ModelCard> {
    let hub = Hub::new(HubConfig::from_env(&Dirs::from_env().data, true));
    if folder != Path::new(name)
        && let Ok(card) = hub.resolve(name, &[])
    {
        return Some(card);
    }
    let is_its_folder =
        |id: &ModelId| folder.ends_with(id.folder_name()) || folder.ends_with(id.as_str());
    hub.cards(&[]).into_iter().find(|card| is_its_folder(&card.model_id))
}

/// Where a model's weights are, and its adapter if it has one.
struct Files {
    /// Of the model that has the weights.
    name: String,
    folder: PathBuf,
    adapter_dir: Option<PathBuf>,
}

impl Files {
    /// An adapter comes first, since it is small and may rule its base out.
    fn fetch(
        py: Python<'_>,
        model: &str,
        adapter: Option<String>,
        offline: bool,
    ) -> PyResult<Self> {
        let given_base = adapter.is_some().then(|| model.to_owned());
        let first = adapter.unwrap_or_else(|| model.to_owned());
        let folder = fetch(py, first.clone(), offline)?;
        let dir = folder.clone();
        let base = download(py, move |go_on| {
            exo_hub::find_base_blocking(&first, &dir, given_base.as_deref(), offline, go_on)
        })?;
        Ok(match base.map_err(hub_error)? {
            None => Self { name: model.to_owned(), folder, adapter_dir: None },
            Some(name) => {
                Self { folder: fetch(py, name.clone(), offline)?, name, adapter_dir: Some(folder) }
            }
        })
    }
}

fn fetch(py: Python<'_>, name: String, offline: bool) -> PyResult<PathBuf> {
    download(py, move |go_on| exo_hub::fetch_blocking(&name, offline, go_on))?.map_err(hub_error)
}

fn hub_error(cause: HubError) -> PyErr {
    match cause.kind() {
        exo_hub::ErrorKind::Invalid => Kind::InvalidRequest.raise(cause),
        exo_hub::ErrorKind::NotFound => Kind::ModelNotFound.raise(cause),
        _ => Kind::Unavailable.raise(cause),
    }
}

/// A model runs without a part that its card keeps elsewhere, if that cannot be had.
fn fetch_part(
    py: Python<'_>,
    name: String,
    what: &str,
    repo: fn(&ModelCard) -> Option<ModelId>,
    patience: Duration,
    offline: bool,
) -> PyResult<Option<PathBuf>> {
    let folder = download(py, move |go_on| {
        exo_hub::fetch_part_blocking(&name, repo, patience, offline, go_on)
    })?;
    let warn = |cause: &_| tracing::warn!("cannot get the {what}: {cause}");
    Ok(folder.inspect_err(warn).unwrap_or_default())
}

/// Ctrl-C stops the download, and keeps what has arrived.
fn download<T: Send + 'static>(
    py: Python<'_>,
    run: impl FnOnce(&dyn Fn(&DownloadProgress) -> ControlFlow<()>) -> T + Send + 'static,
) -> PyResult<T> {
    let (sender, outcome) = mpsc::channel();
    let wanted = Arc::new(());
    let still_wanted = Arc::downgrade(&wanted);
    std::thread::Builder::new().spawn(move || {
        let go_on = |_: &DownloadProgress| {
            still_wanted.upgrade().map_or(ControlFlow::Break(()), |_| ControlFlow::Continue(()))
        };
        sender.send(run(&go_on))
    })?;
    let outcome = interruptible(py, move |period| match outcome.recv_timeout(period) {
        Err(RecvTimeoutError::Timeout) => None,
        outcome => Some(outcome),
    })?;
    outcome.map_err(|_| Kind::Internal.raise("the download's thread panicked"))
}

#[pyfunction]
fn stop_engines(py: Python<'_>) {
    let engines = std::mem::take(&mut *ENGINES.lock());
    py.detach(|| engines.iter().filter_map(Weak::upgrade).for_each(|engine| engine.stop()));
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let hook = wrap_pyfunction!(stop_engines, module)?;
    module.py().import("atexit")?.call_method1("register", (hook,))?;
    module.add_class::<Model>()
}
