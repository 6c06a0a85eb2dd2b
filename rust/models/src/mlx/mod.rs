//! MLX itself: the C calls that mlx-rs lacks, the device, collectives, and Metal kernels.

mod cpu_sum;
mod device;
pub mod ffi;
mod group;
pub mod kernel_clock;
mod memo;
pub(crate) mod shaders;

pub use device::{Device, DeviceFacts};
pub use group::{Group, Partition};
pub(crate) use memo::Memo;
