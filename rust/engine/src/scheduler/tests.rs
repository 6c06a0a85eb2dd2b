//! The scheduler against a stand-in for the ranks, whose "model" hashes the cache's contents.
//! Any wrong fork, cut or position therefore changes a reply.

use std::collections::{BTreeMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};

use exo_models::CacheCosts;
use exo_types::sampling::Sampling;
use exo_vision::{ImageSpan, Images, Span};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::protocol::{Capacity, InputTokens, SamplerParams, TransferState};

/// A token that spoils the cache of its whole chunk, and all logits from there on.
const NAN: u32 = 9999;

/// Mostly repeats itself, so that draft tokens are often right, but depends on every earlier token.
fn next_token(tokens: &[u32]) -> u32 {
    let mut hasher = DefaultHasher::new();
    tokens.hash(&mut hasher);
    let hash = hasher.finish();
    if hash.is_multiple_of(12) {
        (hash >> 8) as u32 % 9
    } else {
        (tokens[tokens.len() - 1] + 1) % 9
    }
}

fn plain_reply(prompt: &[u32], count: usize) -> Vec<u32> {
    let mut tokens = prompt.to_vec();
    (0..count).for_each(|_| tokens.push(next_token(&tokens)));
    tokens.split_off(prompt.len())
}

/// What the stand-in for the tower makes of a view.
fn feature(image: &ImageSpan) -> u32 {
    1000 + u32::from(image.digest[0])
}

#[derive(Clone, Default)]
struct FakeCache {
    tokens: Vec<u32>,
    min_truncate_len: usize,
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

struct Harness {
    scheduler: Scheduler,
    caches: BTreeMap<Slot, FakeCache>,
    sampled: BTreeMap<Slot, u32>,
    outputs: VecDeque<StepOutput>,
    plans: Vec<StepPlan>,
    replies: BTreeMap<RequestId, Vec<u32>>,
    cached: BTreeMap<RequestId, usize>,
    failed: BTreeMap<RequestId, SequenceEvent>,
    /// Each view that the tower has been asked for, and for whom.
    encoded: Vec<(Slot, ImageSpan)>,
}

fn limits(bytes: u64, rewind: Option<usize>) -> Limits {
    let costs = CacheCosts { bytes_per_token: 1, block: 4, rewind, ..Default::default() };
    let capacities = vec![Capacity { costs, bytes, prefill_chunk: 32, compiles_shapes: false }];
    Limits {
        max_running: 4,
        pipeline_stages: 1,
        lookahead: false,
        has_draft_model: false,
        prefill_chunk: 32,
        mixed_prefill_chunk: 8,
        capacities,
        prefix_cache_share: 0.5,
    }
}

fn job(id: RequestId, prompt: &[u32], count: usize) -> Job {
    Job { use_prefix_cache: true, ..Job::plain(id, prompt.to_vec(), prompt.len() + count) }
}

fn prompt(first: u32, length: u32) -> Vec<u32> {
    (first..first + length).collect()
}

impl Harness {
    fn new(limits: Limits) -> Self {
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
        for Entry { slot, position, input, images, sample } in &plan.entries {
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
            let Some(request) = sample else { continue };
            let mut samples = Vec::new();
            for end in length - request.num_draft_tokens..=length {
                samples
                    .push(Sample { token: next_token(&cache.tokens[..end]), logprobs: Vec::new() });
                if cache.tokens.get(end) != Some(&samples[samples.len() - 1].token) {
                    break;
                }
            }
            sampled.insert(*slot, samples[0].token);
            if cache.tokens.contains(&NAN) {
                samples.clear();
            }
            output.push(samples);
        }
        if !sampled.is_empty() {
            self.sampled = sampled;
        }
        self.assert_caches_fit();
        output
    }

    fn assert_caches_fit(&self) {
        let caches = self.caches.values().map(|cache| Demand::of_cache(cache.tokens.len()));
        assert!(self.scheduler.limits.fit(caches), "the caches outgrew their memory");
    }

    /// Runs until the leader would confirm the change.
    fn resize(&mut self, bytes: u64) {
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
    fn turn(&mut self) -> bool {
        if let Some(plan) = self.scheduler.schedule() {
            let output = self.execute(&plan);
            self.outputs.push_back(output);
            self.plans.push(plan);
        } else if let Some(output) = self.outputs.pop_front() {
            self.scheduler.record(output);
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
                SequenceEvent::Prefilled { .. } => {}
                SequenceEvent::NonFiniteLogits | SequenceEvent::OutOfMemory(_) => {
                    assert_eq!(self.failed.insert(id, event), None, "it failed twice");
                }
            }
        }
    }

