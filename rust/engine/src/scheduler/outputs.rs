//! Takes the output of each step.

use std::time::Instant;

use exo_types::runner::RequestId;

use super::in_flight::InFlightPlan;
use super::pipeline_times::Trip;
use super::speculation::TimedStep;
use super::{Scheduler, SequenceEvent};
use crate::protocol::{CacheChange, EntryOutput, Sample, Slot, StepOutput};

/// A step of more rows spends time on the links that is not their delay.
const MAX_SMALL_STEP_ROWS: usize = 32;

impl Scheduler {
    /// Takes the output of the oldest plan in flight, and the time at which it came.
    pub(crate) fn record(&mut self, output: StepOutput, now: Instant) {
        let plan = self.in_flight.pop_front().expect("an output follows its plan");
        self.num_recorded_plans += 1;
        self.record_times(&plan, &output, now);
        let mut outputs = output.entries.into_iter().peekable();
        for entry in plan.entries {
            let output = outputs.next_if(|output| output.slot == entry.slot);
            // Once a sequence has left, it is not known here which of its runs are void.
            if entry.is_void || self.job_in(entry.slot).is_none() {
                self.stats.void_runs += u64::from(entry.is_void);
                continue;
            }
            let mut output = output.expect("only a void run is skipped");
            if entry.is_scored {
                self.record_scores(entry.slot, std::mem::take(&mut output.scores));
            }
            match entry.num_draft_tokens {
                Some(num_draft_tokens) => self.record_samples(num_draft_tokens, output),
                None => self.record_chunk(entry.slot, entry.end),
            }
        }
        assert!(outputs.next().is_none(), "only a plan's entries have an output");
    }

    fn record_times(&mut self, plan: &InFlightPlan, output: &StepOutput, now: Instant) {
        for later in &mut self.in_flight {
            // With lookahead, a step is queued before it can begin.
            if self.limits.shares_device() || later.depends_on(plan) {
                later.began = later.began.max(now);
            }
        }
        let trip = now.saturating_duration_since(plan.began).as_secs_f64();
        let batch_size = plan.entries.len();
        let has_run = batch_size > 0 && output.entries.len() == batch_size;
        let work = output.stage_seconds.iter().copied().map(f64::from).reduce(|a, b| a + b);
        if has_run {
            let is_alone = plan.is_alone && plan.rows() <= MAX_SMALL_STEP_ROWS;
            let ran_ahead = plan.entries.iter().any(|entry| entry.is_pending);
            self.pipeline
                .record(&output.stage_seconds, Trip { seconds: trip, is_alone, ran_ahead });
        }
        let unqueued = work.map_or(trip, |work| trip.min(work + self.pipeline.delay()));
        let is_typical = self.pacer.on_recorded(now, trip, unqueued, &self.limits);
        if !has_run || plan.has_chunk {
            return;
        }

        let head_seconds = f64::from(output.head_seconds);
        let rounds = plan.entries.iter().map(|entry| entry.num_head_drafts).max().unwrap_or(0);
        if rounds > 0 {
            self.speculator.record_head_round(batch_size, head_seconds / rounds as f64);
        }
        let extra_rows = plan.rows() - batch_size;
        // Drafts are priced against the best that a plain step can do.
        let is_comparable = extra_rows > 0 || !plan.forgoes_lookahead;
        if let Some(seconds) = work.or((is_typical && is_comparable).then_some(trip)) {
            let num_tokens = output.entries.iter().map(|entry| entry.samples.len()).sum();
            let seconds = seconds - head_seconds;
            let step = TimedStep { batch_size, extra_rows, num_tokens, seconds };
            self.speculator.record_step(step, &self.limits);
        }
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

    fn record_samples(&mut self, num_drafts: usize, output: EntryOutput) {
        let EntryOutput { slot, samples, head_drafts, .. } = output;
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
        assert!(num_accepted <= num_drafts, "a run has a sample for each row at most");
        // The last sample is the verdict on the first token of the next run, if there is one.
        let judges_next = num_accepted == num_drafts && sequence.drafts.num_sent() > num_drafts;

        let mut is_rejected = num_accepted < num_drafts;
        for sample in samples {
            is_rejected |= sequence.drafts.is_refuted_by(sample.token);
            sequence.job.tokens.push(sample.token);
            self.speculator.record_token(sequence);
            let is_last = sequence.job.is_complete();
            self.events.push((id, SequenceEvent::Sampled { sample, is_last }));
        }
        self.stats.drafts += u64::from(num_drafts > 0 || judges_next);
        self.stats.draft_tokens += num_drafts as u64 + u64::from(judges_next);
        self.stats.accepted_tokens += num_accepted as u64 + u64::from(judges_next && !is_rejected);
        if is_rejected {
            sequence.roll_back();
            let later = self.in_flight.iter_mut().flat_map(|plan| &mut plan.entries);
            later.filter(|later| later.slot == slot).for_each(|later| later.is_void = true);
        } else {
            sequence.on_verified();
        }
        self.speculator.record_head_drafts(sequence, head_drafts);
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
