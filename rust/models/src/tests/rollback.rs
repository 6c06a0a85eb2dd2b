//! That batches, draft tokens, forks and transfers change no row, with every kind of cache.

use std::ops::Range;

use mlx_rs::Array;

use super::{NoKernels, TinyModel, kernels, tiny_models};
use crate::mlx::shaders::Noise;
use crate::mlx::shaders::emulator::start;
use crate::{Cache, CacheSpan, MAX_UNSETTLED_TOKENS, Model, Result, Step, ffi};

const STEPS: usize = 30;
/// In these no verdict comes, so that the sequences fill up with unsettled tokens.
const WAITING_STEPS: Range<usize> = 4..10;
const MOST_ROWS: usize = 8;
/// Past a prompt. A sequence that gets there leaves the batch.
const REPLY_TOKENS: usize = 100;

fn tiny_model(name: &str) -> TinyModel {
    tiny_models().into_iter().find(|model| model.name == name).expect(name)
}

/// The logits of each row, for caches that each get some tokens.
fn forward(model: &Model, batch: Vec<(&mut Cache, Vec<u32>)>) -> Result<Vec<Vec<f32>>> {
    let tokens: Vec<u32> = batch.iter().flat_map(|(_, tokens)| tokens).copied().collect();
    let mut step = Step::new(Array::from_slice(&tokens, &[ffi::dim(tokens.len())]));
    for (cache, tokens) in batch {
        step.push(cache, tokens.len());
    }
    let hidden = model.forward(&model.embed(&step)?, &mut step)?;
    let logits = model.logits(&hidden, &Vec::from_iter(0..tokens.len() as u32))?;
    Ok(ffi::to_floats(&logits)?.chunks(model.info().vocab_size).map(<[f32]>::to_vec).collect())
}

/// The right tokens of a sequence, and their logits from one pass.
struct Text {
    tokens: Vec<u32>,
    logits: Vec<Vec<f32>>,
}

struct Sequence<'a> {
    text: &'a Text,
    cache: Cache,
    settled: usize,
    /// How many of the cache's tokens come before its first wrong one.
    right: usize,
}

struct Choices(Noise);

impl Choices {
    fn within(&mut self, least: usize, most: usize) -> usize {
        most.min(self.0.between(least as f32, most as f32 + 1.0, 1)[0] as usize)
    }

    fn one_in(&mut self, count: usize) -> bool {
        self.within(1, count) == 1
    }
}

impl<'a> Sequence<'a> {
    /// At a length that it can go back to, by a fork or through records.
    fn copy(&mut self, model: &Model, choices: &mut Choices) -> Sequence<'a> {
        let length = choices.within(self.settled, self.right);
        let mut cache = Cache::default();
        if choices.one_in(2) {
            cache = self.cache.fork();
            cache.truncate(length).unwrap();
        } else {
            let (span, mut bytes) = (CacheSpan::whole(0..length, length), Vec::new());
            model.export_cache(&mut self.cache, &span, &mut bytes).unwrap();
            model.import_cache(&mut cache, &span, &bytes).unwrap();
        }
        Sequence { text: self.text, cache, settled: length, right: length }
    }

    /// Takes some tokens back or none, and chooses the next step's.
    fn plan(&mut self, choices: &mut Choices, is_waiting: bool) -> Vec<u32> {
        let is_full = self.cache.tokens() == self.settled + MAX_UNSETTLED_TOKENS;
        if is_full || (!is_waiting && choices.one_in(4)) {
            self.right = choices.within(self.settled, self.right);
            self.settled = self.right;
            self.cache.truncate(self.right).unwrap();
        }
        let position = self.cache.tokens();
        let room = MOST_ROWS.min(self.settled + MAX_UNSETTLED_TOKENS - position);
        let rows = if is_waiting { room } else { choices.within(1, room) };
        let mut tokens = Vec::new();
        for at in position..position + rows {
            let is_right = self.right == at && !choices.one_in(16);
            self.right += usize::from(is_right);
            tokens.push(if is_right { self.text.tokens[at] } else { 2 });
        }
        if !is_waiting && choices.one_in(3) {
            self.settled = choices.within(self.settled, self.right);
        }
        self.cache.settle(self.settled);
        tokens
    }
}

