//! Proposes draft tokens from what followed a sequence's last few tokens before. That pays when a
//! reply quotes or edits its prompt, which is much of what coding agents ask for.

use std::collections::HashMap;

const NGRAM: usize = 3;

/// A token is proposed only if it is more likely than this to be accepted.
const MIN_ACCEPTANCE: f32 = 0.35;

/// An exponential moving average of how often a draft token is right.
pub(super) struct AcceptanceRate(f32);

impl AcceptanceRate {
    /// Of the latest token.
    const WEIGHT: f32 = 0.15;

    pub(super) fn new(first_estimate: f32) -> Self {
        Self(first_estimate)
    }

    pub(super) fn record(&mut self, is_accepted: bool) {
        self.0 += Self::WEIGHT * (f32::from(is_accepted) - self.0);
    }

    /// The longest draft, up to `max_drafts`, whose last token has more than this chance.
    pub(super) fn draft_length(&self, max_drafts: usize, min_chance: f32) -> usize {
        (1..=max_drafts).take_while(|&count| self.0.powi(count as i32) > min_chance).count()
    }
}

pub(super) struct PromptLookup {
    /// For each n-gram, where its latest occurrence ends.
    ends: HashMap<[u32; NGRAM], usize>,
    /// The position from which the sequence seems to be copying.
    source: Option<usize>,
    /// Predictions are scored even when none is proposed, so speculation stops where it does not
    /// pay and starts again where it would.
    acceptance: AcceptanceRate,
}

impl PromptLookup {
    pub(super) fn new(tokens: &[u32]) -> Self {
        let ends =
            (NGRAM..=tokens.len()).filter_map(|end| Some((*tokens[..end].last_chunk()?, end)));
        Self { ends: ends.collect(), source: None, acceptance: AcceptanceRate::new(MIN_ACCEPTANCE) }
    }

    /// To be called after each token is added.
    pub(super) fn advance(&mut self, tokens: &[u32]) {
        let Some(&ngram) = tokens.last_chunk::<NGRAM>() else { return };
        let earlier = self.ends.insert(ngram, tokens.len());
        let Some(source) = self.source else {
            self.source = earlier;
            return;
        };
        let was_right = tokens[source] == ngram[NGRAM - 1];
        self.acceptance.record(was_right);
        self.source = if was_right { Some(source + 1) } else { earlier };
    }

    pub(super) fn propose<'a>(&self, tokens: &'a [u32], max_drafts: usize) -> &'a [u32] {
        let Some(source) = self.source else { return &[] };
        let count = self.acceptance.draft_length(max_drafts, MIN_ACCEPTANCE);
        &tokens[source..tokens.len().min(source + count)]
    }
}
