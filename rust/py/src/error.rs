//! The one mapping from our errors to Python's exceptions.

use std::any::Any;
use std::fmt::Display;

use exo_node::NodeError;
use exo_types::generation::{ErrorKind, GenerationError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple, PyType};

use crate::package::PACKAGE;

const BASE_DOC: &str = "The base of this module's errors. `kind` names the class in snake case, \
    `message` is the text, and `param` is the request field at fault, if there is one.";

/// What went wrong, which picks the exception's class.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    InvalidRequest,
    ContextLengthExceeded,
    NotFound,
    ModelNotFound,
    Placement,
    Overloaded,
    Unavailable,
    Cancelled,
    Start,
    Storage,
    Internal,
}

struct Class {
    kind: Kind,
    name: &'static str,
    /// The value of the exception's `kind`.
    label: &'static str,
    /// Built-in exceptions, or ours from further up the table.
    bases: &'static [&'static str],
    doc: &'static str,
}

const CLASSES: &[Class] = &[
    Class {
        kind: Kind::InvalidRequest,
        name: "InvalidRequestError",
        label: "invalid_request",
        bases: &["ExoError", "ValueError"],
        doc: "An argument, request or file is malformed or out of range.",
    },
    Class {
        kind: Kind::ContextLengthExceeded,
        name: "ContextLengthExceededError",
        label: "context_length_exceeded",
        bases: &["InvalidRequestError"],
        doc: "The prompt is longer than the model's context.",
    },
    Class {
        kind: Kind::NotFound,
        name: "NotFoundError",
        label: "not_found",
        bases: &["ExoError", "LookupError"],
        doc: "No such instance, node, link or request exists.",
    },
    Class {
        kind: Kind::ModelNotFound,
        name: "ModelNotFoundError",
        label: "model_not_found",
        bases: &["NotFoundError"],
        doc: "The model is unknown, or is not downloaded.",
    },
    Class {
        kind: Kind::Placement,
        name: "PlacementError",
        label: "placement",
        bases: &["ExoError", "ValueError"],
        doc: "The model cannot be placed on these nodes. The message shows the sums.",
    },
    Class {
        kind: Kind::Overloaded,
        name: "OverloadedError",
        label: "overloaded",
        bases: &["ExoError"],
        doc: "A queue is full. The same request may succeed later.",
    },
    Class {
        kind: Kind::Unavailable,
        name: "UnavailableError",
        label: "unavailable",
        bases: &["ExoError", "RuntimeError"],
        doc: "The work cannot be done now: no room, no MLX, no answer, or a broken checkpoint.",
    },
    Class {
        kind: Kind::Cancelled,
        name: "RequestCancelledError",
        label: "cancelled",
        bases: &["ExoError"],
        doc: "The request was cancelled before it finished.",
    },
    Class {
        kind: Kind::Start,
        name: "StartError",
        label: "start",
        bases: &["ExoError", "RuntimeError"],
        doc: "A node cannot start, as when its port or its home folder is in use.",
    },
    Class {
        kind: Kind::Storage,
        name: "StorageError",
        label: "storage",
        bases: &["ExoError"],
        doc: "A change could not be written to disk, so it was not made.",
    },
    Class {
        kind: Kind::Internal,
        name: "InternalError",
        label: "internal",
        bases: &["ExoError", "RuntimeError"],
        doc: "A fault in exo itself.",
    },
];

/// In the order of `CLASSES`.
static TYPES: PyOnceLock<Vec<Py<PyAny>>> = PyOnceLock::new();

/// An error on its way to Python. Making one needs no GIL; `?` turns it into a `PyErr` only
/// where the GIL is held, so futures and blocking work return this type or a lazy `PyErr`.
#[derive(Debug)]
pub struct Error {
    kind: Kind,
    message: String,
    param: Option<String>,
}

impl Kind {
    /// An error of this kind, for code that runs without the GIL.
    pub fn error(self, message: impl Display) -> Error {
        Error { kind: self, message: message.to_string(), param: None }
    }

