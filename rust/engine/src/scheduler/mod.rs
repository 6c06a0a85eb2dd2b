//! Decides every step: who runs, on how many tokens, and from which cached prefix. It handles
//! no tensors and reads no clock, so it is tested against a model that is a hash function.
//!
//! Call [`Scheduler::schedule`] until it gives nothing, and [`Scheduler::record`] with the output
//! of each plan, in order.

mod admission;
mod batch;
mod content;
mod images;
mod job;
mod limits;
mod prefix_cache;
mod prompt_lookup;
mod sequence;
#[cfg(test)]
mod tests;
mod transfers;

use std::collections::VecDeque;

use exo_types::runner::RequestId;

pub(crate) use self::job::{Job, Link};
pub(crate) use self::limits::{Demand, Limits};
use self::prefix_cache::PrefixCache;
use self::sequence::Sequence;
use crate::protocol::{CacheChange, Entry, Sample, Slot, StepOutput, StepPlan};

#[derive(Debug, PartialEq)]
pub(crate) enum SequenceEvent {
    /// The sequence has a place in the batch. That happens again after each preemption.
    Admitted {
        num_cached_tokens: usize,
    },
    Prefilled {
        num_computed: usize,
    },
    /// If `is_last`, the sequence has reached its `max_length` and has left the scheduler.
    Sampled {
        sample: Sample,
        is_last: bool,
    },
    /// The sequence has left the scheduler.
    NonFiniteLogits,
    /// It needs this, which is more than the ranks have even for it alone. It has left too.
    OutOfMemory(Demand),
}

/// What is needed to read an entry's share of a step's output.
struct InFlightEntry {
    slot: Slot,
    /// The cache's length after the entry.
    end: usize,
    /// Set if the entry is sampled.
    num_draft_tokens: Option<usize>,
}

impl InFlightEntry {
    fn of(entry: &Entry) -> Self {
        let num_draft_tokens = entry.sample.as_ref().map(|request| request.num_draft_tokens);
        Self { slot: entry.slot, end: entry.end(), num_draft_tokens }
    }
}

pub(crate) struct Scheduler {
    limits: Limits,
    waiting: VecDeque<Job>,
    /// Oldest first.
    running: Vec<Sequence>,
    /// Requests that sit out the steps until their grammar's next mask has been computed.
    awaiting_mask: Vec<RequestId>,
    prefix_cache: PrefixCache,
    /// The plans whose output has not been recorded, oldest first.
    in_flight: VecDeque<Vec<InFlightEntry>>,
    num_recorded_plans: u64,
    /// For the next plan.
    changes: Vec<CacheChange>,
    events: Vec<(RequestId, SequenceEvent)>,
    last_slot: Slot,
    /// The sequence that the image encoder is working for.
    encoding_for: Option<Slot>,
}

impl Scheduler {
    pub(crate) fn new(limits: Limits) -> Self {
        Self {
            limits,
            waiting: VecDeque::new(),
            running: Vec::new(),
            awaiting_mask: Vec::new(),
            prefix_cache: PrefixCache::default(),
            in_flight: VecDeque::new(),
            num_recorded_plans: 0,
            changes: Vec::new(),
            events: Vec::new(),
            last_slot: 0,
            encoding_for: None,
        }
    }

    pub(crate) fn num_waiting(&self) -> usize {
        self.waiting.len()
    }

    pub(crate) fn has_plans_in_flight(&self) -> bool {
        !self.in_flight.is_empty()
    }

    pub(crate) fn limits(&self) -> &Limits {
        &self.limits
    }

    pub(crate) fn num_recorded_plans(&self) -> u64 {
        self.num_recorded_plans
    }

    /// What [`Self::num_recorded_plans`] will be once every cache that has been given up is freed.
    pub(crate) fn num_plans_until_freed(&self) -> u64 {
        self.num_recorded_plans + self.in_flight.len() as u64 + u64::from(!self.changes.is_empty())
    }

    pub(crate) fn submit(&mut self, job: Job) {
        assert!(!job.tokens.is_empty(), "a job has a token to compute");
        self.waiting.push_back(job);
    }

    /// Ends a sequence that stopped or was cancelled. What it computed goes to the prefix cache.
    pub(crate) fn finish(&mut self, id: RequestId) {
        self.waiting.retain(|job| job.id != id);
        if let Some(index) = self.running_index(id) {
            let sequence = self.running.remove(index);
            self.release(&sequence);
        }
    }

