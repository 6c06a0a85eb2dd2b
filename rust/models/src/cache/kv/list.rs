//! One list of a sequence that runs alone.

use std::ops::Range;

use mlx_rs::{Array, ops};

use super::TOKENS;
use crate::error::Result;
use crate::mlx::ffi;

/// Buffers of `[1, heads, rows, width]`, such as keys and values. They have room to spare, so that
/// a token is written in place and nothing is copied.
#[derive(Clone, Default)]
pub(crate) struct ArrayKv {
    buffers: Vec<Array>,
    /// The number of the buffers' first row, which moves up under a sliding window.
    first: usize,
    length: usize,
}

impl ArrayKv {
    pub(crate) const BLOCK: usize = 256;

    /// With buffers of its own for a copy of `parts`, which are these rows.
    pub(super) fn copy_of(parts: &[Array], rows: Range<usize>) -> Result<Self> {
        let mut buffers = Vec::new();
        for part in parts {
            buffers.push(match rows.len().next_multiple_of(Self::BLOCK) - rows.len() {
                0 => part.contiguous()?,
                room => with_room(part, room)?,
            });
        }
        Ok(Self { buffers, first: rows.start, length: rows.len() })
    }

    pub(super) fn held(&self) -> Range<usize> {
        self.first..self.first + self.length
    }

    /// Appends rows to each buffer. Those before `kept` may be forgotten.
    pub(super) fn append(&mut self, new: &[Array], kept: usize) -> Result<()> {
        let count = new[0].shape()[TOKENS] as usize;
        self.reserve(new, count, kept)?;
        for (buffer, array) in self.buffers.iter_mut().zip(new) {
            *buffer = ffi::overwrite(buffer, TOKENS, self.length, array)?;
        }
        self.length += count;
        Ok(())
    }

    /// A view of each buffer.
    pub(super) fn rows(&self, rows: &Range<usize>) -> Result<Vec<Array>> {
        let (Range { start, end }, held) = (rows.clone(), self.held());
        assert!(start >= held.start && end <= held.end, "{rows:?} is not within {held:?}");
        let narrow = |buffer| ffi::narrow(buffer, TOKENS, start - self.first..end - self.first);
        self.buffers.iter().map(narrow).collect()
    }

    /// Appends `new`, which begins at row `start`, and makes room for all that is to come, up to
    /// row `total`. Growing by a block at a time would copy a long cache hundreds of times.
    /// If `start` leaves a gap, what came before is forgotten.
    pub(super) fn import(
        &mut self,
        new: &[Array],
        start: usize,
        total: usize,
        kept: usize,
    ) -> Result<()> {
        if self.held().end != start {
            *self = Self { first: start, ..Self::default() };
        }
        self.reserve(new, total - start, kept)?;
        self.append(new, kept)
    }

    pub(super) fn buffers(&self) -> &[Array] {
        &self.buffers
    }

    /// Makes room for `count` more rows like `new`.
    fn reserve(&mut self, new: &[Array], count: usize, kept: usize) -> Result<()> {
        let capacity = self.buffers.first().map(|buffer| buffer.shape()[TOKENS] as usize);
        if capacity.is_some_and(|capacity| self.length + count <= capacity) {
            return Ok(());
        }
        let kept = kept.saturating_sub(self.first).min(self.length)..self.length;
        self.first += kept.start;
        self.length = kept.len();
        let room = (self.length + count).next_multiple_of(Self::BLOCK) - self.length;
        let old = std::mem::take(&mut self.buffers);
        for (index, new) in new.iter().enumerate() {
            self.buffers.push(match old.get(index) {
                Some(old) => with_room(&ffi::narrow(old, TOKENS, kept.clone())?, room)?,
                None => zeros_like(new, 1, room)?,
            });
        }
        Ok(())
    }

    /// Drops the rows from `end` on.
    pub(super) fn truncate(&mut self, end: usize) -> Result<()> {
        self.first = self.first.min(end);
        self.length = self.length.min(end - self.first);
        // A fork's first write copies its buffers, so they should be no longer than it needs.
        let needed = (self.length + 1).next_multiple_of(Self::BLOCK);
        for buffer in &mut self.buffers {
            if buffer.shape()[TOKENS] as usize > needed + Self::BLOCK {
                *buffer = ffi::narrow(buffer, TOKENS, 0..needed)?;
            }
        }
        Ok(())
    }
}

/// With the heads, width and type of `part`.
pub(super) fn zeros_like(part: &Array, sequences: usize, rows: usize) -> Result<Array> {
    let shape = [ffi::dim(sequences), part.dim(1), ffi::dim(rows), part.dim(3)];
    Ok(ops::zeros_dtype(&shape, part.dtype())?)
}

fn with_room(part: &Array, room: usize) -> Result<Array> {
    Ok(ops::concatenate(&[part, &zeros_like(part, 1, room)?], ffi::dim(TOKENS))?)
}
