//! The one error that the node's callers see.

use exo_cluster::Refusal;
use exo_hub::HubError;
use exo_types::InvalidModelId;
use exo_types::generation::{ErrorKind, GenerationError};

pub type Result<T, E = NodeError> = std::result::Result<T, E>;

/// Each variant holds a sentence for the user that names the cause.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, serde::Serialize, serde::Deserialize)]
pub enum NodeError {
    /// A flag or environment variable has a value that cannot be used.
    #[error("{0}")]
    Config(String),
    /// The node could not start, for example because its port or home folder is in use.
    #[error("{0}")]
    Startup(String),
    /// The request is malformed.
    #[error("{0}")]
    Invalid(String),
    /// As `Invalid`, where one argument is at fault.
    #[error("{message}")]
    InvalidParam { param: String, message: String },
    /// The model cannot be placed as asked.
    #[error("{0}")]
    Placement(String),
    #[error("{0}")]
    NotFound(String),
    /// The cluster or the Hub could not do it now; the same request may succeed later.
    #[error("{0}")]
    Unavailable(String),
    /// A change could not be written to disk, so it was not made.
    #[error("{0}")]
    Storage(String),
    #[error("the node has shut down")]
    Stopped,
    /// A generation request was refused before it reached a model.
    #[error(transparent)]
    Generation(#[from] GenerationError),
}

impl NodeError {
    /// The same kind of error, after `context`.
    pub(crate) fn prefixed(mut self, context: &str) -> Self {
        if let Self::Invalid(message)
        | Self::NotFound(message)
        | Self::Unavailable(message)
        | Self::Storage(message) = &mut self
        {
            *message = format!("{context}: {message}");
        }
        self
    }
}

impl From<NodeError> for GenerationError {
    fn from(error: NodeError) -> Self {
        let kind = match error {
            NodeError::Generation(error) => return error,
            NodeError::InvalidParam { param, message } => return Self::invalid(&param, message),
            NodeError::Config(_) | NodeError::Invalid(_) => ErrorKind::InvalidRequest,
            NodeError::NotFound(_) => ErrorKind::ModelNotFound,
            NodeError::Placement(_) | NodeError::Unavailable(_) | NodeError::Stopped => {
                ErrorKind::Unavailable
            }
            NodeError::Startup(_) | NodeError::Storage(_) => ErrorKind::Internal,
        };
        Self::new(kind, error.to_string())
    }
}

impl From<HubError> for NodeError {
    fn from(error: HubError) -> Self {
        use exo_hub::ErrorKind::*;
        let variant = match error.kind() {
            Invalid | Denied => Self::Invalid,
            NotFound => Self::NotFound,
            Unavailable | Cancelled => Self::Unavailable,
            Disk => Self::Storage,
        };
        variant(error.to_string())
    }
}

impl From<exo_net::Error> for NodeError {
    fn from(error: exo_net::Error) -> Self {
        use exo_net::Error::*;
        match error {
            Invalid(_) | TooLarge { .. } => Self::Invalid(error.to_string()),
            Storage(_) => Self::Storage(error.to_string()),
            Closed => Self::Stopped,
            _ => Self::Unavailable(error.to_string()),
        }
    }
}

impl From<InvalidModelId> for NodeError {
    fn from(error: InvalidModelId) -> Self {
        Self::Invalid(error.to_string())
    }
}

impl From<Refusal> for NodeError {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Impossible(reason) => Self::Placement(reason),
            other => Self::Unavailable(other.to_string()),
        }
    }
}
