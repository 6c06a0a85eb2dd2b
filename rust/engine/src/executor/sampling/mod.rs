//! Samples a step's tokens from its logits.
//!
//! The repetition penalty comes first, then presence and frequency, biases and the grammar's mask,
//! then the temperature, then top-k, top-p and min-p. The random number is a pure function of the
//! seed and the token's index in the reply, so a reply is the same whether it is batched, split,
//! speculated or resumed on another machine.
//!
//! The sampler follows each slot's entries as a cache does, and keeps the counts that penalties
//! need. From those it describes each row, for `graph` or for `host` to sample.

mod counts;
mod drafts;
mod graph;
mod host;
mod output;
mod random;
mod scoring;
mod sequence;
#[cfg(test)]
mod tests;
mod token;
mod trial;

use std::collections::HashMap;
use std::rc::Rc;

use exo_models::{Backend, Model, ffi};
use mlx_rs::{Array, Dtype, transforms};

pub(super) use self::drafts::DraftRow;
use self::graph::Batch;
pub(crate) use self::output::PendingOutput;
use self::output::{Answer, verify_drafts};
use self::scoring::score_rows;
use self::sequence::{Row, Sequence, out_of_step};
use self::token::Token;
pub use self::trial::{TrialRequest, TrialSample, sample_replies};
use crate::error::Result;
use crate::protocol::{CacheChange, Entry, InputTokens, SampleRequest, Slot};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SamplingPath {
    /// With MLX's operations, which run while the host goes on.
    Graph,
    /// Our CPU kernels use every core, so a step queued ahead would gain nothing, and MLX's own
    /// operations are slow on a CPU.
    Host,
}

pub(super) struct Sampler {
    path: SamplingPath,
    sequences: HashMap<Slot, Sequence>,
}

impl Sampler {
    pub(super) fn new(backend: &Backend) -> Self {
        let is_mlx_backend = matches!(backend, Backend::Mlx { .. });
        Self::on(if is_mlx_backend { SamplingPath::Graph } else { SamplingPath::Host })
    }

    fn on(path: SamplingPath) -> Self {
        Self { path, sequences: HashMap::new() }
    }

    /// A fork needs nothing, since the new slot's prefill ends with a start of its own.
    pub(super) fn apply(&mut self, changes: &[CacheChange]) {
        for change in changes {
            if let CacheChange::Free(slot) = change {
                self.sequences.remove(slot);
            }
        }
    }

    /// The entries' tokens, `[rows]` of `u32`. It does not wait for those that are pending.
    pub(super) fn input_tokens(&self, entries: &[Entry]) -> Result<Array> {
        let mut tokens = Vec::new();
        for Entry { slot, position, input, .. } in entries {
            match input {
                InputTokens::Known(known) => tokens.extend(known.iter().copied().map(Token::Known)),
                InputTokens::Pending => {
                    let sequence = self.sequences.get(slot).ok_or_else(out_of_step)?;
                    tokens.push(sequence.pending_token(*position)?);
                }
            }
        }
        token::to_array(&tokens)
    }

    /// Sets the step going. `hidden` has the last layer's rows of `entries`, if there are any.
    pub(super) fn start(
        &mut self,
        model: &Model,
        entries: &[Entry],
        hidden: Option<&Array>,
    ) -> Result<PendingOutput> {
        let Some(hidden) = hidden else { return Ok(PendingOutput::default()) };
        // A prompt's scores are computed at once, so that their logits can be freed.
        let mut scores = Vec::new();
        let mut sampled_rows = Vec::new();
        let (mut first_row, mut num_answers) = (0, 0);
        for entry in entries {
            if let Some(request) = &entry.score {
                scores
                    .push((num_answers, score_rows(self.path, model, hidden, first_row, request)?));
                num_answers += 1;
            }
            first_row += entry.rows();
            if let Some(request) = &entry.sample {
                let first = (first_row - 1 - request.num_draft_tokens) as u32;
                sampled_rows.extend(first..first + request.num_sampled_rows() as u32);
                num_answers += 1;
            }
        }
        let has_samples = !sampled_rows.is_empty();
        let logits = has_samples.then(|| model.logits(hidden, &sampled_rows)).transpose()?;
        let mut output = self.sample(entries, logits.as_ref())?;
        for (place, scores) in scores {
            output.answers.insert(place, Answer::Ready(scores));
        }
        output.hidden = (!has_samples).then(|| hidden.clone());
        match self.path {
            SamplingPath::Graph => transforms::async_eval(output.arrays())?,
            SamplingPath::Host => ffi::evaluate(output.arrays())?,
        }
        Ok(output)
    }

