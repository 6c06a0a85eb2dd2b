//! The step's vectors: the rows that the blocks and the output layer are modulated by.

use std::ops::Range;

use exo_checkpoint::diffusion::{Architecture, TransformerConfig};
use mlx_rs::{Array, ops};

use crate::error::Result;
use crate::mlx::ffi;

/// The embedded time, guidance and pooled text. All but Z-Image's have been through SiLU.
pub(super) const TIME: Range<usize> = 0..1;
/// The same for a sigma of 0, under `zero_cond_t`.
pub(super) const CLEAN_TIME: Range<usize> = 1..2;

// FLUX.2 projects the time once for all blocks of a kind.
pub(super) const SHARED_IMAGE: Range<usize> = 1..7;
pub(super) const SHARED_TEXT: Range<usize> = 7..13;
pub(super) const SHARED_SINGLE: Range<usize> = 13..16;

const MAX_Z_IMAGE_WIDTH: usize = 256;

pub(super) fn shape(config: &TransformerConfig) -> [usize; 2] {
    match config.architecture {
        Architecture::ZImage => [TIME.end, config.hidden_size.min(MAX_Z_IMAGE_WIDTH)],
        Architecture::Flux2 => [SHARED_SINGLE.end, config.hidden_size],
        _ if config.zero_cond_t => [CLEAN_TIME.end, config.hidden_size],
        _ => [TIME.end, config.hidden_size],
    }
}

pub(super) fn silu(vector: &Array) -> Result<Array> {
    Ok(vector.multiply(ops::sigmoid(vector)?)?)
}

/// In the vector's own type, which a float32 constant would widen.
pub(super) fn one_plus(vector: &Array) -> Result<Array> {
    Ok(vector.add(Array::from_f32(1.0).as_dtype(vector.dtype())?)?)
}

/// Each run of `width` values, with one axis.
pub(super) fn split(vectors: &Array, width: usize) -> Result<Vec<Array>> {
    let flat = vectors.reshape(&[-1])?;
    (0..flat.size())
        .step_by(width)
        .map(|first| ffi::narrow(&flat, 0, first..first + width))
        .collect()
}
