//! Both paths against the reference, after any steps that a scheduler could plan and some more.

use std::collections::VecDeque;

use exo_models::ffi;
use mlx_rs::{Dtype, transforms};
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use serde_json::json;

use super::{PATHS, matrix, reference, sampler, start_mlx};
use crate::executor::sampling::drafts::DraftRow;
use crate::executor::sampling::trial::sampled_entry;
use crate::executor::sampling::{PendingOutput, Sampler};
use crate::protocol::{
    CacheChange, Entry, InputTokens, Sample, SampleRequest, SamplerParams, SamplerStart, Slot,
};

/// These hold nearly all the weight. So they recur, and the order of a sum cannot change a draw.
/// The first is never masked or banned.
const LIKELY: [u32; 10] = [517, 0, 1, 63, 64, 300, 301, 640, 700, 767];

fn pick<T: Copy, const N: usize>(rng: &mut StdRng, options: [T; N]) -> T {
    options[rng.gen_range(0..N)]
}

fn any_params(rng: &mut StdRng) -> SamplerParams {
    let params = sampler(json!({
        "seed": rng.r#gen::<u64>(),
        "temperature": pick(rng, [0.0, 0.0, 0.6, 1.3]),
        "top_k": pick(rng, [0, 0, 1, 2, 5, 9]),
        "top_p": pick(rng, [1.0, 1.0, 0.83, 0.37]),
        "min_p": pick(rng, [0.0, 0.05, 0.3]),
        "repetition_penalty": pick(rng, [1.0, 1.0, 2.0, 0.5]),
        "repetition_context_size": pick(rng, [0, 1, 2, 5]),
        "presence_penalty": pick(rng, [0.0, 0.0, 1.5, -0.5]),
        "frequency_penalty": pick(rng, [0.0, 0.0, 0.75, -0.25]),
        "logit_bias": if rng.gen_bool(0.3) { json!({"1": 1.5, "64": -100.0}) } else { json!({}) },
    }));
    SamplerParams {
        min_tokens: pick(rng, [0, 0, 6]),
        early_bans: vec![1, 700],
        top_logprobs: pick(rng, [None, None, None, Some(0), Some(3), Some(12)]),
        ..params
    }
}

/// They often tie, and are exact in bfloat16.
fn any_logits(rng: &mut StdRng, vocab_size: usize) -> Vec<f32> {
    let mut logits = vec![-200.0; vocab_size];
    for token in LIKELY {
        logits[token as usize] = rng.gen_range(-12..12) as f32 / 4.0;
    }
    if rng.gen_ratio(1, 50) {
        logits[LIKELY[0] as usize] = f32::NAN;
    }
    logits
}

