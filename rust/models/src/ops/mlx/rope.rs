//! Applies rotary position embeddings to heads that [`Rows`] has split.

use mlx_rs::{Array, Dtype, fast, ops};

use crate::cache::Rows;
use crate::error::Result;
use crate::mlx::ffi;
use crate::ops::spec::{Rope, RopeTable};

impl Rope {
    /// For rows that are not an image's.
    pub(super) fn apply(&self, heads: &Array, rows: &Rows) -> Result<Array> {
        let dims = ffi::dim(2 * self.pairs());
        let freqs = self.base.is_none().then_some(&self.freq_array);
        let offsets = if self.is_multimodal() { &rows.multimodal_offsets } else { &rows.offsets };
        let rotated =
            fast::rope_dynamic(heads, dims, self.interleaved, self.base, 1.0, offsets, freqs)?;
        if self.attention_factor == 1.0 {
            return Ok(rotated);
        }
        let head_dim = heads.dim(3);
        let factors = self.factor_arrays.get((head_dim, heads.dtype()), || {
            let factor = |at| if at < dims { self.attention_factor } else { 1.0 };
            let factors: Vec<_> = (0..head_dim).map(factor).collect();
            Ok(Array::from_slice(&factors, &[head_dim]).as_dtype(heads.dtype())?)
        })?;
        Ok(rotated.multiply(factors)?)
    }
}

impl RopeTable {
    /// For `[1, heads, rows, head_dim]`, by the table's rows from `first` on.
    pub(super) fn apply(&self, heads: &Array, first: usize) -> Result<Array> {
        let pairs = self.pairs;
        let (rows, head_dim) = (heads.dim(2) as usize, heads.dim(3) as usize);
        let table = &self.values[first * 2 * pairs..][..rows * 2 * pairs];
        let table = Array::from_slice(table, &ffi::dims([rows, 2, pairs]));
        let rotary = ffi::narrow(heads, 3, 0..2 * pairs)?.as_dtype(Dtype::Float32)?;
        // The two members of a pair get an axis of their own.
        let (table, axis) = if self.interleaved { (table.swap_axes(1, 2)?, 2) } else { (table, 1) };
        let paired = rotary.reshape(&[&[-1], table.shape()].concat())?;
        let member = |array, axis, at| ffi::narrow(array, axis, at..at + 1);
        let (cosine, sine) = (member(&table, axis, 0)?, member(&table, axis, 1)?);
        let (a, b) = (member(&paired, axis + 1, 0)?, member(&paired, axis + 1, 1)?);
        let rotated = [
            a.multiply(&cosine)?.subtract(b.multiply(&sine)?)?,
            a.multiply(&sine)?.add(b.multiply(&cosine)?)?,
        ];
        let rotated = ops::concatenate(&rotated, ffi::dim(axis + 1))?.reshape(rotary.shape())?;
        let rotated = rotated.as_dtype(heads.dtype())?;
        if 2 * pairs == head_dim {
            return Ok(rotated);
        }
        Ok(ops::concatenate(&[rotated, ffi::narrow(heads, 3, 2 * pairs..head_dim)?], 3)?)
    }
}
