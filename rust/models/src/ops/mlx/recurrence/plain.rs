//! A recurrent layer in MLX's own operations, for GPUs without our Metal kernels.
//!
//! Tokens are taken a chunk at a time, as matrix products: within a chunk the recurrence is a
//! causal attention whose weights decay, and only between chunks is the state itself updated.

use mlx_rs::error::Exception;
use mlx_rs::{Array, Dtype, fast, ops};

use super::arrays::{ArrayParams, StateArrays, Tokens};
use super::padding::Padding;
use crate::error::Result;
use crate::mlx::ffi;
use crate::ops::spec::{RecurrentInputs, RecurrentShape, Rule};

/// Work grows with the square of this, and the number of operations with its inverse.
const CHUNK: usize = 64;
/// Where each dimension of a key decays on its own, memory grows with that square times the key.
const KEY_DECAY_CHUNK: usize = 16;

/// The axis of tokens in `[sequences, groups, heads, tokens, width]`.
const TOKENS: usize = 3;

/// The output rows of `sequences`, in the type of their inputs, and their states after them.
pub(crate) fn advance(
    params: &ArrayParams,
    inputs: RecurrentInputs<&Array>,
    state: &StateArrays,
    sequences: &[Tokens],
) -> Result<(Array, StateArrays)> {
    let shape @ RecurrentShape { rule, groups, heads_per_group, key_head_dim, .. } = params.shape;
    let padding = Padding::new(sequences);
    let (batch, longest) = (sequences.len(), padding.longest);
    let by_head = |array: &Array, heads: usize| -> Result<Array> {
        let width = array.size() / (batch * longest * groups * heads);
        if longest == 1 {
            return Ok(array.reshape(&ffi::dims([batch, groups, heads, 1, width]))?);
        }
        let by_token = array.reshape(&ffi::dims([batch, longest, groups, heads, width]))?;
        Ok(by_token.transpose_axes(&[0, 2, 3, 1, 4])?)
    };
    let wide = |array: &Array| array.as_dtype(Dtype::Float32);

    let ([channels, dt, beta], unsettled) = padding.pad(&shape, inputs, state)?;
    let channels = wide(&channels)?.reshape(&ffi::dims([batch, longest * shape.channels()]))?;
    let conv_input = ops::concatenate(&[&state.conv_state, &channels], 1)?;
    let conv_out = convolve(params, &conv_input, longest)?;
    let conv_out = conv_out.reshape(&[-1, ffi::dim(shape.group_channels())])?;
    let conv_out = conv_out.split_at_indices(&ffi::dims([key_head_dim, 2 * key_head_dim]), 1)?;
    let (mut queries, mut keys) = (by_head(&conv_out[0], 1)?, by_head(&conv_out[1], 1)?);
    let values = by_head(&conv_out[2], heads_per_group)?;
    if rule.is_delta() {
        queries = l2_normalize(&queries, (key_head_dim as f32).sqrt().recip())?;
        keys = l2_normalize(&keys, 1.0)?;
    }
    let logits = dt.add(&params.dt_bias)?;
    let softplus = || ops::logaddexp(&logits, Array::from_f32(0.0));
    let (log_decay, beta) = match rule {
        Rule::Mamba { dt_min, dt_max } => {
            let dt = ops::clip(&softplus()?, (dt_min, dt_max))?;
            (dt.multiply(&params.a)?, dt)
        }
        Rule::KimiDelta { lower_bound: Some(bound) } => {
            let share = ops::sigmoid(logits.multiply(&params.a)?.negative()?)?;
            (share.multiply(Array::from_f32(bound))?, ops::sigmoid(wide(&beta)?)?)
        }
        _ => (softplus()?.multiply(&params.a)?, ops::sigmoid(wide(&beta)?)?),
    };
    let log_decay = by_head(&log_decay, heads_per_group)?;
    let tokens = [&queries, &keys, &values, &log_decay, &by_head(&beta, heads_per_group)?];

    let split = ffi::dims([batch, groups, heads_per_group, shape.value_head_dim, key_head_dim]);
    let (mut ssm_state, mut reads) = (state.ssm_state.reshape(&split)?, Vec::new());
    // The last chunk takes every token that does not settle, since no state is made after those.
    let all_settle = sequences.iter().map(|tokens| tokens.settling).fold(longest - 1, usize::min);
    let length = if rule.is_kimi_delta() { KEY_DECAY_CHUNK } else { CHUNK };
    for start in (0..=all_settle).step_by(length) {
        let is_last = start + length > all_settle;
        let end = if is_last { longest } else { start + length };
        let part = |array: &Array| ffi::narrow(array, TOKENS, start..end);
        let [queries, keys, values, log_decay, beta] = tokens.map(part);
        let chunk = [queries?, keys?, values?, log_decay?, beta?];
        let settling = if is_last { padding.settling_mask() } else { None };
        reads.push(match settling.as_ref().map(part).transpose()? {
            None if end - start == 1 => scan_one(rule, &chunk, &mut ssm_state)?,
            settling if rule.is_kimi_delta() => {
                scan_with_key_decays(&chunk, settling.as_ref(), &mut ssm_state)?
            }
            settling => scan(rule, &chunk, settling.as_ref(), &mut ssm_state)?,
        });
    }
    let mut read = ops::concatenate(&reads, TOKENS as i32)?;
    if !rule.is_delta() {
        let d = params.d.reshape(&ffi::dims([groups, heads_per_group, 1, 1]))?;
        read = read.add(values.multiply(d)?)?;
    }
    let read = if longest == 1 { read } else { read.transpose_axes(&[0, 3, 1, 2, 4])? };
    let read = padding.unpad(read.reshape(&ffi::dims([batch * longest, shape.width()]))?)?;
    let output = gated_norm(params, &read, &wide(inputs.gates)?)?.as_dtype(inputs.gates.dtype())?;

    let state = StateArrays {
        conv_state: padding.conv_state(&shape, &conv_input)?,
        ssm_state: ssm_state.reshape(state.ssm_state.shape())?,
        unsettled,
        num_unsettled: sequences.iter().map(Tokens::unsettled).collect(),
    };
    Ok((state.evaluated_with(&output)?, state))
}

