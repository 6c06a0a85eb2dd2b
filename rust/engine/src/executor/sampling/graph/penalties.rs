//! Penalties and biases, as gathers and scatters on the step's flattened logits.
//!
//! Only the distinct tokens that they touch are uploaded, so the device keeps no table as large as
//! the vocabulary, and has nothing to take back after a rejected draft. The one token that the host
//! may not know yet is counted in the graph. The arithmetic is the host's, to the bit.

use std::iter::repeat_n;

use mlx_rs::{Array, Dtype, ops};

use super::vector;
use crate::error::Result;
use crate::executor::sampling::sequence::Row;
use crate::executor::sampling::token::{self, Token};

/// Logits by their index in the flattened array, each with a number.
#[derive(Default)]
struct Sparse {
    indices: Vec<u32>,
    values: Vec<f32>,
}

/// The rows whose previous token is still on the device.
#[derive(Default)]
struct Unread {
    tokens: Vec<Token>,
    /// The index of each row's first logit.
    offsets: Vec<u32>,
    repetition_penalties: Vec<f32>,
    /// What the token's logit gains if the token is new to the reply.
    first_changes: Vec<f32>,
    has_frequency_penalty: bool,
}

#[derive(Default)]
pub(super) struct Penalties {
    /// With the repetition penalty.
    repeated: Sparse,
    /// With what the logit gains.
    replied: Sparse,
    /// For each of `replied`: its row's number in `unread`, and what it gains if it is that token.
    /// A row that is not there has any number, since no other row's index can equal its own.
    unread_numbers: Vec<u32>,
    changes_if_unread: Vec<f32>,
    biased: Sparse,
    unread: Unread,
}

impl Penalties {
    /// `offset` is the index of the row's first logit.
    pub(super) fn push(&mut self, row: &Row, offset: u32) {
        let params = row.params;
        self.repeated.indices.extend(row.repeated.iter().map(|token| offset + token));
        self.repeated.values.extend(repeat_n(params.repetition_penalty, row.repeated.len()));

        let counts = row.reply_counts.iter();
        self.replied.indices.extend(row.replied.iter().map(|token| offset + token));
        self.replied.values.extend(counts.clone().map(|&count| -params.reply_penalty(count)));
        self.changes_if_unread.extend(counts.map(|&count| -params.reply_penalty(count + 1)));
        let number = if row.unread.is_some() { self.unread.tokens.len() as u32 } else { 0 };
        self.unread_numbers.extend(repeat_n(number, row.replied.len()));

        for (token, bias) in params.biases(row.index) {
            self.biased.indices.push(offset + token);
            self.biased.values.push(bias);
        }
        if let Some(token) = row.unread {
            self.unread.tokens.push(token.clone());
            self.unread.offsets.push(offset);
            self.unread.repetition_penalties.push(params.repetition_penalty);
            self.unread.first_changes.push(-params.reply_penalty(1));
            self.unread.has_frequency_penalty |= params.frequency_penalty != 0.0;
        }
    }

    pub(super) fn apply(&self, logits: &Array) -> Result<Array> {
        let stages = [&self.repeated, &self.replied, &self.biased];
        if self.unread.tokens.is_empty() && stages.iter().all(|stage| stage.indices.is_empty()) {
            return Ok(logits.clone());
        }
        let unread = self.unread_indices()?;
        let mut flat = logits.as_dtype(Dtype::Float32)?.reshape(&[-1])?;
        flat = self.penalize_repetition(flat, unread.as_ref())?;
        flat = self.penalize_reply(flat, unread.as_ref())?;
        if !self.biased.indices.is_empty() {
            flat = put_sums(
                &flat,
                &flat,
                &vector(&self.biased.indices),
                &vector(&self.biased.values),
            )?;
        }
        Ok(flat.reshape(logits.shape())?)
    }

    fn unread_indices(&self) -> Result<Option<Array>> {
        let Unread { tokens, offsets, .. } = &self.unread;
        Ok(match offsets[..] {
            [] => None,
            [0] => Some(token::to_array(tokens)?),
            _ => Some(token::to_array(tokens)?.add(vector(offsets))?),
        })
    }

    fn penalize_repetition(&self, flat: Array, unread: Option<&Array>) -> Result<Array> {
        let of_unread = &self.unread.repetition_penalties;
        let unread = unread.filter(|_| of_unread.iter().any(|&penalty| penalty != 1.0));
        let Some((indices, penalties)) = self.repeated.joined(unread, of_unread)? else {
            return Ok(flat);
        };
        let inverses: Vec<_> = penalties.iter().map(|penalty| penalty.recip()).collect();
        let logits = flat.take_along_axis(&indices, 0)?;
        let is_negative = logits.lt(Array::from_f32(0.0))?;
        let factors = ops::select(is_negative, vector(&penalties), vector(&inverses))?;
        Ok(flat.put_along_axis(&indices, logits.multiply(factors)?, 0)?)
    }

    fn penalize_reply(&self, flat: Array, unread: Option<&Array>) -> Result<Array> {
        let Unread { first_changes, has_frequency_penalty, .. } = &self.unread;
        if let Some(unread) = unread
            && *has_frequency_penalty
            && !self.replied.indices.is_empty()
        {
            // An unread token is penalised as new, which is overwritten if the reply has it already.
            let as_new = put_sums(&flat, &flat, unread, &vector(first_changes))?;
            let indices = vector(&self.replied.indices);
            let is_unread = indices.eq(unread.take_along_axis(vector(&self.unread_numbers), 0)?)?;
            let (again, otherwise) =
                (vector(&self.changes_if_unread), vector(&self.replied.values));
            return put_sums(&as_new, &flat, &indices, &ops::select(is_unread, again, otherwise)?);
        }
        let unread = unread.filter(|_| first_changes.iter().any(|&change| change != 0.0));
        match self.replied.joined(unread, first_changes)? {
            Some((indices, changes)) => put_sums(&flat, &flat, &indices, &vector(&changes)),
            None => Ok(flat),
        }
    }
}

impl Sparse {
    /// Appends the `unread` indices and their values, and gives `None` if there is nothing at all.
    /// An index that then occurs twice must have the same value, since either write may be last.
    fn joined(&self, unread: Option<&Array>, values: &[f32]) -> Result<Option<(Array, Vec<f32>)>> {
        Ok(match (unread, self.indices.is_empty()) {
            (None, true) => None,
            (None, false) => Some((vector(&self.indices), self.values.clone())),
            (Some(unread), true) => Some((unread.clone(), values.to_vec())),
            (Some(unread), false) => {
                let indices = ops::concatenate(&[&vector(&self.indices), unread], 0)?;
                Some((indices, [&self.values, values].concat()))
            }
        })
    }
}

/// `target`, with `source[indices] + changes` at `indices`.
fn put_sums(target: &Array, source: &Array, indices: &Array, changes: &Array) -> Result<Array> {
    Ok(target.put_along_axis(indices, source.take_along_axis(indices, 0)?.add(changes)?, 0)?)
}