/// It may be shorter or longer than the logits.
fn any_mask(rng: &mut StdRng) -> Vec<u32> {
    let mut mask: Vec<u32> = (0..rng.gen_range(20..30)).map(|_| rng.r#gen()).collect();
    mask[LIKELY[0] as usize / 32] |= 1 << (LIKELY[0] % 32);
    mask
}

#[derive(Default)]
struct Step {
    changes: Vec<CacheChange>,
    entries: Vec<Entry>,
    input_tokens: Vec<u32>,
    logits: Vec<Vec<f32>>,
    expected: Vec<Vec<Sample>>,
    /// For after the step.
    head_draft: Option<HeadDraft>,
}

struct HeadDraft {
    slot: Slot,
    position: usize,
    token: u32,
    logits: Vec<f32>,
    expected: u32,
}

struct Reply {
    slot: Slot,
    params: SamplerParams,
    is_constrained: bool,
    prompt_length: usize,
    /// What its cache would hold, rejected drafts and void runs included.
    tokens: Vec<u32>,
    /// The lowest position of any entry to come, or `None` before the slot's first.
    earliest: Option<usize>,
    /// The token of the latest entry's last row, if that row was reached.
    pending: Option<u32>,
}

impl Reply {
    fn new(rng: &mut StdRng, slot: Slot) -> Self {
        let tokens: Vec<_> = (0..rng.gen_range(1..8)).map(|_| pick(rng, LIKELY)).collect();
        Self {
            slot,
            params: any_params(rng),
            is_constrained: rng.gen_bool(0.25),
            prompt_length: tokens.len(),
            tokens,
            earliest: None,
            pending: None,
        }
    }

    fn plan(&mut self, rng: &mut StdRng, vocab_size: usize, step: &mut Step) {
        let (length, pending) = (self.tokens.len(), self.pending.take());
        let mut start = None;
        let (position, is_pending) = match (self.earliest, pending) {
            // As after a fork, an import or earlier chunks, it need not have seen what is cached.
            (None, _) => {
                let position = rng.gen_range(0..length);
                let new =
                    SamplerStart::new(&self.params, &self.tokens, self.prompt_length, position);
                start = Some(Box::new(new));
                self.earliest = Some(length);
                (position, false)
            }
            (Some(_), Some(token)) if rng.gen_bool(0.6) => {
                self.tokens.push(token);
                (length, true)
            }
            // It goes on from a run, whether or not that is void, or takes back any number of them.
            (Some(earliest), _) => {
                let position = length.saturating_sub(pick(rng, [0, 0, 0, 1, 2, 9])).max(earliest);
                self.tokens.truncate(position);
                self.tokens.push(pick(rng, LIKELY));
                (position, false)
            }
        };
        let num_draft_tokens = if is_pending { 0 } else { pick(rng, [0, 0, 1, 4]) };
        let mut sample = None;
        if rng.gen_bool(0.95) {
            sample = Some(self.sample_rows(rng, vocab_size, num_draft_tokens, step));
        }
        let tokens = &self.tokens[position..];
        step.input_tokens.extend(tokens);
        let input =
            if is_pending { InputTokens::Pending } else { InputTokens::Known(tokens.into()) };
        let entry = sampled_entry(self.slot, position, input, SampleRequest::default());
        step.entries.push(Entry { start, sample, ..entry });
    }

    fn head_draft(&self, rng: &mut StdRng, vocab_size: usize) -> Option<HeadDraft> {
        let position = self.tokens.len().saturating_sub(rng.gen_range(0..3)).max(self.earliest?);
        let (token, logits) = (pick(rng, LIKELY), any_logits(rng, vocab_size));
        let tokens = [&self.tokens[..position], &[token]].concat();
        let expected = reference::sample(&self.params, &logits, &tokens, self.prompt_length, None)?;
        Some(HeadDraft { slot: self.slot, position, token, logits, expected: expected.token })
    }

    /// Appends the draft tokens, most of which are right.
    fn sample_rows(
        &mut self,
        rng: &mut StdRng,
        vocab_size: usize,
        num_draft_tokens: usize,
        step: &mut Step,
    ) -> SampleRequest {
        let num_masks =
            if self.is_constrained { pick(rng, [2, 9]).min(num_draft_tokens + 1) } else { 0 };
        let masks: Vec<_> = (0..num_masks).map(|_| any_mask(rng)).collect();
        let (mut expected, mut is_reached) = (Vec::new(), true);
        for row in 0..=num_draft_tokens {
            let mut sample = None;
            if masks.is_empty() || row < masks.len() {
                let (logits, mask) =
                    (any_logits(rng, vocab_size), masks.get(row).map(Vec::as_slice));
                sample = reference::sample(
                    &self.params,
                    &logits,
                    &self.tokens,
                    self.prompt_length,
                    mask,
                );
                step.logits.push(logits);
            }
            let sample = sample.filter(|_| is_reached);
            self.pending = sample.as_ref().map(|sample| sample.token);
            expected.extend(sample);
            if row < num_draft_tokens {
                let right = self.pending.filter(|_| rng.gen_bool(0.8));
                let draft = right.unwrap_or_else(|| pick(rng, LIKELY));
                is_reached = self.pending == Some(draft);
                self.tokens.push(draft);
            }
        }
        step.expected.push(expected);
        SampleRequest { num_draft_tokens, masks, ..SampleRequest::default() }
    }
}

fn any_steps(rng: &mut StdRng) -> Vec<Step> {
    // One is a whole number of blocks, and one not even of bytes.
    let vocab_size = pick(rng, [768, 803]);
    let mut slots = 0..;
    let count = rng.gen_range(1..5);
    let mut replies: Vec<_> =
        slots.by_ref().take(count).map(|slot| Reply::new(rng, slot)).collect();
    let mut steps = Vec::new();
    for _ in 0..25 {
        let mut step = Step::default();
        if rng.gen_bool(0.2) {
            replies.shuffle(rng);
        }
        for reply in &mut replies {
            // It is preempted or resumed elsewhere, or another request takes its place.
            if rng.gen_bool(0.1) {
                step.changes.push(CacheChange::Free(reply.slot));
                (reply.slot, reply.earliest) = (slots.next().unwrap(), None);
                if rng.gen_bool(0.3) {
                    *reply = Reply::new(rng, reply.slot);
                }
            }
            if rng.gen_bool(0.85) {
                reply.plan(rng, vocab_size, &mut step);
            }
        }
        if rng.gen_bool(0.3) {
            step.head_draft = replies[0].head_draft(rng, vocab_size);
        }
        steps.push(step);
    }
    steps
}

fn check(output: PendingOutput, step: &Step, case: &str) {
    let found = output.wait().unwrap();
    let tokens = |lists: &[Vec<Sample>]| -> Vec<Vec<u32>> {
        lists.iter().map(|list| list.iter().map(|sample| sample.token).collect()).collect()
    };
    assert_eq!(tokens(&found), tokens(&step.expected), "{case}: {:?}", step.entries);
    for (found, expected) in found.iter().flatten().zip(step.expected.iter().flatten()) {
        let are_close = reference::are_close(&found.logprobs, &expected.logprobs);
        assert!(are_close, "{case}: {found:?} is not {expected:?}");
    }
}

/// Beside it is a row of a slot that has been freed.
fn check_head_draft(sampler: &mut Sampler, draft: &HeadDraft, case: &str) {
    let row = |slot| DraftRow {
        slot,
        position: draft.position,
        tokens: std::slice::from_ref(&draft.token),
        num_unread: 0,
    };
    let logits = matrix(&vec![draft.logits.clone(); 2]);
    let tokens = sampler.draft(&[row(Slot::MAX), row(draft.slot)], &logits).unwrap();
    assert_eq!(tokens.as_slice::<u32>()[1], draft.expected, "{case}");
}

#[test]
fn any_history_of_steps_gives_the_references_samples() {
    start_mlx();
    for seed in 0..60 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let (steps, dtype) = (any_steps(rng), pick(rng, [Dtype::Float32, Dtype::Bfloat16]));
        for path in PATHS {
            let case = format!("seed {seed}, {path:?}");
            let (mut sampler, mut in_flight) = (Sampler::on(path), VecDeque::new());
            for step in &steps {
                sampler.apply(&step.changes);
                if step.entries.is_empty() {
                    continue;
                }
                let tokens = sampler.input_tokens(&step.entries).unwrap();
                ffi::evaluate([&tokens]).unwrap();
                assert_eq!(tokens.as_slice::<u32>(), step.input_tokens, "{case}");
                let has_rows = !step.logits.is_empty();
                let logits = has_rows.then(|| matrix(&step.logits).as_dtype(dtype).unwrap());
                let output = sampler.sample(&step.entries, logits.as_ref()).unwrap();
                transforms::async_eval(output.arrays()).unwrap();
                if let Some(draft) = &step.head_draft {
                    check_head_draft(&mut sampler, draft, &case);
                }
                in_flight.push_back((output, step));
                let num_read = in_flight.len().saturating_sub(rng.gen_range(0..4));
                in_flight.drain(..num_read).for_each(|(output, step)| check(output, step, &case));
            }
            in_flight.into_iter().for_each(|(output, step)| check(output, step, &case));
        }
    }
}
