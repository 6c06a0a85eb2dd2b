//! Memory: who gets a place in the batch, who is preempted, and which prefixes stay cached.
//!
//! Memory is set aside as a sequence grows, not for its whole `max_length`. Caches that share
//! pages are each counted in full, which is exact on a GPU and errs on the safe side on a CPU.

use std::iter::once;

use super::content::Content;
use super::job::Job;
use super::limits::{Demand, Limits};
use super::long_prompts::is_long;
use super::prefix_cache::Prefix;
use super::sequence::{Sequence, Status};
use super::{Scheduler, SequenceEvent};
use crate::protocol::{CacheChange, Slot};

/// Bounds the time that each admission takes.
const MAX_CACHED_PREFIXES: usize = 64;

/// A shared prefix shorter than this is not worth a wait or a snapshot.
const MIN_SHARED_TOKENS: usize = 16;

/// A cache that begins like a waiting job.
#[derive(Clone, Copy)]
pub(super) struct PrefixMatch {
    pub(super) slot: Slot,
    /// How many tokens are the same.
    pub(super) length: usize,
    min_truncate_len: usize,
}

impl PrefixMatch {
    fn is_usable(&self) -> bool {
        self.length >= self.min_truncate_len.max(1)
    }
}

fn longest_usable(matches: Vec<PrefixMatch>) -> Option<PrefixMatch> {
    matches.into_iter().filter(PrefixMatch::is_usable).max_by_key(|found| found.length)
}

impl Scheduler {
    /// One for each place in the batch that is taken.
    fn demands(&self) -> impl Iterator<Item = Demand> + Clone {
        self.running.iter().map(Sequence::demand).chain(self.restore_demand())
    }

    /// For when a rank's capacity has changed. What no longer fits is freed by the next plan.
    pub(crate) fn set_limits(&mut self, limits: Limits) {
        if !limits.has_draft_model {
            self.speculator.forget_draft_model();
        }
        self.limits = limits;
        self.preempt_until_fit();
    }

    /// What the job needs, if that would not fit even with nothing else.
    pub(crate) fn excessive_demand(&self, job: &Job) -> Option<Demand> {
        Some(job.demand()).filter(|&demand| !self.limits.fit(once(demand)))
    }

    /// Ends the sequences that would not fit alone, and preempts the newest until the rest can grow.
    pub(super) fn preempt_until_fit(&mut self) {
        let is_too_large = |sequence: &&Sequence| !self.limits.fit(once(sequence.demand()));
        let too_large = self.running.iter().filter(is_too_large);
        let too_large: Vec<_> = too_large.map(|it| (it.job.id, it.demand())).collect();
        for (id, demand) in too_large {
            self.events.push((id, SequenceEvent::OutOfMemory(demand)));
            self.finish(id);
        }
        while !self.limits.fit(self.demands()) {
            if self.stop_restoring().is_none() {
                self.preempt(self.running.len() - 1);
            }
        }
        self.evict_until_fit();
    }

    /// The sequence is recomputed later. Its samples in flight will come out the same again.
    pub(super) fn preempt(&mut self, index: usize) {
        let sequence = self.running.remove(index);
        self.release(&sequence);
        self.stats.preemptions += 1;
        self.waiting.push_front(Job { was_preempted: true, ..sequence.job });
    }

    fn evict_until_fit(&mut self) {
        while !self.prefix_cache_fits()
            && let Some(slot) = self.prefix_cache.evict()
        {
            self.changes.push(CacheChange::Free(slot));
        }
    }

    fn prefix_cache_fits(&self) -> bool {
        let demand = |prefix: &Prefix| Demand::of_cache(prefix.length);
        let prefixes = self.prefix_cache.iter().map(demand);
        // The latest prefix may use all free memory, so that one long conversation stays cached.
        // So may those that are on their way to the disk.
        let saved = self.prefix_cache.iter().filter(|it| it.unsaved_end.is_none()).map(demand);
        let is_within_share = saved.clone().count() <= 1
            || self.limits.fit_in_share(saved, self.limits.prefix_cache_share);
        is_within_share
            && prefixes.len() <= MAX_CACHED_PREFIXES
            && self.limits.fit(self.demands().chain(prefixes))
    }

    /// First come, first served, except that nobody waits behind a job that is itself waiting for
    /// a prefix, and that short prompts pass those that wait for long ones to be prefilled.
    pub(super) fn admit(&mut self) {
        let mut index = 0;
        let mut is_passing = false;
        while self.demands().count() < self.limits.max_running
            && let Some(job) = self.waiting.get(index)
        {
            let admits_long = !is_passing && self.has_place_for_long_prompt();
            if self.is_restoring(job.id) || (job.waits_as_long && !admits_long) {
                index += 1;
                continue;
            }
            if let Some(demand) = self.excessive_demand(job) {
                let id = job.id;
                self.events.push((id, SequenceEvent::OutOfMemory(demand)));
                self.finish(id);
                continue;
            }
            if !self.limits.fit(self.demands().chain([job.demand()])) {
                // No long prompt passes it, so the passing ends when those that run do.
                if self.num_long_prompts() == 0 {
                    return;
                }
                is_passing = true;
                index += 1;
                continue;
            }
            let matches = self.prefix_matches(job);
            let longest = matches.iter().map(|found| found.length).max().unwrap_or(0);
            let best = longest_usable(matches);
            let num_cached_tokens = best.map_or(0, |found| found.length);
            let num_uncached_tokens = job.tokens.len() - num_cached_tokens;
            if self.will_soon_compute(job, num_cached_tokens)
                || self.waits_for_disk(index, num_cached_tokens)
            {
                index += 1;
            } else if !admits_long && is_long(num_uncached_tokens) {
                self.waiting[index].waits_as_long = true;
                index += 1;
            } else {
                let job = self.waiting.remove(index).expect("it was just there");
                self.start_sequence(job, best, longest);
            }
        }
    }

