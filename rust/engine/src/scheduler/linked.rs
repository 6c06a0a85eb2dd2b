//! Sequences whose prompt another instance computes, and those that are computed for another.
//!
//! Either holds a place and its memory like any other. Caches move between plans, and only once
//! every change has gone out in one, since they rely on the forks among them.

use exo_types::runner::RequestId;

use super::sequence::Sequence;
use super::{Notice, Scheduler};
use crate::plan::Slot;

/// A cache that cannot be cut back is imported up to a boundary this near the prompt's end, where
/// the conversation's next turn will branch off.
const NEAR_THE_END: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Link {
    None,
    /// It is imported if at least this many tokens turn out not to be cached.
    Available {
        least: usize,
    },
    /// Its first `total` tokens come from the other instance.
    Importing {
        total: usize,
    },
    /// All of its tokens are computed, and none is drawn.
    Exporting,
}

/// How far the transfer of a request's cache can go.
pub(crate) enum Standing<'a> {
    NotYet,
    /// The cache in `slot` holds the first `held` of `tokens`.
    Ready {
        slot: Slot,
        held: usize,
        tokens: &'a [u32],
        use_prefix_cache: bool,
    },
    /// It has ended, or needs nothing more of the other instance.
    Over,
}

impl Sequence {
    /// On admission, when it is known what is cached.
    pub(super) fn consider_importing(&mut self, rewind: Option<usize>) {
        let Link::Available { least } = self.job.link else { return };
        // The last token is computed here, for its logits.
        let all = self.job.tokens.len() - 1;
        let near = self.job.boundaries.iter().filter(|&&at| at <= all && all - at <= NEAR_THE_END);
        let total = near.max().copied().unwrap_or(all);
        if total < self.fed + least.max(1) {
            self.job.link = Link::None;
            return;
        }
        self.job.link = Link::Importing { total };
        if rewind.is_some() {
            // Windows and recurrent states are sent only as they are at the end.
            self.floor = total;
        }
    }
}

impl Scheduler {
    pub(crate) fn standing(&self, id: RequestId) -> Standing<'_> {
        let mut waiting = self.waiting.iter();
        if waiting.any(|sequence| sequence.job.id == id && sequence.job.link != Link::None) {
            return Standing::NotYet;
        }
        let Some(Sequence { job, slot, fed, .. }) = self.running.iter().find(|it| it.job.id == id)
        else {
            return Standing::Over;
        };
        let tokens = match job.link {
            Link::None | Link::Available { .. } => return Standing::Over,
            _ if !self.changes.is_empty() => return Standing::NotYet,
            Link::Importing { total } => &job.tokens[..total],
            Link::Exporting => &job.tokens,
        };
        Standing::Ready { slot: *slot, held: *fed, tokens, use_prefix_cache: job.use_prefix_cache }
    }

    fn importer(&self, id: RequestId) -> Option<(usize, usize)> {
        self.running.iter().enumerate().find_map(|(index, sequence)| match sequence.job.link {
            Link::Importing { total } if sequence.job.id == id => Some((index, total)),
            _ => None,
        })
    }

    /// Every rank has stored the tokens up to `end`.
    pub(crate) fn imported(&mut self, id: RequestId, end: usize) {
        let Some((index, total)) = self.importer(id) else { return };
        self.running[index].fed = end;
        self.notices.push((id, Notice::Prefilled { tokens: end }));
        if end == total {
            self.running[index].job.link = Link::None;
            self.snapshot_boundaries();
        }
    }

    /// The rest of the prompt is computed here: after what has arrived, if that is of use alone.
    pub(crate) fn stop_importing(&mut self, id: RequestId) {
        let Some((index, _)) = self.importer(id) else { return };
        self.running[index].job.link = Link::None;
        if self.limits.rewind().is_some() {
            let sequence = self.running.remove(index);
            self.release(&sequence);
            self.waiting.push_front(sequence.restart());
        }
    }
}
