//! Sampling on the host, one row at a time.

use std::borrow::Cow;
use std::iter::repeat;

use super::sequence::Row;
use crate::protocol::{Sample, SamplerParams};

/// Tokens this much less likely than the best are left out. A million of them together would
/// weigh less than one step of the random number.
const NEGLIGIBLE: f32 = 1e-13;

/// Stands for a probability of zero, since JSON has no infinity.
pub(super) const MIN_LOGPROB: f32 = -9999.0;

/// Logits are searched in blocks of this many, most of which their maximum rules out.
const BLOCK: usize = 256;

/// `None` if the logits are not numbers.
pub(super) fn sample(row: &Row, logits: &[f32]) -> Option<Sample> {
    debug_assert!(row.unread.is_none(), "the host knows the tokens that it has sampled");
    let adjusted = adjust(row, logits);
    let maxima: Vec<_> = adjusted.chunks(BLOCK).map(maximum).collect();
    let best = largest(&maxima)?;
    let token = if row.params.is_greedy() {
        at_least(&adjusted, &maxima, best).next()?.0
    } else {
        pick(&candidates(row.params, &adjusted, &maxima, best), row.uniform())
    };
    // Log-probabilities are the model's own, before any setting.
    let logprobs = match row.top_logprobs {
        Some(count) => logprobs(logits, token, count)?,
        None => Vec::new(),
    };
    Some(Sample { token, logprobs, rank: None })
}

/// Applies the penalties, the biases and the mask.
fn adjust<'a>(row: &Row, logits: &'a [f32]) -> Cow<'a, [f32]> {
    let mut logits = Cow::Borrowed(logits);
    let penalty = row.params.repetition_penalty;
    for &token in row.repeated {
        let logit = &mut logits.to_mut()[token as usize];
        *logit *= if *logit < 0.0 { penalty } else { penalty.recip() };
    }
    for (&token, &count) in row.replied.iter().zip(row.reply_counts) {
        logits.to_mut()[token as usize] -= row.params.reply_penalty(count);
    }
    for (token, bias) in row.params.biases(row.index) {
        logits.to_mut()[token as usize] += bias;
    }
    if let Some(mask) = row.mask {
        // A padded head has more logits than there are tokens.
        for (logits, word) in logits.to_mut().chunks_mut(32).zip(mask.iter().chain(repeat(&0))) {
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
    }
    logits
}

/// The tokens whose logit is `least` or more, in order. `maxima` are those of the blocks.
fn at_least(logits: &[f32], maxima: &[f32], least: f32) -> impl Iterator<Item = (u32, f32)> {
    let blocks = (0u32..).step_by(BLOCK).zip(logits.chunks(BLOCK)).zip(maxima);
    blocks
        .filter(move |(_, maximum)| **maximum >= least)
        .flat_map(|((first, block), _)| (first..).zip(block.iter().copied()))
        .filter(move |(_, logit)| *logit >= least)
}

/// The tokens that pass every filter, in order, with weights of which the largest is 1.
/// Each filter is a least weight, so tokens that tie are kept or dropped together.
fn candidates(
    params: &SamplerParams,
    logits: &[f32],
    maxima: &[f32],
    best: f32,
) -> Vec<(u32, f32)> {
    let SamplerParams { temperature, top_k, top_p, min_p, .. } = *params;
    // The nucleus is measured before min-p applies, so it needs the tail too.
    let floor = if top_p < 1.0 { NEGLIGIBLE } else { min_p.max(NEGLIGIBLE) };
    let mut min_logit = best + floor.ln() * temperature;
    if (1..maxima.len()).contains(&top_k) {
        // At least k logits reach this. The margin keeps those whose weights round to a tie.
        min_logit = min_logit.max(nth_largest(maxima.to_vec(), top_k) - 1e-4 * temperature);
    }
    let mut candidates = Vec::new();
    at_least(logits, maxima, min_logit)
        .for_each(|(token, logit)| candidates.push((token, ((logit - best) / temperature).exp())));
    let weights = |candidates: &[(u32, f32)]| {
        candidates.iter().map(|(_, weight)| *weight).collect::<Vec<_>>()
    };
    if (1..candidates.len()).contains(&top_k) {
        let least = nth_largest(weights(&candidates), top_k);
        candidates.retain(|(_, weight)| *weight >= least);
    }
    if top_p < 1.0 {
        let least = smallest_in_nucleus(weights(&candidates), top_p).max(min_p);
        candidates.retain(|(_, weight)| *weight >= least);
    }
    candidates
}

