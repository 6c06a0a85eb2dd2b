//! The draft model's caches, and the plans that it runs.
//!
//! A cache lags behind its sequence for as long as no draft is wanted, and is forked and freed
//! with the sequence's own. The draft model is shown no images.

use std::collections::HashMap;

use exo_text::TokenSet;
use exo_vision::Layout;

use crate::protocol::{
    CacheChange, Entry, InputTokens, SampleRequest, SamplerStart, Slot, StepPlan,
};
use crate::scheduler::limits::Limits;
use crate::scheduler::sequence::Sequence;

#[derive(Default)]
struct DraftCache {
    /// How many of the sequence's own tokens it holds for good.
    settled: usize,
    /// The tokens after those, which may be wrong.
    unsettled: Vec<u32>,
    min_truncate_len: usize,
    has_sampler: bool,
}

#[derive(Default)]
pub(super) struct DraftCaches {
    caches: HashMap<Slot, DraftCache>,
    changes: Vec<CacheChange>,
}

impl DraftCaches {
    /// Takes the changes of a plan for the large model.
    pub(super) fn follow(&mut self, changes: &[CacheChange]) {
        for change in changes {
            match *change {
                CacheChange::Free(slot) => {
                    self.changes.extend(self.caches.remove(&slot).map(|_| *change));
                }
                CacheChange::Fork { from, to, tokens } => {
                    let Some(source) = self.caches.get(&from) else { continue };
                    let (tokens, min_truncate_len) =
                        (tokens.min(source.settled), source.min_truncate_len);
                    if tokens >= min_truncate_len.max(1) {
                        let empty = DraftCache::default();
                        let cache = DraftCache { settled: tokens, min_truncate_len, ..empty };
                        self.caches.insert(to, cache);
                        self.changes.push(CacheChange::Fork { from, to, tokens });
                    }
                }
            }
        }
    }

    pub(super) fn take_changes(&mut self) -> Option<StepPlan> {
        let changes = std::mem::take(&mut self.changes);
        (!changes.is_empty()).then(|| StepPlan { changes, ..StepPlan::default() })
    }

    /// The rows that the draft model must compute before it can give the next draft. At least one.
    pub(super) fn lag(&self, sequence: &Sequence) -> usize {
        let length = sequence.job.tokens.len() + sequence.drafts.queue().len();
        length - self.num_valid(sequence).min(length - 1)
    }

    fn num_valid(&self, sequence: &Sequence) -> usize {
        let Some(cache) = self.caches.get(&sequence.slot) else { return 0 };
        let pairs = cache.unsettled.iter().zip(expected_from(sequence, cache.settled));
        cache.settled + pairs.take_while(|&(&held, expected)| held == expected).count()
    }

    /// Up to `max_rows` of the lag, short of its last token.
    pub(super) fn catch_up(
        &mut self,
        sequence: &Sequence,
        max_rows: usize,
        limits: &Limits,
    ) -> Entry {
        self.entry(sequence, max_rows.min(self.lag(sequence) - 1), limits)
    }

    /// The whole lag, and a request for the next draft.
    pub(super) fn first_round(
        &mut self,
        sequence: &Sequence,
        mask: Option<TokenSet>,
        limits: &Limits,
    ) -> Entry {
        let sample = SampleRequest { masks: Vec::from_iter(mask), ..SampleRequest::default() };
        Entry { sample: Some(sample), ..self.entry(sequence, self.lag(sequence), limits) }
    }

    /// The round after `earlier`, which can be queued before that has run.
    pub(super) fn next_round(&mut self, earlier: &Entry, limits: &Limits) -> Entry {
        let entry = Entry {
            position: earlier.end(),
            input: InputTokens::Pending,
            start: None,
            sample: Some(SampleRequest::default()),
            ..earlier.clone()
        };
        let cache = self.caches.entry(entry.slot).or_default();
        cache.min_truncate_len = cache.min_truncate_len.max(limits.min_truncate_len(&entry));
        entry
    }

    /// The token that a later round took as its input.
    pub(super) fn record_input(&mut self, slot: Slot, token: u32) {
        self.caches.entry(slot).or_default().unsettled.push(token);
    }

    fn entry(&mut self, sequence: &Sequence, rows: usize, limits: &Limits) -> Entry {
        let Sequence { job, slot, drafts, .. } = sequence;
        let position = job.tokens.len() + drafts.queue().len() - self.lag(sequence);
        let end = position + rows;
        // The reply's last token is computed again if its draft is dropped, so it is not settled.
        let settled = end.min(job.tokens.len() - 1);
        let cache = self.caches.entry(*slot).or_default();
        let start = (!cache.has_sampler).then(|| {
            // With the same random number, two similar distributions tend to give the same token.
            let mut start =
                SamplerStart::new(&job.sampler, &job.tokens, job.prompt_length, position);
            start.params.top_logprobs = Some(0);
            Box::new(start)
        });
        let entry = Entry {
            slot: *slot,
            position,
            input: InputTokens::Known(expected_from(sequence, position).take(rows).collect()),
            settled,
            images: Layout::default(),
            score: None,
            start,
            sample: None,
        };
        *cache = DraftCache {
            settled,
            unsettled: expected_from(sequence, settled).take(end - settled).collect(),
            min_truncate_len: cache.min_truncate_len.max(limits.min_truncate_len(&entry)),
            has_sampler: true,
        };
        entry
    }
}

/// The sequence's tokens and then its drafts.
fn expected_from(sequence: &Sequence, position: usize) -> impl Iterator<Item = u32> {
    let drafts = sequence.drafts.queue().iter().map(|draft| draft.token);
    sequence.job.tokens.iter().copied().chain(drafts).skip(position)
}