    /// An exception of this kind. This takes the GIL.
    pub fn raise(self, message: impl Display) -> PyErr {
        self.error(message).into()
    }
}

impl Error {
    pub fn from_panic(payload: &(dyn Any + Send)) -> Self {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or_else(|| payload.downcast_ref::<&str>().copied());
        Kind::Internal.error(format!("internal error: {}", text.unwrap_or("a thread panicked")))
    }

    fn instantiate<'py>(self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let index = CLASSES.iter().position(|class| class.kind == self.kind);
        let types = TYPES.get(py).expect("the module is initialised before its code runs");
        let class = types[index.expect("every kind has a class")].bind(py);
        let exception = class.call1((&self.message,))?;
        exception.setattr("message", self.message)?;
        exception.setattr("param", self.param)?;
        Ok(exception)
    }
}

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        Python::attach(|py| error.instantiate(py).map_or_else(|cause| cause, PyErr::from_value))
    }
}

impl From<GenerationError> for Error {
    fn from(GenerationError { kind, message, param }: GenerationError) -> Self {
        let kind = match kind {
            ErrorKind::InvalidRequest => Kind::InvalidRequest,
            ErrorKind::ContextLengthExceeded => Kind::ContextLengthExceeded,
            ErrorKind::ModelNotFound => Kind::ModelNotFound,
            ErrorKind::Overloaded => Kind::Overloaded,
            ErrorKind::Unavailable => Kind::Unavailable,
            ErrorKind::Cancelled => Kind::Cancelled,
            ErrorKind::Internal => Kind::Internal,
        };
        Self { kind, message, param }
    }
}

impl From<NodeError> for Error {
    fn from(error: NodeError) -> Self {
        let kind = match error {
            NodeError::Generation(error) => return error.into(),
            NodeError::InvalidParam { .. } => return GenerationError::from(error).into(),
            NodeError::Config(_) | NodeError::Invalid(_) => Kind::InvalidRequest,
            NodeError::Startup(_) => Kind::Start,
            NodeError::Placement(_) => Kind::Placement,
            NodeError::NotFound(_) => Kind::NotFound,
            NodeError::Unavailable(_) | NodeError::Stopped => Kind::Unavailable,
            NodeError::Storage(_) => Kind::Storage,
        };
        kind.error(error)
    }
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let py = module.py();
    let builtins = py.import("builtins")?;
    let define = |name: &str, label: &str, bases: &[&str], doc: &str| -> PyResult<Py<PyAny>> {
        let bases = bases.iter().map(|&base| module.getattr(base).or(builtins.getattr(base)));
        let bases = PyTuple::new(py, bases.collect::<PyResult<Vec<_>>>()?)?;
        let members = PyDict::new(py);
        members.set_item("__module__", PACKAGE)?;
        members.set_item("__doc__", doc)?;
        members.set_item("kind", label)?;
        members.set_item("message", "")?;
        members.set_item("param", py.None())?;
        let class = py.get_type::<PyType>().call1((name, bases, members))?;
        module.add(name, &class)?;
        Ok(class.unbind())
    };
    define("ExoError", "internal", &["Exception"], BASE_DOC)?;
    let types = CLASSES.iter().map(|class| define(class.name, class.label, class.bases, class.doc));
    TYPES.get_or_try_init(py, || types.collect::<PyResult<_>>())?;
    Ok(())
}

/// The exceptions' part of the type stub. They have two bases, which PyO3 cannot describe.
pub(crate) fn stub() -> String {
    let members = "    kind: str\n    message: str\n    param: str | None\n";
    let mut text = format!("class ExoError(Exception):\n    \"\"\"{BASE_DOC}\"\"\"\n{members}\n");
    let mut names = String::from("    \"ExoError\",\n");
    for Class { name, bases, doc, .. } in CLASSES {
        text += &format!("class {name}({}):\n    \"\"\"{doc}\"\"\"\n\n", bases.join(", "));
        names += &format!("    \"{name}\",\n");
    }
    format!("{text}__all__ += [\n{names}]\n")
}
