//! Which source a reply's next drafts come from.
//!
//! Prompt lookup costs nothing and is always judged. The draft model and the head cost time, so
//! while they do not pay they run only in short trials, which keep their figures up to date.

use std::iter::repeat_n;

use super::acceptance::Kind;
use super::drafts::Grammars;
use super::policy::{Costs, MAX_RUN_ROWS, Offer, draft_lengths};
use super::step_costs::Drafter;
use super::{Batch, Speculator};
use crate::scheduler::sequence::Sequence;

/// Enough for a first run, one behind it, and the chance that a third would be valid.
const MAX_OFFERED: usize = 2 * MAX_RUN_ROWS;
/// The draft model computes up to this many tokens on the way to a draft. More take a plan of their own.
pub(super) const MAX_INLINE_LAG: usize = 16;
/// A reply is expected to go on for as long as it has already, and for this many tokens at least.
const MIN_EXPECTED_TOKENS: usize = 128;

/// A drafter must pay even if its acceptance rate is overestimated by this much.
const RATE_ERROR: f64 = 0.05;

const TRIAL_STEPS: usize = 8;
/// Of the time of decoding, trials of each drafter may take this share.
pub(super) const TRIAL_SHARE: f64 = 0.002;
/// Each of a trial's steps may forfeit lookahead, which is taken to be worth this share of it.
const LOOKAHEAD_GAIN: f64 = 0.2;

impl Speculator {
    /// The drafts that the sequence holds, and then those that its best source would add.
    pub(super) fn offer(
        &mut self,
        sequence: &mut Sequence,
        batch: &Batch,
        grammars: &mut dyn Grammars,
    ) -> Offer {
        sequence.drafts.uses_model = false;
        let max_length = sequence.max_drafts(batch.limits);
        let max_length = max_length.min(sequence.drafts.num_sent() + MAX_OFFERED);
        if max_length == 0 || (sequence.job.is_constrained && !grammars.is_quick(sequence.job.id)) {
            return Offer::default();
        }
        if sequence.job.is_constrained {
            let max_forced = max_length.min(sequence.drafts.num_sent() + MAX_RUN_ROWS);
            sequence.drafts.follow_grammar(grammars, sequence.job.id, max_forced);
        }
        let Sequence { job, drafts, .. } = &*sequence;
        let held = drafts.unsent().iter().take(max_length.saturating_sub(drafts.num_sent()));
        let mut offer = Offer {
            chances: held.clone().map(|draft| self.chance(sequence, draft.kind)).collect(),
            num_ready: held.len(),
            num_rounds_spent: held.filter(|draft| matches!(draft.kind, Kind::Model(_))).count(),
            is_endless: false,
        };
        let room = max_length.saturating_sub(drafts.queue().len());
        if room == 0 || drafts.is_closed() {
            return offer;
        }
        let looked_up = drafts.looked_up(&job.tokens, room);
        let lookup_chance = looked_up.first().map(|draft| self.chance(sequence, draft.kind));
        offer.is_endless = true;
        sequence.drafts.uses_model = self.prefers_model(sequence, lookup_chance, batch);
        if sequence.drafts.uses_model && self.draft_caches.lag(sequence) <= MAX_INLINE_LAG {
            offer.chances.extend(repeat_n(self.chance(sequence, Kind::AnyModel), room));
        } else {
            offer.chances.extend(looked_up.iter().map(|draft| self.chance(sequence, draft.kind)));
            offer.num_ready = offer.chances.len();
            offer.is_endless = !looked_up.is_empty();
        }
        offer
    }

    pub(super) fn chance(&self, sequence: &Sequence, kind: Kind) -> f64 {
        sequence.drafts.chance(&self.acceptance, kind)
    }

    fn cautious_chance(&self, sequence: &Sequence, kind: Kind) -> f64 {
        (self.chance(sequence, kind) - RATE_ERROR).max(0.0)
    }

