//! `exo_rs.Pidfile`.

use std::os::fd::{AsRawFd, RawFd};
use std::path::PathBuf;

use exo_node::pidfile;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3_stub_gen::derive::{gen_stub_pyclass, gen_stub_pymethods};

pyo3_stub_gen::create_exception!(
    exo_rs,
    PidfileError,
    PyException,
    "A pid file is locked by another process, is closed, or cannot be written."
);

/// Creates the file at `path` with the permissions `mode`, and its folders, and locks it without
/// writing to it. Raises `PidfileError` if it is locked already, naming the holder if known.
///
/// The lock survives a fork. Closing the object, or collecting it, removes the file.
#[gen_stub_pyclass]
#[pyclass(module = "exo_rs")]
struct Pidfile(Option<pidfile::Pidfile>, PathBuf);

#[gen_stub_pymethods]
#[pymethods]
impl Pidfile {
    #[new]
    fn new(py: Python<'_>, path: PathBuf, mode: u32) -> PyResult<Self> {
        let locked = py.detach(|| pidfile::Pidfile::lock(&path, mode));
        Ok(Self(Some(locked.map_err(raise)?), path))
    }

    /// Replaces the file's contents with the id of the calling process.
    fn write(&mut self) -> PyResult<()> {
        self.open()?.write().map_err(raise)
    }

    /// The file's descriptor, which remains this object's to close.
    fn as_raw_fd(&mut self) -> PyResult<RawFd> {
        Ok(self.open()?.as_raw_fd())
    }

    /// Removes the file and releases the lock. Calling it again does nothing.
    fn close(&mut self) {
        self.0 = None;
    }

    fn __repr__(&self) -> String {
        let status = if self.0.is_some() { "locked" } else { "closed" };
        format!("<exo_rs.Pidfile {:?}: {status}>", self.1)
    }
}

impl Pidfile {
    fn open(&mut self) -> PyResult<&mut pidfile::Pidfile> {
        self.0.as_mut().ok_or_else(|| raise("the pid file is closed"))
    }
}

fn raise(reason: impl ToString) -> PyErr {
    PidfileError::new_err(reason.to_string())
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let py = module.py();
    let error = py.get_type::<PidfileError>();
    // Under the stable ABI of Python 3.11, an exception class cannot have methods in Rust.
    let repr = py.eval(cr#"lambda self: f'PidfileError("{self}")'"#, None, None)?;
    error.setattr("__repr__", repr)?;
    module.add("PidfileError", error)?;
    module.add_class::<Pidfile>()
}
