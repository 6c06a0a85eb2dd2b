//! A request, as far as scheduling goes.

use exo_types::runner::RequestId;
use exo_types::sampling::Sampling;
use exo_vision::Images;

use super::content::Content;
use super::limits::Demand;
use crate::protocol::SamplerParams;

/// The most draft tokens that a sequence has, in all its runs together.
pub(super) const MAX_DRAFTS: usize = 31;
/// Memory is set aside for this many tokens more than a sequence has, if it has no drafts.
const PLAIN_HEADROOM: usize = 8;

pub(crate) struct Job {
    pub(crate) id: RequestId,
    /// The prompt, then the reply so far.
    pub(crate) tokens: Vec<u32>,
    pub(crate) images: Images,
    /// What rank 0 needs, beside the cache, until the prefill has passed the images.
    pub(crate) image_bytes: u64,
    pub(crate) prompt_length: usize,
    /// The length at which the reply is cut off, at most the context's. It is more than `tokens`,
    /// unless no reply is wanted.
    pub(crate) max_length: usize,
    pub(crate) sampler: SamplerParams,
    /// Whether a grammar must give a mask for each token.
    pub(crate) is_constrained: bool,
    /// Whether a step that was queued ahead has had to go on without its mask.
    pub(crate) had_late_mask: bool,
    pub(crate) use_prefix_cache: bool,
    pub(crate) speculate: bool,
    /// Lengths at which a later prompt is likely to branch off. A cache that cannot be truncated
    /// is copied there.
    pub(crate) snapshot_points: Vec<usize>,
    pub(crate) link: Link,
    /// Set if the prompt's log-probabilities are wanted.
    pub(crate) scoring: Option<Scoring>,
    pub(crate) was_preempted: bool,
    /// Whether admission has found the prompt to be long, so that it need not search the caches
    /// again at every step. It is cleared whenever a prefill ends, which may have cached the prompt.
    pub(crate) waits_as_long: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Scoring {
    pub(crate) top_logprobs: usize,
    /// The rows whose scores have been reported. A row scores the token after its own.
    pub(crate) num_scored: usize,
}

/// What a linked instance has to do with the job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Link {
    None,
    /// That instance prefills the prompt, if at least this many tokens turn out not to be cached.
    MayImport {
        min_tokens: usize,
    },
    /// This instance prefills the prompt for that one, and samples nothing.
    Export,
}

impl Job {
    /// With the default sampling, and sharing no cache.
    pub(crate) fn plain(id: RequestId, tokens: Vec<u32>, max_length: usize) -> Self {
        Self {
            id,
            prompt_length: tokens.len(),
            tokens,
            images: Images::default(),
            image_bytes: 0,
            max_length,
            sampler: SamplerParams::new(&Sampling::default()),
            is_constrained: false,
            had_late_mask: false,
            use_prefix_cache: false,
            speculate: false,
            snapshot_points: Vec::new(),
            link: Link::None,
            scoring: None,
            was_preempted: false,
            waits_as_long: false,
        }
    }

    pub(super) fn prefix(&self, length: usize) -> Content<'_> {
        Content { tokens: &self.tokens[..length], views: &self.images.views }
    }

    /// The tokens before the first whose logits are needed, since no cache keeps those. The last
    /// token is always computed.
    pub(super) fn reusable_prefix(&self) -> Content<'_> {
        self.prefix(self.first_unscored_row().unwrap_or(self.tokens.len() - 1))
    }

    pub(super) fn first_unscored_row(&self) -> Option<usize> {
        self.scoring.map(|scoring| scoring.num_scored).filter(|&row| row + 1 < self.prompt_length)
    }

    /// Before any of it is computed.
    pub(super) fn demand(&self) -> Demand {
        Demand { length: self.reserved_length(), image_bytes: self.image_bytes }
    }

    /// The length that memory is set aside for: what is known, and what the next steps can add.
    pub(super) fn reserved_length(&self) -> usize {
        (self.tokens.len() + self.headroom()).min(self.max_length)
    }

    pub(super) fn headroom(&self) -> usize {
        if self.speculate { MAX_DRAFTS + 1 } else { PLAIN_HEADROOM }
    }

    pub(super) fn is_complete(&self) -> bool {
        self.tokens.len() >= self.max_length
    }
}
