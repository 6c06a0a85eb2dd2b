//! Turns requests into tokens, on one rank or several. Knows nothing of HTTP or of the cluster.
//!
//! Rank 0 leads: its [`scheduler`] decides each step as a [`plan::Plan`], without tensors, and
//! every rank's [`stage`] carries the plan out. One thread of each process owns MLX.
//!
//! There are two ways in: [`run_runner`], the whole life of a node's child process, and
//! [`LocalEngine`], a model inside the caller's own process.

mod drafter;
mod embedder;
mod error;
mod follower;
mod intake;
mod leader;
mod linked;
mod loading;
mod local;
mod memory;
mod plan;
mod replier;
mod ring;
mod runner;
mod sampling;
mod scheduler;
mod sight;
mod stage;
mod trace;

pub use error::Error;
pub use exo_models::{Location, ModelInfo};
pub use local::{Generation, LocalEngine};
pub use runner::run_runner;
pub use sampling::{DeviceDraw, Sampler};

type Result<T, E = Error> = std::result::Result<T, E>;
