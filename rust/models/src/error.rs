use exo_checkpoint::CheckpointError;
use exo_types::switch::InvalidSwitch;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Library(#[from] mlx_sys::LoadError),
    #[error("EXO_CPU_KERNELS must be on, off or an instruction set: {0}")]
    Setting(String),
    #[error(transparent)]
    Switch(#[from] InvalidSwitch),
    #[error("EXO_DEVICE must be auto or cpu, not {0:?}")]
    Device(String),
    #[error(transparent)]
    Checkpoint(#[from] CheckpointError),
    #[error("config.json: {0}")]
    Config(String),
    #[error("tensor {name} {fault}")]
    Tensor { name: String, fault: String },
    #[error("the model cannot be split this way: {0}")]
    Split(String),
    #[error("a cache from elsewhere does not fit this model: {0}")]
    Transfer(String),
    #[error("{0}")]
    DraftHead(String),
    #[error("the VAE {0}")]
    Vae(String),
    #[error("MLX failed: {0}")]
    Mlx(String),
}

impl Error {
    /// Whether trying again would fail in the same way.
    pub fn is_permanent(&self) -> bool {
        !matches!(self, Self::Mlx(_))
    }
}

impl From<mlx_rs::error::Exception> for Error {
    fn from(exception: mlx_rs::error::Exception) -> Self {
        Self::Mlx(exception.what().to_owned())
    }
}