fn silu(array: &Array) -> Result<Array> {
    Ok(array.multiply(ops::sigmoid(array)?)?)
}

/// `[sequences, tokens, channels]`, for the last `tokens` of each row of `conv_input`.
fn convolve(params: &ArrayParams, conv_input: &Array, tokens: usize) -> Result<Array> {
    let by_token = conv_input.reshape(&[conv_input.dim(0), -1, params.conv_weight.dim(1)])?;
    if tokens == 1 {
        let sums = by_token.multiply(&params.conv_weight)?.sum_axis(1, true)?;
        return silu(&sums.add(&params.conv_bias)?);
    }
    let mut sums = params.conv_bias.clone();
    for tap in 0..params.shape.conv_kernel {
        let weights = ffi::narrow(&params.conv_weight, 0, tap..tap + 1)?;
        sums = sums.add(ffi::narrow(&by_token, 1, tap..tap + tokens)?.multiply(weights)?)?;
    }
    silu(&sums)
}

fn l2_normalize(vectors: &Array, length: f32) -> Result<Array> {
    let width = vectors.dim(-1) as f32;
    let normal = fast::rms_norm(vectors, None, Rule::L2_NORM_EPSILON / width)?;
    Ok(normal.multiply(Array::from_f32(length / width.sqrt()))?)
}

/// `[count, count]`: one where `holds(row, column)`, and zero elsewhere.
fn mask(count: usize, holds: impl Fn(usize, usize) -> bool) -> Array {
    let ones = (0..count * count).map(|at| f32::from(holds(at / count, at % count)));
    Array::from_slice(&ones.collect::<Vec<_>>(), &ffi::dims([count, count]))
}

fn transpose(matrices: &Array) -> Result<Array, Exception> {
    matrices.swap_axes(-2, -1)
}

/// What a chunk's queries read from the state, which is updated with the tokens that are one in
/// `settling`, or else with all.
///
/// Each part of `chunk` is `[sequences, groups, heads or 1, tokens, width]`.
/// `ssm_state` is `[sequences, groups, heads, value_head_dim, key_head_dim]`.
fn scan(
    rule: Rule,
    chunk: &[Array; 5],
    settling: Option<&Array>,
    ssm_state: &mut Array,
) -> Result<Array> {
    let [queries, keys, values, log_decay, beta] = chunk;
    let count = keys.shape()[TOKENS] as usize;
    let decay = |log_decay: &Array| log_decay.cumsum(TOKENS as i32, false, true)?.exp();
    // How much is left, at each token, of the old state and of what each earlier token wrote.
    // The latter is summed afresh, since a difference of long sums would lose its precision.
    let old = decay(log_decay)?;
    let earlier = decay(&log_decay.multiply(mask(count, |row, column| column < row))?)?
        .multiply(mask(count, |row, column| column <= row))?;
    let from_old = |vectors: &Array| vectors.matmul(transpose(ssm_state)?)?.multiply(&old);
    let overlaps = |vectors: &Array| vectors.matmul(transpose(keys)?)?.multiply(&earlier);

    let written = if rule == Rule::GatedDelta {
        let delta = values.subtract(from_old(keys)?)?.multiply(beta)?;
        solve(&overlaps(keys)?.multiply(beta)?, delta)?
    } else {
        values.multiply(beta)?
    };
    let read = from_old(queries)?.add(overlaps(queries)?.matmul(&written)?)?;

    // The same two shares, at the last token that settles.
    let (old, earlier) = match settling {
        None => {
            let at_end = |array| ffi::narrow(array, TOKENS, count - 1..count);
            (at_end(&old)?, at_end(&earlier)?)
        }
        Some(settling) => {
            let log_decay = log_decay.multiply(settling)?;
            let earlier =
                log_decay.cumsum(TOKENS as i32, true, false)?.exp()?.multiply(settling)?;
            (log_decay.sum_axis(TOKENS as i32, true)?.exp()?, transpose(&earlier)?)
        }
    };
    let gained = transpose(&written)?.multiply(earlier)?.matmul(keys)?;
    *ssm_state = ssm_state.multiply(old)?.add(gained)?;
    Ok(read)
}

