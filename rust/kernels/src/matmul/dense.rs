//! Weights that are floats, by unrounded inputs.

// Indices keep the fixed-size tiles in registers, and several arrays share each index.
#![expect(clippy::needless_range_loop)]

use super::input::FloatRow;
use super::prefetch::{Ahead, SpanStreams};
use super::task::{
    Microkernel, STREAMED_ROWS, Sums, Task, add_all, add_few, for_each_span, load_table,
};
use crate::Cpu;
use crate::matrix::codes::E4M3_SCALE;
use crate::matrix::{BLOCK, Float, SPAN, TILES};
use crate::simd::{Aligned, Kernel, LANES, Line, Simd};

/// How a panel divides into units, and how one column comes out of a unit.
pub(super) trait Format: Copy {
    const LINES: usize;
    const COLUMNS: usize;
    const SPAN_LINES: usize = SPAN / Self::COLUMNS * Self::LINES;
    const IS_F32: bool = false;
    fn column<S: Simd>(simd: S, unit: &[Line], column: usize, tile: usize) -> S::Floats;
}

#[derive(Clone, Copy)]
pub(super) struct F32;
#[derive(Clone, Copy)]
pub(super) struct F16;
#[derive(Clone, Copy)]
pub(super) struct Bf16;
#[derive(Clone, Copy)]
pub(super) struct Mxfp8;

impl Format for F32 {
    const LINES: usize = TILES;
    const COLUMNS: usize = 1;
    const IS_F32: bool = true;

    #[inline(always)]
    fn column<S: Simd>(simd: S, unit: &[Line], _: usize, tile: usize) -> S::Floats {
        load_table(simd, Float::F32, unit, tile)
    }
}

impl Format for F16 {
    const LINES: usize = 2;
    const COLUMNS: usize = 2;

    #[inline(always)]
    fn column<S: Simd>(simd: S, unit: &[Line], column: usize, tile: usize) -> S::Floats {
        load_table(simd, Float::F16, &unit[column..], tile)
    }
}

impl Format for Bf16 {
    const LINES: usize = TILES;
    const COLUMNS: usize = 2;

    #[inline(always)]
    fn column<S: Simd>(simd: S, unit: &[Line], column: usize, tile: usize) -> S::Floats {
        let pairs = simd.load_words(&unit[tile]);
        simd.with_bits(if column == 0 {
            simd.shift_left(pairs, 16)
        } else {
            simd.mask(pairs, 0xffff_0000)
        })
    }
}

impl Format for Mxfp8 {
    const LINES: usize = 8 * TILES + 1;
    const COLUMNS: usize = BLOCK;

    #[inline(always)]
    fn column<S: Simd>(simd: S, unit: &[Line], column: usize, tile: usize) -> S::Floats {
        let quad = simd.load_words(&unit[column / 4 * TILES + tile]);
        let code = simd.shift_left(quad, 24 - 8 * (column % 4) as u32);
        // Read every code as a normal number. For a subnormal one, doubling and removing the
        // implied one gives the true value; for all others that gives a larger one.
        let fields = simd.mask(simd.shift_right(code, 4), 0x07f0_0000);
        let normal = simd.with_bits(simd.or(fields, simd.load_words(&[112 << 23; _])));
        let subnormal = simd.fma(normal, simd.splat(2.0), simd.splat(-1.0 / 16384.0));
        let magnitude = simd.to_bits(simd.min(normal, subnormal));
        let value = simd.with_bits(simd.or(magnitude, simd.mask(code, 1 << 31)));
        let scale = load_table(simd, Float::Bf16, &unit[8 * TILES..], tile);
        simd.mul(value, simd.mul(scale, simd.splat(E4M3_SCALE)))
    }
}

pub(super) fn accumulate<F: Format>(cpu: &Cpu, format: F, task: Task) {
    if task.rows.len() <= STREAMED_ROWS {
        return cpu.run(Streamed(format, task));
    }
    // Converted once for the strip, rather than once for every few rows.
    let Aligned(floats) = &mut Aligned([[0; LANES]; F32::SPAN_LINES]);
    for_each_span!(task, F::SPAN_LINES, |span, lines, sums| {
        let ahead = Ahead::of(lines);
        let count = lines.len() / F::LINES * F::COLUMNS * TILES;
        if !F::IS_F32 {
            cpu.run(Widen { format, lines, floats: &mut floats[..count] });
        }
        let lines = if F::IS_F32 { lines } else { &floats[..count] };
        cpu.run(Strip { lines, rows: task.input.span(span, &task.rows), sums, ahead });
    });
}

struct Streamed<'a, F>(F, Task<'a>);

impl<F: Format> Kernel for Streamed<'_, F> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(format, task) = self;
        for_each_span!(task, F::SPAN_LINES, |span, lines, sums, streams| {
            let weights = Weights { _format: format, lines, streams: Some(streams) };
            add_few(simd, &weights, task.input.span(span, &task.rows), sums);
        });
    }
}

struct Widen<'a, F> {
    #[expect(dead_code, reason = "it chooses `F`")]
    format: F,
    lines: &'a [Line],
    floats: &'a mut [Line],
}

impl<F: Format> Kernel for Widen<'_, F> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let units = self.floats.chunks_exact_mut(F::COLUMNS * TILES);
        for (unit, floats) in self.lines.chunks_exact(F::LINES).zip(units) {
            for column in 0..F::COLUMNS {
                for tile in 0..TILES {
                    let values = F::column(simd, unit, column, tile);
                    floats[column * TILES + tile] = simd.words(simd.to_bits(values));
                }
            }
        }
    }
}

/// A span of `F32` weights by all rows.
struct Strip<'a> {
    lines: &'a [Line],
    rows: &'a [FloatRow],
    sums: &'a mut [Sums],
    ahead: Ahead,
}

impl Kernel for Strip<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let weights = Weights { _format: F32, lines: self.lines, streams: None };
        add_all(simd, &weights, self.rows, self.sums, self.ahead);
    }
}

struct Weights<'a, F> {
    _format: F,
    lines: &'a [Line],
    streams: Option<SpanStreams>,
}

impl<F: Format> Microkernel for Weights<'_, F> {
    type Row = FloatRow;

    #[inline(always)]
    fn add<S: Simd, const ROWS: usize, const N: usize>(
        &self,
        simd: S,
        first_tile: usize,
        rows: &[FloatRow; ROWS],
        results: &mut [Sums; ROWS],
    ) {
        let mut sums = [[simd.splat(0.0); N]; ROWS];
        for (index, unit) in (0..SPAN / F::COLUMNS).zip(self.lines.chunks_exact(F::LINES)) {
            if let Some(streams) = self.streams {
                // Each pass over the unit takes its share.
                for line in (first_tile..F::LINES).step_by(TILES / N) {
                    streams.fetch(simd, index * F::LINES + line);
                }
            }
            for column in 0..F::COLUMNS {
                for tile in 0..N {
                    let weights = F::column(simd, unit, column, (first_tile + tile) % TILES);
                    for row in 0..ROWS {
                        let input = simd.splat(rows[row][index * F::COLUMNS + column]);
                        sums[row][tile] = simd.fma(weights, input, sums[row][tile]);
                    }
                }
            }
        }
        for row in 0..ROWS {
            for tile in 0..N {
                let result = &mut results[row].0[(first_tile + tile) % TILES];
                *result = simd.lanes(simd.add(simd.load(result), sums[row][tile]));
            }
        }
    }
}
