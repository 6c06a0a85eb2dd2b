//! The sampler in MLX's graph against the one on the host.

use exo_engine::{SamplingPath, TrialRequest, TrialSample, sample_replies};
use exo_models::ffi;
use exo_types::sampling::Sampling;
use mlx_rs::{Array, Dtype};

use crate::formats::Float;
use crate::noise::Noise;
use crate::{Error, Result};

/// Enough that a GPU sorts and sums a row in several blocks, and no multiple of one.
const VOCAB_SIZE: usize = 20_011;
const LIKELY_TOKENS: usize = 24;
const STEPS: usize = 12;
/// Float32 loses this much at most in a sum of `VOCAB_SIZE` weights, most of them tiny.
const LOGPROB_TOLERANCE: f32 = 1e-3;

/// The same in every step, so that they recur and are penalised.
fn likely_tokens() -> Vec<u32> {
    Noise::new("likely tokens").tokens(LIKELY_TOKENS, VOCAB_SIZE)
}

fn plain() -> Sampling {
    Sampling { temperature: Some(1.0), min_p: Some(0.0), seed: Some(1), ..Sampling::default() }
}

fn request(settings: Sampling) -> TrialRequest {
    TrialRequest { settings, prompt: likely_tokens()[..6].to_vec(), top_logprobs: None, mask: None }
}

/// Each stage alone, and then all of them as the rows of one batch.
pub(crate) fn batches() -> Vec<(&'static str, Vec<TrialRequest>)> {
    let repetition =
        Sampling { repetition_penalty: Some(4.0), repetition_context_size: Some(8), ..plain() };
    let frequency =
        Sampling { presence_penalty: Some(-1.0), frequency_penalty: Some(1.0), ..plain() };
    let biased = Sampling { logit_bias: [(7, 21.0), (19_000, 20.0)].into(), ..plain() };
    let noise = &mut Noise::new("mask");
    let mask = (0..VOCAB_SIZE / 32).map(|_| noise.below(1 << 32) as u32).collect();
    let stages = [
        ("greedy", request(Sampling { temperature: Some(0.0), ..plain() })),
        ("temperature", request(Sampling { temperature: Some(0.6), ..plain() })),
        ("top_k", request(Sampling { top_k: Some(4), ..plain() })),
        ("top_p", request(Sampling { top_p: Some(0.6), ..plain() })),
        ("top_k with top_p", request(Sampling { top_k: Some(40), top_p: Some(0.8), ..plain() })),
        ("min_p", request(Sampling { min_p: Some(0.4), ..plain() })),
        ("logit_bias", request(biased)),
        ("repetition_penalty", request(repetition)),
        ("presence_penalty", request(Sampling { presence_penalty: Some(2.0), ..plain() })),
        ("frequency_penalty", request(frequency)),
        ("logprobs", TrialRequest { top_logprobs: Some(20), ..request(plain()) }),
        ("grammar mask", TrialRequest { mask: Some(mask), ..request(plain()) }),
    ];
    let mixed = stages.iter().map(|(_, request)| request.clone()).collect();
    let alone = stages.into_iter().map(|(name, request)| (name, vec![request]));
    alone.chain([("mixed batch", mixed)]).collect()
}

pub(crate) fn agrees_with_host(requests: &[TrialRequest]) -> Result<String> {
    let (likely, noise) = (likely_tokens(), &mut Noise::new("logits"));
    let background: Vec<f32> =
        (0..VOCAB_SIZE).map(|_| Float::Bfloat16.round(noise.standard() - 18.0)).collect();
    let mut steps = Vec::new();
    for _ in 0..STEPS {
        // A few tokens hold nearly all the weight, so the order of a sum cannot change the draw.
        // Some of them tie.
        let mut logits = background.repeat(requests.len());
        for row in logits.chunks_mut(VOCAB_SIZE) {
            for &token in &likely {
                row[token as usize] = 2.0 - noise.below(LIKELY_TOKENS) as f32 / 8.0;
            }
        }
        steps.push(in_bfloat16(&logits)?);
    }
    let found = sample_replies(SamplingPath::Graph, requests, &steps)?;
    let expected = sample_replies(SamplingPath::Host, requests, &steps)?;
    for (found, expected) in found.iter().flatten().zip(expected.iter().flatten()) {
        if !found.as_ref().zip(expected.as_ref()).is_some_and(agree) {
            let fault = format!("the device drew {found:?}, and the host {expected:?}");
            return Err(Error::Mismatch(fault));
        }
    }
    Ok(format!("{} draws are the host's", STEPS * requests.len()))
}

fn agree((found, expected): (&TrialSample, &TrialSample)) -> bool {
    let is_close = |(found, expected): (&(u32, f32), &(u32, f32))| {
        found.0 == expected.0 && (found.1 - expected.1).abs() <= LOGPROB_TOLERANCE
    };
    found.token == expected.token
        && found.logprobs.len() == expected.logprobs.len()
        && found.logprobs.iter().zip(&expected.logprobs).all(is_close)
}

pub(crate) fn notices_non_finite_logits() -> Result<String> {
    let faults = [(0, f32::NAN), (VOCAB_SIZE - 1, f32::NAN), (9_999, f32::INFINITY)];
    // The last row is sound.
    let mut logits = vec![0.5; (faults.len() + 1) * VOCAB_SIZE];
    for (row, (position, value)) in logits.chunks_mut(VOCAB_SIZE).zip(faults) {
        row[position] = value;
    }
    let steps = [in_bfloat16(&logits)?];
    for (temperature, top_k) in [(0.0, None), (0.6, None), (0.6, Some(4))] {
        let request = request(Sampling { temperature: Some(temperature), top_k, ..plain() });
        let requests = vec![request; faults.len() + 1];
        let samples = sample_replies(SamplingPath::Graph, &requests, &steps)?.remove(0);
        for (sample, (position, value)) in samples.iter().zip(faults) {
            if let Some(TrialSample { token, .. }) = sample {
                let fault = format!("it drew token {token} although logit {position} is {value}");
                return Err(Error::Mismatch(fault));
            }
        }
        if samples[faults.len()].is_none() {
            return Err(Error::Mismatch("a sound row beside them gave no token".into()));
        }
    }
    Ok("none gives a token".into())
}

fn in_bfloat16(logits: &[f32]) -> Result<Array> {
    let shape = ffi::dims([logits.len() / VOCAB_SIZE, VOCAB_SIZE]);
    Ok(Array::from_slice(logits, &shape).as_dtype(Dtype::Bfloat16)?)
}
