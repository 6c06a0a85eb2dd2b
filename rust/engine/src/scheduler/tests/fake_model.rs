//! Stand-ins for a model, its drafters and a grammar. Each hashes all the tokens before, so any
//! wrong fork, cut, position or mask changes a reply.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use exo_text::TokenSet;
use exo_types::runner::RequestId;

use crate::protocol::{CacheChange, Entry, InputTokens, Sample, Slot};
use crate::scheduler::{Grammars, Limits};

pub(super) fn hash_of(tokens: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    tokens.hash(&mut hasher);
    hasher.finish()
}

/// Mostly repeats itself, so that draft tokens are often right, but depends on every earlier token.
fn next_token(tokens: &[u32]) -> u32 {
    let hash = hash_of(tokens);
    if hash.is_multiple_of(12) {
        (hash >> 8) as u32 % 9
    } else {
        (tokens[tokens.len() - 1] + 1) % 9
    }
}

/// Often forces one token, and otherwise rules one out.
fn mask_after(tokens: &[u32]) -> u32 {
    let hash = hash_of((tokens, "mask"));
    let bit = 1 << ((hash >> 8) % 9);
    if hash.is_multiple_of(3) { bit } else { 0x1ff & !bit }
}

pub(super) fn sample(tokens: &[u32], mask: Option<u32>) -> u32 {
    let (token, mask) = (next_token(tokens), mask.unwrap_or(u32::MAX));
    if mask >> token & 1 == 1 { token } else { mask.trailing_zeros() }
}

/// Is right about four times in five.
pub(super) fn draft(tokens: &[u32]) -> u32 {
    (next_token(tokens) + u32::from(hash_of((tokens, "draft")).is_multiple_of(5))) % 9
}

pub(super) fn reply(prompt: &[u32], count: usize, is_constrained: bool) -> Vec<u32> {
    let mut tokens = prompt.to_vec();
    for _ in 0..count {
        tokens.push(sample(&tokens, is_constrained.then(|| mask_after(&tokens))));
    }
    tokens.split_off(prompt.len())
}

pub(super) fn sample_of(token: u32) -> Sample {
    Sample { token, logprobs: Vec::new(), rank: None }
}

#[derive(Default)]
pub(super) struct FakeGrammars {
    /// Of each constrained request, with its reply so far.
    pub(super) tokens: BTreeMap<RequestId, Vec<u32>>,
    /// Whether even the mask after a reply's last token is late.
    pub(super) is_next_late: bool,
    latest: TokenSet,
}

impl Grammars for FakeGrammars {
    fn mask_after(&mut self, id: RequestId, drafts: &[u32]) -> Option<(&TokenSet, Option<u32>)> {
        if self.is_next_late {
            return None;
        }
        let mut tokens = self.tokens[&id].clone();
        for &token in drafts {
            let is_allowed = token < 9 && mask_after(&tokens) >> token & 1 == 1;
            tokens.push(token);
            if !is_allowed || hash_of((&tokens, "late")).is_multiple_of(20) {
                return None;
            }
        }
        let mask = mask_after(&tokens);
        self.latest = vec![mask];
        Some((&self.latest, mask.is_power_of_two().then(|| mask.trailing_zeros())))
    }

    fn is_quick(&self, id: RequestId) -> bool {
        !hash_of((&self.tokens[&id], "slow")).is_multiple_of(10)
    }
}

#[derive(Clone, Default)]
pub(super) struct FakeCache {
    pub(super) tokens: Vec<u32>,
    pub(super) min_truncate_len: usize,
    /// The latest token that was sampled for it.
    pub(super) sampled: Option<u32>,
    has_sampler: bool,
}

impl FakeCache {
    fn truncate(&mut self, length: usize) {
        assert!(
            (self.min_truncate_len..=self.tokens.len()).contains(&length),
            "cannot cut to {length}"
        );
        self.tokens.truncate(length);
    }

    pub(super) fn compute(&mut self, entry: &Entry, limits: &Limits) {
        self.truncate(entry.position);
        match &entry.input {
            InputTokens::Known(tokens) => self.tokens.extend(tokens),
            InputTokens::Pending => self.tokens.push(self.sampled.expect("a token is pending")),
        }
        let costs = &limits.capacities[0].costs;
        assert!(costs.max_unsettled.is_none_or(|most| entry.end() - entry.settled <= most));
        let rewound = costs.rewind.map_or(0, |rewind| entry.end().saturating_sub(rewind));
        self.min_truncate_len = self.min_truncate_len.max(rewound.min(entry.settled));
        self.has_sampler |= entry.start.is_some();
        assert!(self.has_sampler || entry.sample.is_none(), "its sampler was never started");
    }
}

pub(super) fn apply(changes: &[CacheChange], caches: &mut BTreeMap<Slot, FakeCache>) {
    for change in changes {
        match *change {
            CacheChange::Free(slot) => drop(caches.remove(&slot)),
            CacheChange::Fork { from, to, tokens } => {
                let mut cache =
                    FakeCache { sampled: None, has_sampler: false, ..caches[&from].clone() };
                cache.truncate(tokens);
                assert!(caches.insert(to, cache).is_none());
            }
        }
    }
}
