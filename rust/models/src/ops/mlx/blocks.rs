//! Attention on MLX's plain operations, in pieces whose scores take a bounded amount of memory.

use std::ops::Range;

use mlx_rs::{Array, Dtype, ops};

use crate::cache::Keys;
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

/// Turns `[sequences, heads, rows, width]` into `[sequences * rows, heads * width]`.
pub(super) fn by_row(heads: &Array) -> Result<Array> {
    let count = heads.dim(2);
    let rows = if count == 1 { heads.clone() } else { heads.swap_axes(1, 2)? };
    Ok(rows.reshape(&[heads.dim(0) * count, -1])?)
}

/// `[rows, 1]`, to be compared with the indices of the keys.
pub(super) fn column(values: impl Iterator<Item = usize>) -> Array {
    let values: Vec<_> = values.map(dim).collect();
    Array::from_slice(&values, &dims([values.len(), 1]))
}

pub(super) fn masked(scores: Array, visible: &Array) -> Result<Array> {
    let never = Array::from_f32(f32::NEG_INFINITY).as_dtype(scores.dtype())?;
    Ok(ops::select(visible, scores, never)?)
}

/// Each query's best `top_k` of `keys`, as [`crate::ops::Indexer`] scores them by the values from
/// `index_key` on. A query takes keys that it may not see only if it has too few others.
///
/// `queries` is `[sequences, rows, heads, width]`, and `weights` is `[sequences, rows, 1, heads]`.
pub(super) fn top_k_keys(
    top_k: usize,
    operands: [&Array; 2],
    keys: Keys,
    index_key: usize,
) -> Result<Keys> {
    let chosen = top_k_indices(top_k, operands, &keys, index_key)?;
    take_keys(keys, &chosen, index_key)
}

/// `[sequences, rows, 1, top_k]`: which keys [`top_k_keys`] takes.
pub(super) fn top_k_indices(
    top_k: usize,
    [queries, weights]: [&Array; 2],
    Keys { vectors, mask }: &Keys,
    index_key: usize,
) -> Result<Array> {
    let count = vectors.dim(2) as usize;
    let index_keys = ffi::narrow(vectors, 3, index_key..vectors.dim(3) as usize)?;
    let products = queries.matmul(index_keys.swap_axes(2, 3)?)?.as_dtype(Dtype::Float32)?;
    let mut scores = weights.matmul(ops::maximum(products, Array::from_f32(0.0))?)?;
    if let Some(mask) = mask {
        scores = masked(scores, mask)?;
    }
    let order = ops::argpartition_axis(scores, dim(count - top_k), 3)?;
    ffi::narrow(&order, 3, count - top_k..count)
}

/// The first `width` values of each query's `chosen` keys.
pub(super) fn take_keys(
    Keys { vectors, mask }: Keys,
    chosen: &Array,
    width: usize,
) -> Result<Keys> {
    let vectors = ffi::narrow(&vectors, 3, 0..width)?;
    Ok(Keys {
        vectors: vectors.take_along_axis(chosen.swap_axes(2, 3)?, 2)?,
        mask: mask.map(|mask| mask.take_along_axis(chosen, 3)).transpose()?,
    })
}

/// `[sequences, rows, heads, keys]`, for `[sequences, rows, heads, width]` of scaled queries that
/// meet the first `width` values of each key. All heads go in one product, which reads a key once.
pub(super) fn scores(queries: &Array, Keys { vectors, mask }: &Keys) -> Result<Array> {
    let keys = ffi::narrow(vectors, 3, 0..queries.dim(3) as usize)?;
    let scores = queries.matmul(keys.swap_axes(2, 3)?)?;
    match mask {
        Some(mask) => masked(scores, mask),
        None => Ok(scores),
    }
}
