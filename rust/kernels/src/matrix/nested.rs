//! GGUF's K-quants, whose scales are small integers under one float for every 256 weights.
//!
//! A group of a panel has a line of those floats, another for the offsets if the type has any, then
//! each row's integers as a stream of bits, and then the codes of each block. That is as many bytes
//! as the file has. A matrix that was cut inside 256 weights has shorter groups, which repeat their
//! floats.

use super::{BLOCK, Float, PANEL_ROWS, TILES, codes};
use crate::simd::{LANES, Line};

/// What a source has for each block: the scale and the offset in float16, and then, for each half
/// of the block, a byte that multiplies the scale and a byte that multiplies the offset.
pub(super) type Record = [u8; 8];

/// What IQ4's codes stand for, plus 128.
pub(crate) const IQ4_BYTES: [u8; 16] =
    [1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nested {
    Q2K,
    Q3K,
    Q4K,
    Q5K,
    Q6K,
    Iq4Xs,
}

/// A weight is `(code - code_zero) * scale * (s - scale_zero) - offset * o`, for integers `s` and `o`.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub(crate) bits: usize,
    pub(crate) code_zero: f32,
    /// Of `s`.
    pub(crate) scale_bits: usize,
    pub(crate) scale_zero: f32,
    /// Of `o`.
    pub(crate) offset_bits: usize,
    /// 2 if each half of a block has integers of its own, and otherwise 1.
    pub(crate) parts: usize,
}

impl Nested {
    pub(crate) const fn shape(self) -> Shape {
        let (bits, code_zero, scale_bits, scale_zero, offset_bits, parts) = match self {
            Self::Q2K => (2, 0.0, 4, 0.0, 4, 2),
            Self::Q3K => (3, 4.0, 6, 32.0, 0, 2),
            Self::Q4K => (4, 0.0, 6, 0.0, 6, 1),
            Self::Q5K => (5, 0.0, 6, 0.0, 6, 1),
            Self::Q6K => (6, 32.0, 8, 128.0, 0, 2),
            Self::Iq4Xs => (4, 128.0, 6, 32.0, 0, 1),
        };
        Shape { bits, code_zero, scale_bits, scale_zero, offset_bits, parts }
    }
}

impl Shape {
    pub(crate) const fn float_lines(self) -> usize {
        if self.offset_bits == 0 { 1 } else { 2 }
    }

    pub(crate) const fn part_bits(self) -> usize {
        self.scale_bits + self.offset_bits
    }

    /// Of all the integers of a block.
    pub(crate) const fn block_bits(self) -> usize {
        self.parts * self.part_bits()
    }

    /// What precedes the codes in a group of so many blocks.
    pub(crate) const fn table_lines(self, blocks: usize) -> usize {
        self.float_lines() + (blocks * self.block_bits()).div_ceil(32) * TILES
    }

    /// Writes the tables of one row of a panel.
    pub(super) fn write_tables(self, records: &[Record], row: usize, tables: &mut [Line]) {
        let (floats, words) = tables.split_at_mut(self.float_lines());
        for (line, float) in floats.iter_mut().zip(records[0].as_chunks().0) {
            bytemuck::cast_mut::<_, [[u8; 2]; PANEL_ROWS]>(line)[row] = *float;
        }
        let parts = records.iter().flat_map(|it| &it[4..].as_chunks().0[..self.parts]);
        let mut stream = 0u128;
        for (index, &[scale, offset]) in parts.enumerate() {
            let low = |byte: u8, bits: usize| u128::from(byte) & ((1 << bits) - 1);
            let part =
                low(scale, self.scale_bits) | low(offset, self.offset_bits) << self.scale_bits;
            stream |= part << (index * self.part_bits());
        }
        for (index, lines) in words.chunks_exact_mut(TILES).enumerate() {
            lines[row / LANES][row % LANES] = (stream >> (32 * index)) as u32;
        }
    }
}

/// How many blocks a group can have: the most that share their floats all through the matrix.
pub(super) fn blocks_per_group(records: &[Record], columns: usize) -> usize {
    let fits = |&blocks: &usize| {
        let shares_floats = |group: &[Record]| group.iter().all(|it| it[..4] == group[0][..4]);
        columns.is_multiple_of(blocks * BLOCK) && records.chunks(blocks).all(shares_floats)
    };
    [8, 4, 2].into_iter().find(fits).unwrap_or(1)
}

/// One row of a group of a panel.
pub(super) fn read_group(kind: Nested, lines: &[Line], row: usize, values: &mut [f32]) {
    let shape = kind.shape();
    let (tables, blocks) = lines.split_at(shape.table_lines(values.len() / BLOCK));
    let (floats, words) = tables.split_at(shape.float_lines());
    let [scale, offset] = [0, 1].map(|index| {
        floats.get(index).map_or(0.0, |line| Float::F16.read(bytemuck::cast_slice(line), row))
    });
    let words = words.chunks_exact(TILES).map(|lines| lines[row / LANES][row % LANES]);
    let stream = words.rev().fold(0u128, |stream, word| stream << 32 | u128::from(word));
    let integer = |bit: usize, bits: usize| f32::from((stream >> bit & ((1 << bits) - 1)) as u8);
    let part_columns = BLOCK / shape.parts;
    for (part, values) in values.chunks_mut(part_columns).enumerate() {
        let bit = part * shape.part_bits();
        let scale = scale * (integer(bit, shape.scale_bits) - shape.scale_zero);
        let offset = offset * integer(bit + shape.scale_bits, shape.offset_bits);
        let block = &blocks[part / shape.parts * shape.bits * TILES..];
        for (column, value) in (part % shape.parts * part_columns..).zip(values) {
            let code = codes::read(shape.bits, block, row, column);
            let code = if kind == Nested::Iq4Xs { IQ4_BYTES[usize::from(code)] } else { code };
            *value = (f32::from(code) - shape.code_zero) * scale - offset;
        }
    }
}
