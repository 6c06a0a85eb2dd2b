//! What draft tokens cost on this instance, as measured while it serves.
//!
//! A machine's speed drifts, and a step slows as its context grows. So rows are priced relative to
//! a plain step, and only by a plain step that ran just before them. With lookahead that is a step
//! which was queued ahead, so the price includes the lookahead that a draft forfeits.

use std::collections::{BTreeMap, VecDeque};

use crate::scheduler::recent::{Recent, median};

/// Rows beyond one for each sequence are priced in bands: 1, 2, up to 4, and so on up to this.
const MAX_EXTRA_ROWS: usize = 32;
const NUM_BANDS: usize = MAX_EXTRA_ROWS.ilog2() as usize + 1;

/// A cost counts once it has this many measurements. Until then it is hoped to be at most these
/// shares of a plain step, so that it gets tried.
const MIN_MEASUREMENTS: usize = 3;
const HOPED_ROW: f64 = 0.05;
const HOPED_ROUND: f64 = 0.1;
/// And the draft model is hoped to catch up on this many tokens in the time of a round.
const HOPED_TOKENS_IN_ROUND: f64 = 8.0;

/// A plain step can be compared with one that ends within this many steps after it.
const MAX_REFERENCE_AGE: u64 = 4;
/// A step is kept plain, for comparison, after this many with drafts for each measurement of
/// their price.
const STEPS_BETWEEN_REFERENCES: usize = 8;
/// A price is tried again, as if it were unknown, after this many steps for each of its measurements,
const STEPS_UNTIL_STALE: u64 = 24;
/// but so seldom that such trials lose at most this share of the time.
const RETRY_SHARE: f64 = 0.002;

/// A decode step that no chunk delayed.
#[derive(Clone, Copy)]
pub(in crate::scheduler) struct TimedStep {
    pub(in crate::scheduler) batch_size: usize,
    pub(in crate::scheduler) extra_rows: usize,
    /// That it gave.
    pub(in crate::scheduler) num_tokens: usize,
    pub(in crate::scheduler) seconds: f64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Drafter {
    Model,
    Head,
}

#[derive(Default)]
struct Band {
    /// As a share of a plain step.
    row_price: Recent<15>,
    measured_at: u64,
}

impl Band {
    /// Where shapes are compiled, a step that is slow now and then is no disturbance, but the cost.
    fn row_price(&self, compiles_shapes: bool) -> Option<f64> {
        let prices = &self.row_price;
        let price = if compiles_shapes { prices.warm_mean() } else { prices.median() };
        price.filter(|_| prices.len() >= MIN_MEASUREMENTS).map(|price| price.max(HOPED_ROW / 5.0))
    }

    fn is_stale(&self, num_steps: u64) -> bool {
        num_steps > self.measured_at + STEPS_UNTIL_STALE * self.row_price.len() as u64
    }
}

/// Of the batches whose sizes round up to one power of two.
#[derive(Default)]
struct BatchCosts {
    plain_seconds: Recent<5>,
    bands: [Band; NUM_BANDS],
    /// By [`Drafter`].
    round_seconds: [Recent<9>; 2],
}

#[derive(Default)]
pub(super) struct StepCosts {
    batches: BTreeMap<usize, BatchCosts>,
    /// The latest plain steps that no other has been compared with, and when each ended.
    references: VecDeque<(u64, TimedStep)>,
    num_steps: u64,
    /// Since the last plain step.
    num_drafted_steps: usize,
    needs_reference: bool,
    /// The step from which stale prices may be tried again.
    retry_at: u64,
    catch_up_seconds: Recent<9>,
}

impl StepCosts {
    pub(super) fn record_step(&mut self, step: TimedStep, compiles_shapes: bool) {
        let step = TimedStep { seconds: step.seconds.max(1e-6), ..step };
        self.num_steps += 1;
        self.references.retain(|(ended, _)| ended + MAX_REFERENCE_AGE >= self.num_steps);
        if step.extra_rows > 0 {
            return self.record_drafted_step(step, compiles_shapes);
        }
        self.batch_mut(step.batch_size).plain_seconds.push(step.seconds);
        self.references.push_back((self.num_steps, step));
        self.num_drafted_steps = 0;
        self.needs_reference = false;
    }

