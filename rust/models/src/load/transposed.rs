//! Reads matrices that are stored with their inputs before their outputs.

use exo_checkpoint::TensorInfo;

use super::tensors::{Slice, Tensors};
use crate::error::Result;

/// So many stored rows are turned together, which keeps their reads and writes in the CPU's cache.
const BAND: usize = 32;

/// Fills `bytes` with `[rows, columns]` of one matrix of a stack that is stored as
/// `[matrices, inputs, outputs]`. `first_row` counts the outputs of earlier matrices too.
pub(super) fn copy_transposed(
    tensors: &Tensors,
    info: &TensorInfo,
    first_row: usize,
    [rows, columns]: [&Slice; 2],
    bytes: &mut [u8],
) -> Result<()> {
    let (inputs, outputs, size) = (info.shape[1], info.shape[2], info.dtype.size());
    let (matrix, first_output) = (first_row / outputs, first_row % outputs);
    let runs = columns.ranges.iter().cloned().flatten().flat_map(|input| {
        let start = (matrix * inputs + input) * outputs + first_output;
        rows.ranges.iter().map(move |run| (start + run.start) * size..(start + run.end) * size)
    });
    let mut stored = vec![0; bytes.len()];
    tensors.copy(info, runs, &mut stored)?;
    match size {
        1 => transpose::<1>(&stored, rows.len(), bytes),
        2 => transpose::<2>(&stored, rows.len(), bytes),
        4 => transpose::<4>(&stored, rows.len(), bytes),
        _ => unreachable!("a float has 1, 2 or 4 bytes"),
    }
    Ok(())
}

/// `from` has rows of `width` values, of `N` bytes each.
fn transpose<const N: usize>(from: &[u8], width: usize, into: &mut [u8]) {
    let (from, into) = (from.as_chunks::<N>().0, into.as_chunks_mut::<N>().0);
    let height = from.len() / width;
    for (first, band) in (0..).step_by(BAND).zip(from.chunks(BAND * width)) {
        for (column, line) in into.chunks_exact_mut(height).enumerate() {
            for (value, row) in line[first..].iter_mut().zip(band.chunks_exact(width)) {
                *value = row[column];
            }
        }
    }
}
