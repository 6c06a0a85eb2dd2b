//! Language models on MLX arrays: shared layers, then one file for each architecture.
//!
//! A model is written once. Its layers use our kernels on a CPU and MLX's own operations on a
//! GPU. Nothing here schedules or touches the network, and everything stays on one thread.
//!
//! Activations are `[rows, width]`. The rows of all sequences in a step lie one after another,
//! with no padding; only the layers that keep a cache know where a sequence ends.

mod architectures;
mod backend;
mod cache;
mod config;
mod device;
mod error;
pub mod ffi;
mod group;
pub mod kernel_clock;
mod layers;
mod metal_kernels;
mod model;
mod portable;
mod seeing;
mod towers;
mod weights;

pub use backend::Backend;
pub use cache::{Cache, CacheCosts, Step};
pub use device::{Device, DeviceFacts};
pub use error::{Error, Result};
pub use exo_hub::checkpoint::{EmbeddingSettings, Pooling};
pub use group::{Group, Partition};
pub use metal_kernels::MetalKernel;
pub use mlx_sys::Location;
pub use model::{Model, ModelInfo, Shard};
pub use portable::CacheSpan;
pub use towers::{Encoding, Tower};
