//! The node's stored pictures, for exo's own HTTP server. `exo_rs` exports none of it.

use std::sync::Arc;

use exo_hub::blocking;
use exo_types::generation::ImageFormat;
use pyo3::prelude::*;
use pyo3_stub_gen::derive::{gen_stub_pyclass, gen_stub_pymethods};
use serde_json::Value;

use super::Node;
use crate::error::Error;
use crate::json::{Json, parse};
use crate::runtime::Coroutine;

/// The pictures that this node serves as links.
#[gen_stub_pyclass]
#[pyclass(frozen, module = "exo_rs", name = "_ImageStore")]
pub(super) struct ImageStore(Arc<exo_node::ImageStore>);

#[gen_stub_pymethods]
#[pymethods]
impl ImageStore {
    #[new]
    fn new(node: &Node) -> Self {
        Self(node.0.image_store().clone())
    }

    /// Keeps a picture, and returns its id.
    fn put<'py>(
        &self,
        py: Python<'py>,
        base64: String,
        format: &str,
    ) -> PyResult<Coroutine<'py, String>> {
        let store = self.0.clone();
        let format: ImageFormat = parse("format", format.into())?;
        Coroutine::new(py, async move {
            blocking(move || store.put(&base64, format)).await.map_err(Error::from)
        })
    }

    /// A picture's media type and bytes, or `NotFoundError`.
    #[gen_stub(override_return_type(
        type_repr = "typing.Coroutine[typing.Any, typing.Any, tuple[builtins.str, bytes]]"
    ))]
    fn get<'py>(&self, py: Python<'py>, id: String) -> PyResult<Coroutine<'py, ()>> {
        let store = self.0.clone();
        Coroutine::new(py, async { blocking(move || store.get(&id)).await.map_err(Error::from) })
    }

    /// The `image_id`, `content_type` and `expires_at` of each picture, oldest first.
    fn listings<'py>(&self, py: Python<'py>) -> PyResult<Coroutine<'py, Json<Value>>> {
        let store = self.0.clone();
        Coroutine::new(py, async { Ok::<_, Error>(Json(blocking(move || store.list()).await)) })
    }
}
