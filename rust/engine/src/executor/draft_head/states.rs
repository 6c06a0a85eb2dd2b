//! Rows of the model's last hidden states, which are kept without any work on the device.

use std::collections::HashMap;
use std::rc::Rc;

use exo_models::ffi;
use mlx_rs::{Array, ops};

use crate::error::Result;

#[derive(Clone)]
pub(super) struct HiddenRow {
    /// It stays in memory for as long as any of its rows is kept.
    pub(super) array: Rc<Array>,
    pub(super) index: usize,
}

/// One array of these rows, of which there must be some.
pub(super) fn gather<'a>(rows: impl IntoIterator<Item = &'a HiddenRow>) -> Result<Array> {
    let mut arrays: Vec<&Array> = Vec::new();
    let mut first_rows = HashMap::new();
    let mut total = 0;
    let mut indices = Vec::new();
    for HiddenRow { array, index } in rows {
        let first = *first_rows.entry(Rc::as_ptr(array)).or_insert_with(|| {
            let first = total;
            total += array.dim(0) as usize;
            arrays.push(array);
            first
        });
        indices.push(first + index);
    }
    take_rows(&ops::concatenate(&arrays, 0)?, &indices)
}

/// Never a view of a larger array, which would keep all of that in memory.
pub(super) fn take_rows(array: &Array, indices: &[usize]) -> Result<Array> {
    if indices.iter().copied().eq(0..array.dim(0) as usize) {
        return Ok(array.clone());
    }
    Ok(array.take_axis(u32_array(indices.iter().map(|&index| index as u32)), 0)?)
}

pub(super) fn u32_array(values: impl IntoIterator<Item = u32>) -> Array {
    let values: Vec<u32> = values.into_iter().collect();
    Array::from_slice(&values, &[ffi::dim(values.len())])
}
