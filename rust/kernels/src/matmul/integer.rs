//! Quantised weights by inputs rounded to bytes. Dot products are exact within a block, and are
//! then scaled and summed as floats.

// Indices keep the fixed-size tiles in registers, and several arrays share each index.
#![expect(clippy::needless_range_loop)]

use super::input::{Block, HALF_SUM, SCALE, SUM};
use super::{Pass, Sums, Tiled, load_table, prefetch};
use crate::matrix::codes::{self, E2M1_BYTES, E2M1_ZERO, Place};
use crate::matrix::{Code, Float, Groups, TILES};
use crate::simd::{Kernel, Line, Simd};

const AFFINE: u8 = 0;
const MXFP4: u8 = 1;
const NVFP4: u8 = 2;

#[inline(always)]
pub(super) fn multiply<S: Simd, const ROWS: usize>(
    simd: S,
    groups: Groups,
    pass: Pass<ROWS>,
) -> Sums<ROWS> {
    match groups.code {
        Code::Affine(2) => simd.run(Integer::<2, AFFINE, ROWS> { groups, pass }),
        Code::Affine(3) => simd.run(Integer::<3, AFFINE, ROWS> { groups, pass }),
        Code::Affine(4) => simd.run(Integer::<4, AFFINE, ROWS> { groups, pass }),
        Code::Affine(5) => simd.run(Integer::<5, AFFINE, ROWS> { groups, pass }),
        Code::Affine(6) => simd.run(Integer::<6, AFFINE, ROWS> { groups, pass }),
        Code::Affine(8) => simd.run(Integer::<8, AFFINE, ROWS> { groups, pass }),
        Code::Mxfp4 => simd.run(Integer::<4, MXFP4, ROWS> { groups, pass }),
        Code::Nvfp4 => simd.run(Integer::<4, NVFP4, ROWS> { groups, pass }),
        Code::Affine(_) | Code::Mxfp8 => unreachable!("{:?} has no integer kernel", groups.code),
    }
}

#[derive(Clone, Copy)]
struct Integer<'a, const BITS: usize, const KIND: u8, const ROWS: usize> {
    groups: Groups,
    pass: Pass<'a, ROWS>,
}

impl<const BITS: usize, const KIND: u8, const ROWS: usize> Kernel
    for Integer<'_, BITS, KIND, ROWS>
{
    type Output = Sums<ROWS>;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> Sums<ROWS> {
        self.panel(simd)
    }
}

impl<const BITS: usize, const KIND: u8, const ROWS: usize> Tiled<ROWS>
    for Integer<'_, BITS, KIND, ROWS>
{
    #[inline(always)]
    fn tiles<S: Simd, const N: usize>(self, simd: S, first_tile: usize) -> [[S::Floats; N]; ROWS] {
        let Self { groups, pass } = self;
        let block_count = pass.panel.len() / groups.lines() * groups.blocks;
        let rows = pass.inputs.map(|words| &words.as_chunks().0[..block_count]);
        let mut tile = Tile::<S, BITS, KIND, ROWS, N> {
            simd,
            first_tile,
            dots: [[simd.no_dots(); N]; ROWS],
            sums: [[simd.splat(0.0); N]; ROWS],
        };
        let mut next = 0;
        for group in pass.panel.chunks_exact(groups.lines()) {
            let (codes, tables) = group.split_at(groups.code_lines());
            let (scales, second) = tables.split_at(groups.scale_lines());
            for codes in codes.chunks_exact(BITS * TILES) {
                prefetch(simd, codes, pass.lookahead);
                assert!(next < block_count);
                let inputs = blocks_at(&rows, next);
                tile.add_half::<0>(codes, &inputs);
                if KIND == NVFP4 {
                    tile.settle(Float::Bf16, scales, &inputs);
                    tile.add_biases(Float::Bf16, scales, second, &inputs, |block| {
                        float(block, HALF_SUM)
                    });
                }
                tile.add_half::<4>(codes, &inputs);
                if KIND == NVFP4 {
                    tile.settle(Float::Bf16, second, &inputs);
                } else {
                    tile.settle(groups.float, scales, &inputs);
                }
                next += 1;
            }
            prefetch(simd, &tables[..1], pass.lookahead);
            prefetch(simd, &tables[tables.len() - 1..], pass.lookahead);
            let last = blocks_at(&rows, next - 1);
            if KIND == NVFP4 {
                let sum = |block: &Block| float(block, SUM) - float(block, HALF_SUM);
                tile.add_biases(Float::Bf16, second, second, &last, sum);
            } else {
                tile.add_biases(groups.float, scales, second, &last, |block| float(block, SUM));
            }
        }
        tile.sums
    }
}

#[inline(always)]
fn blocks_at<'a, const ROWS: usize>(rows: &[&'a [Block]; ROWS], index: usize) -> [&'a Block; ROWS] {
    let mut blocks = [&rows[0][index]; ROWS];
    for row in 0..ROWS {
        blocks[row] = &rows[row][index];
    }
    blocks
}

