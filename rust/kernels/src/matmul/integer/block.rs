//! One block's dot products on vectors, and how any block's result joins the sums.

use crate::matmul::input::{Block, HALF_SUM, SCALE, SUM};
use crate::matmul::task::{Microkernel, Sums};
use crate::matrix::TILES;
use crate::simd::{LANES, Simd};

/// Where a block's codes come from.
pub(super) trait Quads: Copy {
    /// Four columns of a tile, a byte each.
    fn quad<S: Simd>(self, simd: S, quad: usize, tile: usize) -> S::Words;
}

/// For each row of a panel, a weight is `code * scale + bias`.
#[derive(Clone, Copy, Default)]
pub(in crate::matmul) struct Factors {
    pub(super) scales: Sums,
    pub(super) biases: Sums,
}

/// No code exceeds `LARGEST`. If `HALVED`, each half of a block has its own [`Factors`], and
/// `LARGEST` must be at least 31, so that a carry ends each half.
#[derive(Clone, Copy)]
pub(super) struct Class<const LARGEST: u32, const HALVED: bool>;

pub(super) struct BlockKernel<'a, Q, const LARGEST: u32, const HALVED: bool> {
    #[expect(dead_code, reason = "it chooses the constants")]
    pub(super) class: Class<LARGEST, HALVED>,
    pub(super) quads: Q,
    pub(super) factors: &'a [Factors; 2],
    /// Biases are added once, with a group's last block.
    pub(super) ends_group: bool,
}

impl<Q: Quads, const LARGEST: u32, const HALVED: bool> Microkernel
    for BlockKernel<'_, Q, LARGEST, HALVED>
{
    type Row = Block;

    #[inline(always)]
    fn add<S: Simd, const ROWS: usize, const N: usize>(
        &self,
        simd: S,
        first_tile: usize,
        rows: &[Block; ROWS],
        sums: &mut [Sums; ROWS],
    ) {
        let mut tile = Tile::<S, Q, LARGEST, ROWS, N> {
            simd,
            quads: self.quads,
            first_tile,
            rows,
            dots: [[simd.no_dots(); N]; ROWS],
        };
        let [first, second] = self.factors;
        tile.add_half::<0>();
        if HALVED {
            tile.settle(first, sums, |block| Some(float(block, HALF_SUM)));
        }
        tile.add_half::<4>();
        if HALVED {
            tile.settle(second, sums, |block| Some(float(block, SUM) - float(block, HALF_SUM)));
        } else if self.ends_group {
            tile.settle(first, sums, |block| Some(float(block, SUM)));
        } else {
            tile.settle(first, sums, |_| None);
        }
    }
}

#[inline(always)]
fn float(block: &Block, index: usize) -> f32 {
    f32::from_bits(block[index])
}

/// The dot products of `ROWS` input rows with `N` tiles.
struct Tile<'a, S: Simd, Q, const LARGEST: u32, const ROWS: usize, const N: usize> {
    simd: S,
    quads: Q,
    first_tile: usize,
    rows: &'a [Block; ROWS],
    dots: [[S::Dots; N]; ROWS],
}

impl<S: Simd, Q: Quads, const LARGEST: u32, const ROWS: usize, const N: usize>
    Tile<'_, S, Q, LARGEST, ROWS, N>
{
    const QUADS_PER_CARRY: usize = match 129 / LARGEST {
        0 | 8.. => 8,
        quads => 1 << quads.ilog2(),
    };

    /// Written out, because every shift and mask must be a constant.
    #[inline(always)]
    fn add_half<const FIRST: usize>(&mut self) {
        self.add_quad(FIRST);
        self.add_quad(FIRST + 1);
        self.add_quad(FIRST + 2);
        self.add_quad(FIRST + 3);
    }

    #[inline(always)]
    fn add_quad(&mut self, quad: usize) {
        let simd = self.simd;
        let is_full = (quad + 1).is_multiple_of(Self::QUADS_PER_CARRY);
        for tile in 0..N {
            let weights = self.quads.quad(simd, quad, (self.first_tile + tile) % TILES);
            for row in 0..ROWS {
                let dots = simd.dot(self.dots[row][tile], weights, self.rows[row][quad], LARGEST);
                self.dots[row][tile] = if is_full { simd.carry(dots) } else { dots };
            }
        }
    }

    /// Scales the dot products into the sums.
    #[inline(always)]
    fn settle(
        &mut self,
        factors: &Factors,
        sums: &mut [Sums; ROWS],
        input_sum: impl Fn(&Block) -> Option<f32>,
    ) {
        let simd = self.simd;
        for tile in 0..N {
            let index = (self.first_tile + tile) % TILES;
            // Loaded once, since for all that the compiler knows the sums overlap them.
            let factors = factors.of_tile(simd, index);
            for row in 0..ROWS {
                let (total, block) = (simd.total(self.dots[row][tile]), &self.rows[row]);
                let sums = &mut sums[row].0[index];
                add_scaled(simd, factors, total, float(block, SCALE), input_sum(block), sums);
                self.dots[row][tile] = simd.no_dots();
            }
        }
    }
}

impl Factors {
    /// Its scales and its biases.
    #[inline(always)]
    fn of_tile<S: Simd>(&self, simd: S, tile: usize) -> [S::Floats; 2] {
        [simd.load(&self.scales.0[tile]), simd.load(&self.biases.0[tile])]
    }
}

#[inline(always)]
fn add_scaled<S: Simd>(
    simd: S,
    [scales, biases]: [S::Floats; 2],
    dots: S::Floats,
    input_scale: f32,
    input_sum: Option<f32>,
    sums: &mut [f32; LANES],
) {
    let step = simd.mul(scales, simd.splat(input_scale));
    let mut total = simd.fma(dots, step, simd.load(sums));
    if let Some(input_sum) = input_sum {
        total = simd.fma(biases, simd.splat(input_sum), total);
    }
    *sums = simd.lanes(total);
}

/// Scales one row's dot products with a whole block of one tile into its sums.
#[inline(always)]
pub(in crate::matmul) fn add_block_result<S: Simd>(
    simd: S,
    factors: &Factors,
    tile: usize,
    dots: S::Floats,
    (block, ends_group): (&Block, bool),
    sums: &mut Sums,
) {
    let input_sum = ends_group.then_some(float(block, SUM));
    let factors = factors.of_tile(simd, tile);
    add_scaled(simd, factors, dots, float(block, SCALE), input_sum, &mut sums.0[tile]);
}
