//! A recurrent layer in MLX's own operations, for GPUs without our Metal kernels.
//!
//! Tokens are taken a chunk at a time, as matrix products: within a chunk the recurrence is a
//! causal attention whose weights decay, and only between chunks is the state itself updated.

use mlx_rs::{Array, Dtype, fast, ops};

use super::arrays::{ArrayParams, StateArrays};
use crate::error::Result;
use crate::mlx::ffi;
use crate::ops::spec::{RecurrentInputs, RecurrentShape, Rule};

/// Work grows with the square of this, and the number of operations with its inverse.
const CHUNK: usize = 64;

/// The axis of tokens in `[groups, heads, tokens, width]`.
const TOKENS: usize = 2;

/// One sequence's output rows, in the type of its inputs, and its state after them.
pub(crate) fn advance(
    params: &ArrayParams,
    inputs: RecurrentInputs<&Array>,
    state: &StateArrays,
) -> Result<(Array, StateArrays)> {
    let shape @ RecurrentShape { rule, groups, heads_per_group, key_head_dim, .. } = params.shape;
    let rows = inputs.channels.dim(0) as usize;
    let by_head = |array: &Array, heads: usize| -> Result<Array> {
        if array.dim(0) == 1 {
            return Ok(array.reshape(&[ffi::dim(groups), ffi::dim(heads), 1, -1])?);
        }
        let shape = [array.dim(0), ffi::dim(groups), ffi::dim(heads), -1];
        Ok(array.reshape(&shape)?.transpose_axes(&[1, 2, 0, 3])?)
    };
    let wide = |array: &Array| array.as_dtype(Dtype::Float32);

    let conv_input = ops::concatenate(&[&state.conv_state, &wide(inputs.channels)?], 0)?;
    let conv_out = convolve(params, &conv_input)?.reshape(&ffi::dims([
        rows,
        groups,
        shape.group_channels(),
    ]))?;
    let conv_out = conv_out.split_at_indices(&ffi::dims([key_head_dim, 2 * key_head_dim]), 2)?;
    let (mut queries, mut keys) = (by_head(&conv_out[0], 1)?, by_head(&conv_out[1], 1)?);
    let values = by_head(&conv_out[2], heads_per_group)?;
    let dt = ops::logaddexp(inputs.dt.add(&params.dt_bias)?, Array::from_f32(0.0))?;
    let (dt, beta) = match rule {
        Rule::GatedDelta => {
            queries = l2_normalize(&queries, (key_head_dim as f32).sqrt().recip())?;
            keys = l2_normalize(&keys, 1.0)?;
            (dt, ops::sigmoid(wide(inputs.beta)?)?)
        }
        Rule::Mamba { dt_min, dt_max } => {
            let dt = ops::clip(&dt, (dt_min, dt_max))?;
            (dt.clone(), dt)
        }
    };
    let log_decay = by_head(&dt.multiply(&params.a)?, heads_per_group)?;
    let tokens = [&queries, &keys, &values, &log_decay, &by_head(&beta, heads_per_group)?];

    let split = ffi::dims([groups, heads_per_group, shape.value_head_dim, key_head_dim]);
    let (mut ssm_state, mut reads) = (state.ssm_state.reshape(&split)?, Vec::new());
    for start in (0..rows).step_by(CHUNK) {
        let chunk = tokens.map(|array| ffi::narrow(array, TOKENS, start..rows.min(start + CHUNK)));
        let [queries, keys, values, log_decay, beta] = chunk;
        let chunk = [queries?, keys?, values?, log_decay?, beta?];
        let scan = if rows - start == 1 { scan_one } else { scan };
        reads.push(scan(rule, &chunk, &mut ssm_state)?);
    }
    let mut read = ops::concatenate(&reads, TOKENS as i32)?;
    if rule != Rule::GatedDelta {
        read = read.add(values.multiply(by_head(&params.d, heads_per_group)?)?)?;
    }
    let read = if rows == 1 { read } else { read.transpose_axes(&[2, 0, 1, 3])? };
    let read = read.reshape(inputs.gates.shape())?;
    let output = gated_norm(params, &read, &wide(inputs.gates)?)?.as_dtype(inputs.gates.dtype())?;

    // Left as a view, or left lazy, the state would keep this step's activations alive.
    let conv_state =
        ffi::narrow(&conv_input, 0, rows..rows + shape.conv_kernel - 1)?.contiguous()?;
    let ssm_state = ssm_state.reshape(state.ssm_state.shape())?;
    Ok((ffi::depending(&output, [&conv_state, &ssm_state])?, StateArrays { conv_state, ssm_state }))
}

fn silu(array: &Array) -> Result<Array> {
    Ok(array.multiply(ops::sigmoid(array)?)?)
}

/// One row for each of `conv_input` that has `conv_kernel - 1` before it.
fn convolve(params: &ArrayParams, conv_input: &Array) -> Result<Array> {
    let rows = conv_input.dim(0) as usize + 1 - params.shape.conv_kernel;
    if rows == 1 {
        return silu(
            &conv_input.multiply(&params.conv_weight)?.sum_axis(0, true)?.add(&params.conv_bias)?,
        );
    }
    let mut sums = params.conv_bias.clone();
    for tap in 0..params.shape.conv_kernel {
        let weights = ffi::narrow(&params.conv_weight, 0, tap..tap + 1)?;
        sums = sums.add(ffi::narrow(conv_input, 0, tap..tap + rows)?.multiply(weights)?)?;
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

/// What a chunk's queries read from the state, which is updated.
///
/// Each part of `chunk` is `[groups, heads or 1, tokens, width]`.
/// `ssm_state` is `[groups, heads, value_head_dim, key_head_dim]`.
fn scan(rule: Rule, chunk: &[Array; 5], ssm_state: &mut Array) -> Result<Array> {
    let [queries, keys, values, log_decay, beta] = chunk;
    let count = keys.shape()[TOKENS] as usize;
    let transpose = |array: &Array| array.swap_axes(2, 3);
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
    let at_end = |array| ffi::narrow(array, TOKENS, count - 1..count);
    let gained = transpose(&written)?.multiply(at_end(&earlier)?)?.matmul(keys)?;
    *ssm_state = ssm_state.multiply(at_end(&old)?)?.add(gained)?;
    Ok(read)
}

/// [`scan`] of one token, as in every decode step: the recurrence itself, in far fewer operations.
fn scan_one(rule: Rule, chunk: &[Array; 5], ssm_state: &mut Array) -> Result<Array> {
    let [queries, keys, values, log_decay, beta] = chunk;
    let transpose = |array: &Array| array.swap_axes(2, 3);
    let decayed = ssm_state.multiply(log_decay.exp()?)?;
    let delta = match rule {
        Rule::GatedDelta => values.subtract(keys.matmul(transpose(&decayed)?)?)?,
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
        Rule::Mamba { .. } => normalize(&read.multiply(silu(gates)?)?),
    }
}
