//! Speculation: where draft tokens come from, and how many are worth verifying.
//!
//! | Module | Holds |
//! |---|---|
//! | `acceptance`, `step_costs` | What is measured: how often drafts are right, and what they cost |
//! | `policy` | The lengths of runs that follow from those |
//! | `drafts`, `prompt_lookup`, `offers` | A reply's drafts, and the choice of their source |
//! | `draft_model`, `draft_caches` | The draft model's plans |

mod acceptance;
mod draft_caches;
mod draft_model;
mod drafts;
mod offers;
mod policy;
mod prompt_lookup;
mod step_costs;

use self::acceptance::{Acceptance, Draft, Kind};
use self::draft_caches::DraftCaches;
use self::draft_model::DraftWork;
pub(super) use self::drafts::Drafts;
pub(crate) use self::drafts::Grammars;
use self::offers::{MAX_INLINE_LAG, TRIAL_SHARE};
use self::policy::{Costs, Due, MAX_RUN_ROWS, Offer, Overlap, draft_lengths};
pub(super) use self::step_costs::TimedStep;
use self::step_costs::{Drafter, StepCosts};
use super::limits::Limits;
use super::pipeline_times::PipelineTimes;
use super::sequence::Sequence;
use crate::protocol::{CacheChange, Slot, StepPlan};

/// An idle rank 0 drafts ahead while the drafts have this chance of being used.
const MIN_IDLE_DRAFT_CHANCE: f64 = 0.1;

/// The sequences that decode in one step, and their surroundings.
pub(super) struct Batch<'a> {
    pub(super) size: usize,
    /// How many such batches take turns on the ranks.
    pub(super) num_batches: usize,
    /// Whether it is one sequence, and the pipeline has room for more of its runs.
    pub(super) may_overlap: bool,
    pub(super) limits: &'a Limits,
    pub(super) pipeline: &'a PipelineTimes,
}

pub(super) enum Choice<T> {
    /// The draft model must run these plans first, and then the choice is made again.
    Draft(Vec<StepPlan>),
    Made(T),
}

/// A run in flight that may yet be valid.
pub(super) struct RunInFlight {
    pub(super) slot: Slot,
    pub(super) position: usize,
    pub(super) end: usize,
    /// Since its plan was made.
    pub(super) age_seconds: f64,
}

#[derive(Default)]
pub(super) struct Speculator {
    /// Over all replies.
    acceptance: Acceptance,
    step_costs: StepCosts,
    /// In seconds, by [`Drafter`].
    trial_credits: [f64; 2],
    draft_caches: DraftCaches,
    draft_work: Option<DraftWork>,
    /// Since the last step. Catching up takes turns with the steps.
    has_caught_up: bool,
}

impl Speculator {
    /// How many drafts each sequence's step gets. None of them has a step in flight.
    pub(super) fn first_runs(
        &mut self,
        sequences: &mut [&mut Sequence],
        batch: &Batch,
        grammars: &mut dyn Grammars,
    ) -> Choice<Vec<usize>> {
        let none = Choice::Made(vec![0; sequences.len()]);
        if self.needs_reference(batch) {
            return none;
        }
        let offers: Vec<_> =
            sequences.iter_mut().map(|it| self.offer(it, batch, grammars)).collect();
        if !self.has_caught_up
            && let Some(sequence) = sequences.iter().find(|sequence| self.is_lagging(sequence))
        {
            return Choice::Draft(self.catch_up(sequence, batch));
        }
        let costs = self.costs_for(&offers, batch);
        let lengths = match (batch.limits.draft_tokens, costs, &offers[..]) {
            (Some(count), ..) => offers.iter().map(|offer| offer.up_to(count)).collect(),
            (None, None, _) => return none,
            (None, Some(costs), [offer]) if batch.may_overlap => {
                vec![Overlap::new(offer, &costs).first_run()]
            }
            (None, Some(costs), _) => draft_lengths(&offers, &costs),
        };
        let missing = sequences.iter().zip(&offers).zip(&lengths).map(|((it, offer), &length)| {
            let is_trial = it.drafts.model_trials > 0 && !offer.chances.is_empty();
            length.max(usize::from(is_trial)).saturating_sub(offer.num_ready)
        });
        let missing: Vec<_> = missing.collect();
        if missing.iter().any(|&count| count > 0) {
            return Choice::Draft(self.draft(sequences, &missing, batch, grammars));
        }
        let lengths = sequences.iter_mut().zip(lengths);
        Choice::Made(lengths.map(|(it, length)| enqueue(it, length, grammars)).collect())
    }

