//! How long recent steps with a prefill chunk took, and so how long the next one would.

use std::collections::{BTreeMap, VecDeque};

/// Older measurements are forgotten, so that every size worth trying is tried again.
const MAX_MEASUREMENTS: usize = 32;
/// Of one size, the fastest of this many counts, since a disturbance only ever adds time.
const MEASUREMENTS_COMPARED: usize = 3;
/// The position at which attention is taken to double a token's cost. That is true of the smallest
/// models, and overestimates the others until a chunk at that depth has been measured.
const DOUBLING_POSITION: f64 = 4096.0;
/// Chunks whose assumed costs for a token are within this ratio count as equally deep.
const SIMILAR_COST_RATIO: f64 = 1.5;
/// Twice the rows are taken to need this much more time at least, since noise can hide a trend.
const MIN_DOUBLING_COST: f64 = 1.4;

/// What decides the time of a step that has prompt tokens.
#[derive(Clone, Copy, Debug)]
pub(super) struct Chunk {
    /// Of the whole step, with those that decode.
    pub(super) rows: usize,
    /// Of the prompt's first row.
    pub(super) position: usize,
    /// Whether every row needs its logits.
    pub(super) is_scored: bool,
}

impl Chunk {
    fn cost_of_token(self) -> f64 {
        1.0 + self.position as f64 / DOUBLING_POSITION
    }

    fn is_like(self, other: Self) -> bool {
        let ratio = self.cost_of_token() / other.cost_of_token();
        (self.rows, self.is_scored) == (other.rows, other.is_scored)
            && ratio.max(ratio.recip()) <= SIMILAR_COST_RATIO
    }
}

/// In seconds.
#[derive(Default)]
pub(super) struct ChunkTimes {
    /// Newest first.
    recent: VecDeque<(Chunk, f64)>,
    /// The fastest ever, by rows, of the sizes that recur.
    best: BTreeMap<usize, f64>,
}

impl ChunkTimes {
    pub(super) fn record(&mut self, chunk: Chunk, seconds: f64) {
        self.recent.push_front((chunk, seconds));
        self.recent.truncate(MAX_MEASUREMENTS);
        if chunk.rows.is_power_of_two() {
            let best = self.best.entry(chunk.rows).or_insert(seconds);
            *best = best.min(seconds);
        }
    }

    /// How much faster this size makes a prompt than half of it, when nothing disturbs either.
    pub(super) fn best_gain_over_half(&self, chunk: Chunk) -> Option<f64> {
        Some(2.0 * self.best.get(&(chunk.rows / 2))? / self.best.get(&chunk.rows)?)
    }

    /// Unset if no such chunk has run lately.
    pub(super) fn measured(&self, chunk: Chunk) -> Option<f64> {
        self.latest_times(chunk).reduce(f64::min)
    }

    /// Of the times that [`Self::measured`] compares.
    pub(super) fn slowest(&self, chunk: Chunk) -> f64 {
        self.latest_times(chunk).fold(0.0, f64::max)
    }

    pub(super) fn is_repeated(&self, chunk: Chunk) -> bool {
        self.latest_times(chunk).count() > 1
    }

    fn latest_times(&self, chunk: Chunk) -> impl Iterator<Item = f64> {
        let alike = self.recent.iter().filter(move |(other, _)| other.is_like(chunk));
        alike.take(MEASUREMENTS_COMPARED).map(|&(_, seconds)| seconds)
    }

    /// As [`Self::estimate`], but from the two sizes below where both have been measured. That shows
    /// how much of their time is fixed, as the reading of experts nearly is.
    pub(super) fn estimate_by_trend(&self, chunk: Chunk) -> f64 {
        let smaller = |divisor| self.measured(Chunk { rows: chunk.rows / divisor, ..chunk });
        match (self.measured(chunk), smaller(2), smaller(4)) {
            (None, Some(half), Some(quarter)) => {
                let by_trend = half + 2.0 * (half - quarter);
                self.estimate(chunk).min(by_trend.max(MIN_DOUBLING_COST * half))
            }
            _ => self.estimate(chunk),
        }
    }

    /// Infinite before the first measurement.
    pub(super) fn estimate(&self, chunk: Chunk) -> f64 {
        let scaled = self.recent.iter().map(|&(other, seconds)| {
            // A shallower chunk is not assumed to be quicker, since attention may cost next to nothing.
            let depth = (chunk.cost_of_token() / other.cost_of_token()).max(1.0);
            seconds * depth * chunk.rows as f64 / other.rows as f64
        });
        self.measured(chunk).unwrap_or_else(|| scaled.fold(f64::INFINITY, f64::min))
    }
}
