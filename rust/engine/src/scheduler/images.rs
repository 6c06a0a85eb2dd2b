//! What images mean for scheduling: their tokens are all alike, and wait for the tower.

use exo_vision::{Mark, Picture};

use super::Scheduler;
use super::sequence::Sequence;
use crate::plan::Slot;

/// Tokens, and the images that stand at some of them. Marks past the tokens do not count.
#[derive(Clone, Copy)]
pub(super) struct Content<'a> {
    pub(super) tokens: &'a [u32],
    pub(super) marks: &'a [Mark],
}

impl Content<'_> {
    /// How far the two are the same. A span is shared whole or not at all.
    pub(super) fn common_length(self, other: Content) -> usize {
        let tokens = self.tokens.iter().zip(other.tokens).take_while(|(a, b)| a == b).count();
        let is_shared = |(a, b): &(&Mark, &Mark)| a == b && a.span.end() <= tokens;
        let marks = self.marks.iter().zip(other.marks).take_while(is_shared).count();
        let unshared = [self, other].into_iter().filter_map(|content| content.marks.get(marks));
        unshared.map(|mark| mark.span.start).fold(tokens, usize::min)
    }
}

impl Sequence {
    /// The first view without features that the next `chunk` tokens touch.
    pub(super) fn unseen(&self, chunk: usize) -> Option<Mark> {
        let done = self.seen.max(self.fed);
        let next = self.job.images.marks.iter().find(|mark| mark.span.end() > done);
        next.copied().filter(|mark| mark.span.start < self.fed + chunk)
    }

    /// Where a chunk that would stop at `end` does stop, if spans cannot be divided.
    pub(super) fn around_spans(&self, end: usize) -> usize {
        let images = &self.job.images;
        match images.marks.iter().find(|mark| images.indivisible && mark.span.straddles(end)) {
            Some(Mark { span, .. }) if span.start > self.fed => span.start,
            Some(Mark { span, .. }) => span.end(),
            None => end,
        }
    }
}

impl Scheduler {
    /// The view that the oldest prompt which is held up needs next. It stays the same until
    /// [`Self::saw`] is called or the prompt leaves, so that no work on it is lost.
    pub(crate) fn wanted_view(&mut self) -> Option<(Slot, Mark)> {
        let held_up =
            self.running.iter().filter_map(|it| Some((it, it.unseen(self.limits.chunk)?)));
        let (sequence, mark) = held_up.min_by_key(|(it, _)| Some(it.slot) != self.looking)?;
        self.looking = Some(sequence.slot);
        Some((sequence.slot, mark))
    }

    /// The file that a wanted view is of.
    pub(crate) fn picture(&self, mark: Mark) -> &Picture {
        let mut pictures = self.running.iter().flat_map(|sequence| &sequence.job.images.pictures);
        pictures.find(|picture| picture.digest == mark.digest).expect("every mark has its picture")
    }

    /// The features of the wanted view are ready.
    pub(crate) fn saw(&mut self, mark: Mark) {
        let slot = self.looking.take();
        if let Some(sequence) = self.running.iter_mut().find(|it| Some(it.slot) == slot) {
            sequence.seen = mark.span.end();
        }
    }
}
