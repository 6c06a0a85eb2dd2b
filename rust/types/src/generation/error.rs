//! Why a request was refused, or a reply failed.

use std::fmt;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct GenerationError {
    pub kind: ErrorKind,
    pub message: String,
    /// The request field at fault, where there is one.
    pub param: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ErrorKind {
    InvalidRequest,
    ContextLengthExceeded,
    ModelNotFound,
    /// A queue is full; the same request may succeed later.
    Overloaded,
    /// The model cannot run now: no room, no back end, or a broken checkpoint.
    Unavailable,
    Cancelled,
    Internal,
}

impl GenerationError {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), param: None }
    }

    pub fn invalid(param: &str, message: impl Into<String>) -> Self {
        Self { param: Some(param.to_owned()), ..Self::new(ErrorKind::InvalidRequest, message) }
    }
}

/// Refuses a field that is set and out of range.
pub(crate) fn within<T: PartialOrd + fmt::Display>(
    field: &str,
    value: Option<T>,
    range: RangeInclusive<T>,
) -> Result<(), GenerationError> {
    match value {
        Some(value) if !range.contains(&value) => {
            let (low, high) = range.into_inner();
            let message = format!("{field} must be between {low} and {high}, not {value}");
            Err(GenerationError::invalid(field, message))
        }
        _ => Ok(()),
    }
}
