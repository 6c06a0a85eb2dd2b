//! `Node`'s methods for placing, loading and linking instances.

use std::time::Duration;

use exo_node::PlaceRequest;
use exo_types::json::Camel;
use pyo3::prelude::*;
use pyo3_stub_gen::derive::gen_stub_pymethods;
use serde_json::{Value, json};

use super::{Node, Reply};
use crate::error::{Error, Kind};
use crate::json::{Json, parse, to_value};
use crate::plan::context_tokens;
use crate::runtime::Coroutine;

fn place_request(
    model: &str,
    sharding: &str,
    instance_meta: &str,
    min_nodes: usize,
    context_length: Option<i64>,
) -> PyResult<PlaceRequest> {
    Ok(PlaceRequest {
        model_id: model.into(),
        sharding: parse("sharding", sharding.into())?,
        instance_meta: parse("instance_meta", instance_meta.into())?,
        min_nodes,
        context_length: context_tokens(context_length)?,
    })
}

fn placed(placed: exo_node::Placed) -> Value {
    let exo_node::Placed { command_id, instance_id, model_card } = placed;
    json!({"command_id": command_id, "instance_id": instance_id, "model_card": Camel(model_card)})
}

fn instance_json(instance: exo_types::Instance, snake_case: bool) -> Value {
    if snake_case { json!(instance) } else { json!(Camel(instance)) }
}

#[gen_stub_pymethods]
#[pymethods]
impl Node {
    /// Places a model, which the chosen nodes then download and load. Returns `command_id`,
    /// `instance_id` and `model_card`, or raises `PlacementError`. A `context_length` bounds each
    /// request's tokens, and so the memory that is reserved.
    #[pyo3(signature = (model, *, sharding = "Pipeline", instance_meta = "MlxRing", min_nodes = 1, context_length = None))]
    fn place<'py>(
        &self,
        py: Python<'py>,
        model: &str,
        sharding: &str,
        instance_meta: &str,
        min_nodes: usize,
        context_length: Option<i64>,
    ) -> PyResult<Reply<'py>> {
        let request = place_request(model, sharding, instance_meta, min_nodes, context_length)?;
        self.call(py, async move |node| node.instances().place(request).await.map(placed))
    }

    /// The instance that `place` would create.
    #[pyo3(signature = (model, *, sharding = "Pipeline", instance_meta = "MlxRing", min_nodes = 1, context_length = None))]
    fn preview_placement<'py>(
        &self,
        py: Python<'py>,
        model: &str,
        sharding: &str,
        instance_meta: &str,
        min_nodes: usize,
        context_length: Option<i64>,
    ) -> PyResult<Reply<'py>> {
        let request = place_request(model, sharding, instance_meta, min_nodes, context_length)?;
        self.call(py, async move |node| node.instances().preview(request).await.map(Camel))
    }

    /// The earlier name of `preview_placement`.
    #[pyo3(signature = (model, *, sharding = "Pipeline", instance_meta = "MlxRing", min_nodes = 1, context_length = None))]
    fn placement<'py>(
        &self,
        py: Python<'py>,
        model: &str,
        sharding: &str,
        instance_meta: &str,
        min_nodes: usize,
        context_length: Option<i64>,
    ) -> PyResult<Reply<'py>> {
        self.preview_placement(py, model, sharding, instance_meta, min_nodes, context_length)
    }

    /// Every way to place a model, optionally on given nodes, as `/instance/previews` lists them.
    #[pyo3(signature = (model, node_ids = None, *, context_length = None))]
    fn previews<'py>(
        &self,
        py: Python<'py>,
        model: String,
        node_ids: Option<Vec<String>>,
        context_length: Option<i64>,
    ) -> PyResult<Reply<'py>> {
        let tokens = context_tokens(context_length)?;
        let node_ids = node_ids.into_iter().flatten().map(Into::into).collect();
        self.call(py, async move |node| node.instances().previews(&model, node_ids, tokens).await)
    }

    /// For every known model, whether it fits and how fast it would run, from its card alone.
    fn estimates<'py>(&self, py: Python<'py>) -> PyResult<Reply<'py>> {
        self.call(py, async move |node| node.instances().estimates().await)
    }

    /// Creates an instance that `preview_placement` or `previews` gave. Returns what `place` does.
    /// It keeps the preview's `context_length`, unless given another.
    #[pyo3(signature = (instance, *, context_length = None))]
    fn create_instance<'py>(
        &self,
        py: Python<'py>,
        instance: &Bound<'py, PyAny>,
        context_length: Option<i64>,
    ) -> PyResult<Reply<'py>> {
        let tokens = context_tokens(context_length)?;
        let instance = to_value(instance)?;
        let instance = py.detach(|| parse("instance", instance))?;
        self.call(py, async move |node| node.instances().create(instance, tokens).await.map(placed))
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

    /// Every instance, with its memory, its context and when it expires, as `/v1/instances` lists it.
    #[gen_stub(override_return_type(type_repr = "list[types.InstanceListing]"))]
    fn instances(&self, py: Python<'_>) -> Json<Vec<exo_node::InstanceListing>> {
        py.detach(|| Json(self.0.instances().list()))
    }

    /// The card of each model that has a placed instance.
    fn placed_models(&self, py: Python<'_>) -> Json<Value> {
        py.detach(|| Json(json!(Camel(self.0.instances().placed_models()))))
    }

    /// Waits until a downloaded model is ready, placing it as a request would, and returns the
    /// instance's id. With a `task`, such as "TextGeneration", "TextEmbedding" or "TextToImage", a
    /// model that was not made for it is refused. `keep_alive` is how long an instance that was
    /// loaded on demand may then be idle: seconds, or a duration such as "5m"; negative is for ever.
    #[pyo3(signature = (model, *, task = None, keep_alive = None))]
    fn load<'py>(
        &self,
        py: Python<'py>,
        model: String,
        task: Option<String>,
        keep_alive: Option<Json<Value>>,
    ) -> PyResult<Coroutine<'py, String>> {
        let task = task.map(|task| parse("task", task.into())).transpose()?;
        let keep_alive = keep_alive.map(|given| parse("keep_alive", given.0)).transpose()?;
        self.call(py, async move |node| node.generator().load(&model, task, keep_alive).await)
    }

    /// Deletes a model's placed instances, and returns their ids. With `graceful`, one that was
    /// loaded on demand goes only once it has finished its replies.
    #[pyo3(signature = (model, *, graceful = false))]
    fn unload<'py>(
        &self,
        py: Python<'py>,
        model: String,
        graceful: bool,
    ) -> PyResult<Coroutine<'py, Vec<String>>> {
        self.call(py, async move |node| node.instances().unload(&model, graceful).await)
    }

    /// Unloads an instance for good, and returns the command's id.
    fn delete_instance<'py>(&self, py: Python<'py>, instance_id: String) -> PyResult<Reply<'py>> {
        self.call(py, async move |node| node.instances().delete(instance_id.into()).await)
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
}
