//! Makes the plan of each step.

use std::time::{Duration, Instant};

use super::in_flight::{InFlightEntry, InFlightPlan};
use super::pacer::Streams;
use super::sequence::{Sequence, Status};
use super::speculation::{Choice, Grammars};
use super::{Scheduler, prefill};
use crate::protocol::{Entry, InputTokens, StepOutput, StepPlan};

pub(crate) enum Work {
    /// For every rank. Its output goes to [`Scheduler::record`].
    Step(StepPlan),
    /// For the draft model, in order. Their outputs go to [`Scheduler::record_drafts`], before the
    /// scheduler is told or asked anything else.
    Draft(Vec<StepPlan>),
}

impl Scheduler {
    pub(crate) fn schedule(&mut self, now: Instant, grammars: &mut dyn Grammars) -> Option<Work> {
        if let Some(plans) = self.speculator.draft_changes() {
            return Some(Work::Draft(plans));
        }
        // A full pipeline may still take a step that goes on from one in flight.
        if !self.has_room() && (self.limits.pipeline_stages == 1 || self.is_prefilling()) {
            return None;
        }
        self.preempt_until_fit();
        self.admit();
        self.pacer.update(now, self.streams());
        if self.must_wait_for_device() {
            return None;
        }
        let has_room = self.has_room();
        let mut entries = match self.decode_entries(now, has_room, grammars) {
            Choice::Draft(plans) => return Some(Work::Draft(plans)),
            Choice::Made(entries) => entries,
        };
        if !has_room && entries.is_empty() {
            return None;
        }
        let num_decoded = entries.iter().filter(|entry| !entry.starts_with_draft()).count();
        let running = self.running.iter_mut();
        let mut ready: Vec<_> =
            running.filter(|it| !self.awaiting_mask.contains(&it.job.id)).collect();
        let chunk = prefill::add_entries(&mut entries, &mut ready, &self.pacer, &self.limits);
        if entries.is_empty() && self.changes.is_empty() {
            return None;
        }
        self.add_masks(&mut entries, grammars);
        self.pacer.on_planned(num_decoded, chunk);
        self.speculator.on_planned(&self.changes);
        self.put_in_flight(&entries, chunk.is_some(), now, grammars);
        let plan = StepPlan { changes: std::mem::take(&mut self.changes), entries, traced: false };
        self.take_snapshots();
        Some(Work::Step(plan))
    }

    pub(crate) fn record_drafts(&mut self, outputs: Vec<StepOutput>, took: Duration) {
        self.speculator.record_drafts(&mut self.running, outputs, took.as_secs_f64());
    }

    /// Whether the ranks can take another batch or chunk. Runs behind runs give way to those.
    fn has_room(&self) -> bool {
        let max_plans = match self.limits.pipeline_stages {
            1 => 1 + usize::from(self.limits.lookahead),
            // One chunk more keeps rank 0 busy while the oldest one's output is on its way.
            stages => self.pipeline.depth(stages) + usize::from(self.streams().count == 0),
        };
        self.in_flight.iter().filter(|plan| !plan.is_overlapped()).count() < max_plans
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
        self.limits.shares_device()
            && self.has_plans_in_flight()
            && (!self.pacer.is_in_debt() || self.pacer.has_chunk_in_flight())
            && self.running.iter().any(|sequence| sequence.can_prefill(&self.limits))
    }

    fn put_in_flight(
        &mut self,
        entries: &[Entry],
        has_chunk: bool,
        now: Instant,
        grammars: &dyn Grammars,
    ) {
        let is_pending = entries.iter().any(|entry| entry.input == InputTokens::Pending);
        let could_run_ahead = self.limits.shares_device()
            && !self.running.iter().any(|it| self.needs_mask_first(it, grammars));
        let overlapped = entries.iter().filter(|entry| entry.starts_with_draft());
        self.stats.overlapped_runs += overlapped.count() as u64;
        self.in_flight.push_back(InFlightPlan {
            entries: entries.iter().map(InFlightEntry::of).collect(),
            began: now,
            has_chunk,
            is_alone: self.in_flight.len() == usize::from(is_pending),
            forgoes_lookahead: could_run_ahead && !is_pending,
        });
    }
}
