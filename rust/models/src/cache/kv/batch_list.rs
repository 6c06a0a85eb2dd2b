//! One list of all the sequences in a batch.

use std::ops::Range;

use mlx_rs::{Array, ops};

use super::list::{ArrayKv, zeros_like};
use super::shape::in_ring;
use super::{TOKENS, index_array};
use crate::error::Result;
use crate::mlx::ffi;

/// Buffers of `[sequences, heads, columns, width]`. A sequence's row `n` is in column
/// `n % columns`, so a window never has to be moved.
///
/// A masked value still spoils an unfused product if it is not finite. So a column is zero unless
/// it has a row of its own sequence, and rows that were taken back are cleared before a step.
#[derive(Default)]
pub(super) struct BatchKv {
    buffers: Vec<Array>,
    columns: usize,
    sequences: Vec<Held>,
}

#[derive(Clone)]
struct Held {
    rows: Range<usize>,
    /// Rows that were taken back and are still in the buffers.
    stale: Range<usize>,
}

/// What becomes one or more neighbouring sequences of a new batch.
pub(super) enum Source<'a> {
    Alone(&'a ArrayKv),
    /// With nothing stale, and no rows beyond the new columns unless the rings are alike.
    Batch(&'a BatchKv, Range<usize>),
}

impl BatchKv {
    /// Copies `sources`, which have `count` sequences in all.
    pub(super) fn assemble(sources: &[Source], count: usize, columns: usize) -> Result<Self> {
        let mut list = Self { buffers: Vec::new(), columns, sequences: Vec::new() };
        for source in sources {
            let at = list.sequences.len();
            match source {
                Source::Alone(alone) => {
                    let Range { start, end } = alone.held();
                    let rows = start.max(end.saturating_sub(columns))..end;
                    let mut next = rows.start;
                    for to in in_ring(&rows, columns) {
                        let parts = alone.rows(&(next..next + to.len()))?;
                        next += to.len();
                        list.fill(count, [at..at + 1, to], &parts)?;
                    }
                    list.sequences.push(Held { rows, stale: 0..0 });
                }
                Source::Batch(batch, sequences) => {
                    let shared = 0..columns.min(batch.columns);
                    let parts = batch.region([sequences.clone(), shared.clone()])?;
                    list.fill(count, [at..at + sequences.len(), shared], &parts)?;
                    list.sequences.extend_from_slice(&batch.sequences[sequences.clone()]);
                }
            }
        }
        // MLX gives a view for a write that covers everything, which would keep the old buffers.
        if sources.len() == 1 {
            for buffer in &mut list.buffers {
                *buffer = buffer.contiguous()?;
            }
        }
        Ok(list)
    }

    fn fill(&mut self, count: usize, region: ffi::Region, parts: &[Array]) -> Result<()> {
        self.allocate(count, parts)?;
        for (buffer, part) in self.buffers.iter_mut().zip(parts) {
            *buffer = ffi::overwrite_region(buffer, region.clone(), part)?;
        }
        Ok(())
    }

    /// A list has no buffers until it has a row to model them on.
    fn allocate(&mut self, count: usize, parts: &[Array]) -> Result<()> {
        if self.buffers.is_empty() {
            let zeros = parts.iter().map(|part| zeros_like(part, count, self.columns));
            self.buffers = zeros.collect::<Result<_>>()?;
        }
        Ok(())
    }

    pub(super) fn buffers(&self) -> &[Array] {
        &self.buffers
    }

    fn region(&self, region: ffi::Region) -> Result<Vec<Array>> {
        self.buffers.iter().map(|buffer| ffi::region(buffer, region.clone())).collect()
    }

    /// `[1, heads, rows, width]` of each buffer. `rows` is not empty.
    pub(super) fn rows(&self, sequence: usize, rows: &Range<usize>) -> Result<Vec<Array>> {
        let held = &self.sequences[sequence].rows;
        assert!(rows.start >= held.start && rows.end <= held.end, "{rows:?} is not in {held:?}");
        let of_buffer = |buffer| {
            let piece = |columns| ffi::region(buffer, [sequence..sequence + 1, columns]);
            let pieces = in_ring(rows, self.columns).map(piece).collect::<Result<Vec<_>>>()?;
            Ok(ops::concatenate(&pieces, ffi::dim(TOKENS))?)
        };
        self.buffers.iter().map(of_buffer).collect()
    }

    /// A copy of one sequence.
    pub(super) fn extract(&self, sequence: usize) -> Result<ArrayKv> {
        let rows = self.sequences[sequence].rows.clone();
        let parts = if rows.is_empty() { Vec::new() } else { self.rows(sequence, &rows)? };
        ArrayKv::copy_of(&parts, rows)
    }

    /// Notes that each sequence gains these rows, which [`Self::write`] then stores.
    pub(super) fn extend(&mut self, appended: impl Iterator<Item = Range<usize>>) {
        for (Held { rows, stale }, new) in self.sequences.iter_mut().zip(appended) {
            if !new.is_empty() {
                assert_eq!(rows.end, new.start, "rows are appended in order");
                *rows = rows.start.max(new.end.saturating_sub(self.columns))..new.end;
                stale.start = new.end;
            }
        }
    }

    /// `indices` has the sequence and the column of each row of `new`.
    pub(super) fn write(&mut self, indices: &[Array; 2], new: &[Array]) -> Result<()> {
        self.allocate(self.sequences.len(), new)?;
        for (buffer, rows) in self.buffers.iter_mut().zip(new) {
            *buffer = ffi::scatter_tokens(buffer, indices, rows)?;
        }
        Ok(())
    }

    /// Adds nothing to the graph unless rows were taken back and not written again.
    pub(super) fn clear_stale(&mut self) -> Result<()> {
        let (mut sequences, mut columns) = (Vec::new(), Vec::new());
        for (sequence, Held { rows, stale }) in self.sequences.iter_mut().enumerate() {
            // Of more than a ring's worth, the rest lay where `rows` are now.
            for row in std::mem::take(stale).take(self.columns - rows.len()) {
                sequences.push(sequence);
                columns.push(row % self.columns);
            }
        }
        if sequences.is_empty() {
            return Ok(());
        }
        let zeros = self.buffers.iter().map(|buffer| zeros_like(buffer, sequences.len(), 1));
        let zeros = zeros.collect::<Result<Vec<_>>>()?;
        self.write(&[index_array(sequences), index_array(columns)], &zeros)
    }

    /// Drops a sequence's rows from `end` on.
    pub(super) fn truncate(&mut self, sequence: usize, end: usize) {
        let Held { rows, stale } = &mut self.sequences[sequence];
        if end < rows.end {
            *stale = end..rows.end.max(stale.end);
            *rows = rows.start.min(end)..end;
        }
    }
}
