//! `Node`'s methods for what has happened: the cluster's history, and each node's logs.

use exo_node::{Folders, LogExcerpt, LogQuery};
use pyo3::prelude::*;
use pyo3_stub_gen::derive::{gen_stub_pyfunction, gen_stub_pymethods};
use serde_json::{Value, json};

use super::{Node, Reply};
use crate::error::Error;
use crate::json::{Json, parse};

fn query(source: &str, lines: usize, cursor: Option<String>) -> PyResult<LogQuery> {
    Ok(LogQuery { source: parse("source", source.into())?, lines, cursor })
}

/// As `Node.logs`, from the folder that the environment names, with no node.
#[gen_stub_pyfunction]
#[pyfunction]
#[pyo3(signature = (source, lines, cursor))]
pub(super) fn _read_log(
    py: Python<'_>,
    source: &str,
    lines: usize,
    cursor: Option<String>,
) -> PyResult<Json<Value>> {
    let folder = Folders::from_env().map_err(Error::from)?.logs();
    let query = query(source, lines, cursor)?;
    let excerpt: LogExcerpt =
        py.detach(|| exo_node::read_log(&folder, &query)).map_err(Error::from)?;
    Ok(Json(json!(excerpt)))
}

#[gen_stub_pymethods]
#[pymethods]
impl Node {
    /// What has happened to the cluster since this node started: the last 200 entries, oldest
    /// first, each with a `time`, a `level`, a `kind` and a `message`.
    #[gen_stub(override_return_type(type_repr = "list[types.HistoryEntry]"))]
    fn history(&self, py: Python<'_>) -> Json<Value> {
        py.detach(|| Json(json!(self.0.history())))
    }

    /// The last `lines` of the log of the node with that name or id, by default this one. `source`
    /// is "node" or "runners". With an earlier answer's `cursor`, it gives what has followed.
    ///
    /// Only the `exo` command writes a "node" log. A node in your process uses `logging`.
    #[pyo3(signature = (node = None, *, source = "node", lines = 100, cursor = None))]
    fn logs<'py>(
        &self,
        py: Python<'py>,
        node: Option<String>,
        source: &str,
        lines: usize,
        cursor: Option<String>,
    ) -> PyResult<Reply<'py>> {
        let query = query(source, lines, cursor)?;
        self.call(py, async move |this| this.logs().read(node.as_deref(), query).await)
    }
}
