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
use crate::runtime::Coroutine;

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

#[gen_stub_pymethods]
#[pymethods]
impl Node {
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
