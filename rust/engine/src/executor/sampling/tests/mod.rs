mod any_history;
mod reference;

use exo_models::{Backend, Location, ffi};
use exo_types::sampling::Sampling;
use mlx_rs::Array;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

use super::scoring::score;
use super::sequence::{Row, Sequence};
use super::trial::sampled_entry;
use super::{Sampler, SamplingPath, TrialRequest, host, sample_replies};
use crate::protocol::{
    CacheChange, Entry, InputTokens, SampleRequest, SamplerParams, SamplerStart,
};

const PATHS: [SamplingPath; 2] = [SamplingPath::Host, SamplingPath::Graph];

fn start_mlx() {
    Backend::with_setting(&Location::in_checkout().unwrap(), "off", None).unwrap();
}

fn sampling(settings: Value) -> Sampling {
    let settings: Sampling = serde_json::from_value(settings).unwrap();
    Sampling { seed: settings.seed.or(Some(1)), min_p: settings.min_p.or(Some(0.0)), ..settings }
}

fn sampler(settings: Value) -> SamplerParams {
    SamplerParams::new(&sampling(settings))
}

fn request(settings: Value) -> TrialRequest {
    TrialRequest { settings: sampling(settings), prompt: vec![0], top_logprobs: None, mask: None }
}

fn matrix(rows: &[Vec<f32>]) -> Array {
    Array::from_slice(&rows.concat(), &ffi::dims([rows.len(), rows[0].len()]))
}