    /// Moves up to `count` tokens of a request's cache, in or out. False if none could move.
    fn transfer(&mut self, id: RequestId, count: usize, is_damaged: bool) -> bool {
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
    fn run_linked(&mut self, requests: u64) {
        let mut moves = || self.turn() || (0..requests).any(|id| self.transfer(id, 9, false));
        assert!((0..100_000).any(|_| !moves()), "the scheduler never rests");
        assert!(self.is_idle(), "the scheduler is stuck");
    }

    fn run(&mut self, jobs: impl IntoIterator<Item = Job>) {
        jobs.into_iter().for_each(|job| self.scheduler.submit(job));
        assert!((0..100_000).any(|_| !self.turn()), "the scheduler never rests");
        assert!(self.is_idle(), "the scheduler is stuck");
    }

    fn is_idle(&self) -> bool {
        let Scheduler { waiting, running, in_flight, .. } = &self.scheduler;
        waiting.is_empty() && running.is_empty() && in_flight.is_empty()
    }

    fn rows(&self) -> usize {
        self.plans.iter().flat_map(|plan| &plan.entries).map(|entry| entry.rows()).sum()
    }
}

#[derive(Clone, Debug)]
enum Action {
    /// A prompt that starts like the others of its family.
    Submit {
        family: u32,
        shared: u32,
        own: Vec<u32>,
        count: usize,
        flags: [bool; 3],
        link: Link,
    },
    Transfer {
        id: RequestId,
        count: usize,
        is_damaged: bool,
    },
    Cancel(RequestId),
    Resize(u64),
    Turns(usize),
}

fn action() -> impl Strategy<Value = Action> {
    let parts =
        (0..2u32, 0..70u32, prop::collection::vec(0..9u32, 1..12), 1..50usize, any::<[bool; 3]>());
    let link = prop_oneof![4 => Just(Link::None), 2 => Just(Link::MayImport { min_tokens: 8 }), 1 => Just(Link::Export)];
    prop_oneof![
        4 => (parts, link).prop_map(|((family, shared, own, count, flags), link)| Action::Submit { family, shared, own, count, flags, link }),
        4 => (0..6u64, 1..30usize, prop::bool::weighted(0.3)).prop_map(|(id, count, is_damaged)| Action::Transfer { id, count, is_damaged }),
        1 => (0..12u64).prop_map(Action::Cancel),
        1 => prop_oneof![0..132u64, 132..500u64].prop_map(Action::Resize),
        4 => (1..25usize).prop_map(Action::Turns),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1500, rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_reply_is_the_plain_one_within_memory_and_no_cache_leaks(
        actions in prop::collection::vec(action(), 1..40),
        bytes in prop_oneof![Just(132u64), 132..500u64, Just(1 << 20)],
        rewind in prop_oneof![Just(None), Just(Some(0)), Just(Some(5))],
        (pipeline_stages, lookahead) in prop_oneof![Just((1, false)), Just((1, true)), Just((3, false))],
        drafts: bool,
    ) {
        let mut harness = Harness::new(Limits { pipeline_stages, lookahead, has_draft_model: drafts && !lookahead, ..limits(bytes, rewind) });
        let (mut expected, mut cancelled) = (Vec::new(), Vec::new());
        let (mut max_lengths, mut fewest_bytes) = (Vec::new(), bytes);
        for action in actions {
            match action {
                Action::Submit { family, shared, own, count, flags: [use_prefix_cache, speculate, penalised], link } => {
                    let tokens = [prompt(100 * family, shared), own].concat();
                    let sampler = SamplerParams::new(&Sampling { presence_penalty: penalised.then_some(1.0), ..Default::default() });
                    let snapshot_points = vec![shared as usize];
                    harness.scheduler.submit(Job { use_prefix_cache, speculate, sampler, snapshot_points, link, ..job(expected.len() as u64, &tokens, count) });
                    max_lengths.push(tokens.len() + count);
                    expected.push(plain_reply(&tokens, if link == Link::Export { 0 } else { count }));
                }
                Action::Cancel(id) if (id as usize) < expected.len() => {
                    harness.scheduler.finish(id);
                    cancelled.push(id);
                }
                Action::Cancel(_) => {}
                Action::Resize(bytes) => {
                    fewest_bytes = fewest_bytes.min(bytes);
                    harness.resize(bytes);
                }
                Action::Transfer { id, count, is_damaged } => _ = harness.transfer(id, count, is_damaged),
                Action::Turns(count) => (0..count).for_each(|_| _ = harness.turn()),
            }
        }
        harness.run_linked(expected.len() as u64);
        for (id, expected) in (0..).zip(expected) {
            let reply = harness.replies.remove(&id).unwrap_or_default();
            let has_failed = harness.failed.contains_key(&id);
            prop_assert!(!has_failed || max_lengths[id as usize].next_multiple_of(4) as u64 > fewest_bytes, "request {id} fitted");
            prop_assert!(reply == expected || (has_failed || cancelled.contains(&id)) && expected.starts_with(&reply), "request {id}");
        }
        let mut cached: Vec<_> = harness.scheduler.prefix_cache.iter().map(|prefix| prefix.slot).collect();
        cached.sort_unstable();
        prop_assert_eq!(harness.caches.into_keys().collect::<Vec<_>>(), cached);
    }
}

#[test]
fn a_follow_up_reuses_the_prompt_and_the_reply() {
    let mut harness = Harness::new(limits(1000, None));
    let first = prompt(100, 50);
    harness.run([job(1, &first, 10)]);
    harness.run([job(2, &[first.clone(), plain_reply(&first, 10), prompt(300, 5)].concat(), 3)]);
    harness.run([job(3, &first, 3), Job { use_prefix_cache: false, ..job(4, &first, 3) }]);
    assert_eq!(Vec::from_iter(harness.cached.into_values()), [0, 59, 49, 0]);
}

#[test]
fn requests_that_arrive_together_compute_their_prompt_once() {
    let mut harness = Harness::new(limits(1000, None));
    harness.run((0..4).map(|id| job(id, &prompt(100, 200), 1)));
    assert_eq!(harness.rows(), 203);
}

#[test]
fn a_cache_that_cannot_be_truncated_resumes_from_a_snapshot() {
    let mut harness = Harness::new(limits(1000, Some(0)));
    let ask = |id, question| Job {
        snapshot_points: vec![40],
        ..job(id, &[prompt(100, 60), prompt(question, 9)].concat(), 5)
    };
    for id in 1..=3 {
        harness.run([ask(id, 300 * id as u32)]);
    }
    // The second request shows where prompts really part.
    assert_eq!(Vec::from_iter(harness.cached.into_values()), [0, 40, 60]);
}

#[test]
fn the_least_recently_used_prefix_is_evicted() {
    let mut harness = Harness::new(limits(280, None));
    for (id, first) in (0..).zip([100, 200, 100, 300, 100, 200]) {
        harness.run([job(id, &prompt(first, 50), 1)]);
    }
    assert_eq!(Vec::from_iter(harness.cached.into_values()), [0, 0, 49, 0, 49, 0]);
}

#[test]
fn less_memory_costs_the_prefix_cache_first_then_time_and_only_then_a_request() {
    for (bytes, num_running, failed) in [(200, 2, None), (150, 1, None), (100, 1, Some(&2))] {
        let mut harness = Harness::new(limits(1000, None));
        harness.run([job(0, &prompt(100, 90), 1)]);
        harness.scheduler.submit(job(1, &prompt(300, 40), 20));
        harness.scheduler.submit(job(2, &prompt(500, 110), 20));
        (0..8).for_each(|_| _ = harness.turn());
        harness.resize(bytes);
        assert!(harness.scheduler.prefix_cache.iter().all(|prefix| prefix.tokens[0] != 100));
        assert_eq!(harness.scheduler.running.len(), num_running);
        harness.run([]);
        assert_eq!(harness.failed.keys().next(), failed);
        assert_eq!(harness.replies[&1], plain_reply(&prompt(300, 40), 20));
    }
}

#[test]
fn a_nan_fails_its_own_request_and_no_other_that_begins_alike() {
    let bad = [prompt(100, 40), vec![NAN], prompt(200, 60)].concat();
    let good = [prompt(100, 40), prompt(300, 5)].concat();
    for rewind in [None, Some(0)] {
        for is_cancelled in [false, true] {
            // The second request comes at every point of the first one's life.
            for turns in 0..12 {
                let mut harness = Harness::new(limits(1000, rewind));
                harness.scheduler.submit(Job { snapshot_points: vec![50], ..job(0, &bad, 5) });
                (0..turns).for_each(|_| _ = harness.turn());
                if is_cancelled {
                    harness.scheduler.finish(0);
                }
                harness.run([job(1, &good, 5)]);
                assert_eq!(harness.replies, BTreeMap::from([(1, plain_reply(&good, 5))]));
                if !is_cancelled {
                    assert_eq!(harness.failed[&0], SequenceEvent::NonFiniteLogits);
                    assert!(harness.caches.values().all(|cache| !cache.tokens.contains(&NAN)));
                }
            }
        }
    }
}

#[test]
fn a_long_prompt_stalls_neither_a_stream_nor_a_short_prompt() {
    let mut harness = Harness::new(limits(10_000, None));
    harness.scheduler.submit(job(1, &prompt(100, 4), 500));
    (0..4).for_each(|_| _ = harness.turn());
    harness.run([job(2, &prompt(1000, 800), 1), job(3, &prompt(3000, 8), 1)]);
    let busy: Vec<_> = harness
        .plans
        .iter()
        .filter(|plan| plan.entries.iter().any(|entry| entry.slot == 2))
        .collect();
    assert!(busy.iter().all(|plan| plan.entries[0].slot == 1 && plan.entries[0].sample.is_some()));
    assert!(
        busy.iter().all(|plan| plan.entries.iter().map(|entry| entry.rows()).sum::<usize>() <= 9)
    );
    assert!(busy[1].entries.iter().any(|entry| entry.slot == 3 && entry.sample.is_some()));
}

#[test]
fn a_pipeline_has_a_plan_in_flight_for_each_stage() {
    let mut harness = Harness::new(Limits { pipeline_stages: 2, ..limits(10_000, None) });
    harness.scheduler.submit(job(1, &prompt(100, 200), 1));
    assert_eq!(std::iter::from_fn(|| harness.scheduler.schedule()).count(), 2);
}

#[test]
fn lookahead_queues_each_step_before_the_last_token_is_read() {
    let mut harness = Harness::new(Limits { lookahead: true, ..limits(1000, None) });
    harness.run([job(1, &prompt(100, 4), 6)]);
    let pending: Vec<_> = harness
        .plans
        .iter()
        .flat_map(|plan| &plan.entries)
        .map(|entry| entry.input == InputTokens::Pending)
        .collect();
    assert_eq!(pending, [false, true, true, true, true, true]);
}

#[test]
fn speculation_saves_steps_on_repetitive_text() {
    let mut harness = Harness::new(limits(1000, None));
    harness.run([Job { speculate: true, ..job(1, &prompt(0, 9), 400) }]);
    assert!(harness.plans.len() < 250, "{} steps", harness.plans.len());
}

#[test]
fn nothing_is_drafted_if_any_rank_compiles_each_shape() {
    let mut limits = limits(1000, None);
    limits.capacities.push(Capacity { compiles_shapes: true, ..limits.capacities[0].clone() });
    let mut harness = Harness::new(limits);
    harness.run([Job { speculate: true, ..job(1, &prompt(0, 9), 400) }]);
    assert_eq!(harness.rows(), 9 + 399);
    assert!(harness.plans.len() >= 400, "{} steps", harness.plans.len());
}

#[test]
fn speculation_stops_where_it_does_not_pay() {
    // Each n-gram recurs, but never with the same successor.
    let tokens: Vec<u32> = (0..400).flat_map(|round| [1, 2, 3, 100 + round]).collect();
    let mut lookup = prompt_lookup::PromptLookup::new(&tokens[..3]);
    let drafts = (4..=tokens.len()).map(|end| {
        lookup.advance(&tokens[..end]);
        lookup.propose(&tokens[..end], 7).len()
    });
    assert_eq!(drafts.sum::<usize>(), 0);
}

#[test]
fn an_imported_prompt_is_not_computed_and_serves_the_next_turn() {
    for rewind in [None, Some(0)] {
        let mut harness = Harness::new(limits(1000, rewind));
        let link = Link::MayImport { min_tokens: 20 };
        for (id, question) in [(0, 300), (1, 400)] {
            let tokens = [prompt(100, 90), prompt(question, 4)].concat();
            harness.scheduler.submit(Job {
                link,
                snapshot_points: vec![90],
                ..job(id, &tokens, 1)
            });
            harness.run_linked(2);
        }
        assert_eq!(harness.rows(), if rewind.is_some() { 8 } else { 5 });
        assert_eq!(Vec::from_iter(harness.cached.into_values()), [0, 90]);
    }
}

/// Text, then an image, for each of `parts`. Those of kind 0 are only tokens like an image's.
fn job_with_images(id: RequestId, parts: &[(u32, u8)], indivisible: bool) -> (Job, Vec<u32>) {
    let (mut tokens, mut seen, mut views) = (Vec::new(), Vec::new(), Vec::new());
    for &(text, kind) in parts {
        tokens.extend(prompt(100, text));
        seen.extend(prompt(100, text));
        let span = Span { start: tokens.len(), rows: 5, columns: if kind == 3 { 8 } else { 4 } };
        let image = ImageSpan { span, digest: [kind; 32], view: 0 };
        tokens.resize(span.end(), 7);
        seen.resize(span.end(), if kind == 0 { 7 } else { feature(&image) });
        views.extend((kind > 0).then_some(image));
    }
    tokens.push(1);
    seen.push(1);
    let images = Images { views, indivisible, ..Images::default() };
    (Job { images, speculate: true, ..job(id, &tokens, 40) }, plain_reply(&seen, 40))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_reply_sees_another_prompts_images(
        prompts in prop::collection::vec((prop::collection::vec((prop_oneof![Just(0u32), Just(18)], 0..4u8), 1..4), 0..9usize), 1..7),
        rewind in prop_oneof![Just(None), Just(Some(0)), Just(Some(12))],
        bytes in 230..900u64,
        pipeline_stages in 1..3usize,
        indivisible: bool,
    ) {
        let mut harness = Harness::new(Limits { pipeline_stages, ..limits(bytes, rewind) });
        let mut expected = BTreeMap::new();
        for (id, (parts, turns)) in (0..).zip(prompts) {
            let (job, reply) = job_with_images(id, &parts, indivisible);
            expected.insert(id, reply);
            harness.scheduler.submit(job);
            (0..turns).for_each(|_| _ = harness.turn());
        }
        harness.run([]);
        prop_assert_eq!(&harness.replies, &expected);
        for entry in harness.plans.iter().flat_map(|plan| &plan.entries).filter(|_| indivisible) {
            let edges = [entry.position, entry.position + entry.rows()];
            prop_assert!(!entry.images.spans.iter().any(|span| edges.iter().any(|&at| span.straddles(at))));
        }
    }
}

#[test]
fn an_image_whose_tokens_are_cached_is_not_encoded() {
    let mut harness = Harness::new(limits(1000, None));
    for (id, second) in [(0, 2), (1, 3)] {
        harness.run([job_with_images(id, &[(5, 1), (5, second)], false).0]);
    }
    assert_eq!(Vec::from_iter(harness.encoded.iter().map(|(_, image)| image.digest[0])), [1, 2, 3]);
    assert_eq!(harness.cached[&1], 30);
}

#[test]
fn encoding_images_takes_memory_until_the_prefill_has_passed_them() {
    let mut harness = Harness::new(limits(300, None));
    for (id, image_bytes) in [(0, 200), (1, 290), (2, 200)] {
        let (job, _) = job_with_images(id, &[(5, 1 + id as u8)], false);
        harness.scheduler.submit(Job { image_bytes, ..job });
    }
    while !harness.replies.contains_key(&0) {
        assert!(harness.turn() && harness.scheduler.running.len() == 1);
    }
    harness.turn();
    assert_eq!(harness.scheduler.running.len(), 2);
    harness.run([]);
    assert_eq!(Vec::from_iter(harness.failed.into_keys()), [1]);
}

#[test]
fn a_sequence_that_awaits_its_mask_holds_up_no_other() {
    for (lookahead, pipeline_stages) in [(false, 1), (true, 1), (false, 2)] {
        let mut harness = Harness::new(Limits { lookahead, pipeline_stages, ..limits(1000, None) });
        harness.scheduler.submit(job(1, &prompt(0, 5), 30));
        harness.scheduler.submit(job(2, &prompt(3, 5), 30));
        while harness.replies.get(&1).is_none_or(|reply| reply.len() < 3) {
            harness.turn();
        }
        harness.scheduler.set_awaiting_mask(vec![1]);
        while harness.turn() {}
        // Steps that were in flight still give their tokens.
        assert!(harness.replies[&1].len() <= 5);
        assert_eq!(harness.replies[&2], plain_reply(&prompt(3, 5), 30));

        harness.scheduler.set_awaiting_mask(Vec::new());
        while harness.turn() {}
        assert_eq!(harness.replies[&1], plain_reply(&prompt(0, 5), 30));
    }
}
