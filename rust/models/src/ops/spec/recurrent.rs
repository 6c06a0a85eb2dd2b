//! The delta rules and Mamba-2: one recurrence under the rules of [`exo_kernels::Rule`].
//!
//! A recurrence cannot be run backwards, and a state for each draft token would take megabytes.
//! So a sequence keeps one state, as of its last settled token, and the inputs of the tokens since.
//! Each step replays those before its own rows, and a truncation only forgets some of them.

use std::ops::Range;

use exo_kernels::{RecurrentInputs, RecurrentParams, RecurrentShape};
use mlx_rs::Array;

use crate::cache::{MAX_UNSETTLED_TOKENS, Step};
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

/// More unsettled tokens would take memory that the cache's costs do not count.
pub(crate) fn check_unsettled(step: &Step) -> Result<()> {
    match step.segments.iter().map(|segment| segment.unsettled()).max() {
        Some(count) if count > MAX_UNSETTLED_TOKENS => Err(Error::Mlx(format!(
            "a recurrent state can hold {MAX_UNSETTLED_TOKENS} unsettled tokens, not {count}"
        ))),
        _ => Ok(()),
    }
}

/// How many of a state's `unsettled` positions are among the first `tokens` of its sequence.
pub(crate) fn unsettled_at(unsettled: Range<usize>, tokens: usize) -> Result<usize> {
    let Range { start, end } = unsettled;
    if !(start..=end).contains(&tokens) {
        return Err(Error::Mlx(format!(
            "a recurrent state can have from {start} to {end} tokens, not {tokens}"
        )));
    }
    Ok(tokens - start)
}