    /// Which sequence gets a run behind those that it has in flight, and of how many rows.
    /// `runs` are those of all the sequences, oldest first.
    pub(super) fn next_run(
        &mut self,
        sequences: &mut [&mut Sequence],
        runs: &[RunInFlight],
        batch: &Batch,
        grammars: &mut dyn Grammars,
    ) -> Choice<Option<(usize, usize)>> {
        let mut best: Option<(f64, usize, usize, usize)> = None;
        let mut idle_drafter = None;
        for index in 0..sequences.len() {
            if !sequences[index].can_overlap() {
                continue;
            }
            let offer = self.offer(sequences[index], batch, grammars);
            if let Some(count) = batch.limits.draft_tokens {
                let rows = offer.chances.len().min(count + 1).min(MAX_RUN_ROWS);
                if rows > 0 && runs.len() < batch.pipeline.depth(batch.limits.pipeline_stages) {
                    best = Some((0.0, index, rows, rows.saturating_sub(offer.num_ready)));
                    break;
                }
                continue;
            }
            let Some(mut costs) = self.costs_for(std::slice::from_ref(&offer), batch) else {
                continue;
            };
            let (verdicts, last_due) = self.verdicts(sequences, index, runs, &offer, &costs);
            if self.step_costs.needs_reference() {
                costs.work.truncate(1);
            }
            let sequence = &*sequences[index];
            let chance = self.chance_up_to(sequence, sequence.num_computed);
            let run = Overlap::new(&offer, &costs).next_run(chance, last_due, &verdicts);
            if let Some((rows, gain)) = run.filter(|run| best.is_none_or(|best| run.1 > best.0)) {
                best = Some((gain, index, rows, rows.saturating_sub(offer.num_ready)));
            }
            let has_time = verdicts.iter().all(|verdict| verdict.seconds > costs.round);
            let may_draft = offer.num_ready < offer.chances.len().min(MAX_RUN_ROWS);
            if has_time && may_draft {
                let use_chance = chance * offer.chance_of(offer.num_ready + 1);
                idle_drafter =
                    idle_drafter.or((use_chance > MIN_IDLE_DRAFT_CHANCE).then_some(index));
            }
        }
        let (index, count) = match (best, idle_drafter) {
            (Some((_, index, rows, 0)), _) => {
                let rows = enqueue(sequences[index], rows, grammars);
                return Choice::Made((rows > 0).then_some((index, rows)));
            }
            (Some((_, index, _, missing)), _) => (index, missing),
            (None, Some(index)) => (index, 1),
            (None, None) => return Choice::Made(None),
        };
        Choice::Draft(self.draft(&sequences[index..=index], &[count], batch, grammars))
    }

    /// When each run's verdict is due, and the last of the sequence at `index`, if that sequence
    /// starts a run with the offer's first token.
    fn verdicts(
        &self,
        sequences: &[&mut Sequence],
        index: usize,
        runs: &[RunInFlight],
        offer: &Offer,
        costs: &Costs,
    ) -> (Vec<Due>, f64) {
        let (mut verdicts, mut last_due) = (Vec::<Due>::new(), 0.0);
        for &RunInFlight { slot, position, end, age_seconds } in runs {
            let Some(sequence) = sequences.iter().find(|it| it.slot == slot) else { continue };
            let is_own = slot == sequences[index].slot;
            let followed = match end < sequence.num_computed {
                true => self.chance_up_to(sequence, end + 1),
                false if is_own => self.chance_up_to(sequence, end) * offer.chance_of(1),
                false => 0.0,
            };
            let restart_chance = self.chance_up_to(sequence, position + 1) - followed;
            // A size that is no longer to be used may still be in flight.
            let work = Some(costs.work(end - position - 1)).filter(|work| work.is_finite());
            let work = work.unwrap_or(costs.work(0));
            let queued = verdicts.last().map_or(0.0, |it| it.seconds + costs.slowest_share * work);
            let seconds = (work + costs.delay - age_seconds).max(queued);
            verdicts.push(Due { seconds, restart_chance });
            if is_own {
                last_due = seconds;
            }
        }
        (verdicts, last_due)
    }

    /// That the sequence's first `length` tokens and drafts are right.
    fn chance_up_to(&self, sequence: &Sequence, length: usize) -> f64 {
        let count = length.saturating_sub(sequence.job.tokens.len());
        let drafts = sequence.drafts.queue().iter().take(count);
        drafts.map(|draft| self.chance(sequence, draft.kind)).product()
    }

