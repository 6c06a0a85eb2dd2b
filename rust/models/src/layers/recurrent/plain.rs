//! A recurrent layer in MLX's own operations, for GPUs without our Metal kernels.
//!
//! Tokens are taken a chunk at a time, as matrix products: within a chunk the recurrence is a
//! causal attention whose weights decay, and only between chunks is the state itself updated.

use exo_kernels::{RecurrentInputs, RecurrentShape, Rule};
use mlx_rs::{Array, Dtype, fast, ops};

use super::{Memory, Parameters};
use crate::{Result, ffi};

/// Work grows with the square of this, and the number of operations with its inverse.
const CHUNK: usize = 64;

/// The axis of tokens in `[groups, heads, tokens, width]`.
const TOKENS: usize = 2;

/// One sequence's output rows, in the type of its inputs, and its memory after them.
pub(super) fn advance(
    layer: &Parameters,
    inputs: RecurrentInputs<&Array>,
    memory: &Memory,
) -> Result<(Array, Memory)> {
    let shape @ RecurrentShape { rule, groups, heads_per_group, key_width, .. } = layer.shape;
    let rows = inputs.channels.dim(0) as usize;
    let by_head = |array: &Array, heads: usize| -> Result<Array> {
        if array.dim(0) == 1 {
            return Ok(array.reshape(&[ffi::dim(groups), ffi::dim(heads), 1, -1])?);
        }
        let shape = [array.dim(0), ffi::dim(groups), ffi::dim(heads), -1];
        Ok(array.reshape(&shape)?.transpose_axes(&[1, 2, 0, 3])?)
    };
    let wide = |array: &Array| array.as_dtype(Dtype::Float32);

    let seen = ops::concatenate(&[&memory.history, &wide(inputs.channels)?], 0)?;
    let mixed =
        convolve(layer, &seen)?.reshape(&ffi::dims([rows, groups, shape.group_channels()]))?;
    let mixed = mixed.split_at_indices(&ffi::dims([key_width, 2 * key_width]), 2)?;
    let (mut queries, mut keys) = (by_head(&mixed[0], 1)?, by_head(&mixed[1], 1)?);
    let values = by_head(&mixed[2], heads_per_group)?;
    let steps = ops::logaddexp(inputs.steps.add(&layer.step_bias)?, Array::from_f32(0.0))?;
    let (steps, strengths) = match rule {
        Rule::Delta => {
            queries = with_length(&queries, (key_width as f32).sqrt().recip())?;
            keys = with_length(&keys, 1.0)?;
            (steps, ops::sigmoid(wide(inputs.strengths)?)?)
        }
        Rule::Mamba { shortest_step, longest_step } => {
            let steps = ops::clip(&steps, (shortest_step, longest_step))?;
            (steps.clone(), steps)
        }
    };
    let exponents = by_head(&steps.multiply(&layer.rates)?, heads_per_group)?;
    let tokens = [&queries, &keys, &values, &exponents, &by_head(&strengths, heads_per_group)?];

    let split = ffi::dims([groups, heads_per_group, shape.value_width, key_width]);
    let (mut matrices, mut reads) = (memory.matrices.reshape(&split)?, Vec::new());
    for start in (0..rows).step_by(CHUNK) {
        let chunk = tokens.map(|array| ffi::narrow(array, TOKENS, start..rows.min(start + CHUNK)));
        let [queries, keys, values, exponents, strengths] = chunk;
        let chunk = [queries?, keys?, values?, exponents?, strengths?];
        let scan = if rows - start == 1 { scan_one } else { scan };
        reads.push(scan(rule, &chunk, &mut matrices)?);
    }
    let mut read = ops::concatenate(&reads, TOKENS as i32)?;
    if rule != Rule::Delta {
        read = read.add(values.multiply(by_head(&layer.skips, heads_per_group)?)?)?;
    }
    let read = if rows == 1 { read } else { read.transpose_axes(&[2, 0, 1, 3])? };
    let read = read.reshape(inputs.gates.shape())?;
    let output = gated_norm(layer, &read, &wide(inputs.gates)?)?.as_dtype(inputs.gates.dtype())?;

    // Left as a view, or left lazy, the memory would keep this step's activations alive.
    let history = ffi::narrow(&seen, 0, rows..rows + shape.taps - 1)?.contiguous()?;
    let matrices = matrices.reshape(memory.matrices.shape())?;
    Ok((ffi::depending(&output, [&history, &matrices])?, Memory { history, matrices }))
}

