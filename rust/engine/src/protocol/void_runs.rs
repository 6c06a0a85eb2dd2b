//! How a rank of a pipeline knows that a run is void, because an earlier draft token was wrong.
//!
//! Skipping such a run only saves work. Either rule that finds one also finds every run behind it,
//! so a rank never gets an entry that starts past the end of its cache.

use std::collections::HashMap;

use super::plan::{CacheChange, Entry, Slot, StepOutput, StepPlan};

impl Entry {
    /// For any rank that has a `later` plan waiting. Rank 0 goes back only after a rejection.
    pub(crate) fn is_replaced_by(&self, later: &StepPlan) -> bool {
        let replaces = |other: &Entry| other.slot == self.slot && other.position <= self.position;
        self.starts_with_draft() && later.entries.iter().any(replaces)
    }
}

/// For the rank that samples, which has each verdict before rank 0 does.
#[derive(Default)]
pub(crate) struct Verdicts {
    /// The position and value of each slot's latest token.
    latest: HashMap<Slot, (usize, u32)>,
}

impl Verdicts {
    /// Every earlier plan must have been recorded.
    pub(crate) fn is_void(&self, entry: &Entry) -> bool {
        let first = entry.input.known().first().map(|&token| (entry.position, token));
        entry.starts_with_draft() && self.latest.get(&entry.slot).copied() != first
    }

    /// `plan` is without the entries that were skipped.
    pub(crate) fn record(&mut self, plan: &StepPlan, output: &StepOutput) {
        for change in &plan.changes {
            if let CacheChange::Free(slot) = change {
                self.latest.remove(slot);
            }
        }
        for (entry, output) in plan.entries.iter().zip(&output.entries) {
            if let (Some(request), Some(last)) = (&entry.sample, output.samples.last()) {
                let num_rejected = request.num_draft_tokens + 1 - output.samples.len();
                self.latest.insert(entry.slot, (entry.end() - num_rejected, last.token));
            }
        }
    }
}
