//! The sampler in MLX's graph against the one on the host.

use exo_engine::SamplerParams;
use exo_models::ffi;
use exo_types::sampling::Sampling;
use mlx_rs::{Array, Dtype};

use crate::formats::Float;
use crate::noise::Noise;
use crate::{Error, Result};

/// Enough that a GPU sorts and sums a row in several blocks, and no multiple of one.
const VOCAB_SIZE: usize = 20_011;
const LIKELY_TOKENS: usize = 24;
const DRAWS: usize = 12;

pub(crate) fn settings() -> [(&'static str, Sampling); 6] {
    let plain = || Sampling {
        temperature: Some(1.0),
        min_p: Some(0.0),
        seed: Some(1),
        ..Sampling::default()
    };
    [
        ("greedy", Sampling { temperature: Some(0.0), ..plain() }),
        ("temperature", Sampling { temperature: Some(0.6), ..plain() }),
        ("top_k", Sampling { top_k: Some(4), ..plain() }),
        ("top_p", Sampling { top_p: Some(0.6), ..plain() }),
        ("min_p", Sampling { min_p: Some(0.4), ..plain() }),
        ("logit_bias", Sampling { logit_bias: [(7, 21.0), (19_000, 20.0)].into(), ..plain() }),
    ]
}

pub(crate) fn agrees_with_host(settings: &Sampling) -> Result<String> {
    let (sampler, noise) = (SamplerParams::new(settings), &mut Noise::new("logits"));
    let background: Vec<f32> =
        (0..VOCAB_SIZE).map(|_| Float::Bfloat16.round(noise.standard() - 18.0)).collect();
    for index in 0..DRAWS {
        // A few tokens hold nearly all the weight, so the order of a sum cannot change the draw.
        let mut logits = background.clone();
        for rank in 0..LIKELY_TOKENS {
            logits[noise.below(VOCAB_SIZE)] = 2.0 - rank as f32 / 8.0;
        }
        let (found, expected) =
            (on_device(&sampler, &logits, index)?, sampler.sample_on_host(&logits, index));
        if found != expected {
            return Err(Error::Mismatch(format!(
                "the device drew {found:?}, and the host {expected:?}"
            )));
        }
    }
    Ok(format!("{DRAWS} draws are the host's"))
}

pub(crate) fn notices_non_finite_logits() -> Result<String> {
    for (name, settings) in &settings()[..2] {
        for (position, value) in [(0, f32::NAN), (VOCAB_SIZE - 1, f32::NAN), (9_999, f32::INFINITY)]
        {
            let mut logits = vec![0.5; VOCAB_SIZE];
            logits[position] = value;
            if let Some(token) = on_device(&SamplerParams::new(settings), &logits, 0)? {
                let fault =
                    format!("{name} drew token {token} although logit {position} is {value}");
                return Err(Error::Mismatch(fault));
            }
        }
    }
    Ok("none gives a token".into())
}

fn on_device(sampler: &SamplerParams, logits: &[f32], index: usize) -> Result<Option<u32>> {
    let row = Array::from_slice(logits, &ffi::dims([1, logits.len()])).as_dtype(Dtype::Bfloat16)?;
    let draw = sampler.sample_on_device(&row, index)?;
    ffi::evaluate(draw.arrays())?;
    Ok(draw.read())
}
