//! How many draft tokens are worth verifying. These are pure functions of costs and chances.
//!
//! A batch gets the drafts that give it the most tokens a second. A reply that has a pipeline
//! largely to itself may also have runs in flight behind its first. Such a run is worth the time
//! that its tokens would take without it, less the time that it adds, if it turns out valid. If
//! it is void, it costs whatever time rank 0 is still busy with it when there is real work again.

use exo_types::runner::MAX_DRAFT_TOKENS;

pub(super) const MAX_RUN_ROWS: usize = MAX_DRAFT_TOKENS + 1;

/// Drafts must promise this much more speed than a plain step, since every cost is an estimate.
const MIN_SPEED_UP: f64 = 1.03;
/// A void run is charged this share of its time even on an idle rank, which may share its machine.
const IDLE_PRICE: f64 = 0.1;

/// In seconds, for a step of one batch.
#[derive(Clone, Debug)]
pub(super) struct Costs {
    /// On all ranks together, by the rows beyond one for each sequence. A step may have no more
    /// than are listed, and none whose cost is infinite.
    pub(super) work: Vec<f64>,
    /// Of drafting one more token for every sequence.
    pub(super) round: f64,
    /// The shares of the work that fall to rank 0 and to the slowest rank.
    pub(super) first_share: f64,
    pub(super) slowest_share: f64,
    /// On the links.
    pub(super) delay: f64,
    /// What a plain step saves in a pipeline by being built before its token is back.
    pub(super) lookahead_gain: f64,
    /// How many batches take turns on the ranks.
    pub(super) num_batches: usize,
}

impl Costs {
    pub(super) fn work(&self, extra_rows: usize) -> f64 {
        self.work.get(extra_rows).copied().unwrap_or(f64::INFINITY)
    }

    fn trip(&self, extra_rows: usize) -> f64 {
        self.work(extra_rows) + self.delay
    }

    fn on_first_rank(&self, extra_rows: usize, drafting: f64) -> f64 {
        drafting + self.first_share * self.work(extra_rows)
    }

    /// The least time from one step of the batch to its next.
    fn interval(&self, extra_rows: usize, drafting: f64) -> f64 {
        let slowest = self.slowest_share * self.work(extra_rows);
        self.num_batches as f64 * self.on_first_rank(extra_rows, drafting).max(slowest)
    }

    /// That time, if each step waits for the verdict on the one before.
    fn turn(&self, extra_rows: usize, drafting: f64) -> f64 {
        let gain = if extra_rows == 0 && drafting == 0.0 { self.lookahead_gain } else { 0.0 };
        (drafting + self.trip(extra_rows)).max(self.interval(extra_rows, drafting)) - gain
    }

    /// For each reply of a batch whose drafts are all right at this rate, and take `round` to make.
    pub(super) fn seconds_per_token(&self, batch_size: usize, rate: f64, round: f64) -> f64 {
        let with_drafts = (1..MAX_RUN_ROWS).map(|count| {
            let seconds = self.turn(count * batch_size, count as f64 * round);
            MIN_SPEED_UP * seconds / tokens_of_run(count + 1, rate)
        });
        with_drafts.fold(self.turn(0, 0.0), f64::min)
    }
}

/// The draft tokens that a sequence could have next.
#[derive(Clone, Debug, Default)]
pub(super) struct Offer {
    /// That each is right, if all before it are.
    pub(super) chances: Vec<f64>,
    /// How many exist. Each of the others takes a round of drafting.
    pub(super) num_ready: usize,
    /// How many rounds went into those.
    pub(super) num_rounds_spent: usize,
    /// Whether the source can go on past them without a verdict, as the last of them would.
    pub(super) is_endless: bool,
}

impl Offer {
    /// The offer as it will be once another token has been sampled. Drafts that exist are of use
    /// only if their first was that token.
    pub(super) fn skip_first(&mut self) {
        if self.num_ready > 0 {
            let survival = self.chances.remove(0);
            self.num_ready -= 1;
            if let Some(next) = self.chances.first_mut().filter(|_| self.num_ready > 0) {
                *next *= survival;
            }
        }
    }

    /// How many of the `wanted` drafts it has.
    pub(super) fn up_to(&self, wanted: usize) -> usize {
        self.chances.len().min(wanted).min(MAX_DRAFT_TOKENS)
    }

    fn rounds_for(&self, count: usize) -> usize {
        count.saturating_sub(self.num_ready)
    }

    /// That the first `count` are all right.
    pub(super) fn chance_of(&self, count: usize) -> f64 {
        self.chances.get(..count).map_or(0.0, |chances| chances.iter().product())
    }