/// `rank` counts from 1.
fn nth_largest(mut values: Vec<f32>, rank: usize) -> f32 {
    *values.select_nth_unstable_by(rank - 1, |a, b| b.total_cmp(a)).1
}

/// NaN if any value is.
fn maximum(values: &[f32]) -> f32 {
    // Sixteen running maxima, which the compiler keeps in vector registers.
    let (mut lanes, mut nans) = ([f32::NEG_INFINITY; 16], [0u32; 16]);
    let chunks = values.chunks_exact(lanes.len());
    let rest = chunks.remainder();
    for chunk in chunks {
        for ((lane, nan), &value) in lanes.iter_mut().zip(&mut nans).zip(chunk) {
            *lane = if value > *lane { value } else { *lane };
            *nan |= u32::from(value.is_nan());
        }
    }
    if nans != [0; 16] || rest.iter().any(|value| value.is_nan()) {
        return f32::NAN;
    }
    lanes.iter().chain(rest).copied().fold(f32::NEG_INFINITY, f32::max)
}

/// `None` if any logit is NaN or the largest is infinite.
fn largest(logits: &[f32]) -> Option<f32> {
    Some(maximum(logits)).filter(|best| best.is_finite())
}

fn smallest_in_nucleus(mut weights: Vec<f32>, top_p: f32) -> f32 {
    let total: f64 = weights.iter().copied().map(f64::from).sum();
    // Weights under an even share of the excluded mass cannot be in it, and need no sorting.
    let cutoff = total * f64::from(1.0 - top_p) / weights.len() as f64;
    weights.retain(|&weight| f64::from(weight) >= cutoff.min(1.0));
    weights.sort_unstable_by(|a, b| b.total_cmp(a));
    let mut wanted = total * f64::from(top_p);
    for &weight in &weights {
        wanted -= f64::from(weight);
        if wanted <= 0.0 {
            return weight;
        }
    }
    *weights.last().expect("the best token's weight is 1")
}

fn pick(candidates: &[(u32, f32)], uniform: f32) -> u32 {
    let total: f64 = candidates.iter().map(|&(_, weight)| f64::from(weight)).sum();
    let mut left = f64::from(uniform) * total;
    for &(token, weight) in candidates {
        left -= f64::from(weight);
        if left < 0.0 {
            return token;
        }
    }
    candidates.last().expect("the best token always passes").0
}

/// How likely `logits` make `token`. `None` if they are not numbers.
pub(super) fn score(logits: &[f32], token: u32, top_logprobs: usize) -> Option<Sample> {
    let own = logits[token as usize];
    let rank = 1 + logits.iter().filter(|&&logit| logit > own).count() as u32;
    Some(Sample { token, logprobs: logprobs(logits, token, top_logprobs)?, rank: Some(rank) })
}

fn logprobs(logits: &[f32], chosen: u32, count: usize) -> Option<Vec<(u32, f32)>> {
    let best = largest(logits)?;
    let log_total =
        logits.iter().map(|logit| f64::from((logit - best).exp())).sum::<f64>().ln() as f32;
    let mut top: Vec<u32> = Vec::with_capacity(count + 1);
    for (token, &logit) in (0..).zip(logits) {
        if top.len() < count || top.last().is_some_and(|&last| logit > logits[last as usize]) {
            top.insert(top.partition_point(|&other| logits[other as usize] >= logit), token);
            top.truncate(count);
        }
    }
    let with_logprob =
        |token: u32| (token, (logits[token as usize] - best - log_total).max(MIN_LOGPROB));
    Some([chosen].into_iter().chain(top).map(with_logprob).collect())
}
