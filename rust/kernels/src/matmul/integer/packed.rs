//! Reads a group's codes and scales from the form in which a matrix stores them.

use super::block::{BlockKernel, Class, Factors, Quads};
use super::{ByteBlock, Unpacked};
use crate::matmul::task::{Task, add_few, for_each_span, load_table};
use crate::matrix::codes::{self, E2M1_BYTES, E2M1_ZERO, Place};
use crate::matrix::nested::IQ4_BYTES;
use crate::matrix::{Groups, TILES};
use crate::simd::{Kernel, Line, Simd};

pub(super) const AFFINE: u8 = 0;
pub(super) const MXFP4: u8 = 1;
pub(super) const NVFP4: u8 = 2;
pub(super) const IQ4: u8 = 3;

/// Runs a kernel whose type takes a code's bits and kind.
macro_rules! run_for_code {
    ($cpu:ident, $code:expr, $kernel:ident $fields:tt) => {{
        use $crate::matmul::integer::packed::{AFFINE, MXFP4, NVFP4};
        use $crate::matrix::Code;
        match $code {
            Code::Affine(2) => $cpu.run($kernel::<2, AFFINE> $fields),
            Code::Affine(3) => $cpu.run($kernel::<3, AFFINE> $fields),
            Code::Affine(4) => $cpu.run($kernel::<4, AFFINE> $fields),
            Code::Affine(5) => $cpu.run($kernel::<5, AFFINE> $fields),
            Code::Affine(6) => $cpu.run($kernel::<6, AFFINE> $fields),
            Code::Affine(8) => $cpu.run($kernel::<8, AFFINE> $fields),
            Code::Mxfp4 => $cpu.run($kernel::<4, MXFP4> $fields),
            Code::Nvfp4 => $cpu.run($kernel::<4, NVFP4> $fields),
            code => unreachable!("{code:?} has other kernels"),
        }
    }};
}
pub(super) use run_for_code;

/// One block's lines.
#[derive(Clone, Copy)]
pub(super) struct Packed<'a, const BITS: usize, const KIND: u8>(pub(super) &'a [Line]);

impl<const BITS: usize, const KIND: u8> Packed<'_, BITS, KIND> {
    #[inline(always)]
    fn plane<S: Simd>(self, simd: S, tile: usize, place: Place) -> S::Words {
        let word = simd.load_words(&self.0[place.word * TILES + tile]);
        let moved = if place.shift >= place.low_bit {
            simd.shift_right(word, place.shift - place.low_bit)
        } else {
            simd.shift_left(word, place.low_bit - place.shift)
        };
        simd.mask(moved, place.mask << place.low_bit)
    }

    #[inline(always)]
    pub(super) fn unpack<S: Simd>(self, simd: S, block: &mut ByteBlock) {
        for (tile, quads) in block.iter_mut().enumerate() {
            for (quad, line) in quads.iter_mut().enumerate() {
                *line = simd.words(self.quad(simd, quad, tile));
            }
        }
    }
}

impl<const BITS: usize, const KIND: u8> Quads for Packed<'_, BITS, KIND> {
    #[inline(always)]
    fn quad<S: Simd>(self, simd: S, quad: usize, tile: usize) -> S::Words {
        let (low, high) = codes::places(BITS, quad);
        let mut bytes = self.plane(simd, tile, low);
        if let Some(high) = high {
            bytes = simd.or(bytes, self.plane(simd, tile, high));
        }
        match KIND {
            AFFINE => bytes,
            IQ4 => simd.lookup(&IQ4_BYTES, bytes),
            _ => simd.lookup(&E2M1_BYTES, bytes),
        }
    }
}

