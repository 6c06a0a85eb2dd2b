//! Makes the plan of each step, and takes its output.

use std::time::Instant;

use exo_types::runner::RequestId;

use super::pacer::Streams;
use super::sequence::{Sequence, Status};
use super::{Scheduler, SequenceEvent, batch};
use crate::protocol::{CacheChange, Entry, EntryOutput, Sample, Slot, StepOutput, StepPlan};

/// What is needed to read an entry's share of a step's output.
pub(super) struct InFlightEntry {
    slot: Slot,
    /// The cache's length after the entry.
    end: usize,
    is_scored: bool,
    /// Set if the entry is sampled.
    num_draft_tokens: Option<usize>,
}

impl InFlightEntry {
    fn of(entry: &Entry) -> Self {
        let num_draft_tokens = entry.sample.as_ref().map(|request| request.num_draft_tokens);
        let is_scored = entry.score.is_some();
        Self { slot: entry.slot, end: entry.end(), is_scored, num_draft_tokens }
    }
}

impl Scheduler {
    pub(crate) fn schedule(&mut self, now: Instant) -> Option<StepPlan> {
        let max_in_flight = self.limits.pipeline_stages.max(1 + usize::from(self.limits.lookahead));
        if self.in_flight.len() >= max_in_flight {
            return None;
        }
        self.preempt_until_fit();
        self.admit();
        self.pacer.update(now, self.streams());
        if self.must_wait_for_device() {
            return None;
        }
        let running = self.running.iter_mut();
        let mut ready: Vec<_> =
            running.filter(|it| !self.awaiting_mask.contains(&it.job.id)).collect();
        let mut entries = batch::decode_entries(&mut ready, &self.limits);
        let num_decoded = entries.len();
        let chunk = batch::add_prefill_entries(&mut entries, &mut ready, &self.pacer, &self.limits);
        if entries.is_empty() && self.changes.is_empty() {
            return None;
        }
        self.pacer.on_planned(now, num_decoded, chunk);
        self.in_flight.push_back(entries.iter().map(InFlightEntry::of).collect());
        let plan = StepPlan { changes: std::mem::take(&mut self.changes), entries, traced: false };
        self.take_snapshots();
        Some(plan)
    }

    fn streams(&self) -> Streams {
        let decoding = self.running.iter().filter(|it| it.status == Status::Decoding);
        let mut streams = Streams::default();
        for Sequence { job, slot, .. } in decoding.filter(|it| !it.is_sampling_its_last_token()) {
            streams.count += 1;
            streams.fingerprint = streams.fingerprint.wrapping_mul(31).wrapping_add(*slot);
            streams.have_begun |= job.tokens.len() > job.prompt_length;
        }
        streams
    }

    /// With lookahead, a chunk has the device to itself. Queueing a long step blocks until much of
    /// it has run, so the tokens of the step before would be read late, and both would be mistimed.
    fn must_wait_for_device(&self) -> bool {
        self.limits.lookahead
            && self.limits.pipeline_stages == 1
            && self.has_plans_in_flight()
            && (!self.pacer.is_in_debt() || self.pacer.has_chunk_in_flight())
            && self.running.iter().any(|sequence| sequence.can_prefill(&self.limits))
    }

    /// Takes the output of the oldest plan in flight, and the time at which it came.
    pub(crate) fn record(&mut self, output: StepOutput, now: Instant) {
        let entries = self.in_flight.pop_front().expect("an output follows its plan");
        self.num_recorded_plans += 1;
        self.pacer.on_recorded(now, &self.limits);
        let mut output = output.entries.into_iter();
        for InFlightEntry { slot, end, is_scored, num_draft_tokens } in entries {
            let EntryOutput { scores, samples, .. } =
                output.next().expect("every entry has its output");
            if is_scored {
                self.record_scores(slot, scores);
            }
            match num_draft_tokens {
                Some(num_draft_tokens) => self.record_samples(slot, num_draft_tokens, samples),
                None => self.record_chunk(slot, end),
            }
        }
        assert!(output.next().is_none(), "only a plan's entries have an output");
    }

    fn record_chunk(&mut self, slot: Slot, end: usize) {
        let Some(job) = self.job_in(slot) else { return };
        let id = job.id;
        if job.is_complete() && end == job.tokens.len() {
            self.events.push((id, SequenceEvent::EndedWithoutReply));
            self.finish(id);
        } else {
            self.events.push((id, SequenceEvent::Prefilled { num_computed: end }));
        }
    }

    fn record_scores(&mut self, slot: Slot, scores: Vec<Sample>) {
        // After a preemption, these rows are scored again.
        let Some(sequence) = self.running.iter_mut().find(|sequence| sequence.slot == slot) else {
            return;
        };
        let id = sequence.job.id;
        if scores.is_empty() {
            return self.on_non_finite_logits(id);
        }
        sequence.job.scoring.as_mut().expect("it asked for scores").num_scored += scores.len();
        self.events.push((id, SequenceEvent::Scored(scores)));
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
        if sequence.job.tokens.len() == sequence.job.prompt_length {
            self.waiting.iter_mut().for_each(|job| job.waits_as_long = false);
        }
        let num_accepted = samples.len() - 1;
        sequence.record_verdict(num_draft_tokens, num_accepted);
        self.stats.drafts += u64::from(num_draft_tokens > 0);
        self.stats.draft_tokens += num_draft_tokens as u64;
        self.stats.accepted_tokens += num_accepted as u64;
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
        let index = self.running_index(id).expect("its logits have just been read");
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
