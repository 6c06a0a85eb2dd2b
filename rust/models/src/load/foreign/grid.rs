//! Scales that each serve a block of a matrix.

use std::iter;
use std::ops::Range;
use std::rc::Rc;

use exo_checkpoint::Dtype as StoredType;

use super::numbers::scale_at;
use super::{Source, Window};
use crate::error::Result;
use crate::load::Slice;

/// As the side of a block: all of the matrix's.
pub(super) const WHOLE: usize = usize::MAX;

#[derive(Clone)]
pub(super) struct Grid<'a> {
    pub(super) source: Source<'a>,
    /// Float32 scales that stand in for the tensor's.
    listed: Option<Rc<[u8]>>,
    geometry: Geometry,
}

#[derive(Clone, Copy)]
struct Geometry {
    /// `[rows, columns]`. The last block of either axis may be partial.
    block: [usize; 2],
    /// In scales, from one matrix of a stack to the next, and from one block to the next.
    entry_stride: usize,
    strides: [usize; 2],
}

/// The scales of a window, all of them finite.
pub(super) struct Cells {
    geometry: Geometry,
    dtype: StoredType,
    bytes: Vec<u8>,
    /// Of the first, within its matrix.
    first: usize,
}

impl<'a> Grid<'a> {
    /// With the first of `blocks` that explains the tensor's shape. `leading` is the matrix's shape
    /// before its `inputs`.
    pub(super) fn find(
        source: Source<'a>,
        leading: &[usize],
        inputs: usize,
        blocks: &[[usize; 2]],
    ) -> Result<Self> {
        let (&outputs, stack) = leading.split_last().expect("a matrix has rows");
        let shape = &source.info.shape[..];
        let is_single = shape.iter().all(|&size| size == 1);
        let found = match shape.strip_prefix(stack) {
            _ if is_single => Some([1, 1]),
            Some([]) => Some([1, 1]),
            Some(&[rows]) => Some([rows, 1]),
            Some(&[rows, columns]) => Some([rows, columns]),
            _ => None,
        };
        let counts = |block: [usize; 2]| [outputs.div_ceil(block[0]), inputs.div_ceil(block[1])];
        let Some(&block) = blocks.iter().find(|block| Some(counts(**block)) == found) else {
            let expected = [stack, &counts(blocks[0])].concat();
            return Err(source.fault(format!(
                "has shape {shape:?}, where a matrix of {outputs} by {inputs} implies {expected:?}"
            )));
        };
        let [rows, columns] = counts(block);
        let entry_stride = if is_single { 0 } else { rows * columns };
        let geometry = Geometry { block, entry_stride, strides: [columns, 1] };
        Ok(Self { source, listed: None, geometry })
    }

    /// `scales` has `per_row` for each row of one matrix, each of which serves `width` columns.
    pub(super) fn listed(source: Source<'a>, scales: &[f32], per_row: usize, width: usize) -> Self {
        let geometry = Geometry { block: [1, width], entry_stride: 0, strides: [per_row, 1] };
        let listed = Some(scales.iter().flat_map(|scale| scale.to_le_bytes()).collect());
        Self { source, listed, geometry }
    }

    pub(super) fn transposed(&self) -> Self {
        let mut grid = self.clone();
        grid.geometry.block.reverse();
        grid.geometry.strides.reverse();
        grid
    }

    /// How many neighbouring columns share a scale.
    pub(super) fn width(&self) -> usize {
        self.geometry.block[1]
    }

    pub(super) fn has_exponents(&self) -> bool {
        matches!(self.source.info.dtype, StoredType::F8E8M0 | StoredType::U8)
    }

    pub(super) fn read(&self, window: &Window) -> Result<Cells> {
        let (geometry, rows, columns) = (self.geometry, span(&window.rows), span(&window.columns));
        let first = geometry.index(rows.start, columns.start);
        let end = geometry.index(rows.end - 1, columns.end - 1) + 1;
        let skipped = window.entry * geometry.entry_stride;
        let (dtype, bytes) = match &self.listed {
            Some(listed) => (StoredType::F32, listed[4 * first..4 * end].to_vec()),
            None => {
                let run = iter::once(skipped + first..skipped + end);
                (self.source.info.dtype, self.source.read(run)?)
            }
        };
        let cells = Cells { geometry, dtype, bytes, first };
        // MLX takes an E4M3 scale to have no sign.
        let is_signed = dtype == StoredType::F8E4M3 && cells.bytes.iter().any(|code| *code > 127);
        if is_signed || !cells.all().all(f32::is_finite) {
            return Err(self.source.fault("is damaged: it has a value that is no valid scale"));
        }
        Ok(cells)
    }
}

/// From the first that a slice has to the last.
pub(super) fn span(slice: &Slice) -> Range<usize> {
    let ranges = || slice.ranges.iter();
    let start = ranges().map(|range| range.start).min().unwrap_or(0);
    start..ranges().map(|range| range.end).max().unwrap_or(0)
}

impl Geometry {
    fn index(self, row: usize, column: usize) -> usize {
        row / self.block[0] * self.strides[0] + column / self.block[1] * self.strides[1]
    }
}

impl Cells {
    /// Of the weight at this row and column.
    pub(super) fn at(&self, row: usize, column: usize) -> f32 {
        scale_at(self.dtype, &self.bytes, self.geometry.index(row, column) - self.first)
    }

    /// The same as it is stored, if that is in one byte.
    pub(super) fn code_at(&self, row: usize, column: usize) -> u8 {
        self.bytes[self.geometry.index(row, column) - self.first]
    }

    pub(super) fn all(&self) -> impl Iterator<Item = f32> {
        let count = self.bytes.len() / self.dtype.size();
        (0..count).map(|index| scale_at(self.dtype, &self.bytes, index))
    }
}
