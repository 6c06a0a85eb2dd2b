//! Products with GGUF's K-quants, whose [layout](crate::matrix::nested) gives each block of a
//! group its own factors.

use super::block::{BlockKernel, Class, Factors};
use super::packed::{AFFINE, IQ4, Packed};
use super::{Strip, Unpacked};
use crate::Cpu;
use crate::matmul::prefetch::Ahead;
use crate::matmul::task::{Task, add_few, for_each_span, load_table};
use crate::matrix::nested::Shape;
use crate::matrix::{Float, Groups, Nested, TILES};
use crate::simd::{Kernel, Line, Simd};

/// Runs a kernel whose type takes the bits and the kind of a [`Packed`].
macro_rules! run_for_kind {
    ($cpu:ident, $kind:expr, $kernel:ident $fields:tt) => {
        match $kind {
            Nested::Q2K => $cpu.run($kernel::<2, AFFINE> $fields),
            Nested::Q3K => $cpu.run($kernel::<3, AFFINE> $fields),
            Nested::Q4K => $cpu.run($kernel::<4, AFFINE> $fields),
            Nested::Q5K => $cpu.run($kernel::<5, AFFINE> $fields),
            Nested::Q6K => $cpu.run($kernel::<6, AFFINE> $fields),
            Nested::Iq4Xs => $cpu.run($kernel::<4, IQ4> $fields),
        }
    };
}

/// The inverse of that.
const fn shape_of(bits: usize, kind: u8) -> Shape {
    let nested = [Nested::Q2K, Nested::Q3K, Nested::Q4K, Nested::Q5K, Nested::Q6K][bits - 2];
    if kind == IQ4 { Nested::Iq4Xs.shape() } else { nested.shape() }
}

pub(super) fn stream(cpu: &Cpu, kind: Nested, groups: Groups, task: Task) {
    run_for_kind!(cpu, kind, Streamed { groups, task });
}

/// Unpacks one block at a time into `weights`, as if it were a group.
pub(super) fn for_each_block(
    cpu: &Cpu,
    (kind, groups): (Nested, Groups),
    task: Task,
    weights: &mut Unpacked,
    mut add: impl FnMut(Strip),
) {
    let share = groups.lines() / groups.blocks;
    for_each_span!(task, groups.lines(), |group, lines, sums| {
        let (tables, codes) = lines.split_at(lines.len() - groups.code_lines());
        for (block, codes) in codes.chunks_exact(kind.shape().bits * TILES).enumerate() {
            run_for_kind!(cpu, kind, Unpack { tables, block, codes, weights });
            let blocks = &[task.input.span_from(group * groups.blocks + block, task.rows.start)];
            let end = if block + 1 == groups.blocks { lines.len() } else { (block + 1) * share };
            add(Strip { weights, blocks, sums, ahead: Ahead::of(&lines[block * share..end]) });
        }
    });
}

#[inline(always)]
fn read_factors<S: Simd, const BITS: usize, const KIND: u8>(
    simd: S,
    tables: &[Line],
    block: usize,
    factors: &mut [Factors; 2],
) {
    let shape = const { shape_of(BITS, KIND) };
    let first_bit = block * shape.block_bits();
    let words = &tables[shape.float_lines() + first_bit / 32 * TILES..];
    let shift = (first_bit % 32) as u32;
    let code_zero = shape.code_zero - if KIND == IQ4 { S::WIDE_OFFSET } else { 0.0 };
    for tile in 0..TILES {
        let mut integers = simd.shift_right(simd.load_words(&words[tile]), shift);
        if shift as usize + shape.block_bits() > 32 {
            let rest = simd.shift_left(simd.load_words(&words[TILES + tile]), 32 - shift);
            integers = simd.or(integers, rest);
        }
        let scale = load_table(simd, Float::F16, tables, tile);
        for (part, factors) in factors[..shape.parts].iter_mut().enumerate() {
            let bit = part * shape.part_bits();
            let mut multiple = field(simd, integers, bit, shape.scale_bits);
            if shape.scale_zero != 0.0 {
                multiple = simd.sub(multiple, simd.splat(shape.scale_zero));
            }
            let scale = simd.mul(scale, multiple);
            let bias = if shape.offset_bits == 0 {
                simd.mul(scale, simd.splat(-code_zero))
            } else {
                let offset = load_table(simd, Float::F16, &tables[1..], tile);
                let multiple = field(simd, integers, bit + shape.scale_bits, shape.offset_bits);
                simd.sub(simd.splat(-0.0), simd.mul(offset, multiple))
            };
            (factors.scales.0[tile], factors.biases.0[tile]) =
                (simd.lanes(scale), simd.lanes(bias));
        }
    }
}

#[inline(always)]
fn field<S: Simd>(simd: S, words: S::Words, bit: usize, bits: usize) -> S::Floats {
    simd.to_floats(simd.mask(simd.shift_right(words, bit as u32), (1 << bits) - 1))
}

/// A task of so few rows that codes are multiplied as they are unpacked.
struct Streamed<'a, const BITS: usize, const KIND: u8> {
    groups: Groups,
    task: Task<'a>,
}

impl<const BITS: usize, const KIND: u8> Kernel for Streamed<'_, BITS, KIND> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        if const { KIND == IQ4 } {
            self.of_class(simd, Class::<255, false>);
        } else if const { BITS <= 3 } {
            self.of_class(simd, Class::<31, true>);
        } else if const { BITS == 4 } {
            self.of_class(simd, Class::<15, false>);
        } else if const { BITS == 5 } {
            self.of_class(simd, Class::<31, false>);
        } else {
            self.of_class(simd, Class::<63, true>);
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
        let table_lines = groups.lines() - groups.code_lines();
        for_each_span!(task, groups.lines(), |group, lines, sums, streams| {
            let (tables, codes) = lines.split_at(table_lines);
            for line in 0..table_lines {
                streams.fetch(simd, line);
            }
            for (block, codes) in codes.chunks_exact(BITS * TILES).enumerate() {
                for line in 0..BITS * TILES {
                    streams.fetch(simd, table_lines + block * BITS * TILES + line);
                }
                read_factors::<S, BITS, KIND>(simd, tables, block, factors);
                let quads = Packed::<BITS, KIND>(codes);
                let rows = task.input.span(group * groups.blocks + block, &task.rows);
                add_few(simd, &BlockKernel { class, quads, factors, ends_group: true }, rows, sums);
            }
        });
    }
}

struct Unpack<'a, const BITS: usize, const KIND: u8> {
    tables: &'a [Line],
    block: usize,
    codes: &'a [Line],
    weights: &'a mut Unpacked,
}

impl<const BITS: usize, const KIND: u8> Kernel for Unpack<'_, BITS, KIND> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { tables, block, codes, weights } = self;
        read_factors::<S, BITS, KIND>(simd, tables, block, &mut weights.factors);
        Packed::<BITS, KIND>(&codes[..BITS * TILES]).unpack(simd, &mut weights.blocks[0]);
    }
}
