//! What `exo doctor` asks of the core.

use std::path::PathBuf;

use exo_models::{Backend, DeviceFacts, Location};
use exo_node::NodeConfig;
use pyo3::prelude::*;
use pyo3_stub_gen::derive::gen_stub_pyfunction;
use serde_json::{Map, Value, json};

use crate::error::{Error, Kind};
use crate::json::Json;
use crate::package::add_private;
use crate::runner::locate_mlx;
use crate::runtime::{block_on, blocking};

/// The folders, ports, interfaces and peers that a node with these settings would find.
#[gen_stub_pyfunction]
#[pyfunction]
fn _survey(py: Python<'_>, settings: Json<Map<String, Value>>) -> PyResult<Json<exo_node::Survey>> {
    let config = NodeConfig::from_env_with(settings.0).map_err(Error::from)?;
    Ok(Json(block_on(py, exo_node::survey(config))?.map_err(Error::from)?))
}

/// Loads MLX as a runner does, and describes what would compute. `backend` is in the words of
/// `Model.backend`.
#[gen_stub_pyfunction]
#[pyfunction]
fn _device(py: Python<'_>) -> PyResult<Json<Value>> {
    let location = locate_mlx(py)?.map_err(|remedy| Kind::Unavailable.raise(remedy))?;
    let threads = NodeConfig::from_env().ok().and_then(|it| it.threads).filter(|&it| it > 0);
    let described = blocking(py, move || {
        let backend = Backend::start(&location, threads).map_err(|error| error.to_string())?;
        let mut device = json!(DeviceFacts::read());
        device["backend"] = backend.to_string().into();
        Ok::<_, String>(device)
    })?;
    described.map(Json).map_err(|cause| Kind::Unavailable.raise(cause))
}

/// The libraries that are opened for this `libmlx`, in order.
#[gen_stub_pyfunction]
#[pyfunction]
fn _libraries(mlx: PathBuf, shim: PathBuf) -> Vec<PathBuf> {
    Location { mlx, shim }.libraries()
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    add_private(module, wrap_pyfunction!(_survey, module)?)?;
    add_private(module, wrap_pyfunction!(_device, module)?)?;
    add_private(module, wrap_pyfunction!(_libraries, module)?)
}
