//! Builds a [`Matrix`] from MLX's row-major form. No value changes on the way.

use half::bf16;

use super::{
    BLOCK, Code, Float, FormatError, Groups, Layout, Matrix, PANEL_ROWS, Source, TILES, codes,
};
use crate::simd::{LANES, Line};
use crate::{Arena, Cpu};

impl Cpu {
    pub fn pack(
        &self,
        arena: &mut Arena,
        rows: usize,
        columns: usize,
        source: Source,
    ) -> Result<Matrix, FormatError> {
        let layout = source.layout(rows, columns)?;
        let panel_lines = layout.panel_lines(columns);
        let mut lines = arena.allocate(rows.div_ceil(PANEL_ROWS) * panel_lines)?;
        self.pool.for_chunks(&mut lines, panel_lines.max(1), |index, panel| {
            for row in index * PANEL_ROWS..rows.min((index + 1) * PANEL_ROWS) {
                let row = Row { source, row, columns };
                match layout {
                    Layout::Dense(float) => row.pack_dense(float, panel),
                    Layout::Grouped(groups) => match groups.code.bits() {
                        2 => row.pack_groups::<2>(groups, panel),
                        3 => row.pack_groups::<3>(groups, panel),
                        4 => row.pack_groups::<4>(groups, panel),
                        5 => row.pack_groups::<5>(groups, panel),
                        6 => row.pack_groups::<6>(groups, panel),
                        _ => row.pack_groups::<8>(groups, panel),
                    },
                }
            }
        });
        Ok(Matrix { rows, columns, layout, panel_lines, lines })
    }
}

impl<'a> Source<'a> {
    /// Checks every size, so that packing cannot fail.
    fn layout(self, rows: usize, columns: usize) -> Result<Layout, FormatError> {
        let expect = |part, bytes: &[u8], expected| match bytes.len() {
            found if found == expected => Ok(()),
            found => Err(FormatError::Size { part, expected, found }),
        };
        let (code, group, float, scales, scale_bytes) = match self {
            Self::Dense { float, values } => {
                expect("values", values, rows * columns * float.bytes())?;
                return Ok(Layout::Dense(float));
            }
            Self::Affine { bits, group, float, scales, biases, .. } => {
                if !matches!(bits, 2..=6 | 8) || group == 0 || group % BLOCK != 0 {
                    return Err(FormatError::Quantization { bits, group });
                }
                expect("biases", biases, scales.len())?;
                (Code::Affine(bits), group, float, scales, float.bytes())
            }
            Self::Mxfp4 { scales, .. } => (Code::Mxfp4, 32, Float::Bf16, scales, 1),
            Self::Nvfp4 { scales, .. } => (Code::Nvfp4, 16, Float::Bf16, scales, 1),
            Self::Mxfp8 { scales, .. } => (Code::Mxfp8, 32, Float::Bf16, scales, 1),
        };
        if !columns.is_multiple_of(group.max(BLOCK)) {
            return Err(FormatError::Columns { columns, group: group.max(BLOCK) });
        }
        expect("codes", self.values(), rows * columns * code.bits() / 8)?;
        expect("scales", scales, rows * columns / group * scale_bytes)?;
        let blocks = if group % (2 * BLOCK) == 0 { 2 } else { 1 };
        Ok(Layout::Grouped(Groups { code, blocks, float }))
    }

    fn values(self) -> &'a [u8] {
        match self {
            Self::Dense { values, .. } => values,
            Self::Affine { codes, .. }
            | Self::Mxfp4 { codes, .. }
            | Self::Nvfp4 { codes, .. }
            | Self::Mxfp8 { codes, .. } => codes,
        }
    }
}

struct Row<'a> {
    source: Source<'a>,
    row: usize,
    columns: usize,
}

impl Row<'_> {
    fn put_word(&self, lines: &mut [Line], word: usize, value: u32) {
        lines[word * TILES + self.row % PANEL_ROWS / LANES][self.row % LANES] = value;
    }

    fn pack_dense(&self, float: Float, panel: &mut [Line]) {
        let length = self.columns * float.bytes();
        let values = &self.source.values()[self.row * length..][..length];
        if float == Float::F16 {
            let columns = bytemuck::cast_slice_mut::<_, [[u8; 2]; PANEL_ROWS]>(panel);
            for (column, value) in columns.iter_mut().zip(values.as_chunks().0) {
                column[self.row % PANEL_ROWS] = *value;
            }
            return;
        }
        let (words, rest) = values.as_chunks();
        for (word, bytes) in words.iter().enumerate() {
            self.put_word(panel, word, u32::from_le_bytes(*bytes));
        }
        if let [low, high] = *rest {
            self.put_word(panel, words.len(), u32::from_le_bytes([low, high, 0, 0]));
        }
    }

    fn pack_groups<const BITS: usize>(&self, groups: Groups, panel: &mut [Line]) {
        for (index, lines) in panel.chunks_exact_mut(groups.lines()).enumerate() {
            let first = self.row * self.columns + index * groups.blocks * BLOCK;
            let (blocks, tables) = lines.split_at_mut(groups.code_lines());
            for (block, lines) in blocks.chunks_exact_mut(BITS * TILES).enumerate() {
                let packed = &self.source.values()[(first + block * BLOCK) * BITS / 8..];
                for (word, value) in codes::arrange::<BITS>(packed).into_iter().enumerate() {
                    self.put_word(lines, word, value);
                }
            }
            self.pack_scales(first, bytemuck::cast_slice_mut(tables));
        }
    }

    /// `first` is the index in the source of the group's first weight.
    fn pack_scales(&self, first: usize, tables: &mut [u8]) {
        let mut put = |table: usize, bytes: &[u8]| {
            let entry = table * PANEL_ROWS + self.row % PANEL_ROWS;
            tables[entry * bytes.len()..][..bytes.len()].copy_from_slice(bytes);
        };
        match self.source {
            Source::Dense { .. } => {}
            Source::Affine { group, float, scales, biases, .. } => {
                let at = first / group * float.bytes();
                put(0, &scales[at..at + float.bytes()]);
                put(1, &biases[at..at + float.bytes()]);
            }
            // E8M0 is a bare exponent, with the same bias as bfloat16's.
            Source::Mxfp4 { scales, .. } | Source::Mxfp8 { scales, .. } => {
                put(0, &(u16::from(scales[first / 32]) << 7).to_le_bytes());
            }
            Source::Nvfp4 { scales, .. } => {
                for half in 0..2 {
                    put(
                        half,
                        &bf16::from_f32(codes::e4m3(scales[first / 16 + half])).to_le_bytes(),
                    );
                }
            }
        }
    }
}
