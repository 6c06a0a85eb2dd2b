//! FP8, MXFP4 and NVFP4.
//!
//! The codes stay as they are wherever one of MLX's formats can hold the scales, with the help of a
//! factor for each output. That leaves FP8 blocks whose scales are no powers of two. What those
//! leave over varies along a row, so no factor can take it, and they become 8-bit integers. Those
//! are five times as fine as E4M3 is for most weights.

use exo_checkpoint::{MIN_GROUP, Minifloat, REQUANTIZED_GROUP, affine_group};
use mlx_rs::Dtype;

use super::grid::{Cells, Grid, WHOLE};
use super::numbers::{self, E2M1, E4M3, is_e4m3_nan, split_exponent};
use super::{Source, Tables, Target, Window, in_bands, joined_kv, scale_type};
use crate::error::Result;
use crate::load::Tensors;
use crate::load::transposed::copy_transposed;

#[derive(Clone)]
pub(in crate::load) struct Minifloats<'a> {
    format: Minifloat,
    /// `[outputs, inputs]` of one matrix.
    shape: [usize; 2],
    codes: Source<'a>,
    is_transposed: bool,
    scales: Grid<'a>,
    global: Option<Grid<'a>>,
}

impl<'a> Minifloats<'a> {
    pub(super) fn find(
        tensors: &Tensors<'a>,
        format: Minifloat,
        leading: &[usize],
        inputs: usize,
    ) -> Result<Self> {
        let row_bytes = (inputs * format.bits).div_ceil(8);
        let codes =
            Source::find(tensors, format.codes)?.shaped(&[leading, &[row_bytes]].concat())?;
        let grid = |suffix, blocks: &[[usize; 2]]| {
            Grid::find(Source::find(tensors, suffix)?, leading, inputs, blocks)
        };
        let scales = match (format.bits, format.global) {
            (4, _) if inputs % 2 == 1 => return Err(codes.fault("cannot end inside a byte")),
            (4, Some(_)) => grid(format.scales, &[[1, 16]])?,
            (4, None) => grid(format.scales, &[[1, 32]])?,
            _ => {
                let others = [[WHOLE, WHOLE], [1, WHOLE], [1, 32]];
                let blocks = [&tensors.loader.quantization.blocks[..], &others].concat();
                joined_kv::find(tensors, inputs)?
                    .map_or_else(|| grid(format.scales, &blocks), Ok)?
            }
        };
        let global = format.global.map(|it| grid(it.suffix, &[[WHOLE, WHOLE]])).transpose()?;
        let shape = [leading[leading.len() - 1], inputs];
        Ok(Self { format, shape, codes, is_transposed: false, scales, global })
    }

    pub(super) fn transposed(&self) -> Option<Self> {
        (self.format.bits == 8).then(|| Self {
            shape: [self.shape[1], self.shape[0]],
            is_transposed: true,
            scales: self.scales.transposed(),
            ..self.clone()
        })
    }

    pub(super) fn outputs(&self) -> usize {
        self.shape[0]
    }

    pub(super) fn column_steps(&self) -> [usize; 2] {
        match (affine_group(&[self.shape[1]]), self.format.bits) {
            (None, bits) => [8 / bits; 2],
            (Some(group), 8) => [group.min(REQUANTIZED_GROUP), MIN_GROUP],
            (Some(_), _) => [MIN_GROUP; 2],
        }
    }

    fn has_row_scales(&self) -> bool {
        self.scales.width() >= self.shape[1]
    }

    pub(super) fn target(&self, window: &Window) -> Result<Target> {
        let (tensors, bits) = (&self.codes.tensors, self.format.bits);
        let float = scale_type(tensors, Dtype::Bfloat16);
        if !self.shape[1].is_multiple_of(MIN_GROUP) {
            return Ok(Target::Dense(tensors.dtype()));
        }
        if self.global.is_some() {
            return Ok(Target::Nvfp4);
        }
        let is_aligned = self.has_row_scales() || self.scales.width().is_multiple_of(MIN_GROUP);
        let is_power = |scale| split_exponent(scale).1 == 1.0;
        let has_powers =
            self.scales.has_exponents() || self.scales.read(window)?.all().all(is_power);
        Ok(if is_aligned && has_powers {
            Target::Mx { bits, has_factors: false }
        } else if self.has_row_scales() {
            Target::Mx { bits, has_factors: true }
        } else {
            Target::Affine { bits, group: window.group_within(REQUANTIZED_GROUP), float }
        })
    }

    /// Whether it can take a more general format than its own, for the sake of another expert.
    pub(super) fn fits(&self, target: Target) -> bool {
        match target {
            Target::Affine { bits: 8, .. } => self.format.bits == 8,
            Target::Mx { bits: 8, has_factors: true } => {
                self.format.bits == 8 && self.has_row_scales()
            }
            _ => false,
        }
    }

