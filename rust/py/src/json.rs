//! Structured data as Python's own dicts and lists.
//!
//! This is not pythonize, because arguments need a bound on their depth (a list may hold itself)
//! and refusals of our own classes.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use pyo3_stub_gen::{PyStubType, TypeInfo};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Number, Value};

use crate::error::Kind;

/// serde_json's own limit for text. It also ends the walk through a list that holds itself.
const MAX_DEPTH: usize = 128;

/// An argument or result that crosses as what `json.loads` would give for `T`'s JSON.
pub struct Json<T>(pub T);

impl<'py, T: Serialize> IntoPyObject<'py> for Json<T> {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        let value = serde_json::to_value(self.0).map_err(|cause| Kind::Internal.raise(cause))?;
        to_python(py, &value)
    }
}

impl<T: DeserializeOwned> FromPyObject<'_, '_> for Json<T> {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let value = from_python(&object, 0)?;
        serde_json::from_value(value).map(Json).map_err(|cause| Kind::InvalidRequest.raise(cause))
    }
}

impl<T> PyStubType for Json<T> {
    fn type_output() -> TypeInfo {
        TypeInfo::any()
    }
}

/// Reads the argument called `what`, whose keys may be camelCase or snake_case.
pub(crate) fn parse<T: DeserializeOwned>(what: &str, value: Value) -> PyResult<T> {
    exo_types::json::from_value(&value)
        .map_err(|cause| Kind::InvalidRequest.raise(format!("{what}: {cause}")))
}

fn to_python<'py>(py: Python<'py>, value: &Value) -> PyResult<Bound<'py, PyAny>> {
    match value {
        Value::Null => Ok(py.None().into_bound(py)),
        Value::Bool(value) => value.into_bound_py_any(py),
        Value::Number(number) => match (number.as_i64(), number.as_u64()) {
            (Some(integer), _) => integer.into_bound_py_any(py),
            (_, Some(integer)) => integer.into_bound_py_any(py),
            _ => number.as_f64().into_bound_py_any(py),
        },
        Value::String(text) => text.into_bound_py_any(py),
        Value::Array(items) => {
            let items = items.iter().map(|item| to_python(py, item));
            items.collect::<PyResult<Vec<_>>>()?.into_bound_py_any(py)
        }
        Value::Object(members) => {
            let dict = PyDict::new(py);
            for (key, member) in members {
                dict.set_item(key, to_python(py, member)?)?;
            }
            Ok(dict.into_any())
        }
    }
}

fn from_python(object: &Bound<'_, PyAny>, depth: usize) -> PyResult<Value> {
    let refuse = |message: String| Kind::InvalidRequest.raise(message);
    if depth > MAX_DEPTH {
        Err(refuse(format!("the value is nested more than {MAX_DEPTH} deep")))
    } else if object.is_none() {
        Ok(Value::Null)
    } else if let Ok(text) = object.cast::<PyString>() {
        Ok(Value::String(to_text(text)?))
    } else if let Ok(flag) = object.cast::<PyBool>() {
        Ok(Value::Bool(flag.is_true()))
    } else if object.is_instance_of::<PyInt>() || object.is_instance_of::<PyFloat>() {
        let integer = object.extract::<i64>().map(Number::from);
        let integer = integer.or_else(|_| object.extract::<u64>().map(Number::from)).ok();
        let number = integer.or_else(|| Number::from_f64(object.extract().ok()?));
        number.map(Value::Number).ok_or_else(|| refuse("numbers must be finite".into()))
    } else if let Ok(dict) = object.cast::<PyDict>() {
        let members = dict
            .iter()
            .map(|(key, member)| Ok((to_text(&key.str()?)?, from_python(&member, depth + 1)?)));
        members.collect::<PyResult<Map<_, _>>>().map(Value::Object)
    } else if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
        object.try_iter()?.map(|item| from_python(&item?, depth + 1)).collect()
    } else {
        Err(refuse(format!("a value of type {} has no JSON form", object.get_type().name()?)))
    }
}

fn to_text(text: &Bound<'_, PyString>) -> PyResult<String> {
    let refuse = |_| Kind::InvalidRequest.raise("a string holds half of a surrogate pair");
    text.to_str().map(str::to_owned).map_err(refuse)
}
