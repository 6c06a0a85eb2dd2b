//! Where a step's trip round a pipeline goes, and so how many plans fit in it.

use super::recent::Recent;

/// Bounds the batches in flight, however slow the links are.
const MAX_DEPTH: usize = 16;

/// Until a pipeline has reported its times, these are the figures of a single rank.
#[derive(Default)]
pub(super) struct PipelineTimes {
    /// The seconds that all ranks together spent on a step.
    work: Recent<5>,
    first_share: Recent<9>,
    slowest_share: Recent<9>,
    /// What a trip takes beside the work, without lookahead and with it.
    overhead: Recent<5>,
    lookahead_overhead: Recent<5>,
}

/// A step's way round the ranks.
pub(super) struct Trip {
    pub(super) seconds: f64,
    /// Whether the step was small and queued behind no other. Any other trip only bounds the delay:
    /// taking its waits for delay would put yet more plans in the queues.
    pub(super) is_alone: bool,
    /// Whether rank 0 had built it before the trip began.
    pub(super) ran_ahead: bool,
}

impl PipelineTimes {
    pub(super) fn record(&mut self, stage_seconds: &[f32], trip: Trip) {
        let stages = || stage_seconds.iter().copied().map(f64::from);
        let work: f64 = stages().sum();
        if work <= 0.0 {
            return;
        }
        self.work.push(work);
        self.first_share.push(f64::from(stage_seconds[0]) / work);
        self.slowest_share.push(stages().fold(0.0, f64::max) / work);
        let overhead =
            if trip.ran_ahead { &mut self.lookahead_overhead } else { &mut self.overhead };
        let seconds = trip.seconds - work;
        if trip.is_alone || overhead.median().is_some_and(|usual| seconds < usual) {
            overhead.push(seconds);
        }
    }

    /// Rank 0's share of a step's work.
    pub(super) fn first_share(&self) -> f64 {
        self.first_share.median().unwrap_or(1.0)
    }

    pub(super) fn slowest_share(&self) -> f64 {
        self.slowest_share.median().unwrap_or(1.0)
    }

    /// The seconds that a trip spends on the links.
    pub(super) fn delay(&self) -> f64 {
        self.overhead.median().unwrap_or(0.0).max(0.0)
    }

    /// The seconds by which lookahead shortens a trip. It can hide only a part of rank 0's work.
    pub(super) fn lookahead_gain(&self) -> f64 {
        let Some(ahead) = self.lookahead_overhead.median() else { return 0.0 };
        let most = 0.5 * self.first_share() * self.work.min().unwrap_or(0.0);
        (self.delay() - ahead).clamp(0.0, most)
    }

    /// How many steps like the latest can be in flight without waiting for each other.
    pub(super) fn depth(&self, pipeline_stages: usize) -> usize {
        let Some(work) = self.work.median() else { return pipeline_stages };
        let fitting = (work + self.delay()) / (self.slowest_share() * work);
        (fitting as usize).min(MAX_DEPTH).max(pipeline_stages)
    }
}
