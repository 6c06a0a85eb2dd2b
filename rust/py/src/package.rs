//! How the extension appears from Python.

use pyo3::prelude::*;
use pyo3::types::PyCFunction;

/// The module that Python programs import.
pub(crate) const PACKAGE: &str = "exo_rs";

/// Adds a function to `exo_rs._native` without exporting it from `exo_rs`.
pub(crate) fn add_private(
    module: &Bound<'_, PyModule>,
    function: Bound<'_, PyCFunction>,
) -> PyResult<()> {
    module.setattr(function.getattr("__name__")?.extract::<String>()?, function)
}
