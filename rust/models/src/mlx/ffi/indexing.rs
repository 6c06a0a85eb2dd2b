//! Reads and writes that pick parts of two axes at once.

use std::ops::Range;

use mlx_rs::Array;
use mlx_sys as sys;

use super::lists::Owned;
use super::{dim, operation};
use crate::error::Result;

/// Ranges of the first and the third axis of `[sequences, heads, tokens, width]`.
pub(crate) type Region = [Range<usize>; 2];

fn bounds(array: &Array, [sequences, tokens]: Region) -> [[i32; 4]; 3] {
    let start = [dim(sequences.start), 0, dim(tokens.start), 0];
    let stop = [dim(sequences.end), array.dim(1), dim(tokens.end), array.dim(3)];
    [start, stop, [1; 4]]
}

/// A view of part of `array`.
pub(crate) fn region(array: &Array, region: Region) -> Result<Array> {
    let bounds = bounds(array, region);
    let [start, stop, step] = bounds.each_ref().map(|list| list.as_ptr());
    // SAFETY: the three lists have four entries each.
    operation(|result, stream| unsafe {
        sys::mlx_slice(result, array.as_ptr(), start, 4, stop, 4, step, 4, stream)
    })
}

/// `array` with `update` in part of it. MLX writes in place if nothing else holds it.
pub(crate) fn overwrite_region(array: &Array, region: Region, update: &Array) -> Result<Array> {
    let bounds = bounds(array, region);
    let [start, stop, step] = bounds.each_ref().map(|list| list.as_ptr());
    let (array, update) = (array.as_ptr(), update.as_ptr());
    // SAFETY: the three lists have four entries each.
    operation(|result, stream| unsafe {
        sys::mlx_slice_update(result, array, update, start, 4, stop, 4, step, 4, stream)
    })
}

/// Like [`overwrite_region`], for single tokens. `indices` are `[count]` sequences and as many
/// tokens, all in bounds, and `update` has `count * heads * width` values.
pub(crate) fn scatter_tokens(array: &Array, indices: &[Array; 2], update: &Array) -> Result<Array> {
    let update = update.reshape(&[-1, 1, array.dim(1), 1, array.dim(3)])?;
    let (indices, axes) = (indices.each_ref().map(Array::as_ptr), [0, 2]);
    // SAFETY: the handles are live, and both lists have two entries.
    operation(|result, stream| unsafe {
        let list = sys::mlx_vector_array_new_data(indices.as_ptr(), 2);
        let list = Owned(list, sys::mlx_vector_array_free);
        sys::mlx_scatter(result, array.as_ptr(), list.0, update.as_ptr(), axes.as_ptr(), 2, stream)
    })
}
