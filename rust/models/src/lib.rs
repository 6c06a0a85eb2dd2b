//! Language models on MLX arrays. Nothing here schedules, touches the network or reads a config
//! key, and everything stays on one thread.
//!
//! Each module imports only from those above it in this table.
//!
//! | Module | Holds |
//! |---|---|
//! | `mlx` | MLX's C calls, the device, collectives |
//! | `cache` | A sequence's states, a step's batch, records for other instances and the disk |
//! | `load` | Tensors by name and shape, in any quantisation |
//! | `ops` | Each operation, on MLX and on our CPU kernels. The back end is chosen here, at load |
//! | `layers` | Projections, and how ranks split them |
//! | `architectures`, `vision` | Layers wired into language models and vision towers |
//! | `model`, `weight_files` | One rank's part of a model, and the files that it comes from |
//! | `diffusion` | The components of image models |
//! | `mtp_head` | The multi-token prediction head that drafts for a model |
//!
//! Activations are `[rows, width]`. The rows of all sequences in a step lie one after another,
//! with no padding; only the operations that keep a cache know where a sequence ends.

mod architectures;
mod cache;
pub mod diffusion;
mod error;
mod info;
mod layers;
mod load;
mod mlx;
mod model;
mod mtp_head;
mod ops;
#[cfg(test)]
mod tests;
mod vision;
mod weight_files;

pub use architectures::Prediction;
pub use cache::{
    Cache, CacheCosts, CachePart, CacheSpan, MAX_PREFILL_CHUNK, MAX_UNSETTLED_TOKENS,
    RECORDS_VERSION, Step, records_are_finite,
};
pub use error::{Error, Result};
pub use exo_checkpoint::{EmbeddingSettings, Pooling};
pub use info::ModelInfo;
pub use mlx::{Device, DeviceFacts, Group, Partition, ffi, kernel_clock};
pub use mlx_sys::Location;
pub use model::{Model, Shard};
pub use mtp_head::{MtpHead, StoredMtpHead};
pub use ops::{Backend, MetalKernel};
pub use vision::{Encoding, EncodingCosts, Tower};
pub use weight_files::{files_of_adapter, files_of_rank};
