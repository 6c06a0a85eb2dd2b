//! `Node`'s methods for the models that it knows.

use exo_types::json::Camel;
use pyo3::prelude::*;
use pyo3_stub_gen::derive::gen_stub_pymethods;

use super::{Node, Reply};

#[gen_stub_pymethods]
#[pymethods]
impl Node {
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
}
