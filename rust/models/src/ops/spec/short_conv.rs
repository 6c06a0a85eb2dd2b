//! A causal convolution of each channel with its own few weights.

use std::ops::Range;

use mlx_rs::Array;

use crate::cache::Step;
use crate::error::Result;

pub(crate) struct ShortConvSpec {
    /// `[kernel, channels]` of `f32`. The last row is for the current token.
    pub(crate) weight: Array,
    /// `[channels]`.
    pub(crate) bias: Option<Array>,
    /// This rank's, among the equal groups of channels of all ranks.
    pub(crate) groups: Range<usize>,
}

pub(crate) trait ShortConvOp {
    /// Continues each sequence, whose inputs before its first token are zero.
    fn forward(&self, input: &Array, step: &mut Step) -> Result<Array>;
}