    /// The expected number that are accepted, of the first `count`.
    fn num_accepted(&self, count: usize) -> f64 {
        (1..=count).map(|count| self.chance_of(count)).sum()
    }
}

/// A verdict that is on its way.
#[derive(Clone, Copy, Debug)]
pub(super) struct Due {
    pub(super) seconds: f64,
    /// That it leaves a sequence with no valid run in flight, which then needs rank 0 at once.
    pub(super) restart_chance: f64,
}

/// The number of draft tokens for each sequence of a batch that has no run in flight.
pub(super) fn draft_lengths(offers: &[Offer], costs: &Costs) -> Vec<usize> {
    let mut rows = Vec::new();
    for (index, offer) in offers.iter().enumerate() {
        let counts = 1..=offer.chances.len().min(MAX_RUN_ROWS - 1);
        rows.extend(counts.map(|count| (offer.chance_of(count), index)));
    }
    // The sort is stable, so a sequence's drafts stay in order.
    rows.sort_by(|a, b| b.0.total_cmp(&a.0));

    let spent = offers.iter().map(|offer| offer.num_rounds_spent).max().unwrap_or(0);
    let seconds = |rows, rounds| costs.turn(rows, (spent + rounds) as f64 * costs.round);
    let mut lengths = vec![0; offers.len()];
    let (mut tokens, mut rounds) = (offers.len() as f64, 0);
    let mut best = (MIN_SPEED_UP * tokens / seconds(0, 0), lengths.clone());
    for (num_rows, (chance, index)) in (1..costs.work.len()).zip(rows) {
        lengths[index] += 1;
        tokens += chance;
        rounds = offers[index].rounds_for(lengths[index]).max(rounds);
        let speed = tokens / seconds(num_rows, rounds);
        if speed > best.0 {
            best = (speed, lengths.clone());
        }
    }
    best.1
}

/// Plans the runs of one sequence in a pipeline that has room for several.
pub(super) struct Overlap<'a> {
    costs: &'a Costs,
    offer: &'a Offer,
    /// What a token takes with one run in flight at a time.
    token_seconds: f64,
    /// The time that runs behind runs save, from a first token that is right to one that is wrong.
    streak_gain: f64,
}

impl<'a> Overlap<'a> {
    pub(super) fn new(offer: &'a Offer, costs: &'a Costs) -> Self {
        let rate = offer.chances.last().copied().unwrap_or(0.0);
        let round = if offer.num_ready < offer.chances.len() { costs.round } else { 0.0 };
        let token_seconds = costs.seconds_per_token(1, rate, round);
        let gains = (1..=MAX_RUN_ROWS).filter(|_| offer.is_endless).map(|rows| {
            let seconds = costs.interval(rows - 1, rows as f64 * round);
            (token_seconds * tokens_of_run(rows, rate) - seconds) / (1.0 - rate.powi(rows as i32))
        });
        Self { costs, offer, token_seconds, streak_gain: gains.fold(0.0, f64::max) }
    }

    /// The number of draft tokens after a token that is known. It is fewer than a run on its own
    /// would have, where the rest can follow while it is on its way.
    pub(super) fn first_run(&self) -> usize {
        let Self { costs, offer, .. } = *self;
        let gain = |count: usize| {
            let drafting = offer.rounds_for(count) as f64 * costs.round;
            let tokens = 1.0 + offer.num_accepted(count);
            let seconds = costs.trip(count) - costs.on_first_rank(count, 0.0);
            let verdict = Due { seconds, restart_chance: 1.0 - offer.chance_of(count + 1) };
            let next = self.best_run(count, 1.0, seconds, &[verdict]);
            self.token_seconds * tokens - costs.turn(count, drafting) + next.map_or(0.0, |it| it.1)
        };
        let counts = 1..=offer.chances.len().min(MAX_RUN_ROWS - 1);
        let possible = counts.filter(|&count| costs.work(count).is_finite());
        let plain = gain(0) + (MIN_SPEED_UP - 1.0) * self.token_seconds;
        let gains = possible.map(|count| (count, gain(count)));
        gains.fold((0, plain), |best, other| if other.1 > best.1 { other } else { best }).0
    }

    /// The rows of a run to start now, and the seconds that it is expected to save. The drafts in
    /// flight are all right with `chance_so_far`, and the last of them is verified in `last_due`.
    pub(super) fn next_run(
        &self,
        chance_so_far: f64,
        last_due: f64,
        verdicts: &[Due],
    ) -> Option<(usize, f64)> {
        self.best_run(0, chance_so_far, last_due, verdicts)
    }

