//! What the head is told of a step.

use crate::protocol::{Entry, EntryOutput, InputTokens, Slot};

pub(super) struct SampledEntry<'a> {
    pub(super) slot: Slot,
    pub(super) position: usize,
    /// Unset for the one token that the slot sampled last.
    pub(super) tokens: Option<&'a [u32]>,
    pub(super) settled: usize,
    pub(super) sampled: Option<Sampled>,
}

/// The last token that an entry sampled, after any draft tokens that it accepted.
#[derive(Clone, Copy)]
pub(super) struct Sampled {
    pub(super) slot: Slot,
    pub(super) position: usize,
    pub(super) token: u32,
    /// How many tokens to draft after it.
    pub(super) num_drafts: usize,
}

impl<'a> SampledEntry<'a> {
    pub(super) fn new(entry: &'a Entry, output: &EntryOutput) -> Self {
        let Entry { slot, position, settled, .. } = *entry;
        let sampled = entry.sample.as_ref().zip(output.samples.last()).map(|(request, last)| {
            let first_sampled = entry.end() - request.num_draft_tokens;
            let position = first_sampled + output.samples.len() - 1;
            Sampled { slot, position, token: last.token, num_drafts: request.num_head_drafts }
        });
        let tokens = (entry.input != InputTokens::Pending).then(|| entry.input.known());
        Self { slot, position, tokens, settled, sampled }
    }

    pub(super) fn rows(&self) -> usize {
        self.tokens.map_or(1, <[u32]>::len)
    }
}