/// On the host, after `tokens`, of which the last `reply_length` are the reply.
fn token(params: &SamplerParams, logits: &[f32], tokens: &[u32], reply_length: usize) -> u32 {
    let start = SamplerStart::new(params, tokens, tokens.len() - reply_length, tokens.len());
    let mut sequence = Sequence::new(&start, tokens.len()).unwrap();
    host::sample(&sequence.row(tokens.len()).unwrap(), logits).unwrap().token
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
            let sample = host::sample(&Row::new(&sampler, index), &logits).unwrap();
            counts[sample.token as usize] += 1.0 / 20_000.0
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
fn logprobs_are_the_models_own() {
    start_mlx();
    let biased = request(json!({"temperature": 0.0, "logit_bias": {"0": 50.0}}));
    let requests = [TrialRequest { top_logprobs: Some(9), ..biased }];
    let logits = [matrix(&[[0.1f32, 0.6, 0.3, 0.0].map(f32::ln).to_vec()])];
    for path in PATHS {
        let steps = sample_replies(path, &requests, &logits).unwrap();
        let found = &steps[0][0].as_ref().unwrap().logprobs;
        let rounded = found.iter().map(|&(token, logprob)| (token, (logprob.exp() * 1e4).round()));
        let expected = [(0, 1000.0), (1, 6000.0), (2, 3000.0), (0, 1000.0), (3, 0.0)];
        assert_eq!(rounded.collect::<Vec<_>>(), expected, "{path:?}");
        assert_eq!(found[4].1, -9999.0);
    }
}

#[test]
fn a_row_whose_logits_are_not_numbers_gives_nothing_and_harms_no_other() {
    start_mlx();
    let faults = [(0, f32::NAN), (570, f32::NAN), (999, f32::NAN), (3, f32::INFINITY)];
    let mut rows = vec![vec![f32::NEG_INFINITY; 1000]; 1 + faults.len()];
    rows.iter_mut().for_each(|row| row[7] = 0.5);
    for (row, (token, value)) in rows[1..].iter_mut().zip(faults) {
        row[token] = value;
    }
    rows.push(vec![f32::NEG_INFINITY; 1000]);
    for settings in [
        json!({"temperature": 0.0}),
        json!({"top_k": 5, "top_p": 0.9, "frequency_penalty": 0.5, "repetition_penalty": 1.5}),
        json!({"top_p": 0.9}),
    ] {
        for (path, top_logprobs) in PATHS.into_iter().flat_map(|it| [(it, None), (it, Some(3))]) {
            let request = TrialRequest { top_logprobs, ..request(settings.clone()) };
            let logits = vec![matrix(&rows); 3];
            for step in sample_replies(path, &vec![request; rows.len()], &logits).unwrap() {
                let tokens: Vec<_> = step.iter().map(|it| it.as_ref().map(|it| it.token)).collect();
                assert_eq!(tokens, [Some(7), None, None, None, None, None], "{path:?} {settings}");
            }
        }
    }
}

#[test]
fn flat_and_tied_logits_give_the_references_tokens() {
    start_mlx();
    let rng = &mut StdRng::seed_from_u64(9);
    for round in 0..150 {
        let vocab_size = [101, 101, 1500][round % 3];
        let requests: Vec<_> = (0..rng.gen_range(1..4))
            .map(|_| {
                request(json!({
                    "seed": rng.r#gen::<u64>(),
                    "temperature": ([0.0, 0.3, 1.0, 2.0][rng.gen_range(0..4)]),
                    "top_k": ([0, 1, 4, 7, 500][rng.gen_range(0..5)]),
                    "top_p": ([1.0, 0.901, 0.303, 0.0][rng.gen_range(0..4)]),
                    "min_p": ([0.0, 0.05, 1.0][rng.gen_range(0..3)]),
                }))
            })
            .collect();
        // With few levels, far more than k tokens tie with the kth.
        let levels = [8, 200, 1 << 20][rng.gen_range(0..3)];
        let mut logit = |_| rng.gen_range(0..levels) as f32 * 8.0 / levels as f32 - 4.0;
        let rows: Vec<Vec<_>> =
            requests.iter().map(|_| (0..vocab_size).map(&mut logit).collect()).collect();
        for path in PATHS {
            let step = sample_replies(path, &requests, &[matrix(&rows)]).unwrap().remove(0);
            for ((request, row), found) in requests.iter().zip(&rows).zip(step) {
                let params = SamplerParams::new(&request.settings);
                let expected = reference::sample(&params, row, &[0], 1, None).unwrap();
                assert_eq!(found.unwrap().token, expected.token, "{path:?} {round} {params:?}");
            }
        }
    }
}

#[test]
fn both_paths_score_a_prompt_alike() {
    start_mlx();
    let rng = &mut StdRng::seed_from_u64(3);
    let mut rows: Vec<Vec<_>> =
        (0..5).map(|_| (0..1000).map(|_| rng.gen_range(-40..40) as f32 / 4.0).collect()).collect();
    let tokens = [0, 999, 5, 64, 500];
    for (path, count) in PATHS.into_iter().flat_map(|path| [(path, 0), (path, 4), (path, 20)]) {
        let scores = score(path, &matrix(&rows), &tokens, count).unwrap().unwrap();
        assert_eq!(scores.len(), tokens.len());
        for ((found, row), token) in scores.iter().zip(&rows).zip(tokens) {
            let likelier = row.iter().filter(|&&logit| logit > row[token as usize]).count();
            assert_eq!((found.token, found.rank), (token, Some(likelier as u32 + 1)));
            assert!(reference::are_close(&found.logprobs, &reference::logprobs(row, token, count)));
        }
    }
    rows[3][77] = f32::NAN;
    for path in PATHS {
        assert_eq!(score(path, &matrix(&rows), &tokens, 4).unwrap(), None);
    }
}

#[test]
fn an_entry_that_does_not_follow_on_is_refused() {
    start_mlx();
    let params = sampler(json!({"presence_penalty": 1.0}));
    let entry = |position, input| sampled_entry(1, position, input, SampleRequest::default());
    let known = |position| entry(position, InputTokens::Known(vec![1]));
    let start = Some(Box::new(SamplerStart::new(&params, &[0, 0, 0, 1], 4, 3)));
    let logits = matrix(&[vec![0.0; 4]]);
    for path in PATHS {
        let accepts = |changes: &[CacheChange], next: Entry| {
            let mut sampler = Sampler::on(path);
            sampler.sample(&[Entry { start: start.clone(), ..known(3) }], Some(&logits)).unwrap();
            sampler.apply(changes);
            sampler.sample(&[next], Some(&logits)).is_ok()
        };
        assert!(accepts(&[], known(3)) && accepts(&[], entry(4, InputTokens::Pending)));
        assert!(!accepts(&[], known(2)) && !accepts(&[], known(5)));
        assert!(!accepts(&[], entry(3, InputTokens::Pending)));
        assert!(!accepts(&[CacheChange::Free(1)], known(4)));
    }
}