    /// Whether the draft model would repay its catching up, or is due a trial.
    fn prefers_model(
        &mut self,
        sequence: &mut Sequence,
        lookup_chance: Option<f64>,
        batch: &Batch,
    ) -> bool {
        if !batch.limits.has_draft_model || sequence.drafts.has_model_failed {
            return false;
        }
        if batch.limits.draft_tokens.is_some() {
            let with_model = self.chance(sequence, Kind::AnyModel);
            return lookup_chance.is_none_or(|with_lookup| with_lookup < with_model);
        }
        // A price that is only being tried again is no reason to catch up.
        let Some(costs) = self.costs_of(batch, Drafter::Model, false) else { return false };
        let token_seconds = |rate, round| costs.seconds_per_token(batch.size, rate, round);
        let with_model = token_seconds(self.cautious_chance(sequence, Kind::AnyModel), costs.round);
        let mut without = token_seconds(0.0, 0.0);
        if let Some(with_lookup) = lookup_chance.map(|chance| token_seconds(chance, 0.0))
            && with_lookup < without.min(with_model)
        {
            return false;
        }
        if batch.limits.has_draft_head() {
            let round = self.step_costs.round_seconds(Drafter::Head, batch.size);
            without = token_seconds(self.cautious_chance(sequence, Kind::head(1)), round);
        }
        let job = &sequence.job;
        let expected = (job.tokens.len() - job.prompt_length).max(MIN_EXPECTED_TOKENS);
        let expected = expected.min(job.max_length - job.tokens.len());
        let gain = (without - with_model) * expected as f64 / batch.size as f64;
        let catch_up =
            self.step_costs.catch_up_seconds(batch.size, self.draft_caches.lag(sequence));
        if gain > catch_up || sequence.drafts.model_trials > 0 {
            return true;
        }
        let is_due = expected > 2 * TRIAL_STEPS && self.try_out(Drafter::Model, catch_up, &costs);
        if is_due {
            sequence.drafts.model_trials = TRIAL_STEPS;
        }
        is_due
    }

    /// How many drafts the head is to make for each sequence, after the step that is being planned.
    pub(in crate::scheduler) fn head_lengths(
        &mut self,
        sequences: &mut [&mut Sequence],
        batch: &Batch,
    ) -> Vec<usize> {
        let none = vec![0; sequences.len()];
        // Nothing is queued behind a step that drafts, so it could not be the reference.
        let is_in_the_way = self.needs_reference(batch) && batch.limits.shares_device();
        if !batch.limits.has_draft_head() || is_in_the_way {
            return none;
        }
        let offer = |sequence: &Sequence| {
            let is_wanted = !sequence.drafts.uses_model && !self.is_copying(sequence);
            let count =
                sequence.max_drafts(batch.limits).min(MAX_RUN_ROWS) * usize::from(is_wanted);
            let chances = (0..count).map(|depth| self.cautious_chance(sequence, Kind::head(depth)));
            Offer { chances: chances.collect(), ..Offer::default() }
        };
        let offers: Vec<_> = sequences.iter().map(|sequence| offer(sequence)).collect();
        if let Some(count) = batch.limits.draft_tokens {
            return offers.iter().map(|offer| offer.up_to(count)).collect();
        }
        let retries = self.step_costs.may_retry(batch.size);
        let Some(costs) = self.costs_of(batch, Drafter::Head, retries) else { return none };
        let mut lengths = draft_lengths(&offers, &costs);
        for ((sequence, offer), length) in sequences.iter_mut().zip(offers).zip(&mut lengths) {
            if *length > 0 || offer.chances.is_empty() {
                continue;
            }
            let trials = &mut sequence.drafts.head_trials;
            if *trials == 0 && self.try_out(Drafter::Head, 0.0, &costs) {
                *trials = TRIAL_STEPS;
            }
            *length = (*trials).min(1);
            *trials -= *length;
        }
        lengths
    }

    /// Whether prompt lookup is now likelier to be right than the head.
    pub(super) fn is_copying(&self, sequence: &Sequence) -> bool {
        let looked_up = sequence.drafts.looked_up(&sequence.job.tokens, 1);
        let chance = looked_up.first().map_or(0.0, |draft| self.chance(sequence, draft.kind));
        chance >= self.chance(sequence, Kind::head(0))
    }

    /// Spends the drafter's credit on a trial, if it covers one.
    fn try_out(&mut self, drafter: Drafter, catch_up: f64, costs: &Costs) -> bool {
        let step = costs.round + LOOKAHEAD_GAIN * costs.work[0];
        let credit = &mut self.trial_credits[drafter as usize];
        let is_covered = *credit >= catch_up + TRIAL_STEPS as f64 * step;
        if is_covered {
            *credit = 0.0;
        }
        is_covered
    }
}
