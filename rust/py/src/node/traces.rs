//! `Node`'s methods for traces.

use exo_node::TraceFolder;
use pyo3::prelude::*;
use pyo3_stub_gen::derive::gen_stub_pymethods;

use super::{Node, Reply};
use crate::error::Error;
use crate::json::Json;
use crate::runtime::Coroutine;

impl Node {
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

#[gen_stub_pymethods]
#[pymethods]
impl Node {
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
