//! A batch as MLX's own operations need it: each sequence's tokens, the replayed ones first,
//! padded to the longest.

use mlx_rs::{Array, ops};

use super::arrays::{StateArrays, Tokens, split_unsettled};
use crate::error::Result;
use crate::mlx::ffi;
use crate::ops::spec::{RecurrentInputs, RecurrentShape};

pub(super) struct Padding<'a> {
    sequences: &'a [Tokens],
    pub(super) longest: usize,
    /// Nothing is padded, replayed or left unsettled, so the rows are in place already.
    is_needless: bool,
}

fn take_rows(array: &Array, rows: impl IntoIterator<Item = usize>) -> Result<Array> {
    let rows: Vec<_> = rows.into_iter().map(ffi::dim).collect();
    Ok(array.take_axis(Array::from_slice(&rows, &[ffi::dim(rows.len())]), 0)?)
}

impl<'a> Padding<'a> {
    pub(super) fn new(sequences: &'a [Tokens]) -> Self {
        let longest = sequences.iter().map(Tokens::count).max().unwrap_or(0);
        let is_needless = sequences.iter().all(|tokens| *tokens == Tokens::settled(longest));
        Self { sequences, longest, is_needless }
    }

    /// `channels`, `dt` and `beta` with `longest` rows a sequence, and the next
    /// [`StateArrays::unsettled`].
    pub(super) fn pad(
        &self,
        shape: &RecurrentShape,
        inputs: RecurrentInputs<&Array>,
        state: &StateArrays,
    ) -> Result<([Array; 3], Option<Array>)> {
        let new = [inputs.channels, inputs.dt, inputs.beta];
        if self.is_needless {
            return Ok((new.map(Array::clone), None));
        }
        let mut known = ops::concatenate(&new, 1)?;
        if let Some(held) = &state.unsettled {
            known = ops::concatenate(&[held, &known], 0)?;
        }
        let (mut first_held, mut first_row) = (0, state.num_unsettled.iter().sum::<usize>());
        let (mut padded, mut kept) = (Vec::new(), Vec::new());
        for (tokens, num_held) in self.sequences.iter().zip(&state.num_unsettled) {
            let rows = first_row..first_row + tokens.rows;
            let own = (first_held..first_held + tokens.replayed).chain(rows.clone());
            kept.extend(own.clone().skip(tokens.settling));
            // With its own last row, so that another sequence's NaN cannot reach it.
            padded.extend(own.chain(std::iter::repeat(rows.end - 1)).take(self.longest));
            first_held += num_held;
            first_row = rows.end;
        }
        let kept = (!kept.is_empty()).then(|| take_rows(&known, kept)).transpose()?;
        Ok((split_unsettled(shape, &take_rows(&known, padded)?)?, kept))
    }

    /// The step's own rows, of an array with `longest` rows a sequence.
    pub(super) fn unpad(&self, padded: Array) -> Result<Array> {
        if self.sequences.iter().all(|tokens| tokens.rows == self.longest) {
            return Ok(padded);
        }
        let own = |(index, tokens): (usize, &Tokens)| {
            index * self.longest + tokens.replayed..index * self.longest + tokens.count()
        };
        take_rows(&padded, self.sequences.iter().enumerate().flat_map(own))
    }

    /// `[sequences, 1, 1, longest, 1]`: one for each token that settles. Unset if all do.
    pub(super) fn settling_mask(&self) -> Option<Array> {
        if self.is_needless {
            return None;
        }
        let own = |tokens: &'a Tokens| (0..self.longest).map(|at| f32::from(at < tokens.settling));
        let ones: Vec<_> = self.sequences.iter().flat_map(own).collect();
        Some(Array::from_slice(&ones, &ffi::dims([self.sequences.len(), 1, 1, self.longest, 1])))
    }

    /// The next [`StateArrays::conv_state`], from the last one with the padded channels after it.
    pub(super) fn conv_state(&self, shape: &RecurrentShape, conv_input: &Array) -> Result<Array> {
        let (channels, window) = (shape.channels(), shape.conv_kernel - 1);
        let length = window + self.longest;
        if self.is_needless {
            // Left as a view, the state would keep this step's activations alive.
            let latest = ffi::narrow(conv_input, 1, self.longest * channels..length * channels)?;
            return Ok(latest.contiguous()?);
        }
        let own = |(index, tokens): (usize, &Tokens)| {
            let first = index * length + tokens.settling;
            first..first + window
        };
        let by_token = conv_input.reshape(&[-1, ffi::dim(channels)])?;
        let latest = take_rows(&by_token, self.sequences.iter().enumerate().flat_map(own))?;
        Ok(latest.reshape(&ffi::dims([self.sequences.len(), window * channels]))?)
    }
}