fn run_any_steps(model: &Model, name: &str) {
    let choices = &mut Choices(Noise::default());
    // A window's buffers are cut as they pass 512 tokens.
    let prompts = [if model.info().cache.window > 0 { 490 } else { 40 }, 1, 7];
    let texts = prompts.map(|prompt| {
        let tokens = (0..prompt + REPLY_TOKENS).map(|_| choices.within(3, 200) as u32);
        let tokens: Vec<_> = tokens.collect();
        let logits = forward(model, vec![(&mut Cache::default(), tokens.clone())]).unwrap();
        Text { tokens, logits }
    });
    let mut sequences = Vec::new();
    for (text, prompt) in texts.iter().zip(prompts) {
        let mut cache = Cache::default();
        forward(model, vec![(&mut cache, text.tokens[..prompt].to_vec())]).unwrap();
        sequences.push(Sequence { text, cache, settled: prompt, right: prompt });
    }
    let (mut compared, mut most_unsettled) = (0, 0);
    for step in 0..STEPS {
        sequences.retain(|it| it.right + MOST_ROWS <= it.text.tokens.len());
        if choices.one_in(4) {
            let source = choices.within(0, sequences.len() - 1);
            let copy = sequences[source].copy(model, choices);
            sequences.insert(choices.within(0, sequences.len()), copy);
        }
        if sequences.len() > 5 {
            sequences.remove(choices.within(0, 5));
        }
        let (mut batch, mut expected) = (Vec::new(), Vec::new());
        let resting = choices.one_in(3).then(|| choices.within(1, sequences.len()));
        for (_, sequence) in sequences.iter_mut().enumerate().filter(|it| Some(it.0) != resting) {
            let tokens = sequence.plan(choices, WAITING_STEPS.contains(&step));
            let Sequence { text, cache, settled, right } = sequence;
            let positions = cache.tokens()..cache.tokens() + tokens.len();
            most_unsettled = most_unsettled.max(positions.end - *settled);
            expected.extend(positions.map(|at| (at < *right).then(|| &text.logits[at])));
            batch.push((cache, tokens));
        }
        for (found, expected) in forward(model, batch).unwrap().iter().zip(expected) {
            let Some(expected) = expected else { continue };
            let error: f32 = found.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
            let error = (error / expected.iter().map(|value| value.powi(2)).sum::<f32>()).sqrt();
            assert!(error < 1e-3, "{name}, step {step}: off by {error}");
            compared += 1;
        }
    }
    assert!(compared > 2 * STEPS && most_unsettled == MAX_UNSETTLED_TOKENS, "{name}: too easy");
}

#[test]
fn any_steps_give_the_rows_of_the_kept_tokens_alone() {
    let _turn = start();
    mlx_rs::with_device(mlx_rs::Device::cpu(), || {
        for name in [
            "gated delta",
            "Mamba-2",
            "sliding window",
            "chunked attention",
            "block-sparse attention",
            "shared KV",
            "sparse attention",
            "compressed attention",
            "shared pools and Engram",
        ] {
            let model = tiny_model(name);
            run_any_steps(&model.load(kernels()), &format!("{name}, on our kernels"));
            run_any_steps(&model.load(Box::new(NoKernels)), name);
        }
    });
}

#[test]
fn a_recurrent_state_refuses_what_it_cannot_take_back() {
    let _turn = start();
    for ops in [kernels(), Box::new(NoKernels)] {
        let (model, mut cache) = (tiny_model("gated delta").load(ops), Cache::default());
        assert_eq!(model.info().cache.max_unsettled, Some(MAX_UNSETTLED_TOKENS));
        cache.settle(4);
        forward(&model, vec![(&mut cache, vec![5; 6])]).unwrap();

        let truncation = cache.fork().truncate(3).unwrap_err();
        let span = CacheSpan::whole(0..3, 3);
        let export = model.export_cache(&mut cache, &span, &mut Vec::new()).unwrap_err();
        for error in [truncation, export] {
            assert!(error.to_string().contains("from 4 to 6 tokens, not 3"), "{error}");
        }
        let error = forward(&model, vec![(&mut cache, vec![5; 31])]).unwrap_err();
        assert!(error.to_string().contains("32 unsettled tokens, not 33"), "{error}");
    }
}
