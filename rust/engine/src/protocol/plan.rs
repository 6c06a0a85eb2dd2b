//! One step, as the leader decides it and every rank carries it out, and what comes of it.

use exo_vision::Layout;
use serde::{Deserialize, Serialize};

use super::sampler::{SampleRequest, SamplerStart};

/// Names one sequence's cache on every rank. Never used twice.
pub(crate) type Slot = u64;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct StepPlan {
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

/// The rows that one sequence has in the step. An entry with draft tokens is a *run*.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub(crate) slot: Slot,
    /// Of the first row. Whatever the cache holds from here on is dropped first.
    pub(crate) position: usize,
    pub(crate) input: InputTokens,
    /// The tokens before this length are final. It is [`Self::end`] unless the entry is a run.
    pub(crate) settled: usize,
    #[serde(default, skip_serializing_if = "Layout::is_plain")]
    pub(crate) images: Layout,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) score: Option<ScoreRequest>,
    /// Starts the slot's sampling state. It is set where a prompt ends.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) start: Option<Box<SamplerStart>>,
    /// Unset for a chunk that does not end its prompt.
    pub(crate) sample: Option<SampleRequest>,
}

impl Entry {
    pub(crate) fn rows(&self) -> usize {
        self.input.rows()
    }

    /// The cache's length after the entry.
    pub(crate) fn end(&self) -> usize {
        self.position + self.rows()
    }

    /// Whether it was planned before the verdict on the run ahead of it, so that its first token is
    /// a draft too. Only such an entry can turn out void.
    pub(crate) fn starts_with_draft(&self) -> bool {
        self.settled <= self.position
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum InputTokens {
    /// Never empty.
    Known(Vec<u32>),
    /// The token that the slot's previous entry samples, which has no draft tokens. The GPU then
    /// has the next step queued while the host reads this one.
    Pending,
}

impl InputTokens {
    pub(crate) fn rows(&self) -> usize {
        match self {
            Self::Known(tokens) => tokens.len(),
            Self::Pending => 1,
        }
    }

    pub(crate) fn known(&self) -> &[u32] {
        match self {
            Self::Known(tokens) => tokens,
            Self::Pending => &[],
        }
    }
}

/// Asks how likely the model finds tokens that are already known.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ScoreRequest {
    /// The first row to score, counted from the entry's.
    pub(crate) offset: usize,
    /// The token that follows each row from there. Never empty.
    pub(crate) tokens: Vec<u32>,
    pub(crate) top_logprobs: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Sample {
    pub(crate) token: u32,
    /// Empty unless asked for: the token's own, then the likeliest tokens'.
    pub(crate) logprobs: Vec<(u32, f32)>,
    /// For a token that was scored and not sampled. The likeliest token has rank 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) rank: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct StepOutput {
    /// In the plan's order. A void entry that a rank skipped has none.
    pub(crate) entries: Vec<EntryOutput>,
    /// How long each rank of a pipeline worked on the step, without its waits. Otherwise empty.
    pub(crate) stage_seconds: Vec<f32>,
    /// The part of the sampling rank's time that its head spent on drafts.
    pub(crate) head_seconds: f32,
}

/// A list that the entry asked for is empty if the logits were not finite.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct EntryOutput {
    pub(crate) slot: Slot,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) scores: Vec<Sample>,
    /// The draft tokens that were accepted, and one token more.
    pub(crate) samples: Vec<Sample>,
    /// What the head expects after the last sample. It may give fewer than were asked for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) head_drafts: Vec<u32>,
}

/// How far the transfer of a request's cache to or from a linked instance can go.
pub(crate) enum TransferState<'a> {
    NotYet,
    /// The cache in `slot` holds the first `num_computed` of `tokens`.
    Ready {
        slot: Slot,
        num_computed: usize,
        tokens: &'a [u32],
        use_prefix_cache: bool,
    },
    /// The request has ended, or needs nothing more of the other instance.
    Over,
}