    fn record_drafted_step(&mut self, step: TimedStep, compiles_shapes: bool) {
        let TimedStep { batch_size, extra_rows, num_tokens, seconds } = step;
        let reference = self.reference_seconds(batch_size);
        self.references.retain(|(_, plain)| plain.batch_size != batch_size);
        let batch = self.batches.entry(batch_size.next_power_of_two()).or_default();
        let band = &mut batch.bands[band_of(extra_rows)];
        let was_retried = band.row_price.len() >= MIN_MEASUREMENTS && band.is_stale(self.num_steps);
        // Any step might be one that compiles, so none may go unseen.
        let reference = reference.or(batch.plain_seconds.median().filter(|_| compiles_shapes));
        if let Some(plain) = reference {
            band.row_price.push((seconds / plain - 1.0) / extra_rows as f64);
            band.measured_at = self.num_steps;
        }
        self.num_drafted_steps += 1;
        let Some(row_price) = band.row_price(compiles_shapes) else {
            self.needs_reference = true;
            return;
        };
        self.needs_reference =
            self.num_drafted_steps >= STEPS_BETWEEN_REFERENCES * band.row_price.len();
        let cost = 1.0 + row_price * extra_rows as f64;
        if !compiles_shapes {
            batch.plain_seconds.push(seconds / cost);
        }
        if was_retried && reference.is_some() {
            let lost_steps = (cost - num_tokens as f64 / batch_size as f64).max(0.0);
            self.retry_at = self.num_steps + (lost_steps / RETRY_SHARE) as u64;
        }
    }

    pub(super) fn record_round(&mut self, drafter: Drafter, batch_size: usize, seconds: f64) {
        self.batch_mut(batch_size).round_seconds[drafter as usize].push(seconds);
    }

    pub(super) fn record_catch_up(&mut self, num_tokens: usize, seconds: f64) {
        self.catch_up_seconds.push(seconds / num_tokens as f64);
    }

    /// Whether steps must be plain until one has been measured.
    pub(super) fn needs_reference(&self) -> bool {
        self.needs_reference
    }

    /// Whether the next step may try a stale price, and would measure it.
    pub(super) fn may_retry(&self, batch_size: usize) -> bool {
        self.num_steps >= self.retry_at && self.reference_seconds(batch_size).is_some()
    }

    /// See [`super::policy::Costs::work`]. Unset until such a batch has had a plain step.
    pub(super) fn work(
        &self,
        batch_size: usize,
        compiles_shapes: bool,
        retries: bool,
    ) -> Option<Vec<f64>> {
        let batch = self.batches.get(&batch_size.next_power_of_two())?;
        let plain = batch.plain_seconds.median()?;
        let prices = batch.bands.each_ref().map(|band| band.row_price(compiles_shapes));
        let mut work = vec![plain];
        // The most rows that have a price so far, and what they add to a step.
        let (mut priced_rows, mut priced) = (0, 0.0);
        for rows in 1..=MAX_EXTRA_ROWS {
            let band = band_of(rows);
            // Half of what those add may be fixed, and where shapes are compiled, all of it.
            let variable = if compiles_shapes { 0.0 } else { 0.5 * priced };
            let hoped_row = HOPED_ROW.max(variable / priced_rows.max(1) as f64);
            let hoped = priced + hoped_row * (rows - priced_rows) as f64;
            let measured = prices[band].map(|price| price * rows as f64);
            let added = match measured {
                Some(added) if retries && batch.bands[band].is_stale(self.num_steps) => {
                    added.min(hoped)
                }
                Some(added) => added,
                None => hoped,
            };
            if let Some(added) = measured {
                (priced_rows, priced) = (rows, added);
            }
            // Few shapes are used where each is compiled, and one row shows first what that costs.
            let is_usable = rows == 1 || (rows.is_power_of_two() && prices[0].is_some());
            let is_ruled_out = compiles_shapes && !is_usable;
            work.push(if is_ruled_out { f64::INFINITY } else { plain * (1.0 + added) });
        }
        Some(work)
    }

    pub(super) fn round_seconds(&self, drafter: Drafter, batch_size: usize) -> f64 {
        let Some(batch) = self.batches.get(&batch_size.next_power_of_two()) else { return 0.0 };
        let rounds = &batch.round_seconds[drafter as usize];
        let hoped = HOPED_ROUND * batch.plain_seconds.median().unwrap_or(0.0);
        rounds.median().filter(|_| rounds.len() >= MIN_MEASUREMENTS).unwrap_or(hoped)
    }

    /// For each token that the draft model catches up on, if that has been measured. The least
    /// counts, since a long prompt goes in large chunks.
    pub(super) fn measured_catch_up(&self) -> Option<f64> {
        self.catch_up_seconds.min().filter(|_| self.catch_up_seconds.len() >= MIN_MEASUREMENTS)
    }

    pub(super) fn catch_up_seconds(&self, batch_size: usize, num_tokens: usize) -> f64 {
        let hoped = || self.round_seconds(Drafter::Model, batch_size) / HOPED_TOKENS_IN_ROUND;
        num_tokens as f64 * self.measured_catch_up().unwrap_or_else(hoped)
    }

    fn reference_seconds(&self, batch_size: usize) -> Option<f64> {
        let alike = self.references.iter().filter(|(_, plain)| plain.batch_size == batch_size);
        median(alike.rev().take(3).map(|(_, plain)| plain.seconds).collect())
    }

    fn batch_mut(&mut self, batch_size: usize) -> &mut BatchCosts {
        self.batches.entry(batch_size.next_power_of_two()).or_default()
    }
}

fn band_of(extra_rows: usize) -> usize {
    extra_rows.next_power_of_two().ilog2() as usize
}
