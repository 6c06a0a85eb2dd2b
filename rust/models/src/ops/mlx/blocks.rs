//! Attention on MLX's plain operations, in pieces whose scores take a bounded amount of memory.

use std::ops::Range;

use mlx_rs::{Array, Dtype, ops};

use crate::error::Result;
use crate::mlx::ffi::{self, dim, dims};

/// About how many scores one block may have.
pub(crate) const MAX_BLOCK_SCORES: usize = 1 << 26;

/// How many rows or heads go in a block, if each has `scores` and there may be `most`.
pub(super) fn block_size(scores: usize, most: usize) -> usize {
    (MAX_BLOCK_SCORES / scores.max(1)).clamp(1, most)
}

/// Joins what `each` makes of every `size` entries of `input` along `axis`. A block waits for the
/// one before it, or MLX would hold the scores of many at once.
pub(super) fn in_blocks(
    input: &Array,
    axis: usize,
    size: usize,
    mut each: impl FnMut(Array, Range<usize>) -> Result<Array>,
) -> Result<Array> {
    let (count, mut outputs) = (input.shape()[axis] as usize, Vec::new());
    for start in (0..count).step_by(size) {
        let block = start..count.min(start + size);
        let mut part = ffi::narrow(input, axis, block.clone())?;
        if let Some(before) = outputs.last() {
            part = ffi::depending(&part, [before])?;
        }
        outputs.push(each(part, block)?);
    }
    Ok(ops::concatenate(&outputs, dim(axis))?)
}

/// Turns `[rows, heads * width]` into `[1, heads, rows, width]`.
pub(super) fn by_head(rows: &Array, heads: usize) -> Result<Array> {
    let (count, heads) = (rows.dim(0), dim(heads));
    if count == 1 || heads == 1 {
        return Ok(rows.reshape(&[1, heads, count, -1])?);
    }
    Ok(rows.reshape(&[1, count, heads, -1])?.swap_axes(1, 2)?)
}

/// The inverse of [`by_head`].
pub(super) fn by_row(heads: &Array) -> Result<Array> {
    let count = heads.dim(2);
    let rows = if count == 1 { heads.clone() } else { heads.swap_axes(1, 2)? };
    Ok(rows.reshape(&[count, -1])?)
}

/// Turns `[1, heads, rows, width]` into `[rows, heads, width]`.
pub(super) fn rows_first(heads: &Array) -> Result<Array> {
    Ok(heads.squeeze_axes(&[0])?.swap_axes(0, 1)?)
}

/// `[rows, 1]`, to be compared with the indices of the keys.
pub(super) fn column(values: impl Iterator<Item = usize>) -> Array {
    let values: Vec<_> = values.map(dim).collect();
    Array::from_slice(&values, &dims([values.len(), 1]))
}

pub(super) fn indices(count: usize) -> Result<Array> {
    Ok(ops::arange::<_, i32>(0, dim(count), None)?)
}

pub(super) fn masked(scores: Array, visible: &Array) -> Result<Array> {
    let never = Array::from_f32(f32::NEG_INFINITY).as_dtype(scores.dtype())?;
    Ok(ops::select(visible, scores, never)?)
}

/// `[rows, top_k]`: the indices of each row's best `keys`, as [`crate::ops::Indexer`] scores them.
///
/// `queries` is `[rows, heads, width]`, `weights` is `[rows, heads]` and `keys` is `[keys, width]`.
/// A row takes keys from its entry of `limits` on only if it has too few before that.
pub(super) fn top_k_keys(
    top_k: usize,
    [queries, weights, keys]: [&Array; 3],
    limits: Option<&Array>,
) -> Result<Array> {
    let count = keys.dim(0) as usize;
    let products = queries.matmul(keys.transpose()?)?.as_dtype(Dtype::Float32)?;
    let positive = ops::maximum(products, Array::from_f32(0.0))?;
    let mut scores = weights.expand_dims(1)?.matmul(positive)?.squeeze_axes(&[1])?;
    if let Some(limits) = limits {
        scores = masked(scores, &indices(count)?.lt(limits)?)?;
    }
    ffi::narrow(&ops::argpartition_axis(scores, dim(count - top_k), 1)?, 1, count - top_k..count)
}
