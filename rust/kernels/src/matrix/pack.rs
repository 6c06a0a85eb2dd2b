//! Builds a [`Matrix`] from MLX's row-major form. No value changes, except as [`int16`] says.

use half::{bf16, f16};

use super::{
    BLOCK, Code, Float, FormatError, Groups, Layout, Matrix, PANEL_ROWS, SPAN, Source, TILES,
    codes, int16, nested,
};
use crate::simd::{Kernel, LANES, Line, Simd};
use crate::{Arena, Cpu};

impl Cpu {
    pub fn pack(
        &self,
        arena: &mut Arena,
        rows: usize,
        columns: usize,
        source: Source,
    ) -> Result<Matrix, FormatError> {
        self.pack_as(arena, [rows, columns], source, Self::dense_layout)
    }

    /// As [`Self::pack`], but where integers multiply faster, float32 and float16 weights are
    /// rounded to 14 bits too.
    pub fn pack_rounded(
        &self,
        arena: &mut Arena,
        rows: usize,
        columns: usize,
        source: Source,
    ) -> Result<Matrix, FormatError> {
        self.pack_as(arena, [rows, columns], source, Self::rounded_layout)
    }

    fn pack_as(
        &self,
        arena: &mut Arena,
        [rows, columns]: [usize; 2],
        source: Source,
        dense_layout: fn(&Self, Float) -> Layout,
    ) -> Result<Matrix, FormatError> {
        let layout = match source.layout(rows, columns)? {
            Layout::Dense(float) => dense_layout(self, float),
            grouped => grouped,
        };
        let panel_lines = layout.panel_lines(columns);
        let mut lines = arena.allocate(rows.div_ceil(PANEL_ROWS) * panel_lines)?;
        self.pool.for_chunks(&mut lines, panel_lines.max(1), |index, panel| {
            let rows = index * PANEL_ROWS..rows.min((index + 1) * PANEL_ROWS);
            if let (Layout::Int16, Source::Dense { float, values }) = (layout, source) {
                let row_bytes = columns * float.bytes();
                let values = &values[rows.start * row_bytes..rows.end * row_bytes];
                return self.run(RoundPanel { float, values, columns, panel });
            }
            for row in rows {
                let row = Row { source, row, columns };
                match layout {
                    Layout::Dense(float) => row.pack_dense(float, panel),
                    Layout::Bf16Pairs => row.pack_dense(Float::Bf16, panel),
                    Layout::Int16 => unreachable!("only dense weights become integers"),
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
        Ok(Matrix { rows, columns, layout, panel_lines, lines, factors: Vec::new() })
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
            Self::Nested { kind, factors, .. } => {
                (Code::Nested(kind), BLOCK, Float::F16, factors, size_of::<nested::Record>())
            }
        };
        if !columns.is_multiple_of(group.max(BLOCK)) {
            return Err(FormatError::Columns { columns, group: group.max(BLOCK) });
        }
        expect("codes", self.values(), rows * columns * code.bits() / 8)?;
        expect("scales", scales, rows * columns / group * scale_bytes)?;
        let blocks = match code {
            Code::Nested(_) => nested::blocks_per_group(scales.as_chunks().0, columns),
            _ if group % (2 * BLOCK) == 0 => 2,
            _ => 1,
        };
        Ok(Layout::Grouped(Groups { code, blocks, float }))
    }

    fn values(self) -> &'a [u8] {
        match self {
            Self::Dense { values, .. } => values,
            Self::Affine { codes, .. }
            | Self::Mxfp4 { codes, .. }
            | Self::Nvfp4 { codes, .. }
            | Self::Mxfp8 { codes, .. }
            | Self::Nested { codes, .. } => codes,
        }
    }
}

/// Packs a panel as [`Layout::Int16`].
struct RoundPanel<'a> {
    float: Float,
    /// The panel's rows.
    values: &'a [u8],
    columns: usize,
    panel: &'a mut [Line],
}

impl Kernel for RoundPanel<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { float, values, columns, panel } = self;
        for (first, span) in (0..).step_by(SPAN).zip(panel.chunks_mut(int16::SPAN_LINES)) {
            let floats = &mut [[[0.0; LANES]; TILES]; SPAN];
            for (row, values) in values.chunks_exact(columns * float.bytes()).enumerate() {
                let values = &values[first * float.bytes()..];
                let slots = floats.iter_mut().map(|column| &mut column[row / LANES][row % LANES]);
                let halves = values.as_chunks().0.iter().map(|&bytes| u16::from_le_bytes(bytes));
                match float {
                    Float::Bf16 => {
                        fill(slots, halves.map(|bits| f32::from_bits(u32::from(bits) << 16)))
                    }
                    Float::F16 => fill(slots, halves.map(|bits| f16::from_bits(bits).to_f32())),
                    Float::F32 => fill(
                        slots,
                        values.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)),
                    ),
                }
            }
            let count = SPAN.min(columns - first).next_multiple_of(2);
            int16::round_span(simd, &floats[..count], span);
        }
    }
}

#[inline(always)]
fn fill<'a>(slots: impl Iterator<Item = &'a mut f32>, values: impl Iterator<Item = f32>) {
    slots.zip(values).for_each(|(slot, value)| *slot = value);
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
            let blocks = if let Source::Nested { kind, factors, .. } = self.source {
                let (tables, blocks) = lines.split_at_mut(kind.shape().table_lines(groups.blocks));
                let records = &factors.as_chunks().0[first / BLOCK..][..groups.blocks];
                kind.shape().write_tables(records, self.row % PANEL_ROWS, tables);
                blocks
            } else {
                let (blocks, tables) = lines.split_at_mut(groups.code_lines());
                self.pack_scales(first, bytemuck::cast_slice_mut(tables));
                blocks
            };
            for (block, lines) in blocks.chunks_exact_mut(BITS * TILES).enumerate() {
                let packed = &self.source.values()[(first + block * BLOCK) * BITS / 8..];
                for (word, value) in codes::arrange::<BITS>(packed).into_iter().enumerate() {
                    self.put_word(lines, word, value);
                }
            }
        }
    }

    /// `first` is the index in the source of the group's first weight.
    fn pack_scales(&self, first: usize, tables: &mut [u8]) {
        let mut put = |table: usize, bytes: &[u8]| {
            let entry = table * PANEL_ROWS + self.row % PANEL_ROWS;
            tables[entry * bytes.len()..][..bytes.len()].copy_from_slice(bytes);
        };
        match self.source {
            Source::Dense { .. } | Source::Nested { .. } => {}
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
