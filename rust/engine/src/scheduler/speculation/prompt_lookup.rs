//! Proposes draft tokens from what followed a sequence's last few tokens before. That pays when a
//! reply quotes or edits its prompt, which is much of what coding agents ask for.

use std::collections::HashMap;

use super::acceptance::{Draft, Kind};

const NGRAM: usize = 3;

pub(super) struct PromptLookup {
    /// For each n-gram, where its latest occurrence ends.
    ends: HashMap<[u32; NGRAM], usize>,
    /// The position from which the sequence seems to be copying.
    source: Option<usize>,
    /// How many tokens it has copied from there, after the n-gram.
    num_copied: usize,
}

impl PromptLookup {
    pub(super) fn new(tokens: &[u32]) -> Self {
        let ends =
            (NGRAM..=tokens.len()).filter_map(|end| Some((*tokens[..end].last_chunk()?, end)));
        Self { ends: ends.collect(), source: None, num_copied: 0 }
    }

    /// To be called after each token is added.
    pub(super) fn advance(&mut self, tokens: &[u32]) {
        let Some(&ngram) = tokens.last_chunk::<NGRAM>() else { return };
        let earlier = self.ends.insert(ngram, tokens.len());
        match self.source {
            Some(source) if tokens[source] == ngram[NGRAM - 1] => {
                self.source = Some(source + 1);
                self.num_copied += 1;
            }
            _ => {
                self.source = earlier;
                self.num_copied = 0;
            }
        }
    }

    pub(super) fn propose(&self, tokens: &[u32]) -> impl Iterator<Item = Draft> {
        let following = self.source.map_or(&[][..], |source| &tokens[source..]);
        let drafts = following.iter().zip(self.num_copied..);
        drafts.map(|(&token, num_copied)| Draft { token, kind: Kind::lookup(num_copied) })
    }
}
