//! Quantised weights by inputs rounded to bytes. Dot products are exact within a block of 32
//! columns, and are then scaled and summed as floats. So vectors, AMX and `i8mm` give the same bits.

mod block;
#[cfg(all(target_arch = "aarch64", target_os = "linux"))]
mod i8mm;
mod nested;
mod packed;

use self::block::{BlockKernel, Class, Quads};
pub(super) use self::block::{Factors, add_block_result};
use self::packed::{Streamed, Unpack, run_for_code};
use super::input::Block;
use super::prefetch::Ahead;
use super::task::{STREAMED_ROWS, Sums, Task, add_all, for_each_span};
use crate::Cpu;
use crate::matrix::codes::QUADS;
use crate::matrix::{Code, Groups, Nested, TILES};
use crate::simd::{Kernel, LANES, Line, Simd};

/// A block's codes as bytes, `[tile][quad]`.
pub(super) type ByteBlock = [[Line; QUADS]; TILES];

/// A group of a panel, unpacked once for all the rows of a strip.
#[repr(C, align(64))]
pub(super) struct Unpacked {
    pub(super) blocks: [ByteBlock; 2],
    /// The second is for the last half of a block, where that has a scale of its own.
    pub(super) factors: [Factors; 2],
}

/// An unpacked group, and the rows that it meets.
pub(super) struct Strip<'a> {
    pub(super) weights: &'a Unpacked,
    /// For each block of the group, the rows of the strip and then at least a tile's worth more.
    pub(super) blocks: &'a [&'a [Block]],
    pub(super) sums: &'a mut [Sums],
    pub(super) ahead: Ahead,
}

pub(super) fn accumulate(cpu: &Cpu, groups: Groups, task: Task) {
    if task.rows.len() <= STREAMED_ROWS {
        return match groups.code {
            Code::Nested(kind) => nested::stream(cpu, kind, groups, task),
            code => run_for_code!(cpu, code, Streamed { groups, task }),
        };
    }
    let has_one_scale = !groups.code.is_halved();
    if let Some(tiles) = cpu.tiles.filter(|_| has_one_scale) {
        return (tiles.bytes)(cpu, groups, task);
    }
    #[cfg(all(target_arch = "aarch64", target_os = "linux"))]
    if cpu.isa == crate::Isa::NeonI8mm && has_one_scale {
        // SAFETY: `Cpu::new` checked that the machine has `i8mm`.
        let add = |strip: Strip| unsafe { i8mm::add(strip, groups.code.is_wide()) };
        return for_each_group(cpu, groups, task, add);
    }
    for_each_group(cpu, groups, task, |strip| match groups.code {
        Code::Affine(..=4) | Code::Nested(Nested::Q4K) => {
            cpu.run(Vectors(Class::<15, false>, strip))
        }
        Code::Affine(5) | Code::Mxfp4 | Code::Nested(Nested::Q5K) => {
            cpu.run(Vectors(Class::<31, false>, strip))
        }
        Code::Nvfp4 | Code::Nested(Nested::Q2K | Nested::Q3K) => {
            cpu.run(Vectors(Class::<31, true>, strip))
        }
        Code::Affine(6) => cpu.run(Vectors(Class::<63, false>, strip)),
        Code::Nested(Nested::Q6K) => cpu.run(Vectors(Class::<63, true>, strip)),
        Code::Affine(_) | Code::Mxfp8 | Code::Nested(Nested::Iq4Xs) => {
            cpu.run(Vectors(Class::<255, false>, strip))
        }
    });
}

pub(super) fn for_each_group(cpu: &Cpu, groups: Groups, task: Task, mut add: impl FnMut(Strip)) {
    let weights = &mut Unpacked {
        blocks: [[[[0; LANES]; QUADS]; TILES]; 2],
        factors: [Factors::default(); 2],
    };
    if let Code::Nested(kind) = groups.code {
        return nested::for_each_block(cpu, (kind, groups), task, weights, add);
    }
    for_each_span!(task, groups.lines(), |group, lines, sums| {
        run_for_code!(cpu, groups.code, Unpack { groups, lines, weights });
        let blocks = [0, groups.blocks - 1]
            .map(|block| task.input.span_from(group * groups.blocks + block, task.rows.start));
        add(Strip { weights, blocks: &blocks[..groups.blocks], sums, ahead: Ahead::of(lines) });
    });
}

impl Quads for &ByteBlock {
    #[inline(always)]
    fn quad<S: Simd>(self, simd: S, quad: usize, tile: usize) -> S::Words {
        simd.load_words(&self[tile][quad])
    }
}

struct Vectors<'a, const LARGEST: u32, const HALVED: bool>(Class<LARGEST, HALVED>, Strip<'a>);

impl<const LARGEST: u32, const HALVED: bool> Kernel for Vectors<'_, LARGEST, HALVED> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(class, Strip { weights, blocks, sums, ahead }) = self;
        for (index, (quads, rows)) in weights.blocks.iter().zip(blocks).enumerate() {
            let ends_group = index + 1 == blocks.len();
            let kernel = BlockKernel { class, quads, factors: &weights.factors, ends_group };
            let ahead = ahead.part(index, blocks.len());
            add_all(simd, &kernel, &rows[..sums.len()], sums, ahead);
        }
    }
}