    /// `logits` has the entries' sampled rows, if there are any.
    fn sample(&mut self, entries: &[Entry], logits: Option<&Array>) -> Result<PendingOutput> {
        for entry in entries {
            if let Some(start) = &entry.start {
                self.sequences.insert(entry.slot, Sequence::new(start, entry.position)?);
            }
            if let Some(sequence) = self.sequences.get_mut(&entry.slot) {
                sequence.follow(entry)?;
            }
        }
        let sampled = entries.iter().filter_map(|entry| Some((entry, entry.sample.as_ref()?)));
        let sampled: Vec<_> = sampled.collect();
        match (logits, self.path) {
            (None, _) => Ok(PendingOutput::default()),
            (Some(logits), SamplingPath::Graph) => self.sample_in_graph(&sampled, logits),
            (Some(logits), SamplingPath::Host) => self.sample_on_host(&sampled, logits),
        }
    }

    fn sample_in_graph(
        &mut self,
        sampled: &[(&Entry, &SampleRequest)],
        logits: &Array,
    ) -> Result<PendingOutput> {
        let mut batch = Batch::new(logits);
        let mut answers = Vec::new();
        let mut last_rows = Vec::new();
        for &(entry, request) in sampled {
            let draft_tokens = verified_drafts(entry, request).to_vec();
            answers.push(Answer::InGraph { first_row: batch.num_rows(), draft_tokens });
            let sequence = self.sequence(entry.slot)?;
            for offset in 0..request.num_sampled_rows() {
                batch.push(&row(sequence, entry, request, offset)?);
            }
            last_rows.push(batch.num_rows() - 1);
        }
        let draws = batch.draw()?;
        for (&(entry, _), row) in sampled.iter().zip(last_rows) {
            let token = Token::OnDevice { step: Rc::clone(&draws.tokens), row };
            self.sequence(entry.slot)?.set_latest(entry.end(), token);
        }
        Ok(PendingOutput { answers, draws: Some(draws), hidden: None })
    }

    fn sample_on_host(
        &mut self,
        sampled: &[(&Entry, &SampleRequest)],
        logits: &Array,
    ) -> Result<PendingOutput> {
        let logits = logits.as_dtype(Dtype::Float32)?;
        ffi::evaluate([&logits])?;
        let logits: Vec<&[f32]> = logits.as_slice().chunks_exact(logits.dim(1) as usize).collect();
        let mut answers = Vec::new();
        let mut first_row = 0;
        for &(entry, request) in sampled {
            let sequence = self.sequence(entry.slot)?;
            let samples = verify_drafts(verified_drafts(entry, request), |offset| {
                let row = row(sequence, entry, request, offset)?;
                Ok(host::sample(&row, logits[first_row + offset]))
            })?;
            // If the last row was not reached, an entry that goes on from it is void.
            let token = samples.last().map_or(0, |sample| sample.token);
            sequence.set_latest(entry.end(), Token::Known(token));
            answers.push(Answer::Ready(samples));
            first_row += request.num_sampled_rows();
        }
        Ok(PendingOutput { answers, ..PendingOutput::default() })
    }

    fn sequence(&mut self, slot: Slot) -> Result<&mut Sequence> {
        self.sequences.get_mut(&slot).ok_or_else(out_of_step)
    }
}

/// The entry's sampled row number `offset`, which sees that many of its draft tokens.
fn row<'a>(
    sequence: &'a mut Sequence,
    entry: &Entry,
    request: &'a SampleRequest,
    offset: usize,
) -> Result<Row<'a>> {
    let row = sequence.row(entry.end() - request.num_draft_tokens + offset)?;
    Ok(Row { mask: request.masks.get(offset).map(Vec::as_slice), ..row })
}

/// The draft tokens that have a sampled row after them.
fn verified_drafts<'a>(entry: &'a Entry, request: &SampleRequest) -> &'a [u32] {
    let tokens = entry.input.known();
    &tokens[tokens.len() - request.num_draft_tokens..][..request.num_sampled_rows() - 1]
}
