//! The body of a runner process, and where MLX is for it and for `Model`.

use std::path::PathBuf;

use exo_engine::Location;
use pyo3::prelude::*;
use pyo3_stub_gen::derive::gen_stub_pyfunction;

use crate::package::add_private;

/// The installed MLX, or else what to do about it.
pub(crate) fn locate_mlx(py: Python<'_>) -> PyResult<Result<Location, String>> {
    let finder = py.import("exo_rs._mlx")?;
    Ok(match finder.call_method0("locate")?.extract::<Option<(PathBuf, PathBuf)>>()? {
        Some((mlx, shim)) => Ok(Location { mlx, shim }),
        None => Err(finder.call_method0("problem")?.extract()?),
    })
}

/// Serves a node on standard input and output, then ends the process.
#[gen_stub_pyfunction]
#[pyfunction]
fn run_runner(py: Python<'_>) -> PyResult<()> {
    let location = locate_mlx(py)?;
    py.detach(|| exo_engine::run_runner(location))
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    add_private(module, wrap_pyfunction!(run_runner, module)?)
}
