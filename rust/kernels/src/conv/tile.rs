//! One thread's piece of a convolution.

use std::ops::Range;

use super::{Conv, ConvBand, ConvNorm};
use crate::elementwise::inverse_rms;
use crate::matmul::{Encoding, Input, Sums, Task};
use crate::matrix::PANEL_ROWS;
use crate::pool::Disjoint;
use crate::simd::{Kernel, LANES, Simd};
use crate::{Activation, Cpu};

/// Some places of the kernel. No two tiles of one output share any.
pub(super) struct Tile<'a> {
    pub(super) conv: &'a Conv,
    pub(super) band: &'a ConvBand<'a>,
    pub(super) rows: Range<usize>,
    pub(super) columns: Range<usize>,
    pub(super) output: &'a Disjoint<'a, f32>,
}

#[derive(Default)]
pub(super) struct Scratch {
    floats: Vec<f32>,
    /// For each input row of a tile.
    encoded: Vec<Vec<u32>>,
    sums: Vec<Sums>,
}

impl Tile<'_> {
    pub(super) fn run(&self, cpu: &Cpu, Scratch { floats, encoded, sums }: &mut Scratch) {
        let (matrix, stride) = (self.conv.matrix(), self.conv.kind.stride());
        let (channels, encoding) = (matrix.columns(), Encoding::for_layout(matrix.layout));
        let rows = &self.band.rows[self.rows.start * stride..][..self.covered(&self.rows)];
        floats.resize(self.covered(&self.columns) * channels, 0.0);
        encoded.resize_with(encoded.len().max(rows.len()), Vec::new);
        let mut inputs = Vec::with_capacity(rows.len());
        for (row, buffer) in rows.iter().zip(encoded) {
            cpu.run(Gather { tile: self, row, floats });
            inputs.push(Input::new(cpu, floats, channels, encoding, buffer));
        }

        for (phase, taps) in self.conv.phases.iter().enumerate() {
            for panel in 0..matrix.panels() {
                for row in 0..self.rows.len() {
                    sums.clear();
                    sums.resize(self.columns.len(), Sums::default());
                    // The kernels for floats and for 16-bit integers add to the sums.
                    for tap in taps {
                        let first = self.slot(tap.offset[1]);
                        cpu.accumulate(Task {
                            matrix: tap.matrix.view(),
                            panels: (panel..panel + 1).step_by(1),
                            input: &inputs[row * stride + tap.offset[0]],
                            rows: first..first + self.columns.len(),
                            sums,
                        });
                    }
                    cpu.run(Store { tile: self, phase, panel, row: self.rows.start + row, sums });
                }
            }
        }
    }

    /// How many rows or columns of the input these places read.
    #[inline(always)]
    fn covered(&self, places: &Range<usize>) -> usize {
        (places.len() - 1) * self.conv.kind.stride() + self.conv.kind.side()
    }

    /// Where one of the columns that are read is put. With a stride, the even ones come first, so
    /// that each tap still reads neighbours.
    #[inline(always)]
    fn slot(&self, column: usize) -> usize {
        if self.conv.kind.stride() == 1 {
            return column;
        }
        column % 2 * (self.columns.len() + 1) + column / 2
    }
}

/// Normalises and pads what a tile reads of one row.
struct Gather<'a> {
    tile: &'a Tile<'a>,
    row: &'a [f32],
    floats: &'a mut [f32],
}

impl Kernel for Gather<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { tile, row, floats } = self;
        let (kind, channels) = (tile.conv.kind, tile.conv.matrix().columns());
        for column in 0..tile.covered(&tile.columns) {
            let to = &mut floats[tile.slot(column) * channels..][..channels];
            let x = (tile.columns.start * kind.stride() + column).checked_sub(kind.halo()[0]);
            match (x.and_then(|x| row.get(x * channels..(x + 1) * channels)), tile.band.norm) {
                (None, _) => to.fill(0.0),
                (Some(pixel), None) => to.copy_from_slice(pixel),
                (Some(pixel), Some(norm)) => normalise(simd, norm, pixel, to),
            }
        }
    }
}

#[inline(always)]
fn normalise<S: Simd>(simd: S, norm: ConvNorm, pixel: &[f32], to: &mut [f32]) {
    let factor = match norm.rms_epsilon {
        Some(epsilon) => inverse_rms(simd, pixel, epsilon),
        None => 1.0,
    };
    let affine = norm.scale.chunks(LANES).zip(norm.shift.chunks(LANES));
    for ((to, from), (scale, shift)) in to.chunks_mut(LANES).zip(pixel.chunks(LANES)).zip(affine) {
        let value = simd.mul(simd.load_some(from), simd.splat(factor));
        let mut value = simd.fma(value, simd.load_some(scale), simd.load_some(shift));
        if norm.silu {
            value = Activation::SwiGlu.apply(simd, value, simd.splat(1.0));
        }
        simd.store_some(to, value);
    }
}

/// Finishes one panel's results for one row of a tile.
struct Store<'a> {
    tile: &'a Tile<'a>,
    phase: usize,
    panel: usize,
    row: usize,
    sums: &'a [Sums],
}

impl Kernel for Store<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { tile: Tile { conv, band, columns, output, .. }, phase, panel, row, sums } = self;
        let (outputs, repeats) = (conv.bias.len(), conv.kind.repeats());
        let (y, first_x) =
            (row * repeats + phase / repeats, columns.start * repeats + phase % repeats);
        let row_start = y * conv.kind.scaled(band.width) * outputs;
        let residual = band.residual.map(|rows| rows[y]);
        let channels = panel * PANEL_ROWS..outputs.min((panel + 1) * PANEL_ROWS);
        for (column, Sums(tiles)) in sums.iter().enumerate() {
            let pixel = (first_x + column * repeats) * outputs;
            for (lanes, start) in tiles.iter().zip(channels.clone().step_by(LANES)) {
                let end = outputs.min(start + LANES);
                let mut value = simd.add(simd.load(lanes), simd.load_some(&conv.bias[start..end]));
                if let Some(residual) = residual {
                    value = simd.add(value, simd.load_some(&residual[pixel + start..pixel + end]));
                }
                let place = row_start + pixel + start..row_start + pixel + end;
                // SAFETY: this pixel belongs to this tile alone.
                simd.store_some(unsafe { output.slice(place) }, value);
            }
        }
    }
}
