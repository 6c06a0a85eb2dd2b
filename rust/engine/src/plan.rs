//! One step, as the leader decides it and every rank carries it out, and what comes of it.

use exo_vision::Layout;
use serde::{Deserialize, Serialize};

use crate::sampling::Sampler;

/// Names one sequence's cache on every rank. Never used twice.
pub(crate) type Slot = u64;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Plan {
    /// Applied in order, before the entries.
    pub(crate) changes: Vec<CacheChange>,
    pub(crate) entries: Vec<Entry>,
    /// Whether the ranks will be asked how they spent the step.
    pub(crate) traced: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum CacheChange {
    /// Starts `to` as the first `tokens` tokens of `from`.
    Fork {
        from: Slot,
        to: Slot,
        tokens: usize,
    },
    Free(Slot),
}

/// The rows that one sequence has in the step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub(crate) slot: Slot,
    /// Of the first row. Whatever the cache holds from here on is dropped first.
    pub(crate) position: usize,
    pub(crate) feed: Feed,
    #[serde(default, skip_serializing_if = "Layout::is_plain")]
    pub(crate) images: Layout,
    pub(crate) draw: Option<Draw>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Feed {
    Tokens(Vec<u32>),
    /// The token that the step before is still drawing for this slot. The GPU then has the next
    /// step queued while the host reads this one.
    Pending,
}

impl Feed {
    pub(crate) fn tokens(&self) -> &[u32] {
        match self {
            Self::Tokens(tokens) => tokens,
            Self::Pending => &[],
        }
    }

    pub(crate) fn rows(&self) -> usize {
        self.tokens().len().max(1)
    }
}

/// Asks for the token after an entry's rows. It carries all that sampling needs, so that the
/// rank which samples keeps no state.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Draw {
    pub(crate) sampler: Sampler,
    /// How many of the entry's last tokens are guesses. Each that equals the token drawn before
    /// it earns another draw.
    pub(crate) guesses: usize,
    /// Whether the guesses are left to the draft model.
    pub(crate) drafted: bool,
    /// The number of tokens in the reply so far, which with the seed fixes the random draw.
    pub(crate) index: usize,
    /// As much of the sequence's end as the penalties look at, without the guesses.
    pub(crate) history: Vec<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Sample {
    pub(crate) token: u32,
    /// Empty unless asked for: the token's own, then the likeliest tokens'.
    pub(crate) logprobs: Vec<(u32, f32)>,
}

/// The samples of each entry that had a draw. None at all means that its logits were not numbers.
pub(crate) type Outcome = Vec<Vec<Sample>>;
