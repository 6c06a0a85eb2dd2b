//! How often each token occurs in a range of a sequence.

use std::collections::HashMap;
use std::ops::Range;

/// Moving the range costs only the tokens that enter or leave it.
#[derive(Default)]
pub(super) struct Counts {
    range: Range<usize>,
    /// Each token of the range once, in no order.
    tokens: Vec<u32>,
    counts: Vec<u32>,
    /// Where each token is in those two.
    places: HashMap<u32, u32>,
}

impl Counts {
    pub(super) fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub(super) fn counts(&self) -> &[u32] {
        &self.counts
    }

    /// Within the present range, `sequence` must be what it was when that was counted.
    pub(super) fn move_to(&mut self, range: Range<usize>, sequence: &[u32]) {
        let old = std::mem::replace(&mut self.range, range.clone());
        // Adding comes first, so that a gap between the two ranges is added and then removed.
        for position in (range.start..old.start).chain(old.end..range.end) {
            self.add(sequence[position]);
        }
        for position in (old.start..range.start).chain(range.end..old.end) {
            self.remove(sequence[position]);
        }
    }

    /// To be called before `sequence` is cut to `length`.
    pub(super) fn truncate(&mut self, length: usize, sequence: &[u32]) {
        self.move_to(self.range.start.min(length)..self.range.end.min(length), sequence);
    }

    fn add(&mut self, token: u32) {
        let place = *self.places.entry(token).or_insert(self.tokens.len() as u32) as usize;
        if place == self.tokens.len() {
            self.tokens.push(token);
            self.counts.push(0);
        }
        self.counts[place] += 1;
    }

    fn remove(&mut self, token: u32) {
        let place = self.places[&token] as usize;
        self.counts[place] -= 1;
        if self.counts[place] == 0 {
            self.places.remove(&token);
            self.tokens.swap_remove(place);
            self.counts.swap_remove(place);
            if let Some(&moved) = self.tokens.get(place) {
                self.places.insert(moved, place as u32);
            }
        }
    }
}
