use std::io;
use std::path::{Path, PathBuf};

/// Ends the message for a model's file that may be damaged.
pub const REPAIR_HINT: &str = "if the model was downloaded, `exo pull MODEL` on the machine that \
                               holds it repairs damaged files";

#[derive(Debug, thiserror::Error)]
pub enum CheckpointError {
    #[error("cannot read {}: {source}", path.display())]
    Io { path: PathBuf, source: io::Error },
    #[error("{} is broken: {reason}; {hint}", path.display(), hint = REPAIR_HINT)]
    Broken { path: PathBuf, reason: String },
    #[error("cannot use {}: {reason}", dir.display())]
    Unsupported { dir: PathBuf, reason: String },
    #[error("{} is missing{}", path.display(), after_semicolon(clue))]
    Missing { path: PathBuf, clue: Option<String> },
    #[error("the checkpoint in {} has no tensor {name}; {hint}", dir.display(), hint = REPAIR_HINT)]
    MissingTensor { dir: PathBuf, name: String },
    #[error("tensor {name} needs {}, which is missing", path.display())]
    MissingShard { path: PathBuf, name: String },
}

fn after_semicolon(clue: &Option<String>) -> String {
    clue.as_ref().map(|clue| format!("; {clue}")).unwrap_or_default()
}

impl CheckpointError {
    pub(crate) fn io(path: &Path) -> impl Fn(io::Error) -> Self {
        move |source| Self::Io { path: path.to_owned(), source }
    }

    pub fn unsupported(dir: &Path) -> impl Fn(String) -> Self {
        move |reason| Self::Unsupported { dir: dir.to_owned(), reason }
    }

    pub(crate) fn broken(path: &Path) -> impl Fn(String) -> Self {
        move |reason| Self::Broken { path: path.to_owned(), reason }
    }
}