fn silu(array: &Array) -> Result<Array> {
    Ok(array.multiply(ops::sigmoid(array)?)?)
}

/// One row for each of `seen` that has `taps - 1` before it.
fn convolve(layer: &Parameters, seen: &Array) -> Result<Array> {
    let rows = seen.dim(0) as usize + 1 - layer.shape.taps;
    if rows == 1 {
        return silu(&seen.multiply(&layer.filter)?.sum_axis(0, true)?.add(&layer.filter_bias)?);
    }
    let mut sums = layer.filter_bias.clone();
    for tap in 0..layer.shape.taps {
        let weights = ffi::narrow(&layer.filter, 0, tap..tap + 1)?;
        sums = sums.add(ffi::narrow(seen, 0, tap..tap + rows)?.multiply(weights)?)?;
    }
    silu(&sums)
}

fn with_length(vectors: &Array, length: f32) -> Result<Array> {
    let width = vectors.dim(-1) as f32;
    let normal = fast::rms_norm(vectors, None, Rule::LENGTH_EPSILON / width)?;
    Ok(normal.multiply(Array::from_f32(length / width.sqrt()))?)
}

/// `[count, count]`: one where `holds(row, column)`, and zero elsewhere.
fn mask(count: usize, holds: impl Fn(usize, usize) -> bool) -> Array {
    let ones = (0..count * count).map(|at| f32::from(holds(at / count, at % count)));
    Array::from_slice(&ones.collect::<Vec<_>>(), &ffi::dims([count, count]))
}

/// What a chunk's queries read. `matrices` is `[groups, heads, value_width, key_width]`.
fn scan(rule: Rule, chunk: &[Array; 5], matrices: &mut Array) -> Result<Array> {
    let [queries, keys, values, exponents, strengths] = chunk;
    let count = keys.shape()[TOKENS] as usize;
    let flip = |array: &Array| array.swap_axes(2, 3);
    let decay = |exponents: &Array| exponents.cumsum(TOKENS as i32, false, true)?.exp();
    // How much is left, at each token, of the old state and of what each earlier token wrote.
    // The latter is summed afresh, since a difference of long sums would lose its precision.
    let old = decay(exponents)?;
    let earlier = decay(&exponents.multiply(mask(count, |row, column| column < row))?)?
        .multiply(mask(count, |row, column| column <= row))?;
    let from_old = |vectors: &Array| vectors.matmul(flip(matrices)?)?.multiply(&old);
    let overlaps = |vectors: &Array| vectors.matmul(flip(keys)?)?.multiply(&earlier);

    let written = if rule == Rule::Delta {
        let news = values.subtract(from_old(keys)?)?.multiply(strengths)?;
        solve(&overlaps(keys)?.multiply(strengths)?, news)?
    } else {
        values.multiply(strengths)?
    };
    let read = from_old(queries)?.add(overlaps(queries)?.matmul(&written)?)?;
    let at_end = |array| ffi::narrow(array, TOKENS, count - 1..count);
    let gained = flip(&written)?.multiply(at_end(&earlier)?)?.matmul(keys)?;
    *matrices = matrices.multiply(at_end(&old)?)?.add(gained)?;
    Ok(read)
}

/// [`scan`] of one token, as in every decode step: the recurrence itself, in far fewer operations.
fn scan_one(rule: Rule, chunk: &[Array; 5], matrices: &mut Array) -> Result<Array> {
    let [queries, keys, values, exponents, strengths] = chunk;
    let flip = |array: &Array| array.swap_axes(2, 3);
    let decayed = matrices.multiply(exponents.exp()?)?;
    let news = match rule {
        Rule::Delta => values.subtract(keys.matmul(flip(&decayed)?)?)?,
        Rule::Mamba { .. } => values.clone(),
    };
    *matrices = decayed.add(flip(&news.multiply(strengths)?)?.multiply(keys)?)?;
    Ok(queries.matmul(flip(matrices)?)?)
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

fn gated_norm(layer: &Parameters, read: &Array, gates: &Array) -> Result<Array> {
    let normalize = |array: &Array| -> Result<Array> {
        let runs = array.reshape(&[-1, ffi::dim(layer.shape.norm_width())])?;
        let normal = fast::rms_norm(runs, None, layer.shape.epsilon)?;
        Ok(normal.reshape(array.shape())?.multiply(&layer.norm)?)
    };
    match layer.shape.rule {
        Rule::Delta => Ok(normalize(read)?.multiply(silu(gates)?)?),
        Rule::Mamba { .. } => normalize(&read.multiply(silu(gates)?)?),
    }
}
