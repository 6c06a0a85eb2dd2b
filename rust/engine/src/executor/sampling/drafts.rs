//! Draws a draft head's tokens as the model's own will be drawn, so that more are accepted.

use exo_models::ffi;
use exo_types::sampling::Sampling;
use mlx_rs::{Array, Dtype};

use super::graph::Batch;
use super::sequence::Row;
use super::token::{self, Token};
use super::{Sampler, SamplingPath, host};
use crate::error::Result;
use crate::protocol::{SamplerParams, Slot};

/// A row of a draft head's logits. It follows the slot's tokens before `position`, then `tokens`,
/// and then `num_unread` draft tokens that are still on the device, which no penalty counts.
pub(in crate::executor) struct DraftRow<'a> {
    pub(in crate::executor) slot: Slot,
    pub(in crate::executor) position: usize,
    pub(in crate::executor) tokens: &'a [u32],
    pub(in crate::executor) num_unread: usize,
}

impl Sampler {
    /// Gives a token for each row of `logits`, as `[rows]` of `u32`. No slot's state changes.
    pub(in crate::executor) fn draft(
        &mut self,
        rows: &[DraftRow],
        logits: &Array,
    ) -> Result<Array> {
        if self.path == SamplingPath::Graph {
            let mut batch = Batch::new(logits);
            for row in rows {
                self.with_draft_row(row, |row| batch.push(&row))?;
            }
            return Ok(batch.draw()?.tokens.array.clone());
        }
        let logits = logits.as_dtype(Dtype::Float32)?;
        ffi::evaluate([&logits])?;
        let mut tokens = Vec::new();
        for (row, logits) in rows.iter().zip(logits.as_slice().chunks(logits.dim(1) as usize)) {
            self.with_draft_row(row, |row| {
                let sample = host::sample(&row, logits);
                tokens.push(Token::Known(sample.map_or(0, |sample| sample.token)));
            })?;
        }
        token::to_array(&tokens)
    }

    fn with_draft_row(&mut self, draft: &DraftRow, use_row: impl FnOnce(Row)) -> Result<()> {
        let DraftRow { slot, position, tokens, num_unread } = *draft;
        match self.sequences.get_mut(&slot).filter(|sequence| sequence.reaches(position)) {
            Some(sequence) => sequence.with_row_after(position, tokens, |row| {
                use_row(Row { index: row.index + num_unread, top_logprobs: None, ..row })
            }),
            // A later plan has freed or truncated the slot, so nobody will use the draft.
            None => {
                let greedy = Sampling { temperature: Some(0.0), ..Sampling::default() };
                use_row(Row::new(&SamplerParams::new(&greedy), 0));
                Ok(())
            }
        }
    }
}
