//! Asks for weights before they are needed. An address may lie past the matrix, where a prefetch
//! does no harm.

use super::task::Task;
use crate::simd::{Line, Simd};

/// In lines. It is about as many loads as a core keeps in flight.
const MIN_DISTANCE: usize = 16;

/// For a product of few rows, which is bound by memory: the next span of all of a task's panels.
/// It goes round them a line at a time, although the arithmetic takes a span of each in turn.
/// Prefetching in the order of the arithmetic gets two thirds of a Zen 4's bandwidth.
#[derive(Clone, Copy)]
pub(super) struct Streams {
    first: *const Line,
    /// From one panel to the next, in lines.
    pitch: usize,
    /// Panels go in rounds of `1 << shift`, which spares a division.
    shift: u32,
    span_lines: usize,
}

impl Streams {
    #[inline(always)]
    pub(super) fn of(task: &Task, span_lines: usize) -> Self {
        let mut panels = task.panels.clone().map(|panel| task.matrix.panel(panel).as_ptr());
        let shift = panels.len().trailing_zeros();
        let first = panels.next().expect("a task has a panel");
        let pitch =
            panels.next().map_or(0, |second| (second.addr() - first.addr()) / size_of::<Line>());
        // One span of a group of 32 columns is too little to cover the latency.
        let distance = span_lines * MIN_DISTANCE.div_ceil(span_lines);
        Self { first: first.wrapping_add(distance), pitch, shift, span_lines }
    }

    /// For the span that begins at line `start` of the task's panel number `index`.
    #[inline(always)]
    pub(super) fn during(self, start: usize, index: usize) -> SpanStreams {
        let round = index >> self.shift << self.shift;
        let first = self.first.wrapping_add(round * self.pitch + start);
        SpanStreams { streams: Self { first, ..self }, turn: (index - round) * self.span_lines }
    }
}

/// One span's turn at prefetching.
#[derive(Clone, Copy)]
pub(super) struct SpanStreams {
    streams: Streams,
    turn: usize,
}

impl SpanStreams {
    /// To be called for each line of the span, with its number.
    #[inline(always)]
    pub(super) fn fetch<S: Simd>(self, simd: S, line: usize) {
        let Streams { first, pitch, shift, .. } = self.streams;
        let turn = self.turn + line;
        simd.prefetch(first.wrapping_add((turn & ((1 << shift) - 1)) * pitch + (turn >> shift)));
    }
}

/// For a product of many rows: the next span of the panel in use.
#[derive(Clone, Copy)]
pub(super) struct Ahead {
    next: *const Line,
    left: usize,
    per_row: usize,
}

impl Ahead {
    pub(super) const NOTHING: Self = Self { next: std::ptr::null(), left: 0, per_row: 0 };

    /// As many lines as `lines` has, further on.
    #[inline(always)]
    pub(super) fn of(lines: &[Line]) -> Self {
        let next = lines.as_ptr().wrapping_add(lines.len().max(MIN_DISTANCE));
        Self { next, left: lines.len(), per_row: lines.len() }
    }

    /// One of one or two `parts`.
    #[inline(always)]
    pub(super) fn part(self, index: usize, parts: usize) -> Self {
        let left = if parts == 1 { self.left } else { self.left.div_ceil(2) };
        Self { next: self.next.wrapping_add(index * left), left, ..self }
    }

    #[inline(always)]
    pub(super) fn spread_over(self, rows: usize) -> Self {
        // A shift, in place of a division that would cost a small batch a tenth of its time.
        Self { per_row: (self.left >> rows.max(1).ilog2()) + 1, ..self }
    }

    /// The share of `rows` rows.
    #[inline(always)]
    pub(super) fn fetch<S: Simd>(&mut self, simd: S, rows: usize) {
        if self.left == 0 {
            return;
        }
        let count = self.left.min(rows * self.per_row);
        for line in 0..count {
            simd.prefetch(self.next.wrapping_add(line));
        }
        (self.next, self.left) = (self.next.wrapping_add(count), self.left - count);
    }
}
