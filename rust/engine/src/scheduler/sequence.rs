//! One request's progress.

use super::images::Content;
use super::lookup::{Lookup, RECENCY};
use super::{CHEAP_ROWS, Job, Link};
use crate::plan::{Draw, Entry, Feed, Slot};

/// A drafted token is worth its cost if it is at least this likely to be used.
const WORTH_DRAFTING: f32 = 0.4;

pub(super) struct Sequence {
    /// Its `tokens` grow as the reply does.
    pub(super) job: Job,
    /// 0 while it waits.
    pub(super) slot: Slot,
    /// Tokens that the cache holds once every plan made so far has run.
    pub(super) fed: usize,
    /// The shortest length to which the cache can still be cut back.
    pub(super) floor: usize,
    /// The end of the last span that has been given its features.
    pub(super) seen: usize,
    /// Orders the sequences that compete for a step.
    pub(super) last_turn: u64,
    /// Draws that are planned but not recorded.
    drawing: usize,
    /// Whether the prompt is behind it.
    decoding: bool,
    lookup: Option<Lookup>,
    /// The running share of checked guesses that were right.
    accuracy: f32,
}

impl Sequence {
    pub(super) fn new(job: Job) -> Self {
        Self {
            job,
            slot: 0,
            fed: 0,
            floor: 0,
            seen: 0,
            last_turn: 0,
            drawing: 0,
            decoding: false,
            lookup: None,
            accuracy: 0.7,
        }
    }

    /// Forgets the cache and any draws in flight, which will come out the same again.
    pub(super) fn restart(mut self) -> Self {
        if self.job.link != Link::Exporting {
            self.job.link = Link::None;
        }
        Self::new(self.job)
    }

    pub(super) fn unfed(&self) -> usize {
        self.job.tokens.len().saturating_sub(self.fed)
    }

    /// The tokens in the cache that are known to be right.
    pub(super) fn cached(&self) -> Content<'_> {
        self.first(self.fed.min(self.job.tokens.len()))
    }

    pub(super) fn first(&self, length: usize) -> Content<'_> {
        Content { tokens: &self.job.tokens[..length], marks: &self.job.images.marks }
    }

    /// The length that memory is set aside for: what is known, and what the next steps can add.
    pub(super) fn reserved(&self) -> usize {
        (self.job.tokens.len() + CHEAP_ROWS).min(self.job.max_length)
    }

    pub(super) fn is_decoding(&self) -> bool {
        self.decoding
    }

    /// Whether it has prompt tokens that this instance must compute now.
    pub(super) fn is_prefilling(&self) -> bool {
        !self.decoding && self.unfed() > 0 && !matches!(self.job.link, Link::Importing { .. })
    }

    pub(super) fn is_drawing(&self) -> bool {
        self.drawing > 0
    }

    pub(super) fn is_drawing_last(&self) -> bool {
        self.job.tokens.len() + self.drawing >= self.job.max_length
    }

    pub(super) fn is_complete(&self) -> bool {
        self.job.tokens.len() >= self.job.max_length
    }

    /// Whether its next step can be planned now. One that could guess does better by waiting.
    pub(super) fn can_run_ahead(&self, guesses: usize) -> bool {
        let plain = self.drawing == 1
            && self.fed == self.job.tokens.len()
            && self.job.sampler.runs_on_device();
        !self.is_drawing() || plain && self.guess(guesses).is_empty()
    }

    /// How many of `most` guesses the reply has room for.
    fn room(&self, most: usize) -> usize {
        most.min(self.job.max_length.saturating_sub(self.job.tokens.len() + 1))
    }

    fn guess(&self, most: usize) -> &[u32] {
        self.lookup.as_ref().map_or(&[], |lookup| lookup.guess(&self.job.tokens, self.room(most)))
    }

    /// Feeds up to `most` tokens of the prompt, and stops at a boundary.
    pub(super) fn prefill(&mut self, most: usize, rewind: Option<usize>) -> Entry {
        let boundary = self.job.boundaries.iter().copied().filter(|&at| at > self.fed).min();
        let end = (self.fed + most).min(self.job.tokens.len()).min(boundary.unwrap_or(usize::MAX));
        let end = self.around_spans(end);
        let feed = Feed::Tokens(self.job.tokens[self.fed..end].to_vec());
        self.decoding = end == self.job.tokens.len() && self.job.link != Link::Exporting;
        self.entry(feed, self.decoding.then_some(0), rewind)
    }

    /// Feeds the latest token, drawn or not yet, and up to `guesses` guessed ones.
    pub(super) fn decode(&mut self, guesses: usize, drafts: bool, rewind: Option<usize>) -> Entry {
        if self.is_drawing() {
            return self.entry(Feed::Pending, Some(0), rewind);
        }
        let mut guess = self.guess(guesses).to_vec();
        let drafted = drafts && self.job.speculate && guess.is_empty();
        if drafted {
            // Always one, or a poor accuracy could never recover.
            let worthwhile =
                |&count: &usize| count == 1 || self.accuracy.powi(count as i32) > WORTH_DRAFTING;
            guess = vec![0; (1..=self.room(guesses)).take_while(worthwhile).count()];
        }
        let feed = Feed::Tokens([&self.job.tokens[self.fed..], &guess].concat());
        let mut entry = self.entry(feed, Some(guess.len()), rewind);
        entry.draw.iter_mut().for_each(|draw| draw.drafted = drafted);
        entry
    }

    fn entry(&mut self, feed: Feed, guesses: Option<usize>, rewind: Option<usize>) -> Entry {
        let position = self.fed;
        self.fed += feed.rows();
        self.floor = self.floor.max(rewind.map_or(0, |rewind| self.fed.saturating_sub(rewind)));
        let draw = guesses.map(|guesses| {
            let Job { tokens, sampler, prompt_length, .. } = &self.job;
            let index = tokens.len() + self.drawing - prompt_length;
            let history = &tokens[tokens.len().saturating_sub(sampler.history_needed(index))..];
            self.drawing += 1;
            Draw {
                sampler: sampler.clone(),
                guesses,
                drafted: false,
                index,
                history: history.to_vec(),
            }
        });
        let images = self.job.images.layout(position..self.fed);
        Entry { slot: self.slot, position, feed, images, draw }
    }

    /// A draw with `guesses` guesses gave `count` tokens; the wrong guesses leave the cache.
    pub(super) fn drew(&mut self, guesses: usize, count: usize) {
        self.drawing -= 1;
        self.fed -= guesses + 1 - count;
        for checked in 1..=guesses.min(count) {
            self.accuracy += RECENCY * (f32::from(checked < count) - self.accuracy);
        }
    }

    pub(super) fn push(&mut self, token: u32) {
        if self.job.speculate {
            let lookup = self.lookup.get_or_insert_with(|| Lookup::new(&self.job.tokens));
            self.job.tokens.push(token);
            lookup.advance(&self.job.tokens);
        } else {
            self.job.tokens.push(token);
        }
    }
}
