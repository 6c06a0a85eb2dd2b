//! What is kept of a plan until its output comes.

use std::time::Instant;

use crate::protocol::{Entry, InputTokens, Slot};

pub(super) struct InFlightPlan {
    pub(super) entries: Vec<InFlightEntry>,
    /// When it was made, or else when what it waited for ended.
    pub(super) began: Instant,
    pub(super) has_chunk: bool,
    /// Whether it has the ranks to itself, once it has begun.
    pub(super) is_alone: bool,
    /// Whether lookahead could have queued it behind the step before, and did not.
    pub(super) forgoes_lookahead: bool,
}

impl InFlightPlan {
    pub(super) fn is_overlapped(&self) -> bool {
        self.entries.iter().any(|entry| entry.starts_with_draft)
    }

    /// Whether it takes a token that `earlier` samples.
    pub(super) fn depends_on(&self, earlier: &Self) -> bool {
        let mut pending = self.entries.iter().filter(|entry| entry.is_pending);
        pending.any(|entry| earlier.entries.iter().any(|other| other.slot == entry.slot))
    }

    pub(super) fn rows(&self) -> usize {
        self.entries.iter().map(|entry| entry.end - entry.position).sum()
    }
}

pub(super) struct InFlightEntry {
    pub(super) slot: Slot,
    pub(super) position: usize,
    /// The cache's length after the entry.
    pub(super) end: usize,
    pub(super) is_scored: bool,
    /// Set if the entry is sampled.
    pub(super) num_draft_tokens: Option<usize>,
    pub(super) num_head_drafts: usize,
    pub(super) is_pending: bool,
    pub(super) starts_with_draft: bool,
    /// Set once a draft token before it has been rejected.
    pub(super) is_void: bool,
}

impl InFlightEntry {
    pub(super) fn of(entry: &Entry) -> Self {
        Self {
            slot: entry.slot,
            position: entry.position,
            end: entry.end(),
            is_scored: entry.score.is_some(),
            num_draft_tokens: entry.sample.as_ref().map(|request| request.num_draft_tokens),
            num_head_drafts: entry.sample.as_ref().map_or(0, |request| request.num_head_drafts),
            is_pending: entry.input == InputTokens::Pending,
            starts_with_draft: entry.starts_with_draft(),
            is_void: false,
        }
    }
}
