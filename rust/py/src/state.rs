//! `exo_rs.State` and `exo_rs.place`: the cluster's reducer and placement, without a cluster.

use exo_cluster::placement::{Placer, Request};
use exo_cluster::reducer;
use exo_types::{IndexedEvent, InstanceId, NodeId, PlaceInstance, json};
use pyo3::prelude::*;
use pyo3::types::{PyTuple, PyType};
use pyo3_stub_gen::derive::{gen_stub_pyclass, gen_stub_pyfunction, gen_stub_pymethods};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::{Error, Kind};
use crate::json::{Json, parse};
use crate::plan::{self, Plan};
use crate::{pickle, synthetic};

/// Its contents are the text of `to_json`.
const PICKLE_VERSION: u32 = 1;

/// The state of a cluster, as `GET /state` shows it. It is immutable and can be pickled, and
/// `State()` is empty.
#[gen_stub_pyclass]
#[pyclass(module = "exo_rs", frozen, eq)]
#[derive(PartialEq)]
pub struct State(pub(crate) exo_types::State);

#[gen_stub_pymethods]
#[pymethods]
impl State {
    #[new]
    fn new() -> Self {
        Self(exo_types::State::default())
    }

    /// Reads the JSON of `GET /state`. Keys may be camelCase or snake_case.
    ///
    /// Raises `InvalidRequestError`, naming the field, if the text is not a state.
    #[staticmethod]
    fn from_json(py: Python<'_>, text: &str) -> PyResult<Self> {
        Ok(Self(py.detach(|| parse_text("state", text))?))
    }

    /// A cluster that does not exist, to try placements on: `{"studio": 96, "laptop": 24}`.
    ///
    /// Each node is the GiB that it has free for models, or a dict of that `memory`, a `backend`
    /// ("metal", the default, "cuda" or "cpu") and the `speed` at which it reads weights, in GB/s.
    /// `link` joins every pair: "wifi", "ethernet", "thunderbolt" or "rdma".
    #[staticmethod]
    #[pyo3(signature = (nodes, *, link = "ethernet"))]
    fn synthetic(nodes: Json<Value>, link: &str) -> PyResult<Self> {
        synthetic::state(nodes.0, link).map(Self)
    }

    /// The earlier name of `synthetic`.
    #[staticmethod]
    #[pyo3(signature = (nodes, *, link = "ethernet"))]
    fn made_up(nodes: Json<Value>, link: &str) -> PyResult<Self> {
        Self::synthetic(nodes, link)
    }

    /// The ids of the nodes that can run models.
    #[getter]
    fn nodes(&self) -> Vec<String> {
        self.0.topology.nodes.iter().map(ToString::to_string).collect()
    }

    /// The bytes of RAM that each node has, as `total` and `available`.
    #[gen_stub(override_return_type(type_repr = "dict[str, types.Memory]"))]
    fn memory(&self) -> Json<Value> {
        let by_node = self.0.node_memory.iter().map(|(node, memory)| {
            let (total, available) = (memory.ram_total.in_bytes, memory.ram_available.in_bytes);
            (node.to_string(), serde_json::json!({"total": total, "available": available}))
        });
        Json(by_node.collect())
    }

    /// Each instance's `id`, `model`, `nodes` and `status`.
    #[gen_stub(override_return_type(type_repr = "list[types.InstanceSummary]"))]
    fn instances(&self) -> Json<Vec<exo_node::InstanceSummary>> {
        Json(exo_node::instance_summaries(&self.0))
    }

    /// The placement that a node would choose, or `PlacementError` with the sums.
    ///
    /// `model` is a card, or the name of a model in the catalogue or on this machine.
    #[pyo3(signature = (model, *, sharding = "Pipeline", instance_meta = "MlxRing", min_nodes = 1, context_length = None))]
    fn plan(
        &self,
        py: Python<'_>,
        model: Json<Value>,
        sharding: &str,
        instance_meta: &str,
        min_nodes: usize,
        context_length: Option<i64>,
    ) -> PyResult<Plan> {
        let command = PlaceInstance {
            model_card: plan::card(py, &self.0, model.0, context_length)?,
            sharding: parse("sharding", sharding.into())?,
            instance_meta: parse("instance_meta", instance_meta.into())?,
            min_nodes,
        };
        Ok(py.detach(|| Plan::best(&self.0, command))?)
    }

    /// The best placement for each sharding, transport and number of nodes, fastest first.
    /// If there is none, `plan` says why.
    #[pyo3(signature = (model, *, context_length = None))]
    fn plans(
        &self,
        py: Python<'_>,
        model: Json<Value>,
        context_length: Option<i64>,
    ) -> PyResult<Vec<Plan>> {
        let card = plan::card(py, &self.0, model.0, context_length)?;
        Ok(py.detach(|| Plan::all(&self.0, &card)))
    }

