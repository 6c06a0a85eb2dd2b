//! A stand-in for the ranks, whose "model" hashes the cache's contents.
//! Any wrong fork, cut or position therefore changes a reply.

use std::collections::{BTreeMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

use exo_models::CacheCosts;
use exo_types::runner::RequestId;
use exo_vision::ImageSpan;

use crate::protocol::{
    CacheChange, Capacity, Entry, EntryOutput, InputTokens, Sample, Slot, StepOutput, StepPlan,
    TransferState,
};
use crate::scheduler::{Demand, Job, Limits, Link, Scheduler, Scoring, SequenceEvent};

/// A token that spoils the cache of its whole chunk, and all logits from there on.
pub(super) const NAN: u32 = 9999;

fn hash_of(tokens: &[u32]) -> u64 {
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

pub(super) fn plain_reply(prompt: &[u32], count: usize) -> Vec<u32> {
    let mut tokens = prompt.to_vec();
    (0..count).for_each(|_| tokens.push(next_token(&tokens)));
    tokens.split_off(prompt.len())
}

/// Its rank stands for a log-probability, and depends on every earlier token.
fn score_of(earlier: &[u32], token: u32) -> Sample {
    Sample { token, logprobs: Vec::new(), rank: Some(hash_of(earlier) as u32) }
}

pub(super) fn plain_scores(prompt: &[u32]) -> Vec<Sample> {
    (1..prompt.len()).map(|end| score_of(&prompt[..end], prompt[end])).collect()
}

pub(super) fn scored(job: Job) -> Job {
    Job { scoring: Some(Scoring { top_logprobs: 0, num_scored: 0 }), ..job }
}

/// What the stand-in for the tower makes of a view.
pub(super) fn feature(image: &ImageSpan) -> u32 {
    1000 + u32::from(image.digest[0])
}

#[derive(Clone, Default)]
pub(super) struct FakeCache {
    pub(super) tokens: Vec<u32>,
    pub(super) min_truncate_len: usize,
}

impl FakeCache {
    fn truncate(&mut self, length: usize) {
        assert!(
            (self.min_truncate_len..=self.tokens.len()).contains(&length),
            "cannot cut to {length}"
        );
        self.tokens.truncate(length);
    }
}

pub(super) struct Harness {
    pub(super) scheduler: Scheduler,
    pub(super) caches: BTreeMap<Slot, FakeCache>,
    sampled: BTreeMap<Slot, u32>,
    outputs: VecDeque<StepOutput>,
    pub(super) plans: Vec<StepPlan>,
    pub(super) replies: BTreeMap<RequestId, Vec<u32>>,
    pub(super) cached: BTreeMap<RequestId, usize>,
    pub(super) failed: BTreeMap<RequestId, SequenceEvent>,
    /// Each view that the tower has been asked for, and for whom.
    pub(super) encoded: Vec<(Slot, ImageSpan)>,
    pub(super) scores: BTreeMap<RequestId, Vec<Sample>>,
    /// Those that ended as they should with no reply.
    pub(super) ended: Vec<RequestId>,
    pub(super) now: Instant,
    /// What each turn takes.
    pub(super) tick: Duration,
}

pub(super) fn limits(bytes: u64, rewind: Option<usize>) -> Limits {
    let costs = CacheCosts { bytes_per_token: 1, block: 4, rewind, ..Default::default() };
    let capacities = vec![Capacity {
        costs,
        bytes,
        prefill_chunk: 32,
        min_prefill_chunk: 8,
        has_draft_head: false,
        compiles_shapes: false,
        model_context: None,
    }];
    Limits {
        max_running: 4,
        pipeline_stages: 1,
        lookahead: false,
        has_draft_model: false,
        prefill_chunk: 32,
        capacities,
        prefix_cache_share: 0.5,
    }
}

pub(super) fn job(id: RequestId, prompt: &[u32], count: usize) -> Job {
    Job { use_prefix_cache: true, ..Job::plain(id, prompt.to_vec(), prompt.len() + count) }
}

pub(super) fn prompt(first: u32, length: u32) -> Vec<u32> {
    (first..first + length).collect()
}

impl Harness {
    pub(super) fn new(limits: Limits) -> Self {
        let (caches, sampled, outputs, plans, replies, cached, failed, encoded) =
            Default::default();
        Self {
            scheduler: Scheduler::new(limits),
            caches,
            sampled,
            outputs,
            plans,
            replies,
            cached,
            failed,
            encoded,
            scores: BTreeMap::new(),
            ended: Vec::new(),
            now: Instant::now(),
            tick: Duration::ZERO,
        }
    }

    fn execute(&mut self, plan: &StepPlan) -> StepOutput {
        for change in &plan.changes {
            match *change {
                CacheChange::Free(slot) => drop(self.caches.remove(&slot)),
                CacheChange::Fork { from, to, tokens } => {
                    let mut cache = self.caches[&from].clone();
                    cache.truncate(tokens);
                    assert!(self.caches.insert(to, cache).is_none());
                }
            }
        }
        let (mut output, mut sampled) = (Vec::new(), BTreeMap::new());
        for Entry { slot, position, input, images, score, sample, .. } in &plan.entries {
            output.push(EntryOutput { slot: *slot, ..EntryOutput::default() });
            let own = output.last_mut().unwrap();
            let cache = self.caches.entry(*slot).or_default();
            cache.truncate(*position);
            cache.tokens.extend(input.known());
            cache.tokens.extend((*input == InputTokens::Pending).then(|| self.sampled[slot]));
            let length = cache.tokens.len();
            if input.known().contains(&NAN) {
                cache.tokens[*position..].fill(NAN);
            }
            for span in &images.spans {
                let is_this = |(at, image): &&(Slot, ImageSpan)| at == slot && image.span == *span;
                let (_, image) = self.encoded.iter().find(is_this).expect("it was never encoded");
                cache.tokens[span.within(&(*position..length))].fill(feature(image));
            }
            cache.min_truncate_len = cache
                .min_truncate_len
                .max(length.saturating_sub(self.scheduler.limits.max_rewind().unwrap_or(length)));
            if let Some(request) = score {
                let ends = position + request.offset + 1..;
                let scores = ends.zip(&request.tokens);
                let scores = scores.map(|(end, &token)| score_of(&cache.tokens[..end], token));
                let is_finite = !cache.tokens.contains(&NAN);
                own.scores = scores.filter(|_| is_finite).collect();
            }
            let Some(request) = sample else { continue };
            let mut samples = Vec::new();
            for end in length - request.num_draft_tokens..=length {
                let token = next_token(&cache.tokens[..end]);
                samples.push(Sample { token, logprobs: Vec::new(), rank: None });
                if cache.tokens.get(end) != Some(&samples[samples.len() - 1].token) {
                    break;
                }
            }
            sampled.insert(*slot, samples[0].token);
            if cache.tokens.contains(&NAN) {
                samples.clear();
            }
            own.samples = samples;
        }
        if !sampled.is_empty() {
            self.sampled = sampled;
        }
        self.assert_caches_fit();
        StepOutput { entries: output, ..StepOutput::default() }
    }

    fn assert_caches_fit(&self) {
        let caches = self.caches.values().map(|cache| Demand::of_cache(cache.tokens.len()));
        assert!(self.scheduler.limits.fit(caches), "the caches outgrew their memory");
    }

    /// Runs until the leader would confirm the change.
    pub(super) fn resize(&mut self, bytes: u64) {
        let mut limits = self.scheduler.limits().clone();
        limits.capacities[0].bytes = bytes;
        self.scheduler.set_limits(limits);
        self.read_events();
        let freed_after = self.scheduler.num_plans_until_freed();
        while self.scheduler.num_recorded_plans() < freed_after {
            assert!(self.turn(), "the change would never be confirmed");
        }
        self.assert_caches_fit();
    }

    /// Starts a step if it can, and otherwise ends one. False if there was neither.
    pub(super) fn turn(&mut self) -> bool {
        self.now += self.tick;
        if let Some(plan) = self.scheduler.schedule(self.now) {
            let output = self.execute(&plan);
            self.outputs.push_back(output);
            self.plans.push(plan);
        } else if let Some(output) = self.outputs.pop_front() {
            self.scheduler.record(output, self.now);
        } else if let Some((slot, image)) = self.scheduler.next_image() {
            self.encoded.push((slot, image));
            self.scheduler.image_encoded(image);
        } else {
            self.read_events();
            return false;
        }
        self.read_events();
        true
    }

    fn read_events(&mut self) {
        for (id, event) in self.scheduler.take_events() {
            match event {
                SequenceEvent::Admitted { num_cached_tokens } => {
                    self.cached.entry(id).or_insert(num_cached_tokens);
                }
                SequenceEvent::Sampled { sample, .. } => {
                    self.replies.entry(id).or_default().push(sample.token)
                }
                SequenceEvent::Scored(scores) => {
                    assert!(!self.replies.contains_key(&id), "scores come before the reply");
                    self.scores.entry(id).or_default().extend(scores);
                }
                SequenceEvent::EndedWithoutReply => self.ended.push(id),
                SequenceEvent::Prefilled { .. } => {}
                SequenceEvent::NonFiniteLogits | SequenceEvent::OutOfMemory(_) => {
                    assert_eq!(self.failed.insert(id, event), None, "it failed twice");
                }
            }
        }
    }

    /// Moves up to `count` tokens of a request's cache, in or out. False if none could move.
    pub(super) fn transfer(&mut self, id: RequestId, count: usize, is_damaged: bool) -> bool {
        let TransferState::Ready { slot, num_computed, tokens, .. } =
            self.scheduler.transfer_state(id)
        else {
            return false;
        };
        let (cache, total) = (self.caches.entry(slot).or_default(), tokens.len());
        assert_eq!(cache.tokens, tokens[..num_computed]);
        if self.scheduler.running.iter().any(|it| it.slot == slot && it.job.link == Link::Export) {
            if num_computed == total {
                self.scheduler.finish(id);
            }
            return num_computed == total;
        }
        let end = total.min(num_computed + count);
        cache
            .tokens
            .extend(tokens[num_computed..end].iter().map(|token| token + u32::from(is_damaged)));
        if self.scheduler.limits.max_rewind().is_some() {
            cache.min_truncate_len = total;
        }
        match is_damaged {
            true => self.scheduler.stop_importing(id),
            false => self.scheduler.record_import(id, end),
        }
        true
    }

    /// As `run`, with a linked instance that is always ready.
    pub(super) fn run_linked(&mut self, requests: u64) {
        let mut moves = || self.turn() || (0..requests).any(|id| self.transfer(id, 9, false));
        assert!((0..100_000).any(|_| !moves()), "the scheduler never rests");
        assert!(self.is_idle(), "the scheduler is stuck");
    }

    pub(super) fn run(&mut self, jobs: impl IntoIterator<Item = Job>) {
        jobs.into_iter().for_each(|job| self.scheduler.submit(job));
        assert!((0..100_000).any(|_| !self.turn()), "the scheduler never rests");
        assert!(self.is_idle(), "the scheduler is stuck");
    }

    pub(super) fn is_idle(&self) -> bool {
        let Scheduler { waiting, running, in_flight, .. } = &self.scheduler;
        waiting.is_empty() && running.is_empty() && in_flight.is_empty()
    }

    pub(super) fn rows(&self) -> usize {
        self.plans.iter().flat_map(|plan| &plan.entries).map(|entry| entry.rows()).sum()
    }
}