    /// `longest_match` counts a cache that cannot be truncated that far too.
    fn start_sequence(&mut self, job: Job, source: Option<PrefixMatch>, longest_match: usize) {
        let mut sequence = Sequence::new(Job { waits_as_long: false, ..job }, self.new_slot());
        if let Some(PrefixMatch { slot, length, min_truncate_len }) = source {
            sequence.num_computed = length;
            sequence.is_forked = true;
            sequence.min_truncate_len = min_truncate_len;
            self.changes.push(CacheChange::Fork { from: slot, to: sequence.slot, tokens: length });
            self.prefix_cache.touch(slot);
        }
        let num_cached_tokens = sequence.num_computed;
        sequence.num_to_prefill = sequence.num_remaining();
        if self.limits.max_rewind().is_none() || !sequence.job.use_prefix_cache {
            sequence.job.snapshot_points.clear();
        } else {
            if longest_match >= num_cached_tokens + MIN_SHARED_TOKENS {
                // Two prompts differ from here on, so a third may too.
                sequence.job.snapshot_points.push(longest_match);
            }
            self.add_snapshot_for_disk(&mut sequence.job);
        }
        let restored = self.forget_restore(sequence.job.id);
        self.count_admission(&sequence, restored);
        self.consider_importing(&mut sequence);
        self.events.push((sequence.job.id, SequenceEvent::Admitted { num_cached_tokens }));
        self.running.push(sequence);
        self.evict_until_fit();
    }

    pub(super) fn best_match(&self, job: &Job) -> Option<PrefixMatch> {
        longest_usable(self.prefix_matches(job))
    }

    /// With the running sequences' caches, and then with the prefix cache.
    fn prefix_matches(&self, job: &Job) -> Vec<PrefixMatch> {
        if !job.use_prefix_cache {
            return Vec::new();
        }
        let wanted = job.reusable_prefix();
        let compare = |slot, content: Content, min_truncate_len| PrefixMatch {
            slot,
            length: content.common_length(wanted),
            min_truncate_len,
        };
        let sharing = self.running.iter().filter(|sequence| sequence.job.use_prefix_cache);
        let running = sharing.map(|it| compare(it.slot, it.cached(), it.min_truncate_len));
        let cached =
            self.prefix_cache.iter().map(|it| compare(it.slot, it.content(), it.min_truncate_len));
        running.chain(cached).collect()
    }

    /// Whether a running sequence is on its way to a much longer prefix than the cached one, so that
    /// requests which arrive together compute what they share once.
    fn will_soon_compute(&self, job: &Job, num_cached_tokens: usize) -> bool {
        let wanted = job.reusable_prefix();
        let is_on_its_way = |sequence: &Sequence| {
            if !sequence.job.use_prefix_cache || sequence.status == Status::Decoding {
                return false;
            }
            let shared = sequence.job.prefix(sequence.job.tokens.len()).common_length(wanted);
            let is_much_longer = shared >= num_cached_tokens + MIN_SHARED_TOKENS;
            let is_all = shared == wanted.tokens.len() && shared > num_cached_tokens;
            sequence.num_computed < shared && (is_much_longer || is_all)
        };
        job.use_prefix_cache && self.running.iter().any(is_on_its_way)
    }

    /// Copies each cache that the plan just made brings to one of its snapshot points.
    pub(super) fn take_snapshots(&mut self) {
        for index in 0..self.running.len() {
            let sequence = &mut self.running[index];
            let length = sequence.num_computed;
            if !sequence.job.snapshot_points.contains(&length) {
                continue;
            }
            sequence.job.snapshot_points.retain(|&point| point != length);
            if length < MIN_SHARED_TOKENS.max(sequence.min_truncate_len) {
                continue;
            }
            let slot = self.new_slot();
            let sequence = &self.running[index];
            self.changes.push(CacheChange::Fork { from: sequence.slot, to: slot, tokens: length });
            self.cache_prefix(Prefix {
                slot,
                tokens: sequence.job.tokens[..length].to_vec(),
                views: sequence.job.images.views.clone(),
                min_truncate_len: sequence.min_truncate_len,
                length,
                unsaved_end: self.end_to_save(&sequence.job, length),
            });
        }
    }

    /// Takes the cache from a sequence that has left `running`.
    pub(super) fn release(&mut self, sequence: &Sequence) {
        let Sequence { slot, min_truncate_len, num_computed, .. } = *sequence;
        let Content { tokens, views } = sequence.cached();
        if sequence.job.use_prefix_cache && tokens.len() >= min_truncate_len.max(1) {
            self.cache_prefix(Prefix {
                slot,
                tokens: tokens.to_vec(),
                views: views.to_vec(),
                min_truncate_len,
                length: sequence.job.reserved_length().min(num_computed + sequence.job.headroom()),
                unsaved_end: self.end_to_save(&sequence.job, tokens.len()),
            });
        } else {
            self.changes.push(CacheChange::Free(slot));
        }
    }

    pub(super) fn cache_prefix(&mut self, prefix: Prefix) {
        let useless = self.prefix_cache.insert(prefix);
        self.changes.extend(useless.into_iter().map(CacheChange::Free));
    }

    pub(super) fn new_slot(&mut self) -> Slot {
        self.last_slot += 1;
        self.last_slot
    }
}
