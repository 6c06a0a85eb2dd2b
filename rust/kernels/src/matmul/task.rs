//! One thread's piece of a product, and the loops that its kernels share.

use std::iter::StepBy;
use std::ops::Range;

use super::input::Input;
use super::prefetch::Ahead;
use super::{dense, integer, pairs};
use crate::Cpu;
use crate::matrix::{Code, Float, Layout, Panels, TILES};
use crate::simd::{LANES, Line, Simd};

/// One input row's results for a panel.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub(crate) struct Sums(pub(crate) [[f32; LANES]; TILES]);

// SAFETY: it is floats with no padding, since their size is a multiple of the alignment.
unsafe impl bytemuck::Zeroable for Sums {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for Sums {}

pub(crate) struct Task<'a> {
    pub(crate) matrix: Panels<'a>,
    pub(crate) panels: StepBy<Range<usize>>,
    pub(crate) input: &'a Input<'a>,
    /// Not empty.
    pub(crate) rows: Range<usize>,
    /// `[panel][row]`, all zero at first, but for `Dense` and `Int16` weights, which add to them.
    pub(crate) sums: &'a mut [Sums],
}

impl Cpu {
    /// Runs a task on the calling thread.
    pub(crate) fn accumulate(&self, task: Task) {
        match (task.matrix.layout, self.tiles) {
            (Layout::Dense(Float::F32), _) => dense::accumulate(self, dense::F32, task),
            (Layout::Dense(Float::F16), _) => dense::accumulate(self, dense::F16, task),
            (Layout::Dense(Float::Bf16), _) => dense::accumulate(self, dense::Bf16, task),
            (Layout::Bf16Pairs, Some(tiles)) => (tiles.bf16)(task),
            (Layout::Bf16Pairs, None) => pairs::accumulate_bf16(self, task),
            (Layout::Int16, _) => pairs::accumulate_int16(self, task),
            (Layout::Grouped(groups), _) if groups.code == Code::Mxfp8 => {
                dense::accumulate(self, dense::Mxfp8, task);
            }
            (Layout::Grouped(groups), _) => integer::accumulate(self, groups, task),
        }
    }
}

/// Runs `$body` on each span of `$span_lines` lines, the last of which may be shorter, of each of a
/// task's panels, with the [`Streams`](super::prefetch::Streams) to prefetch meanwhile if it names
/// them. It is a macro because a closure would be compiled without the instruction set.
macro_rules! for_each_span {
    (
        $task:ident, $span_lines:expr,
        |$span:ident, $lines:ident, $sums:ident $(, $streams:ident)?| $body:block
    ) => {{
        let (span_lines, panel_lines) = ($span_lines, $task.matrix.panel_lines);
        $(let $streams = $crate::matmul::prefetch::Streams::of(&$task, span_lines);)?
        for $span in 0..panel_lines.div_ceil(span_lines) {
            let within = $span * span_lines..panel_lines.min(($span + 1) * span_lines);
            for (index, panel) in $task.panels.clone().enumerate() {
                let $lines = &$task.matrix.panel(panel)[within.clone()];
                let $sums = &mut $task.sums[index * $task.rows.len()..][..$task.rows.len()];
                $(let $streams = $streams.during(within.start, index);)?
                $body
            }
        }
    }};
}
pub(super) use for_each_span;

/// A span of a panel's weights, ready to be multiplied.
pub(super) trait Microkernel {
    /// One input row's part of the span.
    type Row;

    /// Adds the products of `ROWS` rows with `N` tiles, which together fit the registers.
    fn add<S: Simd, const ROWS: usize, const N: usize>(
        &self,
        simd: S,
        first_tile: usize,
        rows: &[Self::Row; ROWS],
        sums: &mut [Sums; ROWS],
    );
}

/// A product of this many rows or fewer is bound by memory, or nearly. Its kernels read the weights
/// as they are stored, and prefetch as they go.
pub(super) const STREAMED_ROWS: usize = 8;

/// For up to [`STREAMED_ROWS`] rows.
#[inline(always)]
pub(super) fn add_few<S: Simd, K: Microkernel>(
    simd: S,
    kernel: &K,
    mut rows: &[K::Row],
    mut sums: &mut [Sums],
) {
    if rows.len() > 1 {
        let nothing = &mut { Ahead::NOTHING };
        if const { S::ROOMY } {
            add_in_steps::<S, K, 8>(simd, kernel, &mut rows, &mut sums, nothing);
        }
        add_in_steps::<S, K, 4>(simd, kernel, &mut rows, &mut sums, nothing);
        if let (Some(rows), Some(sums)) = (rows.first_chunk(), sums.first_chunk_mut()) {
            kernel.add::<S, 2, TILES>(simd, 0, rows, sums);
        }
    }
    if rows.len() % 2 == 1
        && let (Some(rows), Some(sums)) = (rows.last_chunk(), sums.last_chunk_mut())
    {
        kernel.add::<S, 1, TILES>(simd, 0, rows, sums);
    }
}

/// For any number of rows. Meanwhile it prefetches `ahead` a little at a time, since a burst of
/// prefetches would stall the arithmetic.
#[inline(always)]
pub(super) fn add_all<S: Simd, K: Microkernel>(
    simd: S,
    kernel: &K,
    mut rows: &[K::Row],
    mut sums: &mut [Sums],
    ahead: Ahead,
) {
    let mut ahead = ahead.spread_over(rows.len());
    if const { S::ROOMY } {
        add_in_steps::<S, K, 8>(simd, kernel, &mut rows, &mut sums, &mut ahead);
    } else {
        add_in_steps::<S, K, 6>(simd, kernel, &mut rows, &mut sums, &mut ahead);
    }
    ahead.fetch(simd, rows.len());
    // Tells the compiler that no step of 8 is left to make.
    assert!(rows.len() < 8);
    add_few(simd, kernel, rows, sums);
}

/// Leaves fewer than `ROWS` rows.
#[inline(always)]
fn add_in_steps<S: Simd, K: Microkernel, const ROWS: usize>(
    simd: S,
    kernel: &K,
    rows: &mut &[K::Row],
    sums: &mut &mut [Sums],
    ahead: &mut Ahead,
) {
    let (row_steps, sum_steps);
    (row_steps, *rows) = rows.as_chunks();
    (sum_steps, *sums) = std::mem::take(sums).as_chunks_mut();
    for (rows, sums) in row_steps.iter().zip(sum_steps) {
        if const { S::ROOMY } {
            ahead.fetch(simd, ROWS);
            kernel.add::<S, ROWS, TILES>(simd, 0, rows, sums);
        } else {
            for tile in 0..TILES {
                ahead.fetch(simd, ROWS / TILES);
                // Opaque, or both tiles' passes are merged and the inputs spill from the registers.
                kernel.add::<S, ROWS, 1>(simd, tile, std::hint::black_box(rows), sums);
            }
        }
    }
}

/// Loads one tile's half of a table with an entry for each row of a panel.
#[inline(always)]
pub(super) fn load_table<S: Simd>(simd: S, float: Float, table: &[Line], tile: usize) -> S::Floats {
    let halves: &[[u16; LANES]; TILES] = bytemuck::cast_ref(&table[0]);
    match float {
        Float::Bf16 => simd.load_bf16(&halves[tile]),
        Float::F16 => simd.load_f16(&halves[tile]),
        Float::F32 => simd.with_bits(simd.load_words(&table[tile])),
    }
}
