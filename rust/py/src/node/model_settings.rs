//! `Node`'s methods for aliases and models' settings.

use exo_node::NewSettings;
use exo_types::settings::{ModelSettings, SamplingSettings};
use pyo3::prelude::*;
use pyo3_stub_gen::derive::gen_stub_pymethods;

use super::{Node, Reply};
use crate::json::Json;

#[gen_stub_pymethods]
#[pymethods]
impl Node {
    /// Every alias, and the settings of every model that has any.
    #[gen_stub(override_return_type(type_repr = "list[types.ModelSettings]"))]
    fn model_settings(&self, py: Python<'_>) -> Json<Vec<ModelSettings>> {
        py.detach(|| Json(self.0.model_settings().all()))
    }

    /// What is stored for an alias or a model, or `NotFoundError`. With `effective`, what applies to
    /// a request with that name: an alias's settings over its model's, even if both are empty.
    #[pyo3(signature = (name, *, effective = false))]
    #[gen_stub(override_return_type(
        type_repr = "typing.Coroutine[typing.Any, typing.Any, types.ModelSettings]"
    ))]
    fn get_model_settings<'py>(
        &self,
        py: Python<'py>,
        name: String,
        effective: bool,
    ) -> PyResult<Reply<'py>> {
        self.call(py, async move |node| {
            let settings = node.model_settings();
            if effective { settings.effective(&name).await } else { settings.get(&name).await }
        })
    }

    /// Replaces the settings of a model or an alias on every node, and returns them. With a `model`,
    /// `name` becomes an alias of that one.
    #[pyo3(signature = (name, *, model = None, system = None, sampling = None, context_length = None))]
    #[gen_stub(override_return_type(
        type_repr = "typing.Coroutine[typing.Any, typing.Any, types.ModelSettings]"
    ))]
    fn set_model_settings<'py>(
        &self,
        py: Python<'py>,
        name: String,
        model: Option<String>,
        system: Option<String>,
        #[gen_stub(override_type(type_repr = "types.Sampling | None"))] sampling: Option<
            Json<SamplingSettings>,
        >,
        #[gen_stub(override_type(type_repr = "int | None"))] context_length: Option<Json<u32>>,
    ) -> PyResult<Reply<'py>> {
        let sampling = sampling.map(|given| given.0).unwrap_or_default();
        let context_length = context_length.map(|given| given.0);
        let new = NewSettings { model, system, sampling, context_length };
        self.call(py, async move |node| node.model_settings().set(&name, new).await)
    }

    /// Removes an alias, or a model's settings, and returns what it was. The model's files stay.
    #[gen_stub(override_return_type(
        type_repr = "typing.Coroutine[typing.Any, typing.Any, types.ModelSettings]"
    ))]
    fn delete_model_settings<'py>(&self, py: Python<'py>, name: String) -> PyResult<Reply<'py>> {
        self.call(py, async move |node| node.model_settings().delete(&name).await)
    }
}
