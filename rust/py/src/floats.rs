//! Arrays of float32, which cross as a `memoryview` so that `exo_rs` needs no NumPy.

use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyMemoryView};
use pyo3_stub_gen::{PyStubType, TypeInfo};

/// Row-major.
pub(crate) struct Floats {
    pub(crate) values: Vec<f32>,
    pub(crate) shape: Vec<usize>,
}

impl<'py> IntoPyObject<'py> for Floats {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        let bytes = PyByteArray::new(py, bytemuck::cast_slice(&self.values));
        PyMemoryView::from(bytes.as_any())?.call_method1("cast", ("f", self.shape))
    }
}

impl PyStubType for Floats {
    fn type_output() -> TypeInfo {
        TypeInfo::unqualified("memoryview")
    }
}
