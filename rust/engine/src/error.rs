use std::fmt::Display;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure of the whole engine. A request's own failure is a `GenerationError`.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Model(#[from] exo_models::Error),
    #[error(transparent)]
    Text(#[from] exo_text::TextError),
    #[error("{0}")]
    Memory(String),
    #[error("{0}")]
    Draft(String),
    #[error("{0} takes no adapter")]
    Adapter(&'static str),
    #[error("an image that had passed its check {0}")]
    Image(String),
    #[error("{0}")]
    Ring(String),
    #[error("the engine has stopped")]
    Stopped,
}

impl Error {
    pub(crate) fn ring(cause: impl Display) -> Self {
        Self::Ring(format!("the link between ranks failed: {cause}"))
    }

    /// Whether starting again would fail in the same way.
    pub fn is_permanent(&self) -> bool {
        match self {
            Self::Model(error) => error.is_permanent(),
            Self::Text(error) => !error.is_transient,
            Self::Draft(_) | Self::Adapter(_) => true,
            Self::Memory(_) | Self::Image(_) | Self::Ring(_) | Self::Stopped => false,
        }
    }
}
