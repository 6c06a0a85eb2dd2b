//! The operations that layers are made of, and the only place that knows how each is computed.
//!
//! - [`spec`] has a trait for each operation, and the plain data that describes one.
//! - [`mlx`] implements all of them with MLX's own operations, on any device.
//! - [`cpu`] implements them with our kernels.
//! - [`Ops`] makes them as a model loads. Its defaults are the MLX ones, which the CPU overrides
//!   one by one. So a new operation needs only a trait, an MLX implementation and a method there.

mod backend;
mod cpu;
mod factory;
mod mlx;
mod spec;

pub use backend::Backend;
pub(crate) use factory::Ops;
pub(crate) use mlx::MAX_BLOCK_SCORES;
pub use mlx::MetalKernel;
pub(crate) use spec::*;
