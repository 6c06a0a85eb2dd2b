//! `exo_rs.Node`: a member of a cluster, in this process.

mod catalog;
mod downloads;
mod generate_image;
mod image_store;
mod instances;
mod logs;
mod model_settings;
mod pooling;
mod requests;
mod responses;
mod traces;

use std::path::PathBuf;

use exo_node::{Folders, NodeConfig};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use pyo3_stub_gen::derive::{gen_stub_pyclass, gen_stub_pyfunction, gen_stub_pymethods};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::error::Error;
use crate::generation::Generation;
use crate::json::Json;
use crate::package::add_private;
use crate::power::PowerMeter;
use crate::runtime::Coroutine;
use crate::state::State;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Node>()?;
    module.add_class::<Generation>()?;
    module.add_class::<PowerMeter>()?;
    module.setattr("_ImageStore", module.py().get_type::<image_store::ImageStore>())?;
    module.setattr("_Responses", module.py().get_type::<responses::Responses>())?;
    add_private(module, wrap_pyfunction!(_private_bytes, module)?)?;
    add_private(module, wrap_pyfunction!(downloads::_link_model, module)?)?;
    add_private(module, wrap_pyfunction!(_clear_disk_cache, module)?)?;
    add_private(module, wrap_pyfunction!(logs::_read_log, module)?)?;
    add_private(module, wrap_pyfunction!(_seconds, module)?)?;
    add_private(module, wrap_pyfunction!(_files, module)?)
}

/// The memory that ending a process would make available, or None once it has ended.
#[gen_stub_pyfunction]
#[pyfunction]
fn _private_bytes(py: Python<'_>, pid: u32) -> Option<u64> {
    py.detach(|| exo_host::memory::private_bytes(pid))
}

/// A `keep_alive` or an `idle_unload` as seconds, with -1 for no limit.
#[gen_stub_pyfunction]
#[pyfunction]
fn _seconds(duration: Json<exo_types::KeepAlive>) -> Json<exo_types::KeepAlive> {
    duration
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

/// A node of a cluster, running in this process. Make one with `await Node.start()`.
///
/// Instances, cards and links are dicts with camelCase keys, as in the HTTP API. Wherever a method
/// takes a `model`, an alias or an unambiguous short name such as `llama-3.2-1b` will do. The node
/// stops on `shutdown()`, at the end of an `async with` block, or when the object is collected.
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
    /// `idle_unload`, `draft_tokens`, `max_concurrent_requests`, `fast_synch` and `threads`.
    /// `node_name` is what the node is called, by default its machine's name.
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
    /// `names` has what each node is called, and `workers` lists those that run models.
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

    /// Starts to measure the energy that the cluster uses.
    fn power_meter(&self, py: Python<'_>) -> PowerMeter {
        py.detach(|| PowerMeter(Mutex::new(self.0.power_meter())))
    }
}
