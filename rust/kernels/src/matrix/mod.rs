//! Weight matrices, rearranged at load so that one vector holds a word of 16 different rows.
//!
//! Products then need no sums across lanes, and the same layout serves one input row or many.
//! A matrix is a run of *panels* of 32 rows, each two *tiles* of 16, whose lines alternate. A
//! panel is read from start to end:
//!
//! - Dense floats: column after column, but bfloat16 in pairs of columns, as its dot product needs.
//! - Dense floats as integers: for each 64 columns, the 32 rows' scales and then pairs (see [`int16`]).
//! - Quantised: for each group of columns, the codes of each 32 columns (see [`codes`]), then the
//!   32 rows' scales, then their biases.
//! - GGUF's K-quants: see [`nested`].

pub(crate) mod codes;
pub(crate) mod int16;
pub(crate) mod nested;
mod pack;
mod transient;

use half::{bf16, f16};

pub use self::nested::Nested;
pub(crate) use self::transient::Transient;
use crate::memory::Lines;
use crate::simd::{LANES, Line};

pub(crate) const TILES: usize = 2;
pub(crate) const PANEL_ROWS: usize = TILES * LANES;
/// Columns whose codes are stored together.
pub(crate) const BLOCK: usize = 32;
/// Columns that a kernel for dense weights takes at a time.
pub(crate) const SPAN: usize = 64;
pub(crate) const PAIRS: usize = SPAN / 2;

/// One column of a panel, as floats.
type Column = [[f32; LANES]; TILES];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Float {
    F32,
    F16,
    Bf16,
}

impl Float {
    pub(crate) fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    /// The value at `index` in little-endian `bytes`.
    pub(crate) fn read(self, bytes: &[u8], index: usize) -> f32 {
        match self {
            Self::F32 => f32::from_le_bytes(bytes.as_chunks().0[index]),
            Self::F16 => f16::from_le_bytes(bytes.as_chunks().0[index]).to_f32(),
            Self::Bf16 => bf16::from_le_bytes(bytes.as_chunks().0[index]).to_f32(),
        }
    }
}

/// A row-major matrix as MLX stores it. Codes are packed from the least significant bit.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    Dense {
        float: Float,
        values: &'a [u8],
    },
    /// Each weight is `code * scale + bias`.
    Affine {
        bits: usize,
        group: usize,
        codes: &'a [u8],
        float: Float,
        scales: &'a [u8],
        biases: &'a [u8],
    },
    /// E2M1 codes, with an E8M0 scale for each 32.
    Mxfp4 {
        codes: &'a [u8],
        scales: &'a [u8],
    },
    /// E2M1 codes, with an E4M3 scale for each 16.
    Nvfp4 {
        codes: &'a [u8],
        scales: &'a [u8],
    },
    /// E4M3 codes, with an E8M0 scale for each 32.
    Mxfp8 {
        codes: &'a [u8],
        scales: &'a [u8],
    },
    /// Eight bytes of `factors` go with each 32 codes: a scale and an offset in float16, and then,
    /// for each 16 codes, the unsigned integers that multiply those two.
    Nested {
        kind: Nested,
        codes: &'a [u8],
        factors: &'a [u8],
    },
}

