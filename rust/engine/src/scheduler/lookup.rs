//! Guesses a sequence's next tokens from what followed its last few before. That pays when a
//! reply quotes or edits its prompt, which is much of what coding agents ask for.

use std::collections::HashMap;

const NGRAM: usize = 3;

/// How much the latest prediction counts in the running share of right ones.
pub(super) const RECENCY: f32 = 0.15;

/// A guess is made only if it is at least this likely to be used.
const WORTHWHILE: f32 = 0.35;

pub(super) struct Lookup {
    /// For each n-gram, where its latest occurrence ends.
    ends: HashMap<[u32; NGRAM], usize>,
    /// The position from which the sequence seems to be copying.
    source: Option<usize>,
    /// Predictions are scored even when no guess is sent, so guessing stops where it does not
    /// pay and starts again where it would.
    accuracy: f32,
}

impl Lookup {
    pub(super) fn new(tokens: &[u32]) -> Self {
        let ends =
            (NGRAM..=tokens.len()).filter_map(|end| Some((*tokens[..end].last_chunk()?, end)));
        Self { ends: ends.collect(), source: None, accuracy: WORTHWHILE }
    }

    /// To be called after each token is added.
    pub(super) fn advance(&mut self, tokens: &[u32]) {
        let Some(&ngram) = tokens.last_chunk::<NGRAM>() else { return };
        let predicted = self.source.map(|source| tokens[source] == ngram[NGRAM - 1]);
        if let Some(right) = predicted {
            self.accuracy += RECENCY * (f32::from(right) - self.accuracy);
        }
        let earlier = self.ends.insert(ngram, tokens.len());
        self.source =
            if predicted == Some(true) { self.source.map(|source| source + 1) } else { earlier };
    }

    pub(super) fn guess<'a>(&self, tokens: &'a [u32], most: usize) -> &'a [u32] {
        let Some(source) = self.source else { return &[] };
        let worthwhile =
            (1..=most).take_while(|&count| self.accuracy.powi(count as i32) > WORTHWHILE).count();
        &tokens[source..tokens.len().min(source + worthwhile)]
    }
}
