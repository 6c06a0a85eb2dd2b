//! `exo_rs.Node`: a member of a cluster, in this process.

mod generate_image;
mod image_store;
mod responses;

use std::path::PathBuf;
use std::time::Duration;

use exo_node::{Folders, NodeConfig, PlaceRequest, SharedRequest, TraceFolder};
use exo_types::generation::{GenerationRequest, Prompt};
use exo_types::json::Camel;
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use pyo3_stub_gen::derive::{gen_stub_pyclass, gen_stub_pyfunction, gen_stub_pymethods};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::error::{Error, Kind};
use crate::generation::Generation;
use crate::image::Collector;
use crate::json::{Json, parse, to_value};
use crate::package::add_private;
use crate::power::PowerMeter;
use crate::request::{self, Keywords};
use crate::runtime::{self, Coroutine};
use crate::state::State;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Node>()?;
    module.add_class::<Generation>()?;
    module.add_class::<PowerMeter>()?;
    module.setattr("_ImageStore", module.py().get_type::<image_store::ImageStore>())?;
    module.setattr("_Responses", module.py().get_type::<responses::Responses>())?;
    add_private(module, wrap_pyfunction!(_private_bytes, module)?)?;
    add_private(module, wrap_pyfunction!(_clear_disk_cache, module)?)?;
    add_private(module, wrap_pyfunction!(_files, module)?)
}

/// The memory that ending a process would make available, or None once it has ended.
#[gen_stub_pyfunction]
#[pyfunction]
fn _private_bytes(py: Python<'_>, pid: u32) -> Option<u64> {
    py.detach(|| exo_host::memory::private_bytes(pid))
}

/// The pidfile and the log folder that the environment names, which `exo` needs before its node.
#[gen_stub_pyfunction]
#[pyfunction]
fn _files() -> PyResult<(PathBuf, PathBuf)> {
    let folders = Folders::from_env().map_err(Error::from)?;
    Ok((folders.pidfile(), folders.logs()))
}

/// Empties the disk cache that the environment names, with no node. Returns the bytes freed.
#[gen_stub_pyfunction]
#[pyfunction]
fn _clear_disk_cache(py: Python<'_>) -> PyResult<u64> {
    let folder = Folders::from_env().map_err(Error::from)?.disk_cache();
    Ok(py.detach(|| exo_node::clear_disk_cache(&folder)).map_err(Error::from)?)
}

fn place_request(
    model: &str,
    sharding: &str,
    instance_meta: &str,
    min_nodes: usize,
) -> PyResult<PlaceRequest> {
    Ok(PlaceRequest {
        model_id: model.into(),
        sharding: parse("sharding", sharding.into())?,
        instance_meta: parse("instance_meta", instance_meta.into())?,
        min_nodes,
    })
}

fn placed(placed: exo_node::Placed) -> Value {
    let exo_node::Placed { command_id, instance_id, model_card } = placed;
    json!({"command_id": command_id, "instance_id": instance_id, "model_card": Camel(model_card)})
}

fn instance_json(instance: exo_types::Instance, snake_case: bool) -> Value {
    if snake_case { json!(instance) } else { json!(Camel(instance)) }
}

/// A node of a cluster, running in this process. Make one with `await Node.start()`.
///
/// Instances, cards and links are dicts with camelCase keys, as in the HTTP API. Wherever a method
/// takes a `model`, an unambiguous short name such as `llama-3.2-1b` will do. The node stops on
/// `shutdown()`, at the end of an `async with` block, or when the object is collected.
#[gen_stub_pyclass]
#[pyclass(frozen, module = "exo_rs")]
pub struct Node(pub(crate) exo_node::Node);

impl Node {
    /// A coroutine that gives what `call` returns, as dicts and lists.
    fn call<'py, Stub, T, F>(
        &self,
        py: Python<'py>,
        call: impl FnOnce(exo_node::Node) -> F,
    ) -> PyResult<Coroutine<'py, Stub>>
    where
        T: Serialize + Send + 'static,
        F: Future<Output = exo_node::Result<T>> + Send + 'static,
    {
        let result = call(self.0.clone());
        Coroutine::new(py, async { result.await.map(Json).map_err(Error::from) })
    }

    /// A coroutine that gives what `read` makes of the trace folder, on a thread that may block.
    fn with_traces<'py, Stub, T>(
        &self,
        py: Python<'py>,
        read: impl FnOnce(&TraceFolder) -> exo_node::Result<T> + Send + 'static,
    ) -> PyResult<Coroutine<'py, Stub>>
    where
        T: for<'any> IntoPyObject<'any> + Send + 'static,
    {
        let folder = self.0.traces().clone();
        Coroutine::new(py, async {
            exo_hub::blocking(move || read(&folder)).await.map_err(Error::from)
        })
    }
}

