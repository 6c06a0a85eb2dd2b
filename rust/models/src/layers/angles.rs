//! Rotation by a table with a row for each token, for positions that are not a plain count.

use std::sync::Arc;

use exo_kernels::Rotation;
use mlx_rs::{Array, Dtype, ops};

use crate::{Result, ffi};

#[derive(Clone)]
pub(crate) struct Angles {
    pub(crate) pairs: usize,
    pub(crate) interleaved: bool,
    /// For each row, `pairs` cosines and then `pairs` sines.
    pub(crate) table: Arc<[f32]>,
}

impl Angles {
    pub(super) fn for_kernels(&self) -> Rotation<'_> {
        Rotation { pairs: self.pairs, interleaved: self.interleaved, table: &self.table }
    }

    /// Rotates `[1, heads, rows, width]`, by the table's rows from `first` on.
    pub(super) fn apply(&self, heads: &Array, first: usize) -> Result<Array> {
        let (pairs, rows, width) = (self.pairs, heads.dim(2) as usize, heads.dim(3) as usize);
        let table = &self.table[first * 2 * pairs..][..rows * 2 * pairs];
        let table = Array::from_slice(table, &ffi::dims([rows, 2, pairs]));
        let turning = ffi::narrow(heads, 3, 0..2 * pairs)?.as_dtype(Dtype::Float32)?;
        // The two members of a pair get an axis of their own.
        let (table, axis) = if self.interleaved { (table.swap_axes(1, 2)?, 2) } else { (table, 1) };
        let paired = turning.reshape(&[&[-1], table.shape()].concat())?;
        let member = |array, axis, at| ffi::narrow(array, axis, at..at + 1);
        let (cosine, sine) = (member(&table, axis, 0)?, member(&table, axis, 1)?);
        let (a, b) = (member(&paired, axis + 1, 0)?, member(&paired, axis + 1, 1)?);
        let turned = [
            a.multiply(&cosine)?.subtract(b.multiply(&sine)?)?,
            a.multiply(&sine)?.add(b.multiply(&cosine)?)?,
        ];
        let turned = ops::concatenate(&turned, ffi::dim(axis + 1))?.reshape(turning.shape())?;
        let turned = turned.as_dtype(heads.dtype())?;
        if 2 * pairs == width {
            return Ok(turned);
        }
        Ok(ops::concatenate(&[turned, ffi::narrow(heads, 3, 2 * pairs..width)?], 3)?)
    }
}
