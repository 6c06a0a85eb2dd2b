//! Predicts how long a divided model takes: for a token of one reply, for a prompt's token, and
//! for a step of a batch. `docs/placement.md` has the formulas.

use exo_types::{InstanceMeta, ModelCard, Sharding};

use super::drafters::Drafters;
use super::links::Speed;
use super::model::{Model, Share};
use super::pool::Pool;

/// A layer's time apart from its products: building the graph, norms, attention over a short
/// conversation, and threads or kernels that wait for each other.
const LAYER_SECONDS: f64 = 60e-6;
/// A message's time apart from the link: framing it, and waking the threads that carry it.
const HOP_SECONDS: f64 = 100e-6;
/// One after attention and one after the feed-forward block.
const SUMS_PER_LAYER: f64 = 2.0;

/// The chance that a draft token is accepted if those before it were. These are what the scheduler
/// assumes until it has seen a reply's verdicts.
const DRAFT_MODEL_ACCEPTANCE: f64 = 0.65;
const DRAFT_HEAD_ACCEPTANCE: f64 = 0.75;
/// Of a step that verifies drafts.
const MAX_RUN_ROWS: i32 = 8;

/// What a node does in a second.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rates {
    /// Of weights, in a product of one row.
    pub bytes: f64,
    /// In a product of many rows.
    pub multiply_adds: f64,
}

/// Some weights that a step goes through.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Work {
    pub layers: f64,
    pub bytes: f64,
    /// Those that one row reads.
    pub active_bytes: f64,
    /// For one row.
    pub multiply_adds: f64,
}

impl Work {
    /// The first row takes as long as reading the weights. Each further one takes its arithmetic,
    /// and reads the experts that no earlier row chose.
    fn step_seconds(self, rates: Rates, rows: i32) -> f64 {
        let bytes = self.bytes.max(self.active_bytes).max(1.0);
        let read = bytes * (1.0 - (1.0 - self.active_bytes / bytes).powi(rows));
        let further_rows = f64::from(rows - 1) * self.row_seconds(rates);
        self.layers * LAYER_SECONDS + read / rates.bytes + further_rows
    }

    fn row_seconds(self, rates: Rates) -> f64 {
        self.multiply_adds / rates.multiply_adds
    }
}

/// Profiles count bytes and not weights, so the output head's format stands for the model's.
pub(super) fn bytes_per_weight(card: &ModelCard) -> f64 {
    /// Four bits, with a 16-bit scale and bias for every 64.
    const USUAL: f64 = 4.5 / 8.0;
    let Some(profile) = card.profile.as_ref().filter(|it| it.vocab_size > 0) else { return USUAL };
    let weights = f64::from(profile.vocab_size) * f64::from(card.hidden_size);
    (profile.head_bytes as f64 / weights).clamp(0.25, 4.0)
}

/// A model divided between ranks.
pub(super) struct Prediction<'a> {
    pub model: &'a Model,
    pub pool: &'a Pool<'a>,
    /// The pool's members. Like the next two, by rank.
    pub ranks: &'a [usize],
    pub rates: &'a [Rates],
    pub shares: &'a [Share],
    pub drafters: Drafters,
}