    /// The state in the form of `GET /state`.
    fn to_json(&self, py: Python<'_>) -> PyResult<String> {
        py.detach(|| json::to_camel(&self.0)).map_err(|cause| Kind::Internal.raise(cause))
    }

    /// Returns a new state with one more event applied, given as `{"idx": N, "event": {...}}`.
    ///
    /// Raises `InvalidRequestError` if the event is malformed, or if `idx` is not
    /// `last_event_applied_idx + 1`.
    fn apply(&self, py: Python<'_>, indexed_event_json: &str) -> PyResult<Self> {
        let next = py.detach(|| {
            let event: IndexedEvent = parse_text("event", indexed_event_json)?;
            let mut state = self.0.clone();
            let applied = reducer::apply_indexed(&mut state, &event);
            applied.map(|()| state).map_err(|cause| Kind::InvalidRequest.error(cause))
        });
        Ok(Self(next?))
    }

    /// The index of the latest event, or -1 before the first.
    #[getter]
    fn last_event_applied_idx(&self) -> i64 {
        self.0.last_event_applied_idx
    }

    fn __repr__(&self) -> String {
        format!(
            "State(nodes={}, instances={}, last_event_applied_idx={})",
            self.0.topology.nodes.len(),
            self.0.instances.len(),
            self.0.last_event_applied_idx,
        )
    }
}

#[pymethods]
impl State {
    fn __reduce__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyTuple>> {
        pickle::reduce(this.as_any(), PICKLE_VERSION, this.get().to_json(this.py())?)
    }

    #[classmethod]
    fn _unpickle(
        class: &Bound<'_, PyType>,
        version: u32,
        contents: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        pickle::check_version("State", version, PICKLE_VERSION)?;
        Self::from_json(class.py(), &contents.extract::<String>()?)
    }

    fn __copy__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __deepcopy__(this: Py<Self>, _memo: &Bound<'_, PyAny>) -> Py<Self> {
        this
    }
}

/// Chooses nodes and shares for a `PlaceInstance` command, and returns the instance as JSON.
///
/// Nothing is created: `POST /instance` takes the result. Its ids and ports are new on each call.
/// `required_nodes` are ids of nodes that must take part.
///
/// Raises `PlacementError`, with the sums for each node, if the model cannot be placed, and
/// `InvalidRequestError` if the command is malformed.
#[gen_stub_pyfunction]
#[pyfunction]
#[pyo3(signature = (state, place_instance_command_json, required_nodes=None))]
fn place(
    py: Python<'_>,
    state: &State,
    place_instance_command_json: &str,
    #[gen_stub(override_type(
        type_repr = "collections.abc.Iterable[str] | None",
        imports = ("collections.abc",)
    ))]
    required_nodes: Option<Bound<'_, PyAny>>,
) -> PyResult<String> {
    let required_nodes = required_nodes.as_ref().map(node_ids).transpose()?.unwrap_or_default();
    let instance = py.detach(|| {
        let command: Value = parse_text("command", place_instance_command_json)?;
        let command: PlaceInstance =
            json::from_value(command.get("PlaceInstance").unwrap_or(&command))
                .map_err(|cause| invalid("PlaceInstance command", &cause))?;
        let request =
            Request::new(command, InstanceId::from_random(rand::random()), rand::random());
        let request = Request { required_nodes: required_nodes.into_iter().collect(), ..request };
        let placement = Placer::new(&state.0).place(&request);
        let placement = placement.map_err(|cause| Kind::Placement.error(cause))?;
        json::to_camel(&placement.instance).map_err(|cause| Kind::Internal.error(cause))
    });
    Ok(instance?)
}

fn node_ids(nodes: &Bound<'_, PyAny>) -> PyResult<Vec<NodeId>> {
    // A lone id would be taken for a list of its letters.
    if nodes.is_instance_of::<pyo3::types::PyString>() {
        let message = "required_nodes takes a list of node ids, not one string";
        return Err(pyo3::exceptions::PyTypeError::new_err(message));
    }
    nodes.try_iter()?.map(|node| Ok(node?.extract::<String>()?.into())).collect()
}

fn parse_text<T: DeserializeOwned>(what: &str, text: &str) -> Result<T, Error> {
    json::from_str(text).map_err(|cause| invalid(what, &cause))
}

fn invalid(what: &str, cause: &serde_json::Error) -> Error {
    Kind::InvalidRequest.error(format!("invalid {what}: {cause}"))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<State>()?;
    module.add_function(wrap_pyfunction!(place, module)?)
}
