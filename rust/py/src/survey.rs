//! What `exo doctor` asks of the core.

use exo_models::Backend;
use exo_node::NodeConfig;
use pyo3::prelude::*;
use pyo3_stub_gen::derive::gen_stub_pyfunction;
use serde_json::{Map, Value};

use crate::error::{Error, Kind};
use crate::json::Json;
use crate::runner::locate_mlx;
use crate::runtime::{block_on, blocking};

/// The folders, ports, interfaces and peers that a node with these settings would find.
#[gen_stub_pyfunction]
#[pyfunction]
fn _survey(py: Python<'_>, settings: Json<Map<String, Value>>) -> PyResult<Json<exo_node::Survey>> {
    let config = NodeConfig::from_env_with(settings.0).map_err(Error::from)?;
    Ok(Json(block_on(py, exo_node::survey(config))?.map_err(Error::from)?))
}

/// Loads MLX as a runner does, and says what would compute, in the words of `Model.backend`.
#[gen_stub_pyfunction]
#[pyfunction]
fn _backend(py: Python<'_>, threads: Option<usize>) -> PyResult<String> {
    let location = locate_mlx(py)?.map_err(|remedy| Kind::Unavailable.raise(remedy))?;
    let threads = threads.or_else(|| NodeConfig::from_env().ok()?.threads).filter(|&it| it > 0);
    let started = blocking(py, move || {
        Backend::start(&location, threads).map(|it| it.to_string()).map_err(|it| it.to_string())
    })?;
    started.map_err(|cause| Kind::Unavailable.raise(cause))
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::add_private(module, wrap_pyfunction!(_survey, module)?)?;
    crate::add_private(module, wrap_pyfunction!(_backend, module)?)
}
