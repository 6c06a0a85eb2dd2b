use std::io;
use std::path::Path;

use exo_checkpoint::CheckpointError;

pub type Result<T, E = HubError> = std::result::Result<T, E>;

/// What went wrong, as a sentence for the user that names the cause.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct HubError {
    kind: ErrorKind,
    message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// A name, a setting or a model's files cannot be used as they are.
    Invalid,
    /// No such model or file, or none that can be had offline.
    NotFound,
    /// The repository is gated or private, or the token is wrong.
    Denied,
    /// The Hub or a peer failed, and may do better later.
    Unavailable,
    /// The disk is full or cannot be written.
    Disk,
    Cancelled,
}

impl HubError {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether the same call will fail again until the user changes something.
    pub fn is_permanent(&self) -> bool {
        self.kind != ErrorKind::Unavailable
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(crate) fn not_found(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::NotFound, message)
    }

    pub(crate) fn unavailable(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    /// For a request about a repository that has just been found. A 404 then tells of a fault of
    /// the server, and must not pass for an unknown model.
    pub(crate) fn of_found(self) -> Self {
        if self.kind == ErrorKind::NotFound { Self::invalid(self.message) } else { self }
    }

    pub(crate) fn disk(path: &Path) -> impl Fn(io::Error) -> Self {
        move |error| {
            let path = path.display();
            let message = match error.kind() {
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => format!(
                    "the disk is full: cannot write {path}; free some space or add a folder to \
                     EXO_MODELS_DIRS, and the download will resume"
                ),
                _ => format!("cannot write {path}: {error}"),
            };
            Self::new(ErrorKind::Disk, message)
        }
    }
}

impl From<CheckpointError> for HubError {
    fn from(error: CheckpointError) -> Self {
        Self::invalid(error.to_string())
    }
}