    pub(super) fn convert(
        &self,
        window: &Window,
        target: Target,
        bytes: &mut [u8],
        tables: &mut Tables,
    ) -> Result<()> {
        let (cells, rows) = (self.scales.read(window)?, window.row_list());
        if let Target::Dense(dtype) = target {
            return self.decode(window, &cells, dtype, bytes);
        }
        self.read_codes(window, bytes)?;
        let (.., group) = target.layout();
        let starts = window.column_list(group);
        match target {
            Target::Affine { float, .. } => {
                let width = self.scales.width();
                let requantizer = Requantizer { cells: &cells, width, starts: &starts, float };
                for band in in_bands(&rows, bytes, |rows, codes| requantizer.run(rows, codes)) {
                    tables.scales.extend(band.scales);
                    tables.biases.extend(band.biases);
                }
            }
            Target::Mx { has_factors, .. } => {
                for &row in &rows {
                    let split = |&column: &usize| split_exponent(cells.at(row, column));
                    tables.scales.extend(starts.iter().map(|column| split(column).0));
                    tables.factors.extend(has_factors.then(|| split(&starts[0]).1));
                }
            }
            _ => {
                for &row in &rows {
                    tables.scales.extend(starts.iter().map(|&column| cells.code_at(row, column)));
                }
                tables.factors.resize(tables.factors.len() + rows.len(), self.factor(window)?);
            }
        }
        Ok(())
    }

    /// What NVFP4 multiplies a whole matrix by.
    fn factor(&self, window: &Window) -> Result<f32> {
        let (Some(grid), Some(global)) = (&self.global, self.format.global) else { return Ok(1.0) };
        let stored = grid.read(window)?.at(0, 0);
        let factor = if global.is_divisor { stored.recip() } else { stored };
        if !factor.is_finite() {
            return Err(grid.source.fault("is damaged: it is zero, and must divide the weights"));
        }
        Ok(factor)
    }

    fn read_codes(&self, window: &Window, codes: &mut [u8]) -> Result<()> {
        let (Source { tensors, info }, [outputs, inputs]) = (&self.codes, self.shape);
        let (Window { entry, rows, columns }, per_byte) = (window, 8 / self.format.bits);
        if self.is_transposed {
            copy_transposed(tensors, info, entry * outputs, [rows, columns], codes)?;
        } else {
            let runs = window.row_list().into_iter().flat_map(|row| {
                let byte = move |column| ((entry * outputs + row) * inputs + column) / per_byte;
                columns.ranges.iter().map(move |range| byte(range.start)..byte(range.end))
            });
            tensors.copy(info, runs, codes)?;
        }
        // Neither MLX nor our kernels would read it as one. Without an early exit, this vectorises.
        if per_byte == 1 && codes.iter().fold(false, |any, &code| any | is_e4m3_nan(code)) {
            return Err(self.codes.fault("is damaged: it has a weight that is not a number"));
        }
        Ok(())
    }

    fn decode(&self, window: &Window, cells: &Cells, dtype: Dtype, bytes: &mut [u8]) -> Result<()> {
        let (rows, columns) = (window.row_list(), window.column_list(1));
        let mut codes = vec![0; rows.len() * columns.len() * self.format.bits / 8];
        self.read_codes(window, &mut codes)?;
        let (factor, mut floats) = (self.factor(window)?, Vec::with_capacity(bytes.len()));
        let places = rows.iter().flat_map(|&row| columns.iter().map(move |&column| (row, column)));
        for (at, (row, column)) in places.enumerate() {
            let value = match self.format.bits {
                4 => E2M1[usize::from(codes[at / 2] >> (at % 2 * 4) & 0xf)],
                _ => E4M3[usize::from(codes[at])],
            };
            numbers::push(dtype, value * cells.at(row, column) * factor, &mut floats);
        }
        bytes.copy_from_slice(&floats);
        Ok(())
    }
}

/// Turns E4M3 codes into affine ones, in place.
struct Requantizer<'a> {
    cells: &'a Cells,
    /// Of a block.
    width: usize,
    /// The first column of each of a row's groups.
    starts: &'a [usize],
    float: Dtype,
}

impl Requantizer<'_> {
    /// Keeps rounding a scale from cutting off the largest weight.
    const HEADROOM: f32 = 1.0 + 1.0 / 256.0;

    fn run(&self, rows: &[usize], codes: &mut [u8]) -> Tables {
        let (group, e4m3) = (codes.len() / rows.len() / self.starts.len(), &*E4M3);
        let run = if self.width.is_multiple_of(group) { group } else { 1 };
        let (mut tables, values) = (Tables::default(), &mut [0.0; REQUANTIZED_GROUP][..group]);
        let places = rows.iter().flat_map(|&row| self.starts.iter().map(move |&it| (row, it)));
        for ((row, start), codes) in places.zip(codes.chunks_exact_mut(group)) {
            for (at, (values, codes)) in values.chunks_mut(run).zip(codes.chunks(run)).enumerate() {
                let scale = self.cells.at(row, start + at * run);
                for (value, &code) in values.iter_mut().zip(codes) {
                    *value = e4m3[usize::from(code)] * scale;
                }
            }
            let low = values.iter().copied().fold(f32::INFINITY, f32::min);
            let high = values.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            // The codes are chosen for the scale and bias as they will be stored.
            let bias = numbers::round(self.float, low);
            let scale = numbers::round(self.float, (high - bias).max(0.0) / 255.0 * Self::HEADROOM);
            let steps = if scale > 0.0 { scale.recip() } else { 0.0 };
            for (code, value) in codes.iter_mut().zip(&*values) {
                *code = ((value - bias) * steps + 0.5) as u8;
            }
            numbers::push(self.float, scale, &mut tables.scales);
            numbers::push(self.float, bias, &mut tables.biases);
        }
        tables
    }
}
