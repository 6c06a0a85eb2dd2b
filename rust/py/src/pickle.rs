//! A pickle of ours is a call of its class's `_unpickle`, with a version and the contents. Users
//! store pickles, so that name and every version that was released must keep working.

use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::error::Kind;

/// What `__reduce__` returns.
pub(crate) fn reduce<'py>(
    object: &Bound<'py, PyAny>,
    version: u32,
    contents: impl IntoPyObject<'py>,
) -> PyResult<Bound<'py, PyTuple>> {
    (object.get_type().getattr("_unpickle")?, (version, contents)).into_pyobject(object.py())
}

pub(crate) fn check_version(class: &str, found: u32, known: u32) -> PyResult<()> {
    if found == known {
        return Ok(());
    }
    Err(Kind::InvalidRequest.raise(format!(
        "this pickle of a {class} has format {found}, and exo {} reads format {known}; upgrade exo",
        env!("CARGO_PKG_VERSION")
    )))
}
