//! `Node`'s methods for downloads.

use exo_hub::{Dirs, HubConfig};
use exo_node::NodeError;
use exo_types::NodeId;
use exo_types::json::Camel;
use pyo3::prelude::*;
use pyo3_stub_gen::derive::{gen_stub_pyfunction, gen_stub_pymethods};
use serde_json::{Value, json};

use super::{Node, Reply};
use crate::error::Error;
use crate::json::{Json, parse, to_value};

/// Links a folder or a GGUF file into the home folder that the environment names, where a node finds
/// it. None if `name` is not a path.
#[gen_stub_pyfunction]
#[pyfunction]
pub(super) fn _link_model(py: Python<'_>, name: String) -> PyResult<Json<Value>> {
    let linked =
        py.detach(|| HubConfig::from_env(&Dirs::from_env().data, true).folders.link(&name));
    Ok(Json(json!(linked.map_err(|error| Error::from(NodeError::from(error)))?)))
}

#[gen_stub_pymethods]
#[pymethods]
impl Node {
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

    /// Where a model's files are, on one node or on all, and which instances use them.
    #[pyo3(signature = (model, *, node_id = None))]
    #[gen_stub(override_return_type(
        type_repr = "typing.Coroutine[typing.Any, typing.Any, types.ModelFiles]"
    ))]
    fn model_files<'py>(
        &self,
        py: Python<'py>,
        model: String,
        node_id: Option<String>,
    ) -> PyResult<Reply<'py>> {
        let on = node_id.map(NodeId::from);
        self.call(py, async move |node| node.downloads().files(&model, on.as_ref()).await)
    }

    /// Stops and deletes what `model_files` lists, but for read-only copies, and returns that list.
    #[pyo3(signature = (model_id, *, node_id = None))]
    #[gen_stub(override_return_type(
        type_repr = "typing.Coroutine[typing.Any, typing.Any, types.ModelFiles]"
    ))]
    fn delete_model_files<'py>(
        &self,
        py: Python<'py>,
        model_id: String,
        node_id: Option<String>,
    ) -> PyResult<Reply<'py>> {
        let on = node_id.map(NodeId::from);
        self.call(py, async move |node| node.downloads().remove(&model_id, on).await)
    }

    /// Brings a model to its newest commit on every node that has it, or pins it to a `revision`.
    #[pyo3(signature = (model, *, revision = None))]
    #[gen_stub(override_return_type(
        type_repr = "typing.Coroutine[typing.Any, typing.Any, types.Upgraded]"
    ))]
    fn upgrade<'py>(
        &self,
        py: Python<'py>,
        model: String,
        revision: Option<String>,
    ) -> PyResult<Reply<'py>> {
        self.call(py, async move |node| node.downloads().upgrade(&model, revision).await)
    }

    /// The bytes that the nodes have of the revision that `upgrade` fetches, and need in all.
    fn _upgrade_progress<'py>(&self, py: Python<'py>, model: String) -> PyResult<Reply<'py>> {
        self.call(py, async move |node| Ok(node.downloads().upgrade_progress(&model).await))
    }
}