type Reply<'py> = Coroutine<'py, Json<Value>>;

#[gen_stub_pymethods]
#[pymethods]
impl Node {
    /// Starts a node, which joins the others of its namespace.
    ///
    /// `home` holds all of its files. The settings are `exo`'s flags: `namespace`, `zenoh_port`,
    /// `discovery_port`, `bootstrap_peers`, `interfaces`, `cluster_key`, `force_master`, `worker`,
    /// `downloads`, `offline`, `batch`, `speculation`, `draft_model`, `kv_bits`, `disk_cache`,
    /// `draft_tokens`, `max_concurrent_requests`, `fast_synch` and `threads`.
    /// One that is absent or None follows the environment, as the flag does.
    /// Raises `StartError` if a port or the home folder is in use.
    #[staticmethod]
    #[pyo3(signature = (*, home = None, **settings))]
    fn start<'py>(
        py: Python<'py>,
        home: Option<PathBuf>,
        settings: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Coroutine<'py, Node>> {
        let Json::<Value>(backends) =
            py.import("exo_rs._mlx")?.call_method0("backends")?.extract()?;
        let python: String = py.import("sys")?.getattr("executable")?.extract()?;
        let mut overrides = Map::new();
        overrides.insert("backends".into(), backends);
        // -P keeps a folder named `exo` in the working directory from hiding the package.
        overrides.insert("runner_command".into(), json!([python, "-P", "-m", "exo.runner"]));
        if let Some(settings) = settings {
            overrides.extend(settings.extract::<Json<Map<String, Value>>>()?.0);
        }
        let mut config = NodeConfig::from_env_with(overrides).map_err(Error::from)?;
        if let Some(home) = home {
            config.folders = Folders::under(std::path::absolute(home)?);
        }
        Coroutine::new(py, async {
            exo_node::Node::start(config).await.map(Node).map_err(Error::from)
        })
    }

    /// Stops the node and its runners. Replies in flight end with an error.
    fn shutdown<'py>(&self, py: Python<'py>) -> PyResult<Reply<'py>> {
        self.call(py, async |node| {
            node.shutdown().await;
            Ok(())
        })
    }

    fn __aenter__(node: Py<Self>, py: Python<'_>) -> PyResult<Coroutine<'_, Node>> {
        Coroutine::new(py, async { Ok::<_, Error>(node) })
    }

    #[pyo3(signature = (*_exception))]
    fn __aexit__<'py>(
        &self,
        py: Python<'py>,
        _exception: &Bound<'py, PyAny>,
    ) -> PyResult<Reply<'py>> {
        self.shutdown(py)
    }

    fn __repr__(&self) -> String {
        let (id, namespace) = (self.0.id(), &self.0.config().namespace);
        let nodes = self.0.cluster().nodes.len();
        format!("<exo_rs.Node {id} in namespace {namespace:?}, cluster of {nodes}>")
    }

    /// This node's id, which is kept in its home folder.
    #[getter]
    fn id(&self) -> String {
        self.0.id().to_string()
    }

    /// The settings in force, and the node's `folders`. `cluster_key` says only whether one is set.
    #[getter]
    fn settings(&self) -> Json<Value> {
        let mut settings = json!(self.0.config());
        settings["cluster_key"] = self.0.config().cluster_key.is_some().into();
        Json(settings)
    }

    /// The cluster in brief: its `master`, its `nodes`, and `warnings` for the user.
    /// `warning_details` has the `kind`, `subject` and `message` of each.
    fn cluster(&self, py: Python<'_>) -> Json<Value> {
        py.detach(|| Json(json!(self.0.cluster())))
    }

    /// The cluster's state, for `place` and `State.apply`.
    fn state(&self, py: Python<'_>) -> State {
        py.detach(|| State(self.0.state()))
    }

    /// The scheduler's figures for each instance whose rank 0 is on this node, up to a second old.
    #[gen_stub(override_return_type(type_repr = "list[types.SchedulerStats]"))]
    fn scheduler_stats(&self) -> Json<Vec<Value>> {
        let labelled = self.0.scheduler_stats().into_iter().map(|(instance, stats)| {
            let mut stats = json!(stats);
            stats["model"] = json!(instance.model_id());
            stats["instance_id"] = json!(instance.instance_id);
            stats
        });
        Json(labelled.collect())
    }

    /// The cluster's state, as `/state` gives it and `State.from_json` takes it.
    fn state_json(&self, py: Python<'_>) -> String {
        py.detach(|| self.0.state_json())
    }

    /// The most recent events, as `/events` gives them.
    fn events_json(&self, py: Python<'_>) -> String {
        py.detach(|| self.0.events_json())
    }

    /// A number that grows whenever the state changes, telemetry aside.
    #[getter]
    fn version(&self) -> u64 {
        self.0.version()
    }

    /// Waits until `version` is past `since`, and returns it.
    fn changed<'py>(&self, py: Python<'py>, since: u64) -> PyResult<Reply<'py>> {
        self.call(py, async move |node| node.changed(since).await)
    }

    /// Empties the prefix cache on the disk of every node, and returns the bytes freed.
    fn clear_disk_cache<'py>(&self, py: Python<'py>) -> PyResult<Reply<'py>> {
        self.call(py, async |node| node.disk_cache().clear().await)
    }

    /// The cards of the known models, or of those that are complete on some node.
    #[pyo3(signature = (*, downloaded = false))]
    fn models<'py>(&self, py: Python<'py>, downloaded: bool) -> PyResult<Reply<'py>> {
        self.call(py, async move |node| {
            let catalog = node.catalog();
            let cards = if downloaded { catalog.downloaded().await } else { catalog.all().await };
            cards.map(Camel)
        })
    }

    /// The card that a name stands for. This makes no request to the Hub.
    fn resolve_model<'py>(&self, py: Python<'py>, model: String) -> PyResult<Reply<'py>> {
        self.call(py, async move |node| node.catalog().resolve(&model).await.map(Camel))
    }

    /// Makes a card for a model on the Hub, shares it with the cluster, and returns it.
    fn add_model<'py>(&self, py: Python<'py>, model_id: String) -> PyResult<Reply<'py>> {
        self.call(py, async move |node| node.catalog().add(&model_id).await.map(Camel))
    }

    /// Removes a card that `add_model` made. The model's files stay.
    fn delete_custom_model<'py>(&self, py: Python<'py>, model_id: String) -> PyResult<Reply<'py>> {
        self.call(py, async move |node| node.catalog().delete_custom(&model_id).await)
    }

    /// Searches the Hub, most downloaded first.
    #[pyo3(signature = (query, limit = 20))]
    fn search_models<'py>(
        &self,
        py: Python<'py>,
        query: String,
        limit: usize,
    ) -> PyResult<Reply<'py>> {
        self.call(py, async move |node| node.catalog().search(&query, limit).await)
    }

    /// Places a model, which the chosen nodes then download and load. Returns `command_id`,
    /// `instance_id` and `model_card`, or raises `PlacementError`.
    #[pyo3(signature = (model, *, sharding = "Pipeline", instance_meta = "MlxRing", min_nodes = 1))]
    fn place<'py>(
        &self,
        py: Python<'py>,
        model: &str,
        sharding: &str,
        instance_meta: &str,
        min_nodes: usize,
    ) -> PyResult<Reply<'py>> {
        let request = place_request(model, sharding, instance_meta, min_nodes)?;
        self.call(py, async move |node| node.instances().place(request).await.map(placed))
    }

    /// The instance that `place` would create.
    #[pyo3(signature = (model, *, sharding = "Pipeline", instance_meta = "MlxRing", min_nodes = 1))]
    fn preview_placement<'py>(
        &self,
        py: Python<'py>,
        model: &str,
        sharding: &str,
        instance_meta: &str,
        min_nodes: usize,
    ) -> PyResult<Reply<'py>> {
        let request = place_request(model, sharding, instance_meta, min_nodes)?;
        self.call(py, async move |node| node.instances().preview(request).await.map(Camel))
    }

    /// The earlier name of `preview_placement`.
    #[pyo3(signature = (model, *, sharding = "Pipeline", instance_meta = "MlxRing", min_nodes = 1))]
    fn placement<'py>(
        &self,
        py: Python<'py>,
        model: &str,
        sharding: &str,
        instance_meta: &str,
        min_nodes: usize,
    ) -> PyResult<Reply<'py>> {
        self.preview_placement(py, model, sharding, instance_meta, min_nodes)
    }

    /// Every way to place a model, optionally on given nodes, as `/instance/previews` lists them.
    #[pyo3(signature = (model, node_ids = None))]
    fn previews<'py>(
        &self,
        py: Python<'py>,
        model: String,
        node_ids: Option<Vec<String>>,
    ) -> PyResult<Reply<'py>> {
        let node_ids = node_ids.into_iter().flatten().map(Into::into).collect();
        self.call(py, async move |node| node.instances().previews(&model, node_ids).await)
    }

    /// For every known model, whether it fits and how fast it would run, from its card alone.
    fn estimates<'py>(&self, py: Python<'py>) -> PyResult<Reply<'py>> {
        self.call(py, async move |node| node.instances().estimates().await)
    }

    /// Creates an instance that `preview_placement` or `previews` gave. Returns what `place` does.
    fn create_instance<'py>(
        &self,
        py: Python<'py>,
        instance: &Bound<'py, PyAny>,
    ) -> PyResult<Reply<'py>> {
        let instance = to_value(instance)?;
        let instance = py.detach(|| parse("instance", instance))?;
        self.call(py, async move |node| node.instances().create(instance).await.map(placed))
    }

    /// One instance, or `NotFoundError`.
    #[pyo3(signature = (instance_id, *, snake_case = false))]
    fn instance(&self, instance_id: &str, snake_case: bool) -> PyResult<Json<Value>> {
        let instance = self.0.instances().get(&instance_id.into()).map_err(Error::from)?;
        Ok(Json(instance_json(instance, snake_case)))
    }

    /// Waits until a model has a placed instance, ready or not, and returns it as `instance` does;
    /// None after `seconds`.
    #[pyo3(signature = (model, seconds, *, snake_case = false))]
    fn wait_until_placed<'py>(
        &self,
        py: Python<'py>,
        model: String,
        seconds: f64,
        snake_case: bool,
    ) -> PyResult<Reply<'py>> {
        let limit = Duration::try_from_secs_f64(seconds)
            .map_err(|cause| Kind::InvalidRequest.raise(format!("seconds: {cause}")))?;
        self.call(py, async move |node| {
            let found = node.instances().wait_until_placed(&model, limit).await?;
            Ok(found.map(|instance| instance_json(instance, snake_case)))
        })
    }

    /// The card of each model that has a placed instance.
    fn placed_models(&self, py: Python<'_>) -> Json<Value> {
        py.detach(|| Json(json!(Camel(self.0.instances().placed_models()))))
    }

    /// Waits until a downloaded model is ready, placing it as a request would, and returns the
    /// instance's id. With a `task`, such as "TextGeneration", "TextEmbedding" or "TextToImage", a
    /// model that was not made for it is refused.
    #[pyo3(signature = (model, *, task = None))]
    fn load<'py>(
        &self,
        py: Python<'py>,
        model: String,
        task: Option<String>,
    ) -> PyResult<Coroutine<'py, String>> {
        let task = task.map(|task| parse("task", task.into())).transpose()?;
        self.call(py, async move |node| node.generator().load(&model, task).await)
    }

    /// Deletes a model's placed instances, and returns their ids.
    fn unload<'py>(&self, py: Python<'py>, model: String) -> PyResult<Coroutine<'py, Vec<String>>> {
        self.call(py, async move |node| node.instances().unload(&model).await)
    }

    /// Unloads an instance for good, and returns the command's id.
    fn delete_instance<'py>(&self, py: Python<'py>, instance_id: String) -> PyResult<Reply<'py>> {
        self.call(py, async move |node| node.instances().delete(instance_id.into()).await)
    }

    /// Starts to download a model to this node, and returns its card.
    fn pull<'py>(&self, py: Python<'py>, model: String) -> PyResult<Reply<'py>> {
        self.call(py, async move |node| node.downloads().pull(&model).await.map(Camel))
    }

    /// Waits for the next report on a model that `pull` is downloading. Its `type` is "downloading"
    /// until it is "completed", "failed" or "cancelled".
    #[gen_stub(override_return_type(
        type_repr = "typing.Coroutine[typing.Any, typing.Any, types.PullProgress]"
    ))]
    fn pull_progress<'py>(&self, py: Python<'py>, model_id: String) -> PyResult<Reply<'py>> {
        self.call(py, async move |node| node.downloads().pull_progress(&model_id).await)
    }

    /// Has a node download a shard's model, and returns the command's id.
    fn start_download<'py>(
        &self,
        py: Python<'py>,
        node_id: String,
        shard: &Bound<'py, PyAny>,
    ) -> PyResult<Reply<'py>> {
        let shard = to_value(shard)?;
        let shard = py.detach(|| parse("shardMetadata", shard))?;
        self.call(py, async move |node| node.downloads().start(&node_id.into(), shard).await)
    }

    /// Pauses a node's download, keeping what it has, and returns the command's id.
    fn cancel_download<'py>(
        &self,
        py: Python<'py>,
        node_id: String,
        model_id: String,
    ) -> PyResult<Reply<'py>> {
        self.call(py, async move |node| node.downloads().cancel(&node_id.into(), &model_id).await)
    }

    /// Deletes a model's files from a node, and returns the command's id.
    fn delete_download<'py>(
        &self,
        py: Python<'py>,
        node_id: String,
        model_id: String,
    ) -> PyResult<Reply<'py>> {
        self.call(py, async move |node| node.downloads().delete(&node_id.into(), &model_id).await)
    }

    /// The links between prefill and decode instances; none unless disaggregation is on.
    fn instance_links(&self) -> Json<Value> {
        Json(json!(Camel(self.0.links().list())))
    }

    /// Creates a link, or replaces the one with `link_id`, and returns the command's id.
    #[pyo3(signature = (prefill, decode, link_id = None))]
    fn set_instance_link<'py>(
        &self,
        py: Python<'py>,
        prefill: Vec<String>,
        decode: Vec<String>,
        link_id: Option<String>,
    ) -> PyResult<Reply<'py>> {
        let [prefill, decode] =
            [prefill, decode].map(|ids| ids.into_iter().map(Into::into).collect());
        let link_id = link_id.map(Into::into);
        self.call(py, async move |node| node.links().set(link_id, prefill, decode).await)
    }

    /// Deletes a link, and returns the command's id.
    fn delete_instance_link<'py>(&self, py: Python<'py>, link_id: String) -> PyResult<Reply<'py>> {
        self.call(py, async move |node| node.links().delete(&link_id.into()).await)
    }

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

    /// Starts to measure the energy that the cluster uses.
    fn power_meter(&self, py: Python<'_>) -> PowerMeter {
        py.detach(|| PowerMeter(Mutex::new(self.0.power_meter())))
    }

    /// The traces on this node, newest first, as `/v1/traces` lists them.
    fn traces<'py>(&self, py: Python<'py>) -> PyResult<Reply<'py>> {
        self.with_traces(py, |folder| Ok(Json(folder.list())))
    }

    /// A trace's spans as a JSON list, since there may be tens of thousands.
    fn trace_spans_json<'py>(
        &self,
        py: Python<'py>,
        task_id: String,
    ) -> PyResult<Coroutine<'py, String>> {
        self.with_traces(py, move |folder| {
            Ok(serde_json::to_string(&folder.spans(&task_id)?).expect("spans have only text keys"))
        })
    }

    /// A trace's time by category and by rank.
    fn trace_stats<'py>(&self, py: Python<'py>, task_id: String) -> PyResult<Reply<'py>> {
        self.with_traces(py, move |folder| folder.stats(&task_id).map(Json))
    }

    /// A trace's file, in Chrome's format, which Perfetto opens.
    #[gen_stub(override_return_type(
        type_repr = "typing.Coroutine[typing.Any, typing.Any, bytes]"
    ))]
    fn trace_file<'py>(&self, py: Python<'py>, task_id: String) -> PyResult<Reply<'py>> {
        self.with_traces(py, move |folder| folder.contents(&task_id))
    }

    /// Deletes traces from this node alone. Returns the ids as `deleted` and `notFound`.
    fn delete_traces<'py>(&self, py: Python<'py>, task_ids: Vec<String>) -> PyResult<Reply<'py>> {
        self.with_traces(py, move |folder| folder.delete(task_ids).map(Json))
    }
}
