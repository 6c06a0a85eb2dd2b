//! A VAE's operations, on maps of `[pixels, channels]` whose pixels go row by row.

use std::ops::Range;

use exo_kernels::ConvKind;
use mlx_rs::Array;

use super::dense::UnaryOp;
use crate::error::Result;

pub(crate) struct ConvSpec {
    pub(crate) kind: ConvKind,
    /// `[outputs, y, x, inputs]`. Unless it is float32, operands may be rounded to 13 bits.
    pub(crate) kernel: Array,
    pub(crate) bias: Array,
}

/// Some rows of a map that is kept in bands. They are not joined, since our kernels need no copy.
pub(crate) struct MapRows {
    pub(crate) bands: Vec<Array>,
    /// Counted from the first band's first. Every band has some of them.
    pub(crate) rows: Range<usize>,
    /// In pixels.
    pub(crate) width: usize,
    /// How many rows of zeros come above and below, after any norm.
    pub(crate) padding: [usize; 2],
}

impl MapRows {
    /// All of one band.
    pub(crate) fn of(band: Array, width: usize) -> Self {
        Self { rows: 0..band.dim(0) as usize / width, bands: vec![band], width, padding: [0, 0] }
    }
}

/// `input * scale + shift`, with a float32 of each for each channel.
pub(crate) struct InputNorm {
    /// If set, each pixel is first divided by the root mean square of its channels.
    pub(crate) rms_eps: Option<f32>,
    pub(crate) scale: Array,
    pub(crate) shift: Array,
    /// Whether SiLU follows.
    pub(crate) silu: bool,
}

pub(crate) trait ConvOp {
    /// `conv(norm(input)) + bias + residual`. With its padding, `input` has the kind's halo.
    fn forward(
        &self,
        input: &MapRows,
        norm: Option<&InputNorm>,
        residual: Option<&MapRows>,
    ) -> Result<Array>;
}

/// With one head, which is too wide for a fused kernel, and no mask.
pub(crate) trait OneHeadAttentionOp {
    /// Gives what attends any queries to all of these, and holds few of their scores at a time.
    fn over(&self, keys: &Array, values: &Array) -> Result<Box<dyn UnaryOp>>;
}