    /// Unset if the sequence has ended or been preempted.
    pub(crate) fn job_in(&self, slot: Slot) -> Option<&Job> {
        self.running.iter().find(|sequence| sequence.slot == slot).map(|sequence| &sequence.job)
    }

    fn running_index(&self, id: RequestId) -> Option<usize> {
        self.running.iter().position(|sequence| sequence.job.id == id)
    }

    /// What has happened to each request since the last call.
    pub(crate) fn take_events(&mut self) -> Vec<(RequestId, SequenceEvent)> {
        std::mem::take(&mut self.events)
    }

    pub(crate) fn awaiting_mask(&self) -> &[RequestId] {
        &self.awaiting_mask
    }

    /// They keep their caches and their places in the batch.
    pub(crate) fn set_awaiting_mask(&mut self, requests: Vec<RequestId>) {
        self.awaiting_mask = requests;
    }

    pub(crate) fn schedule(&mut self) -> Option<StepPlan> {
        let max_in_flight = if self.limits.lookahead { 2 } else { self.limits.pipeline_stages };
        if self.in_flight.len() >= max_in_flight {
            return None;
        }
        self.preempt_until_fit();
        self.admit();
        let running = self.running.iter_mut();
        let mut ready: Vec<_> =
            running.filter(|it| !self.awaiting_mask.contains(&it.job.id)).collect();
        let mut entries = batch::decode_entries(&mut ready, &self.limits);
        entries.extend(batch::prefill_entries(&mut ready, &self.limits));
        if entries.is_empty() && self.changes.is_empty() {
            return None;
        }
        self.in_flight.push_back(entries.iter().map(InFlightEntry::of).collect());
        let plan = StepPlan { changes: std::mem::take(&mut self.changes), entries, traced: false };
        self.take_snapshots();
        Some(plan)
    }

    /// Takes the output of the oldest plan in flight.
    pub(crate) fn record(&mut self, output: StepOutput) {
        let entries = self.in_flight.pop_front().expect("an output follows its plan");
        self.num_recorded_plans += 1;
        let mut output = output.into_iter();
        for InFlightEntry { slot, end, num_draft_tokens } in entries {
            match num_draft_tokens {
                Some(num_draft_tokens) => {
                    let samples = output.next().expect("every sampled entry has an output");
                    self.record_samples(slot, num_draft_tokens, samples);
                }
                None => {
                    if let Some(id) = self.job_in(slot).map(|job| job.id) {
                        self.events.push((id, SequenceEvent::Prefilled { num_computed: end }));
                    }
                }
            }
        }
        assert!(output.next().is_none(), "only sampled entries have an output");
    }

    fn record_samples(&mut self, slot: Slot, num_draft_tokens: usize, samples: Vec<Sample>) {
        // A sequence that has ended or been preempted since has no use for them.
        let Some(sequence) = self.running.iter_mut().find(|sequence| sequence.slot == slot) else {
            return;
        };
        let id = sequence.job.id;
        if samples.is_empty() {
            return self.on_non_finite_logits(id);
        }
        sequence.record_verdict(num_draft_tokens, samples.len() - 1);
        for sample in samples {
            sequence.append(sample.token);
            let is_last = sequence.job.is_complete();
            self.events.push((id, SequenceEvent::Sampled { sample, is_last }));
        }
        if sequence.job.is_complete() {
            self.finish(id);
        }
    }

    /// A NaN spreads to the earlier tokens of its chunk, since a masked value still enters the sum.
    /// So the sequence's snapshots and the cache that it began from may be bad at any position,
    /// and the fault may be that of another prompt that began alike.
    fn on_non_finite_logits(&mut self, id: RequestId) {
        let index = self.running_index(id).expect("it has just been sampled");
        let sequence = &mut self.running[index];
        if std::mem::take(&mut sequence.job.use_prefix_cache) {
            let suspects = self.prefix_cache.evict_alike(sequence.cached());
            self.changes.extend(suspects.into_iter().map(CacheChange::Free));
        }
        if sequence.is_forked {
            self.preempt(index);
        } else {
            self.events.push((id, SequenceEvent::NonFiniteLogits));
            self.finish(id);
        }
    }
}