    /// As [`Self::next_run`], once the offer's first `start` tokens are in flight too.
    fn best_run(
        &self,
        start: usize,
        chance_so_far: f64,
        last_due: f64,
        verdicts: &[Due],
    ) -> Option<(usize, f64)> {
        let Self { costs, offer, .. } = *self;
        let valid = chance_so_far * offer.chance_of(start + 1);
        let gain = |rows: usize| {
            let rounds = offer.rounds_for(start + rows) - offer.rounds_for(start);
            let drafting = rounds as f64 * costs.round;
            let tokens = offer.num_accepted(start + rows) - offer.num_accepted(start);
            let added = (drafting + costs.trip(rows - 1) - last_due)
                .max(costs.slowest_share * costs.work(rows - 1));
            let later = offer.chance_of(start + rows + 1) * self.streak_gain;
            let busy = costs.on_first_rank(rows - 1, drafting);
            let waits = verdicts.iter().map(|it| it.restart_chance * (busy - it.seconds).max(0.0));
            let loss =
                waits.sum::<f64>() + IDLE_PRICE * (1.0 - valid) * busy + costs.lookahead_gain;
            chance_so_far * (self.token_seconds * tokens + later) - valid * added - loss
        };
        let least = (MIN_SPEED_UP - 1.0) * self.token_seconds * valid;
        let sizes = 1..=(offer.chances.len() - start).min(MAX_RUN_ROWS);
        let possible = sizes.filter(|rows| costs.work(rows - 1).is_finite());
        let gains = possible.map(|rows| (rows, gain(rows))).filter(|&(_, gain)| gain > least);
        gains.max_by(|a, b| a.1.total_cmp(&b.1))
    }
}

/// The expected tokens of a valid run, whose drafts are right at this rate.
fn tokens_of_run(rows: usize, rate: f64) -> f64 {
    (0..rows as i32).map(|count| rate.powi(count)).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A step takes a second, and each further row `row`.
    fn one_rank(row: f64, round: f64) -> Costs {
        let work = (0..=32).map(|rows| 1.0 + row * f64::from(rows)).collect();
        Costs {
            work,
            round,
            first_share: 1.0,
            slowest_share: 1.0,
            delay: 0.0,
            lookahead_gain: 0.0,
            num_batches: 1,
        }
    }

    fn pipeline(stages: f64, delay: f64) -> Costs {
        let share = 1.0 / stages;
        Costs { first_share: share, slowest_share: share, delay, ..one_rank(0.1, 0.3) }
    }

    fn undrafted(rate: f64) -> Offer {
        Offer { chances: vec![rate; 16], is_endless: true, ..Offer::default() }
    }

    #[test]
    fn drafts_shorten_as_they_get_dearer_or_less_likely() {
        let length = |rate, row, round| draft_lengths(&[undrafted(rate)], &one_rank(row, round))[0];
        assert_eq!([0.95, 0.7, 0.45, 0.2].map(|rate| length(rate, 0.1, 0.1)), [7, 3, 1, 0]);
        assert_eq!([0.0, 0.3, 0.7].map(|row| length(0.7, row, 0.05)), [6, 2, 0]);
        assert_eq!([0.0, 0.3, 0.7].map(|round| length(0.7, 0.05, round)), [6, 2, 0]);
    }

    #[test]
    fn a_batch_gives_its_rows_to_the_likeliest_drafts() {
        let ready = |rate| Offer { num_ready: 16, ..undrafted(rate) };
        let offers = [ready(0.2), ready(0.9), Offer::default(), ready(0.6)];
        assert_eq!(draft_lengths(&offers, &one_rank(0.1, 9.0)), [0, 6, 0, 1]);
    }

    #[test]
    fn a_slow_link_gets_a_short_first_run_and_more_behind_it() {
        let (offer, costs) = (undrafted(0.8), pipeline(3.0, 6.0));
        let overlap = Overlap::new(&offer, &costs);
        assert!(overlap.first_run() < draft_lengths(&[undrafted(0.8)], &costs)[0]);
        let verdict = Due { seconds: 6.5, restart_chance: 0.5 };
        assert!(overlap.next_run(0.64, 6.5, &[verdict]).is_some());
    }

    #[test]
    fn no_run_starts_that_would_probably_hold_up_real_work() {
        let (offer, costs) = (undrafted(0.5), pipeline(2.0, 0.0));
        let verdict = Due { seconds: 0.1, restart_chance: 0.875 };
        assert_eq!(Overlap::new(&offer, &costs).next_run(0.25, 0.1, &[verdict]), None);
    }
}
