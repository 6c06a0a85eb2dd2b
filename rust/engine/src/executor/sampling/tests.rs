use exo_models::{Backend, Location};
use exo_types::sampling::Sampling;
use mlx_rs::Array;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

use crate::protocol::SamplerParams;

fn sampler(settings: Value) -> SamplerParams {
    let settings: Sampling = serde_json::from_value(settings).unwrap();
    SamplerParams::new(&Sampling {
        seed: settings.seed.or(Some(1)),
        min_p: settings.min_p.or(Some(0.0)),
        ..settings
    })
}

fn token(sampler: &SamplerParams, logits: &[f32], history: &[u32], index: usize) -> u32 {
    sampler.sample(&mut logits.to_vec(), history, index).unwrap().token
}

#[test]
fn samples_follow_the_filtered_distribution() {
    let logits = [0.1f32, 0.4, 0.05, 0.3, 0.15].map(f32::ln);
    for (settings, expected) in [
        (json!({"temperature": 1.0}), [0.1, 0.4, 0.05, 0.3, 0.15]),
        (json!({"temperature": 0.5}), [0.01, 0.16, 0.0025, 0.09, 0.0225]),
        (json!({"temperature": 1.0, "top_k": 2}), [0.0, 0.4, 0.0, 0.3, 0.0]),
        (json!({"temperature": 1.0, "top_k": 1_000_000}), [0.1, 0.4, 0.05, 0.3, 0.15]),
        (json!({"temperature": 1.0, "top_p": 0.8}), [0.0, 0.4, 0.0, 0.3, 0.15]),
        (json!({"temperature": 1.0, "top_p": 0.0}), [0.0, 1.0, 0.0, 0.0, 0.0]),
        (json!({"temperature": 1.0, "min_p": 0.2}), [0.1, 0.4, 0.0, 0.3, 0.15]),
        (json!({"temperature": 1.0, "min_p": 1.0}), [0.0, 1.0, 0.0, 0.0, 0.0]),
        (json!({"temperature": 1.0, "logit_bias": {"1": -100.0}}), [0.1, 0.0, 0.05, 0.3, 0.15]),
        (json!({"temperature": 0.0}), [0.0, 1.0, 0.0, 0.0, 0.0]),
    ] {
        let (sampler, mut counts) = (sampler(settings.clone()), [0.0; 5]);
        (0..20_000).for_each(|index| {
            counts[token(&sampler, &logits, &[], index) as usize] += 1.0 / 20_000.0
        });
        let total: f64 = expected.iter().sum();
        for (found, weight) in counts.into_iter().zip(expected) {
            let tolerance = if weight == 0.0 { 0.0 } else { 0.012 };
            assert!(f64::abs(found - weight / total) <= tolerance, "{settings}: {counts:?}");
        }
    }
}

#[test]
fn penalties_look_at_their_own_part_of_the_history() {
    let logits = [2.0, 1.9, 1.0, -5.0];
    let greedy = |mut settings: Value, history: &[u32], replied| {
        settings["temperature"] = json!(0.0);
        token(&sampler(settings), &logits, history, replied)
    };
    assert_eq!(greedy(json!({"repetition_penalty": 1.2}), &[0, 3], 0), 1);
    assert_eq!(
        greedy(json!({"repetition_penalty": 1.2, "repetition_context_size": 1}), &[0, 3], 0),
        0
    );
    // Presence and frequency count the reply alone.
    assert_eq!(greedy(json!({"presence_penalty": 0.5}), &[0, 3], 1), 0);
    assert_eq!(greedy(json!({"presence_penalty": 0.5}), &[0, 3], 2), 1);
    assert_eq!(greedy(json!({"presence_penalty": 0.6}), &[0, 0, 1, 1], 4), 0);
    assert_eq!(greedy(json!({"frequency_penalty": 0.6}), &[0, 0, 1, 1], 4), 2);
}

#[test]
fn logprobs_are_the_models_own_and_broken_logits_give_nothing() {
    let mut sampler = sampler(json!({"temperature": 0.0, "logit_bias": {"0": 50.0}}));
    sampler.top_logprobs = Some(2);
    let found = sampler.sample(&mut [0.1f32, 0.6, 0.3, 0.0].map(f32::ln), &[], 0).unwrap().logprobs;
    let found: Vec<_> =
        found.into_iter().map(|(token, logprob)| (token, (logprob.exp() * 1e4).round())).collect();
    assert_eq!(found, [(0, 1000.0), (1, 6000.0), (2, 3000.0)]);
    assert_eq!(sampler.sample(&mut [0.0, f32::NAN], &[], 0), None);
    assert_eq!(sampler.sample(&mut [0.0, f32::INFINITY], &[], 0), None);
}

#[test]
fn the_device_samples_the_same_tokens_as_the_host() {
    Backend::with_setting(&Location::in_checkout().unwrap(), "off", None).unwrap();
    let rng = &mut StdRng::seed_from_u64(9);
    for index in 0..300 {
        let settings = json!({
            "seed": rng.r#gen::<u64>(),
            "temperature": ([0.0, 0.3, 1.0, 2.0][rng.gen_range(0..4)]),
            "top_k": ([0, 1, 7, 500][rng.gen_range(0..4)]),
            "top_p": ([1.0, 0.9, 0.3, 0.0][rng.gen_range(0..4)]),
            "min_p": ([0.0, 0.05, 1.0][rng.gen_range(0..3)]),
            "logit_bias": if rng.r#gen() { json!({"3": 4.0, "50": -100.0}) } else { json!({}) },
        });
        let logits: Vec<f32> = (0..101).map(|_| rng.gen_range(-4.0..4.0)).collect();
        let sampler = sampler(settings.clone());
        let sampled = on_device(&sampler, &logits, index);
        assert_eq!(sampled, Some(token(&sampler, &logits, &[], index)), "{settings}");
    }
}

#[test]
fn the_device_samples_nothing_from_logits_that_are_not_numbers() {
    Backend::with_setting(&Location::in_checkout().unwrap(), "off", None).unwrap();
    for temperature in [0.0, 0.7] {
        let sampler = sampler(json!({"temperature": temperature, "top_k": 5}));
        for (at, value) in [(0, f32::NAN), (57, f32::NAN), (100, f32::NAN), (3, f32::INFINITY)] {
            let mut logits = vec![0.5; 101];
            logits[at] = value;
            assert_eq!(on_device(&sampler, &logits, 0), None, "{value} at {at}");
        }
        assert_eq!(on_device(&sampler, &[f32::NEG_INFINITY, 0.5], 0), Some(1));
    }
}

fn on_device(sampler: &SamplerParams, logits: &[f32], index: usize) -> Option<u32> {
    let row = Array::from_slice(logits, &[1, logits.len() as i32]);
    let sampled = sampler.sample_on_device(&row, index).unwrap();
    exo_models::ffi::evaluate(sampled.arrays()).unwrap();
    sampled.read()
}
