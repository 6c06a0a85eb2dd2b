//! Serves a model's requests, on one rank or several. Knows nothing of HTTP or of the cluster.
//!
//! There are two ways in: [`run_runner`], the whole life of a node's child process, and
//! [`LocalEngine`], a model inside the caller's own process. In both, one thread owns MLX.
//!
//! Each module imports only from the rows below it.
//!
//! | Module | Job |
//! |---|---|
//! | `entry` | Loads the service that suits the model, and connects it to a node or a caller |
//! | `generate`, `embed`, `diffusion` | One service for each kind of work |
//! | `service` | The trait for a kind of work, and the loop that drives it |
//! | `disk` | Saves prefixes to disk, and restores them |
//! | `scheduler` | Decides each step of generation, without tensors |
//! | `executor` | Runs steps and samples tokens. No other module names `mlx_rs` |
//! | `ring`, `kv_transfer`, `trace` | Messages between ranks, caches between instances, and traces |
//! | `budget`, `background` | The node's orders about memory, and threads that yield to the step |
//! | `protocol`, `output`, `progress`, `error` | The data that the others pass around |

mod background;
mod budget;
mod diffusion;
mod disk;
mod embed;
mod entry;
mod error;
mod executor;
mod generate;
mod kv_transfer;
mod output;
mod progress;
mod protocol;
mod ring;
mod scheduler;
mod service;
mod trace;

pub use entry::{Generation, LocalEngine, Probing, run_runner};
pub use error::Error;
pub use executor::{SamplingPath, TrialRequest, TrialSample, sample_replies};
pub use exo_models::{Location, ModelInfo};
