//! Which sequences decode in the next step, and with which draft tokens.

use std::time::Instant;

use super::Scheduler;
use super::sequence::{Sequence, Status};
use super::speculation::{Batch, Choice, Grammars, RunInFlight};
use crate::protocol::{Entry, Slot};

/// No run goes behind another once this many plans are in flight, which leaves room for real work.
const MAX_OVERLAPPED_PLANS: usize = 16;

/// How the sequences of a step stand to their steps in flight.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Turn {
    /// They have none.
    Ready,
    /// They go on from tokens that are still being sampled.
    Lookahead,
    /// One of them goes on from its drafts.
    Overlap,
}

impl Scheduler {
    /// `has_room` says whether the ranks can take another batch.
    pub(super) fn decode_entries(
        &mut self,
        now: Instant,
        has_room: bool,
        grammars: &mut dyn Grammars,
    ) -> Choice<Vec<Entry>> {
        let num_decoding = self.decoding().count();
        let depth = self.pipeline.depth(self.limits.pipeline_stages);
        // A pipeline works on several plans at once, so each gets its share of the sequences.
        let share = num_decoding.div_ceil(depth);
        let has_pending = self.decoding().any(Sequence::has_pending_sample);
        if self.limits.shares_device() && has_pending {
            // A reply with slow masks would miss the next step anyway, so it stops no other.
            let slots = self.decoding().filter(|it| {
                let sits_out = it.has_pending_sample() && self.needs_mask_first(it, grammars);
                !sits_out && !it.is_sampling_its_last_token()
            });
            return self.take_turn(
                Turn::Lookahead,
                slots.map(|it| it.slot).collect(),
                now,
                grammars,
            );
        }

        let mut ready: Vec<_> = self.decoding().filter(|it| !it.has_pending_sample()).collect();
        if !ready.is_empty() {
            ready.sort_by_key(|sequence| sequence.last_turn);
            let slots = ready.iter().take(if has_room { share } else { 0 }).map(|it| it.slot);
            return self.take_turn(Turn::Ready, slots.collect(), now, grammars);
        }

        if self.may_overlap() && self.in_flight.len() < MAX_OVERLAPPED_PLANS {
            let slots = self.decoding().map(|it| it.slot).collect();
            match self.take_turn(Turn::Overlap, slots, now, grammars) {
                Choice::Made(entries) if entries.is_empty() => {}
                choice => return choice,
            }
        }
        // Rank 0 holds such a plan, and makes no other, until the batch's tokens are back.
        let oldest_turn = self.decoding().map(|sequence| sequence.last_turn).min();
        let oldest = self.decoding().filter(|it| Some(it.last_turn) == oldest_turn);
        let slots: Vec<_> =
            oldest.filter(|it| !it.is_sampling_its_last_token()).map(|it| it.slot).collect();
        if self.limits.lookahead
            && !self.is_prefilling()
            && slots.len() <= share
            && !self.decoding().any(|it| slots.contains(&it.slot) && it.job.is_constrained)
            && self.in_flight.len() <= depth
        {
            return self.take_turn(Turn::Lookahead, slots, now, grammars);
        }
        Choice::Made(Vec::new())
    }

    fn decoding(&self) -> impl Iterator<Item = &Sequence> {
        let decoding = self.running.iter().filter(|sequence| sequence.status == Status::Decoding);
        decoding.filter(|sequence| !self.awaiting_mask.contains(&sequence.job.id))
    }

    /// Whether prompts are using the ranks, or are next to.
    pub(super) fn is_prefilling(&self) -> bool {
        let has_prompts = self.running.iter().any(|sequence| sequence.can_prefill(&self.limits));
        self.pacer.has_chunk_in_flight() || (has_prompts && !self.pacer.is_in_debt())
    }

    /// Whether there is too little real work to fill the pipeline.
    fn may_overlap(&self) -> bool {
        self.decoding().count() < self.pipeline.depth(self.limits.pipeline_stages)
            && !self.is_prefilling()
    }

    fn take_turn(
        &mut self,
        turn: Turn,
        slots: Vec<Slot>,
        now: Instant,
        grammars: &mut dyn Grammars,
    ) -> Choice<Vec<Entry>> {
        let none = Choice::Made(Vec::new());
        if slots.is_empty() {
            return none;
        }
        let size = if turn == Turn::Overlap { 1 } else { slots.len() };
        let depth = self.pipeline.depth(self.limits.pipeline_stages);
        let batch = Batch {
            size,
            num_batches: self.decoding().count().div_ceil(size).min(depth),
            may_overlap: self.may_overlap(),
            limits: &self.limits,
            pipeline: &self.pipeline,
        };
        let runs = if turn == Turn::Overlap { self.runs_in_flight(now) } else { Vec::new() };
        // In the order of `running`, so that a batch's states stay stacked from step to step.
        let mut sequences: Vec<_> =
            self.running.iter_mut().filter(|sequence| slots.contains(&sequence.slot)).collect();
        let speculator = &mut self.speculator;
        let lengths = match turn {
            Turn::Ready => match speculator.first_runs(&mut sequences, &batch, grammars) {
                Choice::Draft(plans) => return Choice::Draft(plans),
                Choice::Made(lengths) => lengths,
            },
            Turn::Overlap => match speculator.next_run(&mut sequences, &runs, &batch, grammars) {
                Choice::Draft(plans) => return Choice::Draft(plans),
                Choice::Made(None) => return none,
                Choice::Made(Some((index, rows))) => {
                    sequences = vec![sequences.swap_remove(index)];
                    vec![rows]
                }
            },
            Turn::Lookahead => {
                // All or none, since a sequence left behind would run in every second step only.
                if !sequences.iter().all(|sequence| sequence.can_run_ahead())
                    || speculator.is_worth_waiting(&mut sequences, &batch, grammars)
                {
                    return none;
                }
                vec![0; size]
            }
        };
        let head_lengths = speculator.head_lengths(&mut sequences, &batch);
        let plan_number = self.num_recorded_plans + self.in_flight.len() as u64;
        let mut entries = Vec::new();
        for (index, sequence) in sequences.into_iter().enumerate() {
            sequence.last_turn = plan_number;
            entries.push(sequence.decode(lengths[index], head_lengths[index], &self.limits));
        }
        Choice::Made(entries)
    }

    fn runs_in_flight(&self, now: Instant) -> Vec<RunInFlight> {
        let runs = self.in_flight.iter().flat_map(|plan| {
            let age_seconds = now.saturating_duration_since(plan.began).as_secs_f64();
            plan.entries.iter().filter(|entry| !entry.is_void).map(move |entry| RunInFlight {
                slot: entry.slot,
                position: entry.position,
                end: entry.end,
                age_seconds,
            })
        });
        runs.collect()
    }
}
