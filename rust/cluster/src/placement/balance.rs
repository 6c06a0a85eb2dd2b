//! Moves a pipeline's cuts to where its measured ranks make it fastest.
//!
//! One reply passes through the stages in turn, so it gains from every layer on a faster node.
//! Prompts and batches keep all stages busy, and go at the pace of the slowest. The two disagree
//! only between unlike nodes, and then one percent of either is worth one percent of the other.

use exo_types::Sharding;

use super::drafters::Drafters;
use super::model::{Model, ROOMY_CONTEXT, Share};
use super::plan::{Plan, levelled_rates};
use super::pool::{Member, Pool};
use super::speed::{Prediction, Rates};

/// Balancing may halve the context, and more where it still leaves this many tokens.
const LONG_CONTEXT: u32 = 65_536;
/// A typical step of a batch, whose sequences are divided between the steps in flight.
const BATCH_ROWS: i32 = 4;
/// The slowest stage is taken as this norm of all. The plain maximum would see no gain in
/// relieving one of two equally slow stages.
const NORM: i32 = 16;
/// A move must shorten the time by this factor,
const LEAST_GAIN: f64 = 1.001;
/// and another first rank by this one.
const LEAST_GAIN_OF_ORDER: f64 = 1.05;
/// A ring of up to this many ranks is tried with each as the first.
const MAX_ROTATED: usize = 4;
/// For one order. Each division that is tried counts once for each of its ranks.
const MAX_TRIED_RANKS: usize = 30_000;

/// The same nodes with better shares, and with every drafter that they had room for.
pub(super) fn balanced(model: &Model, pool: &Pool<'_>, plan: Plan) -> Plan {
    let count = plan.ranks.len();
    let is_measured = plan.ranks.iter().any(|&member| pool.members[member].is_measured);
    // An image model's blocks were divided by speed from the start.
    if count == 1 || plan.sharding() == Sharding::Tensor || !is_measured || model.image.is_some() {
        return plan;
    }
    let present = plan.context(model, pool);
    let context = (present / 2).clamp(ROOMY_CONTEXT, LONG_CONTEXT).min(present);
    let (mut best, mut least_cost) = Stages::new(model, pool, &plan, context).improve();
    // The first and the last rank have more to do, and only the first uses its draft model.
    let mut ranks = plan.ranks.clone();
    for _ in 1..if count <= MAX_ROTATED { count } else { 0 } {
        ranks.rotate_left(1);
        let rotated = Plan::new(model, pool, Sharding::Pipeline, &ranks, context);
        let Some(rotated) = rotated.filter(|it| it.context(model, pool) >= context) else {
            continue;
        };
        let (other, cost) = Stages::new(model, pool, &rotated, context).improve();
        if cost * LEAST_GAIN_OF_ORDER < least_cost {
            (best, least_cost) = (other, cost);
        }
    }
    best
}

/// A pipeline whose cuts may move.
struct Stages<'a> {
    model: &'a Model,
    pool: &'a Pool<'a>,
    plan: &'a Plan,
    members: Vec<&'a Member<'a>>,
    rates: Vec<Rates>,
    /// What every rank must keep room for.
    context: u32,
}

impl<'a> Stages<'a> {
    fn new(model: &'a Model, pool: &'a Pool<'a>, plan: &'a Plan, context: u32) -> Self {
        let members = pool.select(&plan.ranks);
        Self { model, pool, plan, rates: levelled_rates(&members), members, context }
    }

    /// Passes layers from one rank to another for as long as that lowers the cost.
    fn improve(&self) -> (Plan, f64) {
        let count = self.members.len();
        let mut shares = self.plan.shares.clone();
        let mut cost = self.cost(&shares);
        let pairs = (0..count).flat_map(|giver| (0..count).map(move |taker| (giver, taker)));
        let pairs = pairs.filter(|(giver, taker)| giver != taker);
        let mut failures = 0;
        for (giver, taker) in pairs.cycle().take(MAX_TRIED_RANKS / count) {
            let moved = self.moved(&shares, giver, taker).map(|it| (self.cost(&it), it));
            match moved.filter(|(new, it)| new * LEAST_GAIN < cost && self.fit(it)) {
                Some(better) => ((cost, shares), failures) = (better, 0),
                None => failures += 1,
            }
            if failures == count * (count - 1) {
                break;
            }
        }
        (Plan::with_shares(self.model, self.pool, &self.plan.ranks, shares), cost)
    }

    /// Every cut between the two ranks moves to the next legal one on the giver's side. Unset if
    /// that leaves the giver nothing.
    fn moved(&self, shares: &[Share], giver: usize, taker: usize) -> Option<Vec<Share>> {
        let bounds = &self.model.bounds;
        let starts = shares.iter().map(|share| self.model.layers(share).start);
        let mut cuts: Vec<usize> = starts.chain([self.model.card.n_layers]).collect();
        for cut in &mut cuts[giver.min(taker) + 1..=giver.max(taker)] {
            let index = bounds.binary_search(cut).ok()?;
            *cut = bounds[if giver < taker { index - 1 } else { index + 1 }];
        }
        let stages = cuts.windows(2).map(|pair| pair[0]..pair[1]);
        stages.map(|layers| (!layers.is_empty()).then_some(Share::Layers(layers))).collect()
    }

    fn fit(&self, shares: &[Share]) -> bool {
        let drafters = self.plan.drafters;
        let fits = |(rank, (member, share)): (usize, (&&Member<'_>, &Share))| {
            member.can_store(self.model.weights(share))
                && drafters.fit(self.model, rank, share, self.context, member.budget)
        };
        self.members.iter().zip(shares).enumerate().all(fits)
            && Drafters::loaded(self.model, &self.members, shares) == drafters
    }

    /// The time for a token of one reply, by the geometric mean of a prompt's and a batch's.
    fn cost(&self, shares: &[Share]) -> f64 {
        let Self { model, pool, plan, .. } = *self;
        let (ranks, rates, drafters) = (&plan.ranks[..], &self.rates[..], plan.drafters);
        let prediction = Prediction { model, pool, ranks, rates, shares, drafters };
        let prefill = slowest((0..ranks.len()).map(|rank| prediction.prefill_seconds(rank)));
        let batch = slowest((0..ranks.len()).map(|it| prediction.stage_seconds(it, BATCH_ROWS)));
        prediction.seconds_per_token() * (prefill * batch).sqrt()
    }
}

fn slowest(seconds: impl Iterator<Item = f64>) -> f64 {
    seconds.map(|seconds| seconds.powi(NORM)).sum::<f64>().powf(1.0 / f64::from(NORM))
}
