//! Gated delta and Mamba-2: one recurrence under the two rules of [`exo_kernels::Rule`].

use std::ops::Range;

use exo_kernels::{RecurrentInputs, RecurrentParams, RecurrentShape};
use mlx_rs::Array;

use crate::cache::{CacheCosts, Step};
use crate::error::{Error, Result};

pub(crate) struct RecurrentSpec {
    pub(crate) params: RecurrentParams,
    /// This rank's, among the groups of all ranks.
    pub(crate) groups: Range<usize>,
}

pub(crate) trait RecurrentOp {
    /// Convolution, scan and gated norm. Gives `[rows, heads * value_head_dim]`.
    fn forward(&self, inputs: RecurrentInputs<&Array>, step: &mut Step) -> Result<Array>;
}

/// Of `conv_state`, the convolution's latest inputs, and of `ssm_state`, the heads' matrices.
pub(crate) fn recurrent_state_shapes(shape: &RecurrentShape) -> [[usize; 2]; 2] {
    [[shape.conv_kernel - 1, shape.channels()], [shape.width(), shape.key_head_dim]]
}

pub(crate) fn recurrent_costs(state_bytes: usize) -> CacheCosts {
    CacheCosts { fixed_bytes: state_bytes as u64, rewind: Some(0), ..Default::default() }
}

/// Truncates a recurrent state. The start is the only earlier point that it can return to.
pub(crate) fn reset_recurrent_state(state: &mut impl Default, tokens: usize) -> Result<()> {
    if tokens > 0 {
        return Err(Error::Mlx(format!("a recurrent state cannot go back to token {tokens}")));
    }
    *state = Default::default();
    Ok(())
}