    /// Whether the sequences' next step is likely to have drafts, and so should wait for the tokens
    /// that are being sampled.
    pub(super) fn is_worth_waiting(
        &mut self,
        sequences: &mut [&mut Sequence],
        batch: &Batch,
        grammars: &mut dyn Grammars,
    ) -> bool {
        if self.needs_reference(batch) {
            return false;
        }
        let mut offers = Vec::new();
        for sequence in sequences.iter_mut() {
            let mut offer = self.offer(sequence, batch, grammars);
            let is_trial = sequence.drafts.uses_model && sequence.drafts.model_trials > 0;
            if is_trial || self.is_lagging(sequence) {
                return true;
            }
            if sequence.has_pending_sample() {
                offer.skip_first();
            }
            offers.push(offer);
        }
        if batch.limits.draft_tokens.is_some() {
            return offers.iter().any(|offer| !offer.chances.is_empty());
        }
        let lengths = self.costs_for(&offers, batch).map(|costs| draft_lengths(&offers, &costs));
        lengths.is_some_and(|lengths| lengths.iter().any(|&length| length > 0))
    }

    /// Whether steps must be plain until one has been timed.
    fn needs_reference(&self, batch: &Batch) -> bool {
        batch.limits.draft_tokens.is_none() && self.step_costs.needs_reference()
    }

    fn is_lagging(&self, sequence: &Sequence) -> bool {
        sequence.drafts.uses_model && self.draft_caches.lag(sequence) > MAX_INLINE_LAG
    }

    /// Unset if there is nothing to choose from, or nothing to go by.
    fn costs_for(&self, offers: &[Offer], batch: &Batch) -> Option<Costs> {
        if offers.iter().all(|offer| offer.chances.is_empty()) {
            return None;
        }
        self.costs_of(batch, Drafter::Model, self.step_costs.may_retry(batch.size))
    }

    fn costs_of(&self, batch: &Batch, drafter: Drafter, retries: bool) -> Option<Costs> {
        Some(Costs {
            work: self.step_costs.work(batch.size, batch.limits.compiles_shapes(), retries)?,
            round: self.step_costs.round_seconds(drafter, batch.size),
            first_share: batch.pipeline.first_share(),
            slowest_share: batch.pipeline.slowest_share(),
            delay: batch.pipeline.delay(),
            lookahead_gain: batch.pipeline.lookahead_gain(),
            num_batches: batch.num_batches,
        })
    }

    pub(super) fn on_planned(&mut self, changes: &[CacheChange]) {
        self.has_caught_up = false;
        self.draft_caches.follow(changes);
    }

    pub(super) fn forget_draft_model(&mut self) {
        self.draft_caches = DraftCaches::default();
    }

    pub(super) fn record_step(&mut self, step: TimedStep, limits: &Limits) {
        self.step_costs.record_step(step, limits.compiles_shapes());
        self.trial_credits.iter_mut().for_each(|credit| *credit += TRIAL_SHARE * step.seconds);
    }

    pub(super) fn record_head_round(&mut self, batch_size: usize, seconds: f64) {
        self.step_costs.record_round(Drafter::Head, batch_size, seconds);
    }

    /// The sequence has just been given its last token.
    pub(super) fn record_token(&mut self, sequence: &mut Sequence) {
        if sequence.job.speculate {
            sequence.drafts.advance(&sequence.job.tokens, &mut self.acceptance);
        }
    }

    /// They follow the sequence's last token, so they are of no use behind a run in flight.
    pub(super) fn record_head_drafts(&self, sequence: &mut Sequence, tokens: Vec<u32>) {
        if !tokens.is_empty() && sequence.drafts.num_sent() == 0 && !self.is_copying(sequence) {
            let drafts = tokens.into_iter().enumerate();
            let drafts = drafts.map(|(depth, token)| Draft { token, kind: Kind::head(depth) });
            sequence.drafts.replace_unsent(drafts);
        }
    }
}

/// Adds what is missing of `count` unsent drafts from prompt lookup. Returns how many there are,
/// which is fewer if the grammar rules some out.
fn enqueue(sequence: &mut Sequence, count: usize, grammars: &mut dyn Grammars) -> usize {
    let Sequence { job, drafts, .. } = sequence;
    let missing = count.saturating_sub(drafts.unsent().len());
    if missing > 0 {
        drafts.extend(drafts.looked_up(&job.tokens, missing));
        if job.is_constrained {
            drafts.follow_grammar(grammars, job.id, 0);
        }
    }
    count.min(drafts.unsent().len())
}
