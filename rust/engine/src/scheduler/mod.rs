//! Decides every step: who runs, on how many tokens, and from which cached prefix. It handles
//! no tensors and reads no clock, so it is tested against a model that is a hash function.
//!
//! Call [`Scheduler::plan`] until it gives nothing, and [`Scheduler::record`] with the outcome
//! of each plan, in order.

mod admission;
mod images;
mod linked;
mod lookup;
mod retained;
mod sequence;

use std::collections::VecDeque;

use exo_types::runner::RequestId;
use exo_types::sampling::Sampling;
use exo_vision::Images;

pub(crate) use self::linked::{Link, Standing};
use self::retained::Retained;
use self::sequence::Sequence;
use crate::memory::{Capacity, longest};
use crate::plan::{CacheChange, Entry, Outcome, Plan, Sample, Slot};
use crate::sampling::Sampler;

/// Requests that may wait for a place in the batch.
pub(crate) const MAX_WAITING: usize = 256;

/// Rows up to which a step takes little longer than one row, so that guesses are nearly free.
const CHEAP_ROWS: usize = 8;

/// A request, as far as scheduling goes.
pub(crate) struct Job {
    pub(crate) id: RequestId,
    /// The prompt, then any part of the reply that is being resumed.
    pub(crate) tokens: Vec<u32>,
    pub(crate) images: Images,
    pub(crate) prompt_length: usize,
    /// The length at which the reply is cut off; more than `tokens`, at most `Limits::context`.
    pub(crate) max_length: usize,
    pub(crate) sampler: Sampler,
    pub(crate) use_prefix_cache: bool,
    pub(crate) speculate: bool,
    /// Lengths at which a later prompt is likely to branch off. Caches that cannot be cut back
    /// are copied there.
    pub(crate) boundaries: Vec<usize>,
    pub(crate) link: Link,
}

