//! 16-bit weights by 16-bit inputs, two columns to an instruction: twice the rate of floats.

// Indices keep the fixed-size tiles in registers, and several arrays share each index.
#![expect(clippy::needless_range_loop)]

use super::input::{Bf16Row, Int16Row};
use super::prefetch::{Ahead, SpanStreams};
use super::task::{
    Microkernel, STREAMED_ROWS, Sums, Task, add_all, add_few, for_each_span, load_table,
};
use crate::Cpu;
use crate::matrix::{Float, PAIRS, TILES, int16};
use crate::simd::{Kernel, Line, Simd};

pub(super) fn accumulate_int16(cpu: &Cpu, task: Task) {
    cpu.run(Int16Task(task));
}

pub(super) fn accumulate_bf16(cpu: &Cpu, task: Task) {
    cpu.run_with_bf16(Bf16Task(task));
}

struct Int16Task<'a>(Task<'a>);

impl Kernel for Int16Task<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(task) = self;
        for_each_span!(task, int16::SPAN_LINES, |span, lines, sums, streams| {
            let rows = task.input.span(span, &task.rows);
            if rows.len() <= STREAMED_ROWS {
                add_few(simd, &Int16::<true>(lines, streams), rows, sums);
            } else {
                add_all(simd, &Int16::<false>(lines, streams), rows, sums, Ahead::of(lines));
            }
        });
    }
}

/// The span's scales, then its pairs.
struct Int16<'a, const PREFETCH: bool>(&'a [Line], SpanStreams);

impl<const PREFETCH: bool> Microkernel for Int16<'_, PREFETCH> {
    type Row = Int16Row;

    #[inline(always)]
    fn add<S: Simd, const ROWS: usize, const N: usize>(
        &self,
        simd: S,
        first_tile: usize,
        rows: &[Int16Row; ROWS],
        results: &mut [Sums; ROWS],
    ) {
        let (scales, pairs) = self.0.split_at(1);
        let mut dots = [[simd.load_words(&[0; _]); N]; ROWS];
        for (pair, lines) in (0..PAIRS).zip(pairs.as_chunks::<TILES>().0) {
            for tile in 0..N {
                let index = (first_tile + tile) % TILES;
                if PREFETCH {
                    self.1.fetch(simd, pair * TILES + index);
                }
                let weights = simd.load_words(&lines[index]);
                for row in 0..ROWS {
                    dots[row][tile] = simd.dot_int16(dots[row][tile], weights, rows[row][pair]);
                }
            }
        }
        if PREFETCH {
            self.1.fetch(simd, PAIRS * TILES);
        }
        for tile in 0..N {
            let index = (first_tile + tile) % TILES;
            let scale = load_table(simd, Float::Bf16, scales, index);
            for row in 0..ROWS {
                let step = simd.mul(scale, simd.splat(f32::from_bits(rows[row][PAIRS])));
                let result = &mut results[row].0[index];
                let total = simd.to_floats(dots[row][tile]);
                *result = simd.lanes(simd.fma(total, step, simd.load(result)));
            }
        }
    }
}

struct Bf16Task<'a>(Task<'a>);

impl Kernel for Bf16Task<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(task) = self;
        for_each_span!(task, PAIRS * TILES, |span, lines, sums, streams| {
            let rows = task.input.span(span, &task.rows);
            if rows.len() <= STREAMED_ROWS {
                add_few(simd, &Bf16::<true>(lines, streams), rows, sums);
            } else {
                add_all(simd, &Bf16::<false>(lines, streams), rows, sums, Ahead::of(lines));
            }
        });
    }
}

struct Bf16<'a, const PREFETCH: bool>(&'a [Line], SpanStreams);

impl<const PREFETCH: bool> Microkernel for Bf16<'_, PREFETCH> {
    type Row = Bf16Row;

    #[inline(always)]
    fn add<S: Simd, const ROWS: usize, const N: usize>(
        &self,
        simd: S,
        first_tile: usize,
        rows: &[Bf16Row; ROWS],
        results: &mut [Sums; ROWS],
    ) {
        let mut sums = [[simd.splat(0.0); N]; ROWS];
        for (pair, lines) in (0..PAIRS).zip(self.0.as_chunks::<TILES>().0) {
            for tile in 0..N {
                let index = (first_tile + tile) % TILES;
                if PREFETCH {
                    self.1.fetch(simd, pair * TILES + index);
                }
                let weights = simd.load_words(&lines[index]);
                for row in 0..ROWS {
                    // SAFETY: only `run_with_bf16` runs this kernel.
                    sums[row][tile] =
                        unsafe { simd.dot_bf16(sums[row][tile], weights, rows[row][pair]) };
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
