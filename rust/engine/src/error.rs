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
    #[error("an image that had passed its check {0}")]
    Image(String),
    #[error("{0}")]
    Ring(String),
    #[error("the engine has stopped")]
    Stopped,
}

impl Error {
    /// Whether starting again would fail in the same way.
    pub fn is_permanent(&self) -> bool {
        match self {
            Self::Model(error) => error.is_permanent(),
            Self::Text(_) | Self::Draft(_) => true,
            Self::Memory(_) | Self::Image(_) | Self::Ring(_) | Self::Stopped => false,
        }
    }
}

impl From<mlx_rs::error::Exception> for Error {
    fn from(exception: mlx_rs::error::Exception) -> Self {
        Self::Model(exception.into())
    }
}
