//! That sequences which share buffers on MLX's operations get what each would alone.

use exo_vision::Layout;
use mlx_rs::Array;

use super::{NoKernels, tiny_models};
use crate::mlx::shaders::emulator::start;
use crate::{Cache, Device, Model, Shard, Step, ffi};

/// The first completes an entry of 128 tokens and outgrows a block. The second passes the
/// indexers' `top_k`, and the third completes its first entry of 4.
const PROMPTS: [usize; 4] = [250, 18, 1, 30];
const STEPS: usize = 12;

/// With the indexer's own `top_k`, so that it leaves keys out.
fn load(name: &str, kv_8bit: bool) -> Model {
    let mut tiny = tiny_models().into_iter().find(|model| model.name == name).expect(name);
    tiny.keep_all.remove("index_topk");
    tiny.keep_all.remove("candidate_topk_blocks");
    let (config, shard) = (tiny.config(), Shard { kv_8bit, ..Shard::default() });
    let (checkpoint, target) = (tiny.checkpoint(&config), (Device::Cpu, Box::new(NoKernels) as _));
    let model = Model::build(&config, checkpoint, None, target, shard, &mut |_, _| ()).unwrap();
    model.set_padding(1024);
    model
}

/// The hidden states of `count` more rows of each numbered sequence.
fn forward(model: &Model, batch: Vec<(usize, &mut Cache, usize)>) -> Vec<f32> {
    let tokens = batch.iter().flat_map(|(sequence, cache, count)| {
        let token = move |at| ((at * at + 7 * at + 50 * sequence) % 211) as u32;
        (cache.tokens()..cache.tokens() + count).map(token)
    });
    let tokens: Vec<_> = tokens.collect();
    let mut step = Step::new(Array::from_slice(&tokens, &[ffi::dim(tokens.len())]));
    for (sequence, cache, count) in batch {
        // As after an image, under multimodal RoPE.
        let saved = if cache.tokens() > 0 { sequence % 2 * 5 } else { 0 };
        step.push_with_images(cache, count, Layout { saved, ..Layout::default() });
    }
    ffi::to_floats(&model.forward(&model.embed(&step).unwrap(), &mut step).unwrap()).unwrap()
}

fn assert_batched_is_as_alone(model: &Model, name: &str) {
    let mut batched = PROMPTS.map(|_| Cache::default());
    for (sequence, cache) in batched.iter_mut().enumerate() {
        forward(model, vec![(sequence, cache, PROMPTS[sequence])]);
    }
    let mut alone = batched.each_ref().map(Cache::fork);
    for step in 0..STEPS {
        let count = |sequence: usize| match (step, sequence) {
            (2, 1) | (7.., 2) => 0,
            (3 | 4, _) => 1 + (sequence + step) % 3,
            // A prefill chunk, for which it leaves the batch.
            (5, 3) => 20,
            _ => 1,
        };
        let entries = |caches| -> Vec<_> {
            let all = <[Cache]>::iter_mut(caches).enumerate();
            all.map(|(at, cache)| (at, cache, count(at))).filter(|entry| entry.2 > 0).collect()
        };
        let found = forward(model, entries(&mut batched));
        let each = entries(&mut alone).into_iter().flat_map(|entry| forward(model, vec![entry]));
        let expected: Vec<_> = each.collect();
        assert_eq!(found.len(), expected.len());
        let width = model.info().hidden_size;
        for (found, expected) in found.chunks(width).zip(expected.chunks(width)) {
            let error: f32 = found.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
            let error = (error / expected.iter().map(|value| value.powi(2)).sum::<f32>()).sqrt();
            assert!(error < 1e-3, "{name}, step {step}: off by {error}");
        }
    }
}

#[test]
fn a_padded_batch_gives_each_sequence_what_it_gets_alone() {
    let _turn = start();
    mlx_rs::with_device(mlx_rs::Device::cpu(), || {
        for (name, kv_8bit) in [
            ("attention sinks", false),
            ("attention sinks", true),
            ("shared KV", false),
            ("Qwen tower", false),
            ("latent attention", false),
            ("sparse attention", false),
            ("compressed attention", false),
            ("shared pools and Engram", false),
        ] {
            assert_batched_is_as_alone(&load(name, kv_8bit), name);
        }
    });
}

fn memory_in_use() -> usize {
    // A stream lets go of one task's buffers before it finishes the next.
    ffi::evaluate([&Array::from_f32(1.0).exp().unwrap()]).unwrap();
    mlx_rs::memory::active_memory().unwrap()
}

#[test]
fn compacting_frees_the_recurrent_states_of_ended_sequences_without_a_step() {
    let _turn = start();
    mlx_rs::with_device(mlx_rs::Device::cpu(), || {
        let model = load("gated delta", false);
        let [expected, found] = [false, true].map(|compacts| {
            // Prompts share a stack of states but no keys or values, so only that can shrink.
            let mut caches: Vec<_> = (0..16).map(|_| Cache::default()).collect();
            forward(&model, caches.iter_mut().enumerate().map(|(at, it)| (at, it, 6)).collect());
            let [mut later, mut earlier] = [9, 3].map(|at| caches.remove(at));
            drop(caches);
            if compacts {
                let before = memory_in_use();
                model.compact_caches().unwrap();
                assert!(memory_in_use() < before);
            }
            forward(&model, vec![(3, &mut earlier, 1), (9, &mut later, 1)])
        });
        assert_eq!(found.len(), expected.len());
        assert!(found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-5));
    });
}
