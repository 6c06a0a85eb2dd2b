//! Decides every step: who runs, on how many tokens, and from which cached prefix. It handles
//! no tensors and is told the time, so it is tested against a model that is a hash function.
//!
//! Call [`Scheduler::schedule`] until it gives nothing, and [`Scheduler::record`] with the output
//! of each step, in order.

mod admission;
mod chunk_times;
mod content;
mod decoding;
mod disk;
mod images;
mod in_flight;
mod job;
mod limits;
mod long_prompts;
mod masks;
mod outputs;
mod pacer;
mod pipeline_times;
mod prefill;
mod prefix_cache;
mod recent;
mod sequence;
mod speculation;
mod stats;
mod steps;
#[cfg(test)]
mod tests;
mod transfers;

use std::collections::VecDeque;

use exo_types::runner::{RequestId, SchedulerStats};

pub(crate) use self::content::Content;
use self::disk::DiskTier;
pub(crate) use self::disk::{OnDisk, Unsaved};
use self::in_flight::InFlightPlan;
pub(crate) use self::job::{Job, Link, Scoring};
pub(crate) use self::limits::{Demand, Limits};
use self::pacer::Pacer;
pub(crate) use self::pacer::WARM_UP_LENGTH;
use self::pipeline_times::PipelineTimes;
use self::prefix_cache::PrefixCache;
use self::sequence::Sequence;
pub(crate) use self::speculation::Grammars;
use self::speculation::Speculator;
pub(crate) use self::steps::Work;
use crate::protocol::{CacheChange, Sample, Slot};

#[derive(Debug, PartialEq)]
pub(crate) enum SequenceEvent {
    /// The sequence has a place in the batch. That happens again after each preemption.
    Admitted {
        num_cached_tokens: usize,
    },
    Prefilled {
        num_computed: usize,
    },
    /// For the prompt's next tokens, from its second on. None is reported twice.
    Scored(Vec<Sample>),
    /// The prompt of a job that wants no reply has been computed, and the sequence has left.
    EndedWithoutReply,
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

pub(crate) struct Scheduler {
    limits: Limits,
    waiting: VecDeque<Job>,
    /// Oldest first.
    running: Vec<Sequence>,
    /// Requests that sit out the steps until their grammar's next mask has been computed.
    awaiting_mask: Vec<RequestId>,
    prefix_cache: PrefixCache,
    disk: DiskTier,
    /// The plans whose output has not been recorded, oldest first.
    in_flight: VecDeque<InFlightPlan>,
    num_recorded_plans: u64,
    pacer: Pacer,
    pipeline: PipelineTimes,
    speculator: Speculator,
    /// Only the counters are kept up to date.
    stats: SchedulerStats,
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
            disk: DiskTier::default(),
            in_flight: VecDeque::new(),
            num_recorded_plans: 0,
            pacer: Pacer::default(),
            pipeline: PipelineTimes::default(),
            speculator: Speculator::default(),
            stats: SchedulerStats::default(),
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
        self.forget_restore(id);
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
}
