//! The temperature, top-k, top-p and min-p, and the draw.
//!
//! As on the host, a row's weights are scaled so that the largest is 1, each filter is a least
//! weight, and the token is where the running sum passes the random number.

use exo_models::ffi::narrow;
use mlx_rs::ops::indexing::argmax_axis;
use mlx_rs::{Array, Dtype, ops};

use super::{column, shape, take_rows, top};
use crate::error::Result;
use crate::executor::sampling::sequence::Row;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Settings {
    temperature: f32,
    /// Less than the vocabulary's size.
    top_k: Option<usize>,
    /// Less than 1.
    top_p: Option<f32>,
    /// More than 0, so that a token of no weight is never drawn.
    min_p: f32,
    uniform: f32,
}

impl Settings {
    /// Among rows that are not greedy, these draw the first of the likeliest tokens.
    const GREEDY: Self =
        Self { temperature: 1e-20, top_k: None, top_p: None, min_p: 1.0, uniform: 0.0 };

    pub(super) fn of(row: &Row, vocab_size: usize) -> Self {
        let params = row.params;
        if params.is_greedy() {
            return Self::GREEDY;
        }
        Self {
            temperature: params.temperature,
            top_k: Some(params.top_k).filter(|top_k| (1..vocab_size).contains(top_k)),
            top_p: Some(params.top_p).filter(|&top_p| top_p < 1.0),
            min_p: params.min_p.max(f32::MIN_POSITIVE),
            uniform: row.uniform(),
        }
    }
}

/// Gives each row's token, `[rows]`, and its largest logit, `[rows, 1]` in float32.
pub(super) fn draw(logits: &Array, settings: &[Settings]) -> Result<(Array, Array)> {
    if settings.iter().all(|row| *row == Settings::GREEDY) {
        let largest = logits.max_axis(1, true)?.as_dtype(Dtype::Float32)?;
        return Ok((argmax_axis(logits, 1, false)?, largest));
    }
    let logits = logits.as_dtype(Dtype::Float32)?;
    let largest = logits.max_axis(1, true)?;
    let temperatures = column(settings.iter().map(|row| row.temperature));
    let weights = logits.subtract(&largest)?.divide(temperatures)?.exp()?;
    let kept = weights.ge(least_weights(&weights, settings)?)?;
    // Broadcast once, since each selection would otherwise add an operation for it.
    let zeros = ops::broadcast_to(Array::from_f32(0.0), weights.shape())?;
    let running = ops::select(&kept, &weights, &zeros)?.cumsum(1, None, None)?;
    let uniforms = column(settings.iter().map(|row| row.uniform));
    Ok((first_past_share(&running, &kept, &zeros, &uniforms)?, largest))
}

/// The first kept token at which the running sum exceeds its row's share of the total, `[rows]`.
///
/// A GPU's parallel sum may rise or fall at a dropped token. So the total is the largest sum at a
/// kept one, which any share under 1 falls short of.
fn first_past_share(running: &Array, kept: &Array, zeros: &Array, shares: &Array) -> Result<Array> {
    let running = ops::select(kept, running, zeros)?;
    let target = running.max_axis(1, true)?.multiply(shares)?;
    Ok(argmax_axis(running.gt(target)?, 1, false)?)
}

/// The smallest weight that top-k, top-p and min-p all keep, `[rows, 1]`.
fn least_weights(weights: &Array, settings: &[Settings]) -> Result<Array> {
    let mut least = column(settings.iter().map(|row| row.min_p));
    // Top-p without top-k takes a sort of the whole vocabulary, which the other rows are spared.
    for has_top_k in [true, false] {
        let is_in_group = |row: &Settings| match has_top_k {
            true => row.top_k.is_some(),
            false => row.top_k.is_none() && row.top_p.is_some(),
        };
        let (rows, group): (Vec<usize>, Vec<Settings>) =
            settings.iter().copied().enumerate().filter(|(_, row)| is_in_group(row)).unzip();
        if rows.is_empty() {
            continue;
        }
        let weights = take_rows(weights, &rows)?;
        let found = match has_top_k {
            true => least_of_top_k(&weights, &group)?,
            false => least_of_top_p(&weights, &group)?,
        };
        let found = ops::maximum(found, column(group.iter().map(|row| row.min_p)))?;
        least = match rows.len() == settings.len() {
            true => found,
            false => least.put_along_axis(column(rows.iter().map(|&row| row as u32)), found, 0)?,
        };
    }
    Ok(least)
}

/// For rows that all have a top-k, and may have a top-p.
fn least_of_top_k(weights: &Array, settings: &[Settings]) -> Result<Array> {
    let top_ks = settings.iter().filter_map(|row| row.top_k);
    let count = top_ks.clone().max().expect("there is a row");
    let ascending = top::largest(weights, count)?;
    let kth = ascending.take_along_axis(column(top_ks.map(|top_k| (count - top_k) as u32)), 1)?;
    if settings.iter().all(|row| row.top_p.is_none()) {
        return Ok(kth);
    }
    // Any number of weights may tie with the kth, so the sum is over the whole row.
    let total = zero_unless(&weights.ge(&kth)?, weights)?.sum_axis(1, true)?;
    // A share of 2 keeps every weight, however the sums are rounded.
    let wanted = total.multiply(column(settings.iter().map(|row| row.top_p.unwrap_or(2.0))))?;
    let running = ascending.cumsum(1, None, None)?;
    let excluded = last(&running)?.subtract(wanted)?;
    Ok(ops::maximum(smallest_past(&ascending, &running, &excluded)?, kth)?)
}

/// For rows that all have a top-p alone.
fn least_of_top_p(weights: &Array, settings: &[Settings]) -> Result<Array> {
    let ascending = ops::sort_axis(weights, 1)?;
    let running = ascending.cumsum(1, None, None)?;
    let shares = column(settings.iter().filter_map(|row| row.top_p).map(|top_p| 1.0 - top_p));
    smallest_past(&ascending, &running, &last(&running)?.multiply(shares)?)
}

/// The smallest weight at which the running sum exceeds `excluded`, or else the largest, 1.
fn smallest_past(ascending: &Array, running: &Array, excluded: &Array) -> Result<Array> {
    Ok(ops::select(running.gt(excluded)?, ascending, Array::from_f32(1.0))?.min_axis(1, true)?)
}

fn zero_unless(condition: &Array, values: &Array) -> Result<Array> {
    Ok(ops::select(condition, values, Array::from_f32(0.0))?)
}

fn last(matrix: &Array) -> Result<Array> {
    let [_, width] = shape(matrix);
    Ok(narrow(matrix, 1, width - 1..width)?)
}

#[cfg(test)]
mod tests {
    use exo_models::{Backend, Location};

    use super::*;

    #[test]
    fn a_sum_that_drifts_at_dropped_tokens_still_gives_a_kept_one() {
        Backend::with_setting(&Location::in_checkout().unwrap(), "off", None).unwrap();
        let running = Array::from_slice(&[0.0f32, 1.0, 1.001, 2.0, 1.999, 2.001], &[1, 6]);
        let kept = Array::from_slice(&[false, true, false, true, false, false], &[1, 6]);
        let zeros = Array::from_f32(0.0);
        let tokens = [0.0, 0.4999, 0.5001, 0.9999].map(|share| {
            let token = first_past_share(&running, &kept, &zeros, &Array::from_f32(share)).unwrap();
            token.eval().unwrap();
            token.as_slice::<u32>()[0]
        });
        assert_eq!(tokens, [1, 1, 3, 3]);
    }
}