impl Prediction<'_> {
    /// For one reply, with the source and the length of drafts that serve it best.
    pub fn seconds_per_token(&self) -> f64 {
        let mut best = self.trip_seconds(1);
        if let Some(draft_seconds) = self.draft_model_seconds() {
            best = best.min(self.one_run_at_a_time(DRAFT_MODEL_ACCEPTANCE, draft_seconds));
            if self.is_pipeline() && self.ranks.len() > 1 {
                best = best.min(self.runs_in_flight(DRAFT_MODEL_ACCEPTANCE, draft_seconds));
            }
        }
        // A head drafts from the verdict's hidden state, so its runs cannot overlap.
        if let Some(head) = self.drafters.head {
            let rates = self.rates[self.sampling_rank()];
            let draft_seconds = self.model.draft_head_work(&head).step_seconds(rates, 1);
            best = best.min(self.one_run_at_a_time(DRAFT_HEAD_ACCEPTANCE, draft_seconds));
        }
        best
    }

    /// A rank's time for one token of a long prompt. A draft head computes the prompt too. The
    /// output head does not, and a draft model catches up afterwards.
    pub fn prefill_seconds(&self, rank: usize) -> f64 {
        let mut work = self.model.layer_work(&self.shares[rank]);
        if let Some(head) = self.drafters.head.filter(|_| rank == self.sampling_rank()) {
            let with_output = self.model.draft_head_work(&head).multiply_adds;
            work.multiply_adds += (with_output - self.model.head_work().multiply_adds).max(0.0);
        }
        work.row_seconds(self.rates[rank])
    }

    /// A pipeline rank's time for a step that samples all its rows. The embedding is a look-up of
    /// those rows, which takes no time to speak of.
    pub fn stage_seconds(&self, rank: usize, rows: i32) -> f64 {
        let head = if rank == self.sampling_rank() { self.head_seconds(rows) } else { 0.0 };
        self.layer_seconds(rank, rows) + head
    }

    fn layer_seconds(&self, rank: usize, rows: i32) -> f64 {
        self.model.layer_work(&self.shares[rank]).step_seconds(self.rates[rank], rows)
    }

    fn head_seconds(&self, rows: i32) -> f64 {
        self.model.head_work().step_seconds(self.rates[self.sampling_rank()], rows)
    }

    fn is_pipeline(&self) -> bool {
        self.shares[0].sharding() == Sharding::Pipeline
    }

    fn sampling_rank(&self) -> usize {
        if self.is_pipeline() { self.ranks.len() - 1 } else { 0 }
    }

    /// From planning a step to having its tokens. A pipeline's ranks compute one after another;
    /// tensor ranks compute together, and wait for each other twice a layer.
    fn trip_seconds(&self, rows: i32) -> f64 {
        let count = self.ranks.len();
        let layers = (0..count).map(|rank| self.layer_seconds(rank, rows));
        let hops = |bytes: f64| {
            let sources = (0..count).filter(move |_| count > 1);
            sources.map(move |rank| {
                hop_seconds(self.pool, self.ranks[rank], self.ranks[(rank + 1) % count], bytes)
            })
        };
        let bytes = self.model.activation_bytes() * f64::from(rows);
        if self.is_pipeline() {
            return layers.sum::<f64>() + self.head_seconds(rows) + hops(bytes).sum::<f64>();
        }
        let sum = match self.pool.meta {
            InstanceMeta::MlxJaccl => Speed::RDMA.seconds(bytes * (count - 1) as f64),
            // A ring passes pieces round twice, at the pace of its slowest link.
            InstanceMeta::MlxRing => {
                2.0 * (count - 1) as f64 * hops(bytes / count as f64).fold(0.0, f64::max)
            }
        };
        let sums = SUMS_PER_LAYER * self.model.card.n_layers as f64 * sum;
        layers.fold(0.0, f64::max) + sums + self.head_seconds(rows)
    }

    /// For one draft token.
    fn draft_model_seconds(&self) -> Option<f64> {
        let draft = self.drafters.model?;
        let bytes = draft.active_bytes as f64;
        let work =
            Work { layers: draft.layers.into(), bytes, active_bytes: bytes, ..Work::default() };
        Some(work.step_seconds(self.rates[0], 1))
    }

    /// From a verdict to that on the next run, all of whose rows but the first are drafts.
    fn run_seconds(&self, draft_seconds: f64, rows: i32) -> f64 {
        f64::from(rows - 1) * draft_seconds + self.trip_seconds(rows)
    }

    fn one_run_at_a_time(&self, acceptance: f64, draft_seconds: f64) -> f64 {
        least_by_rows(|rows| {
            let tokens = (1.0 - acceptance.powi(rows)) / (1.0 - acceptance);
            self.run_seconds(draft_seconds, rows) / tokens
        })
    }

    /// From one rejection to the next, a reply gains `1 / (1 - acceptance)` tokens on average. It
    /// waits a whole trip for the first run. Rank 0 drafts later runs meanwhile, which follow at
    /// the pace of the slowest stage.
    fn runs_in_flight(&self, acceptance: f64, draft_seconds: f64) -> f64 {
        let later_runs = least_by_rows(|rows| {
            let first_stage = f64::from(rows) * draft_seconds + self.stage_seconds(0, rows);
            let others = (1..self.ranks.len()).map(|rank| self.stage_seconds(rank, rows));
            others.fold(first_stage, f64::max) / (1.0 - acceptance.powi(rows))
        });
        let until_rejection =
            |rows| self.run_seconds(draft_seconds, rows) + acceptance.powi(rows) * later_runs;
        least_by_rows(until_rejection) * (1.0 - acceptance)
    }
}

fn least_by_rows(seconds: impl Fn(i32) -> f64) -> f64 {
    (1..=MAX_RUN_ROWS).map(seconds).fold(f64::INFINITY, f64::min)
}

pub(super) fn hop_seconds(pool: &Pool<'_>, source: usize, sink: usize, bytes: f64) -> f64 {
    match pool.meta {
        InstanceMeta::MlxJaccl => Speed::RDMA.seconds(bytes),
        InstanceMeta::MlxRing => pool
            .route(source, sink)
            .map_or(f64::INFINITY, |route| HOP_SECONDS + route.speed.seconds(bytes)),
    }
}
