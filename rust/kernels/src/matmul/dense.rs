//! Weights that are floats, by unrounded inputs.

// Indices keep the fixed-size tiles in registers, and several arrays share each index.
#![expect(clippy::needless_range_loop)]

use super::{Pass, Sums, Tiled, load_table, prefetch};
use crate::matrix::codes::E4M3_SCALE;
use crate::matrix::{BLOCK, Float, TILES};
use crate::simd::{Kernel, Line, Simd};

/// How a panel divides into units, and how one column comes out of a unit.
pub(super) trait Format: Copy {
    const LINES: usize;
    const COLUMNS: usize;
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

#[derive(Clone, Copy)]
pub(super) struct Dense<'a, F, const ROWS: usize>(pub(super) F, pub(super) Pass<'a, ROWS>);

impl<F: Format, const ROWS: usize> Kernel for Dense<'_, F, ROWS> {
    type Output = Sums<ROWS>;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> Sums<ROWS> {
        self.panel(simd)
    }
}

impl<F: Format, const ROWS: usize> Tiled<ROWS> for Dense<'_, F, ROWS> {
    #[inline(always)]
    fn tiles<S: Simd, const N: usize>(self, simd: S, first_tile: usize) -> [[S::Floats; N]; ROWS] {
        let Pass { panel, inputs, lookahead } = self.1;
        let columns = panel.len() / F::LINES * F::COLUMNS;
        let inputs = inputs.map(|words| &words[..columns]);
        let mut sums = [[simd.splat(0.0); N]; ROWS];
        for (index, unit) in panel.chunks_exact(F::LINES).enumerate() {
            prefetch(simd, unit, lookahead);
            for column in 0..F::COLUMNS {
                let at = index * F::COLUMNS + column;
                assert!(at < columns);
                for tile in 0..N {
                    let weights = F::column(simd, unit, column, (first_tile + tile) % TILES);
                    for row in 0..ROWS {
                        let input = simd.splat(f32::from_bits(inputs[row][at]));
                        sums[row][tile] = simd.fma(weights, input, sums[row][tile]);
                    }
                }
            }
        }
        sums
    }
}

/// bfloat16 weights by bfloat16 inputs, two columns to an instruction.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512bf16")]
pub(super) fn bf16_pairs<const ROWS: usize>(pass: Pass<ROWS>) -> Sums<ROWS> {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    let units = pass.panel.as_chunks::<TILES>().0;
    let inputs = pass.inputs.map(|words| &words[..units.len()]);
    let mut sums = [[_mm512_setzero_ps(); TILES]; ROWS];
    for index in 0..units.len() {
        for tile in 0..TILES {
            let line = &units[index][tile];
            _mm_prefetch::<_MM_HINT_T0>(
                std::ptr::from_ref(line).wrapping_add(pass.lookahead).cast(),
            );
            for row in 0..ROWS {
                // SAFETY: both are 64 bytes, of which any pattern is a valid vector.
                let [weights, input] = unsafe {
                    transmute::<[Line; 2], [__m512bh; 2]>([*line, [inputs[row][index]; _]])
                };
                sums[row][tile] = _mm512_dpbf16_ps(sums[row][tile], weights, input);
            }
        }
    }
    // SAFETY: a vector is 16 floats.
    sums.map(|tiles| unsafe { transmute::<[__m512; TILES], [[f32; 16]; TILES]>(tiles) })
}
