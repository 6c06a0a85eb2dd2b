//! A stand-in for the ranks, which run the fake model.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use exo_models::CacheCosts;
use exo_types::runner::RequestId;
use exo_vision::ImageSpan;

use super::fake_model::{self, FakeCache, FakeGrammars, apply, hash_of, sample_of};
use crate::protocol::{
    Capacity, Entry, EntryOutput, Sample, Slot, StepOutput, StepPlan, TransferState, Verdicts,
};
use crate::scheduler::{Demand, Job, Limits, Link, Scheduler, Scoring, SequenceEvent, Work};

/// A token that spoils the cache of its whole chunk, and all logits from there on.
pub(super) const NAN: u32 = 9999;

pub(super) fn plain_reply(prompt: &[u32], count: usize) -> Vec<u32> {
    fake_model::reply(prompt, count, false)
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

pub(super) struct Harness {
    pub(super) scheduler: Scheduler,
    pub(super) caches: BTreeMap<Slot, FakeCache>,
    pub(super) draft_caches: BTreeMap<Slot, FakeCache>,
    /// That the draft model has computed.
    pub(super) draft_rows: usize,
    pub(super) grammars: FakeGrammars,
    /// One plan in this many has its missing masks too late.
    pub(super) late_mask_period: usize,
    /// The lengths at which replies end of themselves, as they do at a stop token.
    pub(super) stops: BTreeMap<RequestId, usize>,
    /// Set if the ranks skip void runs.
    pub(super) verdicts: Option<Verdicts>,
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
    let max_unsettled = rewind.map(|rewind| if rewind == 0 { 12 } else { rewind });
    let costs =
        CacheCosts { bytes_per_token: 1, block: 4, rewind, max_unsettled, ..Default::default() };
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
        draft_tokens: None,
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
        let (caches, outputs, plans, replies, cached, failed, encoded) = Default::default();
        Self {
            scheduler: Scheduler::new(limits),
            caches,
            draft_caches: BTreeMap::new(),
            draft_rows: 0,
            grammars: FakeGrammars::default(),
            late_mask_period: 13,
            stops: BTreeMap::new(),
            verdicts: Some(Verdicts::default()),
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
        let mut plan = plan.clone();
        if let Some(verdicts) = &self.verdicts {
            self.assert_only_void_runs_are_replaced(&plan);
            plan.entries.retain(|entry| !verdicts.is_void(entry));
        }
        apply(&plan.changes, &mut self.caches);
        let entries = plan.entries.iter().map(|entry| self.execute_entry(entry)).collect();
        let stages = self.scheduler.limits.pipeline_stages;
        let stage_seconds =
            vec![self.tick.as_secs_f32() / 8.0 + 1e-6; if stages > 1 { stages } else { 0 }];
        let output = StepOutput { entries, stage_seconds, head_seconds: 0.0 };
        if let Some(verdicts) = &mut self.verdicts {
            verdicts.record(&plan, &output);
        }
        self.assert_caches_fit();
        output
    }

    /// What a rank in the middle of a pipeline would skip, on seeing `later`.
    fn assert_only_void_runs_are_replaced(&self, later: &StepPlan) {
        for (plan, output) in self.plans.iter().rev().zip(self.outputs.iter().rev()) {
            for entry in plan.entries.iter().filter(|entry| entry.is_replaced_by(later)) {
                assert!(output.entries.iter().all(|ran| ran.slot != entry.slot));
            }
        }
    }

    fn execute_entry(&mut self, entry: &Entry) -> EntryOutput {
        let Entry { slot, position, input, images, score, sample, .. } = entry;
        let cache = self.caches.entry(*slot).or_default();
        cache.compute(entry, &self.scheduler.limits);
        if input.known().contains(&NAN) {
            cache.tokens[*position..].fill(NAN);
        }
        for span in &images.spans {
            let is_this = |(at, image): &&(Slot, ImageSpan)| at == slot && image.span == *span;
            let (_, image) = self.encoded.iter().find(is_this).expect("it was never encoded");
            cache.tokens[span.within(&(*position..entry.end()))].fill(feature(image));
        }
        let mut output = EntryOutput { slot: *slot, ..EntryOutput::default() };
        if let Some(request) = score {
            let scores = (position + request.offset + 1..).zip(&request.tokens);
            output.scores =
                scores.map(|(end, &token)| score_of(&cache.tokens[..end], token)).collect();
        }
        if let Some(request) = sample {
            let mut tokens = cache.tokens[..entry.end() - request.num_draft_tokens].to_vec();
            for row in 0..=request.num_draft_tokens {
                let mask = (!request.masks.is_empty()).then(|| request.masks[row][0]);
                let token = fake_model::sample(&tokens, mask);
                output.samples.push(sample_of(token));
                cache.sampled = Some(token);
                tokens.push(token);
                if !cache.tokens.starts_with(&tokens) {
                    break;
                }
            }
            for _ in 0..request.num_head_drafts {
                tokens.push(fake_model::draft(&tokens));
                output.head_drafts.extend(tokens.last());
            }
        }
        let is_finite = !cache.tokens.contains(&NAN);
        if is_finite { output } else { EntryOutput { slot: *slot, ..EntryOutput::default() } }
    }

    fn run_draft_model(&mut self, plan: &StepPlan) -> StepOutput {
        apply(&plan.changes, &mut self.draft_caches);
        let mut output = StepOutput::default();
        for entry in &plan.entries {
            let cache = self.draft_caches.entry(entry.slot).or_default();
            cache.compute(entry, &self.scheduler.limits);
            self.draft_rows += entry.rows();
            let sequence = self.scheduler.running.iter().find(|it| it.slot == entry.slot).unwrap();
            let expected = [sequence.job.tokens.clone(), sequence.drafts.tokens()].concat();
            assert!(cache.tokens.iter().zip(expected).all(|(&held, token)| held == token));
            cache.sampled = entry.sample.as_ref().map(|_| fake_model::draft(&cache.tokens));
            let samples = Vec::from_iter(cache.sampled.map(sample_of));
            output.entries.push(EntryOutput { slot: entry.slot, samples, ..Default::default() });
        }
        output
    }

    fn assert_caches_fit(&self) {
        let caches = self.caches.values().map(|cache| Demand::of_cache(cache.tokens.len()));
        assert!(self.scheduler.limits.fit(caches), "the caches outgrew their memory");
    }

    /// The ranks are lost, with all that is in flight. Each request starts again on new ones, from
    /// the tokens that its client has.
    pub(super) fn lose_ranks(&mut self) {
        let fresh = Scheduler::new(self.scheduler.limits().clone());
        let Scheduler { running, waiting, .. } = std::mem::replace(&mut self.scheduler, fresh);
        self.caches.clear();
        self.draft_caches.clear();
        self.outputs.clear();
        self.verdicts = self.verdicts.take().map(|_| Verdicts::default());
        for mut job in running.into_iter().map(|sequence| sequence.job).chain(waiting) {
            job.tokens.truncate(job.prompt_length);
            job.tokens.extend(self.replies.get(&job.id).into_iter().flatten());
            self.scheduler.submit(job);
        }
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
        if let Some(work) = self.scheduler.schedule(self.now, &mut self.grammars) {
            match work {
                Work::Step(mut plan) => {
                    self.add_missing_masks(&mut plan);
                    let output = self.execute(&plan);
                    self.outputs.push_back(output);
                    self.plans.push(plan);
                }
                Work::Draft(plans) => {
                    let outputs = plans.iter().map(|plan| self.run_draft_model(plan)).collect();
                    self.scheduler.record_drafts(outputs, self.tick / 50);
                }
            }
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

    /// As the leader does between a step's forward pass and its sampling.
    fn add_missing_masks(&mut self, plan: &mut StepPlan) {
        if self.scheduler.missing_masks(plan).is_empty() {
            return;
        }
        while let Some(output) = self.outputs.pop_front() {
            self.scheduler.record(output, self.now);
        }
        self.read_events();
        self.grammars.is_next_late = self.plans.len().is_multiple_of(self.late_mask_period);
        self.scheduler.add_missing_masks(plan, &mut self.grammars);
        self.grammars.is_next_late = false;
    }

    fn read_events(&mut self) {
        for (id, event) in self.scheduler.take_events() {
            match event {
                SequenceEvent::Admitted { num_cached_tokens } => {
                    self.cached.entry(id).or_insert(num_cached_tokens);
                }
                SequenceEvent::Sampled { sample, .. } => {
                    self.replies.entry(id).or_default().push(sample.token);
                    self.grammars.tokens.entry(id).and_modify(|tokens| tokens.push(sample.token));
                    if self.stops.get(&id) == Some(&self.replies[&id].len()) {
                        self.scheduler.finish(id);
                    }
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
