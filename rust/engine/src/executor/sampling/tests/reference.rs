//! Sampling at its plainest: one token, from the whole sequence, with full sorts.

use crate::executor::sampling::random::uniform;
use crate::protocol::{Sample, SamplerParams};

pub(super) fn sample(
    params: &SamplerParams,
    logits: &[f32],
    tokens: &[u32],
    prompt_length: usize,
    mask: Option<&[u32]>,
) -> Option<Sample> {
    if logits.iter().any(|logit| logit.is_nan()) {
        return None;
    }
    let window = &tokens[tokens.len().saturating_sub(params.repetition_window)..];
    let reply = &tokens[prompt_length..];
    let mut adjusted = logits.to_vec();
    for &token in window {
        let (logit, penalty) = (logits[token as usize], params.repetition_penalty);
        adjusted[token as usize] = logit * if logit < 0.0 { penalty } else { 1.0 / penalty };
    }
    let mut counts = vec![0.0; logits.len()];
    reply.iter().for_each(|&token| counts[token as usize] += 1.0);
    for (logit, count) in adjusted.iter_mut().zip(counts).filter(|(_, count)| *count > 0.0) {
        *logit -= params.presence_penalty + params.frequency_penalty * count;
    }
    for &(token, bias) in &params.logit_bias {
        adjusted[token as usize] += bias;
    }
    for (token, logit) in adjusted.iter_mut().enumerate() {
        let is_banned =
            reply.len() < params.min_tokens && params.early_bans.contains(&(token as u32));
        let bit = |mask: &[u32]| mask.get(token / 32).map_or(0, |word| word >> (token % 32) & 1);
        if is_banned || mask.map(bit) == Some(0) {
            *logit = f32::NEG_INFINITY;
        }
    }
    let token = draw(params, &adjusted, uniform(params.seed, reply.len()));
    let logprobs = params.top_logprobs.map(|count| logprobs(logits, token, count));
    Some(Sample { token, logprobs: logprobs.unwrap_or_default(), rank: None })
}

fn draw(params: &SamplerParams, logits: &[f32], uniform: f32) -> u32 {
    let order = likeliest_first(logits);
    if params.is_greedy() {
        return order[0] as u32;
    }
    let weight =
        |token: usize| f64::from((logits[token] - logits[order[0]]) / params.temperature).exp();
    let mut weights: Vec<_> = order.iter().copied().map(weight).collect();
    if let Some(&kth) = weights.get(params.top_k.wrapping_sub(1)) {
        weights.retain(|&weight| weight >= kth);
    }
    let wanted = f64::from(params.top_p) * weights.iter().sum::<f64>();
    let (mut size, mut mass) = (1, weights[0]);
    while size < weights.len() && mass < wanted {
        mass += weights[size];
        size += 1;
    }
    let least = weights[size - 1].max(f64::from(params.min_p));
    let kept: Vec<_> = (0..logits.len()).filter(|&token| weight(token) >= least).collect();
    let mut left = f64::from(uniform) * kept.iter().copied().map(weight).sum::<f64>();
    let passes = |token: &usize| {
        left -= weight(*token);
        left < 0.0
    };
    kept.into_iter().find(passes).unwrap() as u32
}

pub(super) fn logprobs(logits: &[f32], token: u32, count: usize) -> Vec<(u32, f32)> {
    let log_total = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln() as f32;
    let tokens =
        [token as usize].into_iter().chain(likeliest_first(logits).into_iter().take(count));
    tokens.map(|token| (token as u32, logits[token] - log_total)).collect()
}

pub(super) fn are_close(found: &[(u32, f32)], expected: &[(u32, f32)]) -> bool {
    let is_close = |(a, b): (&(u32, f32), &(u32, f32))| a.0 == b.0 && (a.1 - b.1).abs() < 1e-4;
    found.len() == expected.len() && found.iter().zip(expected).all(is_close)
}

fn likeliest_first(logits: &[f32]) -> Vec<usize> {
    let mut tokens: Vec<_> = (0..logits.len()).collect();
    tokens.sort_by(|&a, &b| logits[b].partial_cmp(&logits[a]).unwrap());
    tokens
}
