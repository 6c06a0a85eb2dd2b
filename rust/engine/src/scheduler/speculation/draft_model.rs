//! Gives the draft model its work, and takes what comes of it.

use super::acceptance::{Draft, Kind};
use super::drafts::Grammars;
use super::step_costs::Drafter;
use super::{Batch, Speculator};
use crate::protocol::{Entry, EntryOutput, StepOutput, StepPlan};
use crate::scheduler::sequence::Sequence;

/// Replies wait for a chunk of catching up, so it takes about this long,
const CATCH_UP_SECONDS: f64 = 0.1;
/// and has this many tokens until it has been timed.
const MIN_CATCH_UP_TOKENS: usize = 32;

/// What the draft model is doing, which says what its time measures.
#[derive(Clone, Copy)]
pub(super) enum DraftWork {
    CatchingUp { num_tokens: usize },
    Drafting { batch_size: usize },
}

impl Speculator {
    /// The forks and frees that the draft model has yet to make.
    pub(in crate::scheduler) fn draft_changes(&mut self) -> Option<Vec<StepPlan>> {
        self.draft_caches.take_changes().map(|plan| vec![plan])
    }

    pub(super) fn catch_up(&mut self, sequence: &Sequence, batch: &Batch) -> Vec<StepPlan> {
        let timely = self.step_costs.measured_catch_up().map(|token| CATCH_UP_SECONDS / token);
        let max_rows = (timely.unwrap_or(0.0) as usize).max(MIN_CATCH_UP_TOKENS);
        let max_rows = max_rows.min(batch.limits.prefill_chunk);
        let entry = self.draft_caches.catch_up(sequence, max_rows, batch.limits);
        self.draft_work = Some(DraftWork::CatchingUp { num_tokens: entry.rows() });
        self.has_caught_up = true;
        vec![plan_of(vec![entry])]
    }

    /// The plans that draft `counts` more tokens for the sequences. With lookahead they are all
    /// queued at once. Otherwise there is only the first, since its result may end the drafting.
    pub(super) fn draft(
        &mut self,
        sequences: &[&mut Sequence],
        counts: &[usize],
        batch: &Batch,
        grammars: &mut dyn Grammars,
    ) -> Vec<StepPlan> {
        let mut rounds: Vec<Vec<Entry>> = Vec::new();
        for (sequence, &count) in sequences.iter().zip(counts).filter(|(_, count)| **count > 0) {
            let Sequence { job, drafts, .. } = &**sequence;
            let mask = job.is_constrained.then(|| grammars.mask_after(job.id, &drafts.tokens()));
            let mask = mask.flatten().map(|(mask, _)| mask.clone());
            let mut entries = vec![self.draft_caches.first_round(sequence, mask, batch.limits)];
            while batch.limits.lookahead && entries.len() < count {
                let next = self.draft_caches.next_round(&entries[entries.len() - 1], batch.limits);
                entries.push(next);
            }
            rounds.resize_with(rounds.len().max(entries.len()), Vec::new);
            rounds.iter_mut().zip(entries).for_each(|(round, entry)| round.push(entry));
        }
        self.draft_work = Some(DraftWork::Drafting { batch_size: batch.size });
        rounds.into_iter().map(plan_of).collect()
    }

    pub(in crate::scheduler) fn record_drafts(
        &mut self,
        running: &mut [Sequence],
        rounds: Vec<StepOutput>,
        seconds: f64,
    ) {
        match self.draft_work.take() {
            None => return,
            Some(DraftWork::CatchingUp { num_tokens }) => {
                return self.step_costs.record_catch_up(num_tokens, seconds);
            }
            Some(DraftWork::Drafting { batch_size }) => {
                let seconds = seconds / rounds.len() as f64;
                self.step_costs.record_round(Drafter::Model, batch_size, seconds);
            }
        }
        for (round, output) in rounds.into_iter().enumerate() {
            for EntryOutput { slot, samples, .. } in output.entries {
                let sequence = running.iter_mut().find(|sequence| sequence.slot == slot);
                let drafts = &mut sequence.expect("nothing happens during drafting").drafts;
                drafts.has_model_failed |= samples.is_empty();
                let Some(sample) = samples.first().filter(|_| !drafts.has_model_failed) else {
                    continue;
                };
                if let Some(input) = drafts.queue().last().filter(|_| round > 0) {
                    self.draft_caches.record_input(slot, input.token);
                }
                let probability = sample.logprobs.first().map_or(0.0, |(_, logprob)| logprob.exp());
                drafts.extend([Draft { token: sample.token, kind: Kind::model(probability) }]);
                drafts.model_trials = drafts.model_trials.saturating_sub(1);
            }
        }
    }
}

fn plan_of(entries: Vec<Entry>) -> StepPlan {
    StepPlan { entries, ..StepPlan::default() }
}
