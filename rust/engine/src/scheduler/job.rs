//! A request, as far as scheduling goes.

use exo_types::runner::RequestId;
use exo_types::sampling::Sampling;
use exo_vision::Images;

use super::content::Content;
use super::limits::Demand;
use crate::protocol::SamplerParams;

/// Rows up to which a step takes little longer than one row, so that draft tokens are nearly free.
pub(super) const MAX_DECODE_ROWS: usize = 8;

pub(crate) struct Job {
    pub(crate) id: RequestId,
    /// The prompt, then the reply so far.
    pub(crate) tokens: Vec<u32>,
    pub(crate) images: Images,
    /// What rank 0 needs, beside the cache, until the prefill has passed the images.
    pub(crate) image_bytes: u64,
    pub(crate) prompt_length: usize,
    /// The length at which the reply is cut off: more than `tokens`, and at most the context's.
    pub(crate) max_length: usize,
    pub(crate) sampler: SamplerParams,
    pub(crate) use_prefix_cache: bool,
    pub(crate) speculate: bool,
    /// Lengths at which a later prompt is likely to branch off. A cache that cannot be truncated
    /// is copied there.
    pub(crate) snapshot_points: Vec<usize>,
    pub(crate) link: Link,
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
            use_prefix_cache: false,
            speculate: false,
            snapshot_points: Vec::new(),
            link: Link::None,
        }
    }

    pub(super) fn prefix(&self, length: usize) -> Content<'_> {
        Content { tokens: &self.tokens[..length], views: &self.images.views }
    }

    /// All but the last token, which is always computed, for its logits.
    pub(super) fn reusable_prefix(&self) -> Content<'_> {
        self.prefix(self.tokens.len() - 1)
    }

    /// Before any of it is computed.
    pub(super) fn demand(&self) -> Demand {
        Demand { length: self.reserved_length(), image_bytes: self.image_bytes }
    }

    /// The length that memory is set aside for: what is known, and what the next steps can add.
    pub(super) fn reserved_length(&self) -> usize {
        (self.tokens.len() + MAX_DECODE_ROWS).min(self.max_length)
    }

    pub(super) fn is_complete(&self) -> bool {
        self.tokens.len() >= self.max_length
    }
}
