//! Some of a step's rows, laid out for RoPE.

use std::ops::Range;

use mlx_rs::Array;

use super::index_array;
use crate::cache::step::Segment;
use crate::error::Result;
use crate::mlx::ffi::{self, dim};

/// Entries of an array's first axis.
pub(super) enum Selection {
    Range(Range<usize>),
    Indices(Array),
}

impl Selection {
    /// `indices` is not empty.
    pub(super) fn new(indices: Vec<usize>) -> Self {
        let range = indices[0]..indices[0] + indices.len();
        if range.clone().eq(indices.iter().copied()) {
            Self::Range(range)
        } else {
            Self::Indices(index_array(indices))
        }
    }

    pub(super) fn take(&self, input: &Array) -> Result<Array> {
        match self {
            Self::Range(range) => ffi::narrow(input, 0, range.clone()),
            Self::Indices(indices) => Ok(input.take_axis(indices, 0)?),
        }
    }
}

/// MLX's RoPE takes an offset for each entry of the first axis, and counts up along the third. So
/// split into heads, one sequence's rows are `[1, heads, rows, width]`, and a batch's are
/// `[rows, heads, 1, width]`.
pub(crate) struct Rows {
    selection: Selection,
    count: usize,
    is_batch: bool,
    pub(crate) offsets: Array,
    /// The same under multimodal RoPE, which earlier images have set back.
    pub(crate) multimodal_offsets: Array,
}

impl Rows {
    pub(super) fn of_sequence(segment: &Segment) -> Self {
        let [multimodal, ..] = segment.layout.coordinates(segment.position);
        Self {
            selection: Selection::Range(segment.rows.clone()),
            count: segment.rows.len(),
            is_batch: false,
            offsets: Array::from_int(dim(segment.position)),
            multimodal_offsets: Array::from_int(dim(multimodal)),
        }
    }

    /// Each is a segment, and one of its rows counted from its first.
    pub(super) fn of_batch(rows: &[(&Segment, usize)]) -> Self {
        let positions = rows.iter().map(|(segment, at)| (segment, segment.position + at));
        let multimodal = positions.clone().map(|(segment, at)| segment.layout.coordinates(at)[0]);
        Self {
            selection: Selection::new(rows.iter().map(|(it, at)| it.rows.start + at).collect()),
            count: rows.len(),
            is_batch: true,
            offsets: index_array(positions.map(|(_, position)| position)),
            multimodal_offsets: index_array(multimodal),
        }
    }

    /// From the step's `[rows, width]`.
    pub(crate) fn take(&self, input: &Array) -> Result<Array> {
        self.selection.take(input)
    }

    /// From the step's `[rows, heads * width]`.
    pub(crate) fn split_heads(&self, input: &Array, heads: usize) -> Result<Array> {
        let (rows, count, num_heads) = (self.take(input)?, dim(self.count), dim(heads));
        if self.is_batch || self.count == 1 {
            return Ok(rows.reshape(&[count, num_heads, 1, -1])?);
        }
        if heads == 1 {
            return Ok(rows.reshape(&[1, 1, count, -1])?);
        }
        Ok(rows.reshape(&[1, count, num_heads, -1])?.swap_axes(1, 2)?)
    }

    /// The inverse of [`Self::split_heads`], to `[count, heads * width]`.
    pub(crate) fn join_heads(&self, heads: &Array) -> Result<Array> {
        let rows = if heads.dim(2) == 1 { heads.clone() } else { heads.swap_axes(1, 2)? };
        Ok(rows.reshape(&[dim(self.count), -1])?)
    }

    /// Between split heads and `[1, heads, rows, width]`, either way.
    pub(crate) fn swap_rows(&self, heads: &Array) -> Result<Array> {
        Ok(if self.is_batch { heads.swap_axes(0, 2)? } else { heads.clone() })
    }
}