#[inline(always)]
fn float(block: &Block, index: usize) -> f32 {
    f32::from_bits(block[index])
}

/// The running results of `ROWS` input rows by `N` tiles.
struct Tile<S: Simd, const BITS: usize, const KIND: u8, const ROWS: usize, const N: usize> {
    simd: S,
    first_tile: usize,
    /// Of the present block.
    dots: [[S::Dots; N]; ROWS],
    /// Of the blocks before it.
    sums: [[S::Floats; N]; ROWS],
}

impl<S: Simd, const BITS: usize, const KIND: u8, const ROWS: usize, const N: usize>
    Tile<S, BITS, KIND, ROWS, N>
{
    const LARGEST: u32 = if KIND == AFFINE { (1 << BITS) - 1 } else { 2 * E2M1_ZERO as u32 };
    const QUADS_PER_CARRY: usize = match 129 / Self::LARGEST {
        0 | 8.. => 8,
        quads => 1 << quads.ilog2(),
    };

    /// Written out, because every shift and mask must be a constant.
    #[inline(always)]
    fn add_half<const FIRST: usize>(&mut self, codes: &[Line], inputs: &[&Block; ROWS]) {
        self.add_quad(codes, inputs, FIRST);
        self.add_quad(codes, inputs, FIRST + 1);
        self.add_quad(codes, inputs, FIRST + 2);
        self.add_quad(codes, inputs, FIRST + 3);
    }

    #[inline(always)]
    fn add_quad(&mut self, codes: &[Line], inputs: &[&Block; ROWS], quad: usize) {
        let simd = self.simd;
        let (low, high) = codes::places(BITS, quad);
        let mut weights = [simd.load_words(&codes[0]); N];
        for tile in 0..N {
            weights[tile] = self.plane(codes, tile, low);
            if let Some(high) = high {
                weights[tile] = simd.or(weights[tile], self.plane(codes, tile, high));
            }
            if KIND != AFFINE {
                weights[tile] = simd.lookup(&E2M1_BYTES, weights[tile]);
            }
        }
        for row in 0..ROWS {
            for tile in 0..N {
                let dots =
                    simd.dot(self.dots[row][tile], weights[tile], inputs[row][quad], Self::LARGEST);
                let full = (quad + 1).is_multiple_of(Self::QUADS_PER_CARRY);
                self.dots[row][tile] = if full { simd.carry(dots) } else { dots };
            }
        }
    }

    #[inline(always)]
    fn plane(&self, codes: &[Line], tile: usize, place: Place) -> S::Words {
        let simd = self.simd;
        let word = simd.load_words(&codes[place.word * TILES + (self.first_tile + tile) % TILES]);
        let moved = if place.shift >= place.low_bit {
            simd.shift_right(word, place.shift - place.low_bit)
        } else {
            simd.shift_left(word, place.low_bit - place.shift)
        };
        simd.mask(moved, place.mask << place.low_bit)
    }

    #[inline(always)]
    fn scale(&self, format: Float, scales: &[Line], tile: usize) -> S::Floats {
        let scale = load_table(self.simd, format, scales, (self.first_tile + tile) % TILES);
        if KIND == AFFINE { scale } else { self.simd.mul(scale, self.simd.splat(0.5)) }
    }

    /// Scales the dot products into the sums.
    #[inline(always)]
    fn settle(&mut self, format: Float, scales: &[Line], inputs: &[&Block; ROWS]) {
        let simd = self.simd;
        for tile in 0..N {
            let scale = self.scale(format, scales, tile);
            for row in 0..ROWS {
                let step = simd.mul(scale, simd.splat(float(inputs[row], SCALE)));
                let total = simd.total(self.dots[row][tile]);
                self.sums[row][tile] = simd.fma(total, step, self.sums[row][tile]);
                self.dots[row][tile] = simd.no_dots();
            }
        }
    }

    /// Ends a group, given its last blocks.
    #[inline(always)]
    fn add_biases(
        &mut self,
        format: Float,
        scales: &[Line],
        biases: &[Line],
        inputs: &[&Block; ROWS],
        input_sum: impl Fn(&Block) -> f32,
    ) {
        let simd = self.simd;
        for tile in 0..N {
            let index = (self.first_tile + tile) % TILES;
            let scale = self.scale(format, scales, tile);
            let bias = if KIND != AFFINE {
                simd.mul(scale, simd.splat(-E2M1_ZERO))
            } else if BITS == 8 && S::WIDE_OFFSET != 0.0 {
                simd.fma(scale, simd.splat(S::WIDE_OFFSET), load_table(simd, format, biases, index))
            } else {
                load_table(simd, format, biases, index)
            };
            for row in 0..ROWS {
                let sum = simd.splat(input_sum(inputs[row]));
                self.sums[row][tile] = simd.fma(bias, sum, self.sums[row][tile]);
            }
        }
    }
}