/// [`scan`] under the delta rule, where `log_decay` is as wide as a key. A decay then belongs
/// inside each product with the keys, and cannot scale its result.
fn scan_with_key_decays(
    chunk: &[Array; 5],
    settling: Option<&Array>,
    ssm_state: &mut Array,
) -> Result<Array> {
    let [queries, keys, values, log_decay, beta] = chunk;
    let (count, axis) = (keys.shape()[TOKENS] as usize, TOKENS as i32);
    let decay = |log_decay: &Array| log_decay.cumsum(axis, false, true)?.exp();
    let old = decay(log_decay)?;
    // `[…, tokens, tokens, key]`: what is left, at each token, of each earlier one's key.
    let is_later = mask(count, |row, column| column < row).expand_dims(-1)?;
    let earlier = decay(&log_decay.expand_dims(-2)?.multiply(is_later)?)?;
    let earlier = earlier.multiply(keys.expand_dims(-3)?)?;
    let is_seen = mask(count, |row, column| column <= row);
    let from_old = |vectors: &Array| vectors.multiply(&old)?.matmul(transpose(ssm_state)?);
    let overlaps = |vectors: &Array| {
        earlier.matmul(vectors.expand_dims(-1)?)?.squeeze_axes(&[-1])?.multiply(&is_seen)
    };

    let delta = values.subtract(from_old(keys)?)?.multiply(beta)?;
    let written = solve(&overlaps(keys)?.multiply(beta)?, delta)?;
    let read = from_old(queries)?.add(overlaps(queries)?.matmul(&written)?)?;

    let settled = |array: &Array| settling.map_or(Ok(array.clone()), |ones| array.multiply(ones));
    let log_decay = settled(log_decay)?;
    let left = settled(keys)?.multiply(log_decay.cumsum(axis, true, false)?.exp()?)?;
    let gained = transpose(&written)?.matmul(left)?;
    *ssm_state = ssm_state.multiply(log_decay.sum_axis(axis, true)?.exp()?)?.add(gained)?;
    Ok(read)
}

/// [`scan`] of one token, as in every decode step: the recurrence itself, in far fewer operations.
fn scan_one(rule: Rule, chunk: &[Array; 5], ssm_state: &mut Array) -> Result<Array> {
    let [queries, keys, values, log_decay, beta] = chunk;
    let decayed = ssm_state.multiply(log_decay.exp()?)?;
    let delta = match rule {
        Rule::GatedDelta | Rule::KimiDelta { .. } => {
            values.subtract(keys.matmul(transpose(&decayed)?)?)?
        }
        Rule::Mamba { .. } => values.clone(),
    };
    *ssm_state = decayed.add(transpose(&delta.multiply(beta)?)?.multiply(keys)?)?;
    Ok(queries.matmul(transpose(ssm_state)?)?)
}

/// Finds `x` in `(1 + L) x = right`, where `L` is the part of `square` below its diagonal.
///
/// Each round doubles the size of the diagonal blocks that have been inverted. Summing the
/// powers of `L` takes as many rounds, but cancels badly when a token repeats.
fn solve(square: &Array, right: Array) -> Result<Array> {
    let count = square.dim(-1) as usize;
    let mut inverse = mask(count, |row, column| row == column);
    for round in 0..count.next_power_of_two().ilog2() {
        let corners = mask(count, |row, column| row > column && (row ^ column) >> round == 1);
        inverse = inverse.subtract(inverse.matmul(square.multiply(corners)?)?.matmul(&inverse)?)?;
    }
    Ok(inverse.matmul(right)?)
}

fn gated_norm(params: &ArrayParams, read: &Array, gates: &Array) -> Result<Array> {
    let normalize = |array: &Array| -> Result<Array> {
        let runs = array.reshape(&[-1, ffi::dim(params.shape.norm_width())])?;
        let normal = fast::rms_norm(runs, None, params.shape.epsilon)?;
        Ok(normal.reshape(array.shape())?.multiply(&params.norm)?)
    };
    match params.shape.rule {
        Rule::GatedDelta => Ok(normalize(read)?.multiply(silu(gates)?)?),
        Rule::KimiDelta { .. } => Ok(normalize(read)?.multiply(ops::sigmoid(gates)?)?),
        Rule::Mamba { .. } => normalize(&read.multiply(silu(gates)?)?),
    }
}