#[derive(Debug, thiserror::Error)]
pub enum FormatError {
    #[error("{bits}-bit weights in groups of {group} are not supported")]
    Quantization { bits: usize, group: usize },
    #[error("{columns} columns do not divide into groups of {group}")]
    Columns { columns: usize, group: usize },
    #[error("the {part} have {found} bytes, where the shape needs {expected}")]
    Size { part: &'static str, expected: usize, found: usize },
    #[error("no memory for the weights: {0}")]
    Memory(#[from] std::io::Error),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Layout {
    Dense(Float),
    /// As `Dense` bfloat16, with the columns padded to a block, for inputs rounded to bfloat16.
    Bf16Pairs,
    Int16,
    Grouped(Groups),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Groups {
    pub(crate) code: Code,
    /// Blocks of 32 columns in a group: 1 or 2. A longer group repeats its scale, because
    /// inputs are rounded group by group and would lose precision. Nested groups have up to 8.
    pub(crate) blocks: usize,
    pub(crate) float: Float,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Code {
    /// With this many bits.
    Affine(usize),
    Mxfp4,
    /// Has a second scale, for the block's last 16 columns, where `Affine` has its bias.
    Nvfp4,
    Mxfp8,
    Nested(Nested),
}

impl Code {
    pub(crate) fn bits(self) -> usize {
        match self {
            Self::Affine(bits) => bits,
            Self::Mxfp4 | Self::Nvfp4 => 4,
            Self::Mxfp8 => 8,
            Self::Nested(kind) => kind.shape().bits,
        }
    }

    /// Whether the codes are unpacked into bytes that use all 8 bits.
    pub(crate) fn is_wide(self) -> bool {
        matches!(self, Self::Affine(8) | Self::Nested(Nested::Iq4Xs))
    }

    /// Whether each half of a block has its own scale.
    pub(crate) fn is_halved(self) -> bool {
        self == Self::Nvfp4 || matches!(self, Self::Nested(kind) if kind.shape().parts == 2)
    }
}

impl Groups {
    pub(crate) fn code_lines(self) -> usize {
        self.blocks * self.code.bits() * TILES
    }

    /// Lines of the scales, which is also those of the biases.
    pub(crate) fn scale_lines(self) -> usize {
        self.float.bytes() / 2
    }

    pub(crate) fn lines(self) -> usize {
        if let Code::Nested(kind) = self.code {
            return kind.shape().table_lines(self.blocks) + self.code_lines();
        }
        let tables = if matches!(self.code, Code::Affine(_) | Code::Nvfp4) { 2 } else { 1 };
        self.code_lines() + tables * self.scale_lines()
    }
}

impl Layout {
    fn panel_lines(self, columns: usize) -> usize {
        match self {
            Self::Dense(float) => (columns * float.bytes()).div_ceil(4) * TILES,
            Self::Bf16Pairs => columns.next_multiple_of(BLOCK) / 2 * TILES,
            Self::Int16 => columns.div_ceil(SPAN) + columns.div_ceil(2) * TILES,
            Self::Grouped(groups) => columns / (groups.blocks * BLOCK) * groups.lines(),
        }
    }
}

/// What a product needs of a matrix, wherever its lines are kept.
#[derive(Clone, Copy)]
pub(crate) struct Panels<'a> {
    pub(crate) layout: Layout,
    pub(crate) panel_lines: usize,
    lines: &'a [Line],
}

impl<'a> Panels<'a> {
    #[inline(always)]
    pub(crate) fn panel(self, index: usize) -> &'a [Line] {
        &self.lines[index * self.panel_lines..][..self.panel_lines]
    }
}

pub struct Matrix {
    rows: usize,
    columns: usize,
    pub(crate) layout: Layout,
    panel_lines: usize,
    lines: Lines,
    /// For each panel, what multiplies its rows. Most matrices have none.
    pub(crate) factors: Vec<Column>,
}

impl Matrix {
    /// Multiplies each row by its own factor, which is applied to a product's sums.
    pub fn with_factors(mut self, factors: &[f32]) -> Self {
        assert_eq!(factors.len(), self.rows);
        self.factors = vec![Column::default(); self.panels()];
        self.factors.as_flattened_mut().as_flattened_mut()[..self.rows].copy_from_slice(factors);
        self
    }

    /// The number of outputs.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The number of inputs.
    pub fn columns(&self) -> usize {
        self.columns
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&*self.lines)
    }

    pub(crate) fn panels(&self) -> usize {
        self.rows.div_ceil(PANEL_ROWS)
    }

    pub(crate) fn view(&self) -> Panels<'_> {
        Panels { layout: self.layout, panel_lines: self.panel_lines, lines: &self.lines }
    }

    /// Writes one row as floats, which is how an embedding is looked up.
    pub fn read_row(&self, row: usize, values: &mut [f32]) {
        assert!(row < self.rows && values.len() == self.columns);
        let panel = self.view().panel(row / PANEL_ROWS);
        let factors = self.factors.get(row / PANEL_ROWS);
        let row = row % PANEL_ROWS;
        match self.layout {
            Layout::Dense(float) => read_floats(float, panel, row, values),
            Layout::Bf16Pairs => read_floats(Float::Bf16, panel, row, values),
            Layout::Int16 => {
                for (span, values) in panel.chunks(int16::SPAN_LINES).zip(values.chunks_mut(SPAN)) {
                    let step = Float::Bf16.read(bytemuck::cast_slice(span), row);
                    let integers: &[i16] = bytemuck::cast_slice(&span[1..]);
                    for (column, value) in values.iter_mut().enumerate() {
                        *value = f32::from(integers[paired_index(row, column)]) * step;
                    }
                }
            }
            Layout::Grouped(groups) => {
                let group_values = values.chunks_mut(groups.blocks * BLOCK);
                for (lines, values) in panel.chunks(groups.lines()).zip(group_values) {
                    match groups.code {
                        Code::Nested(kind) => nested::read_group(kind, lines, row, values),
                        _ => read_group(groups, lines, row, values),
                    }
                }
            }
        }
        if let Some(factors) = factors {
            values.iter_mut().for_each(|value| *value *= factors.as_flattened()[row]);
        }
    }
}

fn paired_index(row: usize, column: usize) -> usize {
    (column / 2 * PANEL_ROWS + row) * 2 + column % 2
}

fn read_floats(float: Float, panel: &[Line], row: usize, values: &mut [f32]) {
    for (column, value) in values.iter_mut().enumerate() {
        let index = match float {
            Float::Bf16 => paired_index(row, column),
            Float::F16 | Float::F32 => column * PANEL_ROWS + row,
        };
        *value = float.read(bytemuck::cast_slice(panel), index);
    }
}

fn read_group(groups: Groups, lines: &[Line], row: usize, values: &mut [f32]) {
    let (blocks, tables) = lines.split_at(groups.code_lines());
    let table =
        |index: usize| groups.float.read(bytemuck::cast_slice(tables), index * PANEL_ROWS + row);
    let bits = groups.code.bits();
    for (block, values) in blocks.chunks(bits * TILES).zip(values.chunks_mut(BLOCK)) {
        for (column, value) in values.iter_mut().enumerate() {
            let code = codes::read(bits, block, row, column);
            *value = match groups.code {
                Code::Affine(_) => f32::from(code) * table(0) + table(1),
                Code::Mxfp4 => codes::e2m1(code) * table(0),
                Code::Nvfp4 => codes::e2m1(code) * table(column / 16),
                Code::Mxfp8 => codes::e4m3(code) * table(0),
                Code::Nested(_) => unreachable!("its tables come first"),
            };
        }
    }
}
