//! Quantised weights by bytes. Every block of 32 columns has its own scale, so tiles give one
//! block's dot products at a time, and vectors scale them into the sums.

use super::{TILE_ROWS, TileShape, Tiles};
use crate::Cpu;
use crate::matmul::input::Block;
use crate::matmul::integer::{Factors, Strip, add_block_result, for_each_group};
use crate::matmul::task::{Sums, Task};
use crate::matrix::codes::QUADS;
use crate::matrix::{BLOCK, Groups, TILES};
use crate::simd::{Aligned, Kernel, LANES, Line, Simd};

const LINE: usize = size_of::<Line>();

/// One block's dot products, `[row][tile]`.
type Dots = [[Line; TILES]; TILE_ROWS];

/// Tiles 0 to 3 hold dot products, 4 and 5 inputs, and 6 and 7 a block's weights.
pub(super) fn accumulate<T: Tiles>(cpu: &Cpu, groups: Groups, task: Task) {
    let rows = task.rows.len().min(TILE_ROWS);
    let mut shapes = [TileShape { rows, row_bytes: LINE }; 8];
    shapes[4..6].fill(TileShape { rows, row_bytes: BLOCK });
    shapes[6..].fill(TileShape { rows: QUADS, row_bytes: LINE });
    // SAFETY: the caller of `use_tiles` vouched for the instructions, and tasks do not nest.
    let tiles = &mut unsafe { T::configure(shapes) };
    let Aligned(dots) = &mut Aligned([[[[0; LANES]; TILES]; TILE_ROWS]; 2]);
    let is_wide = groups.code.is_wide();
    for_each_group(cpu, groups, task, |strip| cpu.run(Group { tiles, dots, strip, is_wide }));
}

struct Group<'a, T> {
    tiles: &'a mut T,
    dots: &'a mut [Dots; 2],
    strip: Strip<'a>,
    /// Whether codes have 8 bits.
    is_wide: bool,
}

/// Rows whose dot products have been stored, but not yet scaled.
#[derive(Clone, Copy)]
struct Pending<'a> {
    first_row: usize,
    inputs: &'a [Block],
    ends_group: bool,
}

impl<T: Tiles> Kernel for Group<'_, T> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { tiles, dots, strip: Strip { weights, blocks, sums, ahead }, is_wide } = self;
        let (factors, offset) = (&weights.factors[0], if is_wide { S::WIDE_OFFSET } else { 0.0 });
        let mut ahead = ahead.spread_over(sums.len() * blocks.len());
        // Scaling runs a step behind the tiles, so that it does not wait for their results. Steps
        // take turns with two sets of tiles, because the CPU does not rename those registers.
        let (mut pending, mut turn) = (None, 0);
        for (index, (codes, rows)) in weights.blocks.iter().zip(blocks).enumerate() {
            tiles.load::<6>(bytemuck::cast_slice(&codes[0]), LINE);
            tiles.load::<7>(bytemuck::cast_slice(&codes[1]), LINE);
            for first_row in (0..sums.len()).step_by(TILE_ROWS) {
                let inputs = &rows[first_row..];
                match turn {
                    0 => multiply::<T, 0, 1, 4>(tiles, inputs, &mut dots[0]),
                    _ => multiply::<T, 2, 3, 5>(tiles, inputs, &mut dots[1]),
                }
                turn ^= 1;
                ahead.fetch(simd, TILE_ROWS);
                let ends_group = index + 1 == blocks.len();
                if let Some(earlier) = pending.replace(Pending { first_row, inputs, ends_group }) {
                    earlier.settle(simd, factors, offset, &dots[turn], sums);
                }
            }
        }
        if let Some(last) = pending {
            last.settle(simd, factors, offset, &dots[turn ^ 1], sums);
        }
    }
}

#[inline(always)]
fn multiply<T: Tiles, const LEFT: usize, const RIGHT: usize, const INPUTS: usize>(
    tiles: &mut T,
    inputs: &[Block],
    dots: &mut Dots,
) {
    tiles.load::<INPUTS>(bytemuck::cast_slice(inputs.as_flattened()), size_of::<Block>());
    tiles.zero::<LEFT>();
    tiles.zero::<RIGHT>();
    tiles.dot_bytes::<LEFT, INPUTS, 6>();
    tiles.dot_bytes::<RIGHT, INPUTS, 7>();
    let dots: &mut [u8] = bytemuck::cast_slice_mut(dots.as_flattened_mut());
    tiles.store::<LEFT>(dots, TILES * LINE);
    tiles.store::<RIGHT>(&mut dots[LINE..], TILES * LINE);
}

impl Pending<'_> {
    /// `offset` is what the factors expect to have been taken from each code.
    #[inline(always)]
    fn settle<S: Simd>(
        self,
        simd: S,
        factors: &Factors,
        offset: f32,
        dots: &Dots,
        sums: &mut [Sums],
    ) {
        // A copy, which the stores to `sums` cannot change, so that it stays in registers.
        let factors = &{ *factors };
        for ((dots, input), sums) in dots.iter().zip(self.inputs).zip(&mut sums[self.first_row..]) {
            for (tile, dots) in dots.iter().enumerate() {
                let mut dots = simd.to_floats(simd.load_words(dots));
                if S::WIDE_OFFSET != 0.0 && offset != 0.0 {
                    let bytes: &[i8] = bytemuck::cast_slice(&input[..QUADS]);
                    let total: f32 = bytes.iter().map(|&byte| f32::from(byte)).sum();
                    dots = simd.sub(dots, simd.splat(offset * total));
                }
                add_block_result(simd, factors, tile, dots, (input, self.ends_group), sums);
            }
        }
    }
}
