//! Two-dimensional convolutions, over maps of `[y][x][channel]`.
//!
//! Each of a kernel's taps is a matrix, which multiplies a run of pixels of one input row. So the
//! matrix kernels do the work, and no pixel is copied for each tap that reads it.

mod moments;
mod tile;

use self::tile::{Scratch, Tile};
use crate::pool::Disjoint;
use crate::{Arena, Cpu, Float, FormatError, Matrix, Source};

/// The most columns in a tile. Their sums stay in the L1 cache.
const TILE_COLUMNS: usize = 64;
/// The most rows in a tile, and the most values in one of its columns, which keep it in the L2.
const TILE_ROWS: usize = 8;
const TILE_COLUMN_VALUES: usize = 2048;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConvKind {
    /// 1x1.
    Pointwise,
    /// 3x3, padded with a zero on every side.
    Same,
    /// 3x3 with stride 2, padded at the right and below.
    Halving,
    /// `Same`, after each pixel has been repeated as 2x2.
    Doubling,
}

impl ConvKind {
    /// Of the kernel.
    pub fn side(self) -> usize {
        if self == Self::Pointwise { 1 } else { 3 }
    }

    pub fn stride(self) -> usize {
        if self == Self::Halving { 2 } else { 1 }
    }

    /// How many rows or columns are read before and after some of the input's.
    pub fn halo(self) -> [usize; 2] {
        match self {
            Self::Pointwise => [0, 0],
            Self::Halving => [0, 1],
            Self::Same | Self::Doubling => [1, 1],
        }
    }

    /// The output's rows or columns, for so many of the input's.
    pub fn scaled(self, inputs: usize) -> usize {
        inputs / self.stride() * self.repeats()
    }

    /// The outputs along each axis for one place of the kernel.
    fn repeats(self) -> usize {
        if self == Self::Doubling { 2 } else { 1 }
    }
}

pub struct Conv {
    kind: ConvKind,
    /// The taps for each output pixel of one place of the kernel, row by row. Only `Doubling` has
    /// more than one: four of 2x2 taps, since the taps that meet the same repeated pixel are summed.
    phases: Vec<Vec<Tap>>,
    bias: Vec<f32>,
}

struct Tap {
    /// Of the input pixel that it reads, from the first that the kernel covers.
    offset: [usize; 2],
    matrix: Matrix,
}

impl Conv {
    /// `[pixels, channels]`, for an input of so many rows, its halo included.
    pub fn output_shape(&self, rows: usize, width: usize) -> [usize; 2] {
        let [above, below] = self.kind.halo();
        [self.kind.scaled(rows - above - below) * self.kind.scaled(width), self.bias.len()]
    }

    /// All have the same shape and layout.
    fn matrix(&self) -> &Matrix {
        &self.phases[0][0].matrix
    }
}

/// What is done to each pixel as it is read: `pixel * scale + shift`, by channel.
#[derive(Clone, Copy)]
pub struct ConvNorm<'a> {
    /// If set, the pixel is first divided by its root mean square.
    pub rms_epsilon: Option<f32>,
    pub scale: &'a [f32],
    pub shift: &'a [f32],
    /// Whether SiLU follows.
    pub silu: bool,
}

pub struct ConvBand<'a> {
    /// Of the input, with the halo above and below. An empty one is padding.
    pub rows: &'a [&'a [f32]],
    /// In pixels.
    pub width: usize,
    pub norm: Option<ConvNorm<'a>>,
    /// To be added to each row of the output.
    pub residual: Option<&'a [&'a [f32]]>,
}

impl Cpu {
    /// `kernel` is `[output][y][x][input]`. If it `rounds`, it is packed as by
    /// [`Self::pack_rounded`]: inputs keep 13 bits, where bfloat16's 8 would show in a picture.
    pub fn pack_conv(
        &self,
        arena: &mut Arena,
        kind: ConvKind,
        kernel: &[f32],
        bias: Vec<f32>,
        rounds: bool,
    ) -> Result<Conv, FormatError> {
        let (outputs, side, repeats) = (bias.len(), kind.side(), kind.repeats());
        let inputs = kernel.len() / (outputs * side * side);
        assert_eq!(kernel.len(), outputs * side * side * inputs);
        let pack = if rounds { Self::pack_rounded } else { Self::pack };
        let offset_of = |phase: usize, tap: usize| {
            [[phase / repeats, tap / side], [phase % repeats, tap % side]]
                .map(|[phase, tap]| (phase + tap).div_ceil(repeats))
        };
        let mut phases = Vec::new();
        for phase in 0..repeats * repeats {
            let mut taps = Vec::new();
            for offset in (0..side * side).map(|at| [at / side, at % side]) {
                let mut summed = (0..side * side).filter(|&tap| offset_of(phase, tap) == offset);
                let Some(first) = summed.next() else { continue };
                let of_tap = |tap: usize| kernel.chunks(inputs).skip(tap).step_by(side * side);
                let mut weights = of_tap(first).collect::<Vec<_>>().concat();
                for tap in summed {
                    for (sums, more) in weights.chunks_mut(inputs).zip(of_tap(tap)) {
                        sums.iter_mut().zip(more).for_each(|(sum, weight)| *sum += weight);
                    }
                }
                let values = bytemuck::cast_slice(&weights);
                let source = Source::Dense { float: Float::F32, values };
                taps.push(Tap { offset, matrix: pack(self, arena, outputs, inputs, source)? });
            }
            phases.push(taps);
        }
        Ok(Conv { kind, phases, bias })
    }

    /// `output` has the [`Conv::output_shape`]. A pixel's result does not depend on its band.
    pub fn convolve(&self, conv: &Conv, band: &ConvBand, output: &mut [f32]) {
        let (kind, channels) = (conv.kind, conv.matrix().columns());
        let own_rows = band.rows.len() - kind.halo().iter().sum::<usize>();
        assert!(own_rows.is_multiple_of(kind.stride()) && band.width.is_multiple_of(kind.stride()));
        assert!(band.rows.iter().all(|row| row.is_empty() || row.len() == band.width * channels));
        assert!(band.norm.is_none_or(|it| [it.scale.len(), it.shift.len()] == [channels; 2]));
        assert_eq!(output.len(), conv.output_shape(band.rows.len(), band.width).iter().product());

        // Tiles are counted in places of the kernel.
        let (rows, columns) = (own_rows / kind.stride(), band.width / kind.stride());
        let across = columns.div_ceil(TILE_COLUMNS);
        let tile_columns = columns.div_ceil(across).next_multiple_of(8);
        let cached_rows = TILE_COLUMN_VALUES / (channels * kind.stride().pow(2));
        let shared_rows = rows * across / (4 * self.threads());
        let tile_rows = cached_rows.min(shared_rows).clamp(1, TILE_ROWS);
        let output = &Disjoint::new(output);
        self.pool.run_by_thread(rows.div_ceil(tile_rows) * across, &|claims| {
            let scratch = &mut Scratch::default();
            for index in claims.flatten() {
                let (top, left) = (index / across * tile_rows, index % across * tile_columns);
                let (rows, columns) =
                    (top..rows.min(top + tile_rows), left..columns.min(left + tile_columns));
                Tile { conv, band, rows, columns, output }.run(self, scratch);
            }
        });
    }
}
