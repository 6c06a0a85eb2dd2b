//! The prefix cache: the caches of sequences that no longer run, least recently used first.

use exo_vision::Mark;

use super::images::Content;
use crate::plan::Slot;

pub(super) struct Prefix {
    pub(super) slot: Slot,
    pub(super) tokens: Vec<u32>,
    pub(super) marks: Vec<Mark>,
    /// The shortest length to which the cache can be cut back.
    pub(super) floor: usize,
    /// What the cache holds, which may include guesses that went unchecked.
    pub(super) length: usize,
}

impl Prefix {
    pub(super) fn content(&self) -> Content<'_> {
        Content { tokens: &self.tokens, marks: &self.marks }
    }
}

#[derive(Default)]
pub(super) struct Retained(Vec<Prefix>);

impl Retained {
    pub(super) fn iter(&self) -> std::slice::Iter<'_, Prefix> {
        self.0.iter()
    }

    /// Returns the slots that have become useless, which may be the new one.
    pub(super) fn insert(&mut self, new: Prefix) -> Vec<Slot> {
        let covers = |a: &Prefix, b: &Prefix| {
            a.floor <= b.floor && a.content().common_length(b.content()) == b.tokens.len()
        };
        if let Some(slot) = self.0.iter().find(|old| covers(old, &new)).map(|old| old.slot) {
            self.touch(slot);
            return vec![new.slot];
        }
        let covered = self.0.extract_if(.., |old| covers(&new, old)).map(|old| old.slot).collect();
        self.0.push(new);
        covered
    }

    pub(super) fn touch(&mut self, slot: Slot) {
        if let Some(index) = self.0.iter().position(|prefix| prefix.slot == slot) {
            self.0[index..].rotate_left(1);
        }
    }

    pub(super) fn evict(&mut self) -> Option<Slot> {
        (!self.0.is_empty()).then(|| self.0.remove(0).slot)
    }
}