impl Job {
    /// A short greedy reply that shares no cache.
    pub(crate) fn plain(id: RequestId, tokens: Vec<u32>, max_length: usize) -> Self {
        Self {
            id,
            prompt_length: tokens.len(),
            tokens,
            images: Images::default(),
            max_length,
            sampler: Sampler::new(&Sampling::default()),
            use_prefix_cache: false,
            speculate: false,
            boundaries: Vec::new(),
            link: Link::None,
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Limits {
    pub(crate) max_running: usize,
    /// Pipeline stages, each of which can work on a different plan.
    pub(crate) stages: usize,
    /// Whether a step may be queued before the tokens of the last one are known.
    pub(crate) lookahead: bool,
    /// Whether there is a draft model, to guess where the prompt gives no hint.
    pub(crate) drafts: bool,
    /// The most prompt tokens in a step.
    pub(crate) chunk: usize,
    /// The same while other sequences decode, whose next token waits for the step.
    pub(crate) shared_chunk: usize,
    /// By rank.
    pub(crate) capacities: Vec<Capacity>,
    /// The share of each capacity that finished sequences may keep.
    pub(crate) retained_share: f64,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Notice {
    /// The sequence has a place in the batch, and `cached` tokens need no computing.
    Admitted {
        cached: usize,
    },
    Prefilled {
        tokens: usize,
    },
    /// If `last`, the sequence has reached its `max_length` and has left the scheduler.
    Drawn {
        sample: Sample,
        last: bool,
    },
    /// The logits were not numbers. The sequence has left the scheduler.
    Broken,
}

/// What a plan in flight will report on, entry by entry.
struct Flown {
    slot: Slot,
    /// The cache's length after the entry.
    end: usize,
    /// Set if the entry draws.
    guesses: Option<usize>,
}

pub(crate) struct Scheduler {
    limits: Limits,
    waiting: VecDeque<Sequence>,
    /// Oldest first.
    running: Vec<Sequence>,
    retained: Retained,
    in_flight: VecDeque<Vec<Flown>>,
    changes: Vec<CacheChange>,
    notices: Vec<(RequestId, Notice)>,
    slots_made: Slot,
    /// The sequence that the tower is working for.
    looking: Option<Slot>,
}

impl Scheduler {
    pub(crate) fn new(limits: Limits) -> Self {
        Self {
            limits,
            waiting: VecDeque::new(),
            running: Vec::new(),
            retained: Retained::default(),
            in_flight: VecDeque::new(),
            changes: Vec::new(),
            notices: Vec::new(),
            slots_made: 0,
            looking: None,
        }
    }

    pub(crate) fn has_room_to_wait(&self) -> bool {
        self.waiting.len() < MAX_WAITING
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty() && self.in_flight.is_empty()
    }

    pub(crate) fn has_plans_in_flight(&self) -> bool {
        !self.in_flight.is_empty()
    }

    pub(crate) fn submit(&mut self, job: Job) {
        self.waiting.push_back(Sequence::new(job));
    }

    /// Ends a sequence that stopped or was cancelled. What it computed stays as a cached prefix.
    pub(crate) fn finish(&mut self, id: RequestId) {
        self.waiting.retain(|sequence| sequence.job.id != id);
        if let Some(index) = self.running.iter().position(|sequence| sequence.job.id == id) {
            let sequence = self.running.remove(index);
            self.release(&sequence);
        }
    }

    pub(crate) fn request_in(&self, slot: Slot) -> Option<RequestId> {
        self.running.iter().find(|sequence| sequence.slot == slot).map(|sequence| sequence.job.id)
    }

    pub(crate) fn is_in_prompt(&self, slot: Slot, position: usize) -> bool {
        self.running.iter().any(|it| it.slot == slot && position < it.job.prompt_length)
    }

    /// What has happened to each request since the last call.
    pub(crate) fn take_notices(&mut self) -> Vec<(RequestId, Notice)> {
        std::mem::take(&mut self.notices)
    }

    pub(crate) fn plan(&mut self) -> Option<Plan> {
        let depth = if self.limits.lookahead { 2 } else { self.limits.stages };
        if self.in_flight.len() >= depth {
            return None;
        }
        self.make_room();
        self.admit();
        let mut entries = self.decode_entries();
        entries.extend(self.prefill_entries());
        if entries.is_empty() && self.changes.is_empty() {
            return None;
        }
        let flown = |entry: &Entry| Flown {
            slot: entry.slot,
            end: entry.position + entry.feed.rows(),
            guesses: entry.draw.as_ref().map(|draw| draw.guesses),
        };
        self.in_flight.push_back(entries.iter().map(flown).collect());
        let plan = Plan { changes: std::mem::take(&mut self.changes), entries, traced: false };
        self.snapshot_boundaries();
        Some(plan)
    }

    /// Takes the outcome of the oldest plan in flight.
    pub(crate) fn record(&mut self, outcome: Outcome) {
        let mut outcome = outcome.into_iter();
        for flown in self.in_flight.pop_front().unwrap_or_default() {
            let samples =
                flown.guesses.map(|guesses| (guesses, outcome.next().unwrap_or_default()));
            // A sequence that has ended or been set aside since has no use for this.
            let Some(sequence) =
                self.running.iter_mut().find(|sequence| sequence.slot == flown.slot)
            else {
                continue;
            };
            let id = sequence.job.id;
            let Some((guesses, samples)) = samples else {
                self.notices.push((id, Notice::Prefilled { tokens: flown.end }));
                continue;
            };
            if samples.is_empty() {
                sequence.job.use_prefix_cache = false;
                self.notices.push((id, Notice::Broken));
                self.finish(id);
                continue;
            }
            sequence.drew(guesses, samples.len());
            for sample in samples {
                sequence.push(sample.token);
                self.notices.push((id, Notice::Drawn { sample, last: sequence.is_complete() }));
            }
            if sequence.is_complete() {
                self.finish(id);
            }
        }
    }

    fn decode_entries(&mut self) -> Vec<Entry> {
        let decoding = self.running.iter().filter(|sequence| sequence.is_decoding()).count();
        // A pipeline works on several plans at once, so each gets its share of the sequences.
        let share = decoding.div_ceil(self.limits.stages);
        let rewind = self.limits.rewind();
        // Each guess has a new shape, and the prompt's are too seldom right to pay for compiling it.
        let compiles = self.limits.capacities.iter().any(|rank| rank.compiles_shapes);
        let cheap_rows = if compiles && !self.limits.drafts { 1 } else { CHEAP_ROWS };
        let guesses =
            (cheap_rows / share.max(1)).saturating_sub(1).min(rewind.unwrap_or(usize::MAX));

        if self.limits.lookahead && self.running.iter().any(Sequence::is_drawing) {
            // All or none, since a sequence left behind would run in every second step only.
            let decoders = self.running.iter_mut().filter(|sequence| sequence.is_decoding());
            let decoders: Vec<_> =
                decoders.filter(|sequence| !sequence.is_drawing_last()).collect();
            if !decoders.iter().all(|sequence| sequence.can_run_ahead(guesses)) {
                return Vec::new();
            }
            return decoders
                .into_iter()
                .map(|sequence| sequence.decode(0, false, rewind))
                .collect();
        }
        let ready = self
            .running
            .iter_mut()
            .filter(|sequence| sequence.is_decoding() && !sequence.is_drawing());
        let mut ready: Vec<_> = ready.collect();
        ready.sort_by_key(|sequence| sequence.last_turn);
        let turn = ready.last().map_or(0, |sequence| sequence.last_turn + 1);
        let entries = ready.into_iter().take(share).map(|sequence| {
            sequence.last_turn = turn;
            sequence.decode(guesses, self.limits.drafts, rewind)
        });
        entries.collect()
    }

    /// The oldest prompt is sure of half of the step. Shorter ones may take the other half, so
    /// that a quick question is not stuck behind a long document.
    fn prefill_entries(&mut self) -> Vec<Entry> {
        let shared = self.running.iter().any(Sequence::is_decoding);
        let mut left = if shared { self.limits.shared_chunk } else { self.limits.chunk };
        let rewind = self.limits.rewind();
        let mut prompts: Vec<_> =
            self.running.iter_mut().filter(|sequence| sequence.is_prefilling()).collect();
        prompts.retain(|sequence| sequence.unseen(self.limits.chunk).is_none());
        let Some(oldest) = prompts.first().map(|sequence| (sequence.slot, sequence.unfed())) else {
            return Vec::new();
        };
        let mut promised = oldest.1.min(left.div_ceil(2));
        prompts.sort_by_key(|sequence| sequence.unfed());
        let mut entries = Vec::new();
        for sequence in prompts {
            if sequence.slot == oldest.0 {
                promised = 0;
            }
            if left > promised {
                let entry = sequence.prefill(left - promised, rewind);
                left = left.saturating_sub(entry.feed.rows());
                entries.push(entry);
            }
        }
        entries
    }
}

impl Limits {
    /// How far back every rank's cache can be cut; unset means all the way.
    fn rewind(&self) -> Option<usize> {
        self.capacities.iter().filter_map(|capacity| capacity.costs.rewind).min()
    }

    /// Whether caches of these lengths fit in `share` of every rank's capacity.
    fn fit(&self, lengths: impl Iterator<Item = usize> + Clone, share: f64) -> bool {
        self.capacities.iter().all(|capacity| {
            let bytes: u64 = lengths.clone().map(|tokens| capacity.costs.bytes(tokens)).sum();
            bytes as f64 <= capacity.bytes as f64 * share
        })
    }

    /// The longest sequence that fits alone, up to `wanted`.
    pub(crate) fn context(&self, wanted: usize) -> usize {
        longest(wanted, |tokens| self.fit([tokens].into_iter(), 1.0))
    }
}

#[cfg(test)]
mod tests;