#[inline(always)]
fn read_factors<S: Simd, const BITS: usize, const KIND: u8>(
    simd: S,
    groups: Groups,
    tables: &[Line],
    [first, second]: &mut [Factors; 2],
) {
    let (scales, others) = tables.split_at(groups.scale_lines());
    for tile in 0..TILES {
        let scale = load_table(simd, groups.float, scales, tile);
        if KIND == AFFINE {
            let mut bias = load_table(simd, groups.float, others, tile);
            if BITS == 8 && S::WIDE_OFFSET != 0.0 {
                bias = simd.fma(scale, simd.splat(S::WIDE_OFFSET), bias);
            }
            (first.scales.0[tile], first.biases.0[tile]) = (simd.lanes(scale), simd.lanes(bias));
            continue;
        }
        set_e2m1(simd, first, tile, scale);
        if KIND == NVFP4 {
            set_e2m1(simd, second, tile, load_table(simd, groups.float, others, tile));
        }
    }
}

#[inline(always)]
fn set_e2m1<S: Simd>(simd: S, factors: &mut Factors, tile: usize, scale: S::Floats) {
    let scale = simd.mul(scale, simd.splat(0.5));
    factors.scales.0[tile] = simd.lanes(scale);
    factors.biases.0[tile] = simd.lanes(simd.mul(scale, simd.splat(-E2M1_ZERO)));
}

/// A task of so few rows that codes are multiplied as they are unpacked.
pub(super) struct Streamed<'a, const BITS: usize, const KIND: u8> {
    pub(super) groups: Groups,
    pub(super) task: Task<'a>,
}

impl<const BITS: usize, const KIND: u8> Kernel for Streamed<'_, BITS, KIND> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        if const { KIND == NVFP4 } {
            self.of_class(simd, Class::<31, true>);
        } else if const { KIND == MXFP4 || BITS == 5 } {
            self.of_class(simd, Class::<31, false>);
        } else if const { BITS <= 4 } {
            self.of_class(simd, Class::<15, false>);
        } else if const { BITS == 6 } {
            self.of_class(simd, Class::<63, false>);
        } else {
            self.of_class(simd, Class::<255, false>);
        }
    }
}

impl<const BITS: usize, const KIND: u8> Streamed<'_, BITS, KIND> {
    #[inline(always)]
    fn of_class<S: Simd, const LARGEST: u32, const HALVED: bool>(
        self,
        simd: S,
        class: Class<LARGEST, HALVED>,
    ) {
        let Self { groups, task } = self;
        let factors = &mut [Factors::default(); 2];
        for_each_span!(task, groups.lines(), |group, lines, sums, streams| {
            let (codes, tables) = lines.split_at(groups.blocks * BITS * TILES);
            read_factors::<S, BITS, KIND>(simd, groups, tables, factors);
            for (block, codes) in codes.chunks_exact(BITS * TILES).enumerate() {
                for line in 0..BITS * TILES {
                    streams.fetch(simd, block * BITS * TILES + line);
                }
                let (quads, ends_group) = (Packed::<BITS, KIND>(codes), block + 1 == groups.blocks);
                let rows = task.input.span(group * groups.blocks + block, &task.rows);
                add_few(simd, &BlockKernel { class, quads, factors, ends_group }, rows, sums);
            }
            for line in codes.len()..lines.len() {
                streams.fetch(simd, line);
            }
        });
    }
}

pub(super) struct Unpack<'a, const BITS: usize, const KIND: u8> {
    pub(super) groups: Groups,
    pub(super) lines: &'a [Line],
    pub(super) weights: &'a mut Unpacked,
}

impl<const BITS: usize, const KIND: u8> Kernel for Unpack<'_, BITS, KIND> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { groups, lines, weights } = self;
        let (codes, tables) = lines.split_at(groups.blocks * BITS * TILES);
        read_factors::<S, BITS, KIND>(simd, groups, tables, &mut weights.factors);
        for (codes, block) in codes.chunks_exact(BITS * TILES).zip(&mut weights.blocks) {
            Packed::<BITS, KIND>(codes).unpack(simd, block);
        }
    }
}
