//! The weights of a convolution that takes each channel on its own.

use mlx_rs::{Array, Dtype};

use super::weights::Weights;
use crate::error::Result;
use crate::load::Slice;
use crate::mlx::ffi;

/// `[kernel, channels of slice]` of `f32`, the oldest token's row first. `weights` is the
/// convolution's prefix.
pub(super) fn read_taps(
    weights: &Weights,
    channels: usize,
    kernel: usize,
    slice: &Slice,
) -> Result<Array> {
    // The publisher's layout and MLX's differ only in where they have the axis of size one.
    let stored_shape = match weights.info("weight")?.shape.last() {
        Some(1) => [channels, kernel, 1],
        _ => [channels, 1, kernel],
    };
    let by_channel = weights.floats("weight", &stored_shape, Some(slice))?;
    let by_tap = by_channel.reshape(&[-1, ffi::dim(kernel)])?.transpose()?;
    let taps = by_tap.as_dtype(Dtype::Float32)?.contiguous()?;
    ffi::evaluate([&taps])?;
    Ok(taps)
}
