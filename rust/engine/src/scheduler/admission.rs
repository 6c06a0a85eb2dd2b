//! Memory: who gets a place in the batch, who gives it up, and which prefixes stay cached.
//!
//! Memory is set aside as a sequence grows, not for its whole `max_length`. Caches that share
//! pages are each counted in full, which is exact on a GPU and errs on the safe side on a CPU.

use super::images::Content;
use super::retained::Prefix;
use super::sequence::Sequence;
use super::{Notice, Scheduler};
use crate::plan::{CacheChange, Slot};

/// Bounds the time that each admission takes.
const MAX_RETAINED: usize = 64;

/// A shared prefix shorter than this is not worth a wait or a snapshot.
const WORTH_SHARING: usize = 16;

/// A cache that a new sequence can start from.
struct Source {
    slot: Slot,
    tokens: usize,
    floor: usize,
}

impl Scheduler {
    fn reserved(&self) -> impl Iterator<Item = usize> + Clone {
        self.running.iter().map(Sequence::reserved)
    }

    /// Sets the newest sequences aside until the rest can grow. They are recomputed later.
    pub(super) fn make_room(&mut self) {
        while self.running.len() > 1 && !self.limits.fit(self.reserved(), 1.0) {
            let sequence = self.running.remove(self.running.len() - 1);
            self.release(&sequence);
            self.waiting.push_front(sequence.restart());
        }
        self.evict();
    }

    /// The latest prefix may use all free memory, so that one long conversation stays cached.
    fn evict(&mut self) {
        loop {
            let lengths = self.retained.iter().map(|prefix| prefix.length);
            let within_share =
                lengths.len() <= 1 || self.limits.fit(lengths.clone(), self.limits.retained_share);
            if within_share
                && lengths.len() <= MAX_RETAINED
                && self.limits.fit(self.reserved().chain(lengths), 1.0)
            {
                return;
            }
            let Some(slot) = self.retained.evict() else { return };
            self.changes.push(CacheChange::Free(slot));
        }
    }

    /// First come, first served, except that nobody waits behind a sequence that is itself
    /// waiting for a prefix.
    pub(super) fn admit(&mut self) {
        let mut index = 0;
        while index < self.waiting.len() && self.running.len() < self.limits.max_running {
            let candidate = &self.waiting[index];
            if !self.limits.fit(self.reserved().chain([candidate.reserved()]), 1.0) {
                return;
            }
            let (source, shared) = self.best_source(candidate);
            let cached = source.as_ref().map_or(0, |source| source.tokens);
            if self.will_soon_compute(candidate, cached) {
                index += 1;
                continue;
            }
            let Some(mut sequence) = self.waiting.remove(index) else { return };
            sequence.slot = self.new_slot();
            if let Some(Source { slot, tokens, floor }) = source {
                (sequence.fed, sequence.floor) = (tokens, floor);
                self.changes.push(CacheChange::Fork { from: slot, to: sequence.slot, tokens });
                self.retained.touch(slot);
            }
            if self.limits.rewind().is_none() || !sequence.job.use_prefix_cache {
                sequence.job.boundaries.clear();
            } else if shared >= cached + WORTH_SHARING {
                // Two prompts have parted here, so a third may too.
                sequence.job.boundaries.push(shared);
            }
            sequence.consider_importing(self.limits.rewind());
            self.notices.push((sequence.job.id, Notice::Admitted { cached }));
            self.running.push(sequence);
            self.evict();
        }
    }

    /// Also returns the longest match, even with a cache that cannot be cut back that far.
    fn best_source(&self, candidate: &Sequence) -> (Option<Source>, usize) {
        if !candidate.job.use_prefix_cache {
            return (None, 0);
        }
        // The last token is always computed, for its logits.
        let wanted = candidate.first(candidate.job.tokens.len() - 1);
        let sharing = self.running.iter().filter(|sequence| sequence.job.use_prefix_cache);
        let caches = sharing.map(|sequence| (sequence.slot, sequence.cached(), sequence.floor));
        let caches = caches.chain(
            self.retained.iter().map(|prefix| (prefix.slot, prefix.content(), prefix.floor)),
        );
        let matches: Vec<_> = caches
            .map(|(slot, content, floor)| Source {
                slot,
                tokens: content.common_length(wanted),
                floor,
            })
            .collect();
        let longest = matches.iter().map(|source| source.tokens).max().unwrap_or(0);
        let usable = matches.into_iter().filter(|source| source.tokens >= source.floor.max(1));
        (usable.max_by_key(|source| source.tokens), longest)
    }

    /// Whether a running sequence is on its way to a much longer prefix than `cached`, so that
    /// requests which arrive together compute what they share once.
    fn will_soon_compute(&self, candidate: &Sequence, cached: usize) -> bool {
        let wanted = candidate.first(candidate.job.tokens.len() - 1);
        let brings = |sequence: &Sequence| {
            let shared = sequence.first(sequence.job.tokens.len()).common_length(wanted);
            let worthwhile = shared >= cached + WORTH_SHARING
                || shared == wanted.tokens.len() && shared > cached;
            sequence.job.use_prefix_cache
                && !sequence.is_decoding()
                && sequence.fed < shared
                && worthwhile
        };
        candidate.job.use_prefix_cache && self.running.iter().any(brings)
    }

    /// Copies each cache that the plan just made brings to one of its boundaries.
    pub(super) fn snapshot_boundaries(&mut self) {
        for index in 0..self.running.len() {
            let Sequence { job, slot, fed, floor, .. } = &mut self.running[index];
            let is_boundary = job.boundaries.extract_if(.., |at| at == fed).count() > 0;
            if !is_boundary || *fed < WORTH_SHARING.max(*floor) {
                continue;
            }
            let (from, tokens, floor) = (*slot, job.tokens[..*fed].to_vec(), *floor);
            let marks = job.images.marks.clone();
            let (slot, length) = (self.new_slot(), tokens.len());
            self.changes.push(CacheChange::Fork { from, to: slot, tokens: length });
            self.retain(Prefix { slot, tokens, marks, floor, length });
        }
    }

    /// Takes the cache from a sequence that has left `running`.
    pub(super) fn release(&mut self, sequence: &Sequence) {
        let Sequence { slot, floor, .. } = *sequence;
        let Content { tokens, marks } = sequence.cached();
        if sequence.job.use_prefix_cache && tokens.len() >= floor.max(1) {
            self.retain(Prefix {
                slot,
                tokens: tokens.to_vec(),
                marks: marks.to_vec(),
                floor,
                length: sequence.reserved().min(sequence.fed + super::CHEAP_ROWS),
            });
        } else {
            self.changes.push(CacheChange::Free(slot));
        }
    }

    fn retain(&mut self, prefix: Prefix) {
        self.changes.extend(self.retained.insert(prefix).into_iter().map(CacheChange::Free));
    }

    fn new_slot(&mut self) -> Slot {
        self.slots_made += 1;
        self.slots_made
    }
}
