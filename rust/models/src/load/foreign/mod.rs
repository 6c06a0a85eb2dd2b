//! Reads FP8, NVFP4, MXFP4, AWQ and GPTQ matrices into MLX's formats.
//!
//! Only the rows and columns that a rank keeps are converted, one matrix at a time.

mod grid;
mod integers;
mod joined_kv;
mod minifloats;
mod numbers;
#[cfg(test)]
mod tests;

use std::ffi::CStr;
use std::num::NonZero;
use std::thread;

use exo_checkpoint::{Encoding, MIN_GROUP, TensorInfo};
use mlx_rs::{Array, Dtype};

use self::integers::Integers;
use self::minifloats::Minifloats;
use super::matrix::Matrix;
use super::tensors::{Slice, Tensors};
use crate::error::{Error, Result};
use crate::mlx::ffi::{self, Quantized};

/// Less than this is not worth a thread.
const MIN_BAND_BYTES: usize = 256 << 10;

/// A matrix or a stack of them, whose tensors have been checked and not yet read.
#[derive(Clone)]
pub(super) enum Foreign<'a> {
    Minifloats(Minifloats<'a>),
    Integers(Integers<'a>),
}

/// The part of one matrix to read.
pub(super) struct Window {
    /// Of the stack, if there is one.
    entry: usize,
    rows: Slice,
    columns: Slice,
}

/// One of a matrix's tensors.
#[derive(Clone)]
struct Source<'a> {
    /// Has the tensor's whole name as its prefix.
    tensors: Tensors<'a>,
    info: &'a TensorInfo,
}

/// The format in memory.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Target {
    /// For rows that MLX's quantised products do not take.
    Dense(Dtype),
    Affine {
        bits: usize,
        group: usize,
        float: Dtype,
    },
    /// mxfp4 or mxfp8.
    Mx {
        bits: usize,
        has_factors: bool,
    },
    Nvfp4,
}

/// What goes with the codes, for one matrix after another. See [`Quantized`].
#[derive(Default)]
struct Tables {
    scales: Vec<u8>,
    biases: Vec<u8>,
    factors: Vec<f32>,
}

impl<'a> Foreign<'a> {
    /// `leading` is the shape before the columns, and ends in the outputs.
    pub(super) fn find(
        tensors: &Tensors<'a>,
        encoding: Encoding,
        leading: &[usize],
        inputs: usize,
    ) -> Result<Self> {
        Ok(match encoding {
            Encoding::Minifloat(format) => {
                Self::Minifloats(Minifloats::find(tensors, format, leading, inputs)?)
            }
            Encoding::Integers => Self::Integers(Integers::find(tensors, leading, inputs)?),
        })
    }

    /// The same stack, if it is stored with each matrix's inputs before its outputs.
    pub(super) fn transposed(&self) -> Option<Self> {
        match self {
            Self::Minifloats(matrix) => matrix.transposed().map(Self::Minifloats),
            Self::Integers(_) => None,
        }
    }

    /// The columns that a split should keep together, and those that it must.
    pub(super) fn column_steps(&self) -> [usize; 2] {
        match self {
            Self::Minifloats(matrix) => matrix.column_steps(),
            Self::Integers(matrix) => [matrix.widest_group(), MIN_GROUP],
        }
    }

    /// `first_row` counts the rows of earlier matrices in the stack too.
    pub(super) fn window(&self, first_row: usize, [mut rows, columns]: [Slice; 2]) -> Window {
        let outputs = match self {
            Self::Minifloats(matrix) => matrix.outputs(),
            Self::Integers(matrix) => matrix.outputs(),
        };
        let skipped = first_row % outputs;
        for range in &mut rows.ranges {
            *range = range.start + skipped..range.end + skipped;
        }
        Window { entry: first_row / outputs, rows, columns }
    }

    fn target(&self, window: &Window) -> Result<Target> {
        match self {
            Self::Minifloats(matrix) => matrix.target(window),
            Self::Integers(matrix) => Ok(matrix.target(window)),
        }
    }

    /// Windows of one size, behind the axes `leading`.
    pub(super) fn read_all(
        tensors: &Tensors,
        parts: &[(&Self, Window)],
        leading: &[usize],
    ) -> Result<Matrix> {
        let counted = tensors.loader.bytes.get();
        let target = shared_target(tensors, parts)?;
        let (rows, columns) = (parts[0].1.rows.len(), parts[0].1.columns.len());
        let shape = |width| [leading, &[rows, width]].concat();
        let (width, dtype) = match target {
            Target::Dense(dtype) => (columns, dtype),
            _ => (columns * target.layout().1 / 32, Dtype::Uint32),
        };
        let mut tables = Tables::default();
        let values = tensors.device().weight_from(&shape(width), dtype, |bytes| {
            let each = bytes.len() / parts.len();
            parts.iter().zip(bytes.chunks_exact_mut(each)).try_for_each(
                |((part, window), bytes)| match part {
                    Self::Minifloats(matrix) => matrix.convert(window, target, bytes, &mut tables),
                    Self::Integers(matrix) => matrix.convert(window, target, bytes, &mut tables),
                },
            )
        })?;
        // The count is of what stays in memory, and not of what was read to make it.
        tensors.loader.bytes.set(counted + values.nbytes() as u64);
        if let Target::Dense(_) = target {
            return Ok(Matrix::Dense(values));
        }

        let (mode, bits, group) = target.layout();
        let float = if let Target::Affine { float, .. } = target { float } else { Dtype::Uint8 };
        let table = |bytes: &[u8]| weight_of(tensors, &shape(columns / group), float, bytes);
        let factors = (!tables.factors.is_empty()).then(|| {
            // Before its factor, an NVFP4 product overflows float16.
            let widens = target == Target::Nvfp4 && tensors.dtype() == Dtype::Float16;
            let dtype = if widens { Dtype::Float32 } else { tensors.dtype() };
            let bytes = numbers::to_bytes(dtype, &tables.factors);
            weight_of(tensors, &[leading, &[1, rows]].concat(), dtype, &bytes)
        });
        Ok(Matrix::Quantized(Quantized {
            codes: values,
            scales: table(&tables.scales)?,
            biases: (!tables.biases.is_empty()).then(|| table(&tables.biases)).transpose()?,
            factors: factors.transpose()?,
            mode,
            group,
            bits,
        }))
    }
}

/// One format that holds all the parts. Their scales' values may have suggested several.
fn shared_target(tensors: &Tensors, parts: &[(&Foreign, Window)]) -> Result<Target> {
    let targets = parts.iter().map(|(part, window)| part.target(window));
    let targets = targets.collect::<Result<Vec<_>>>()?;
    let generality = |target: &&Target| match target {
        Target::Affine { .. } => 2,
        Target::Mx { has_factors: true, .. } => 1,
        _ => 0,
    };
    let shared = *targets.iter().max_by_key(generality).expect("there is a part");
    let is_held = |((part, _), own): (&(&Foreign, Window), &Target)| {
        *own == shared || matches!(part, Foreign::Minifloats(matrix) if matrix.fits(shared))
    };
    if !parts.iter().zip(&targets).all(is_held) {
        return Err(tensors.fault("weight", "is not stored as the other experts' are"));
    }
    Ok(shared)
}

fn weight_of(tensors: &Tensors, shape: &[usize], dtype: Dtype, bytes: &[u8]) -> Result<Array> {
    tensors.count_bytes(bytes.len());
    tensors.device().weight_from(shape, dtype, |buffer| {
        buffer.copy_from_slice(bytes);
        Ok(())
    })
}

impl Target {
    /// MLX's mode, the bits, and the group.
    fn layout(self) -> (&'static CStr, usize, usize) {
        match self {
            Self::Affine { bits, group, .. } => (c"affine", bits, group),
            Self::Mx { bits: 4, .. } => (c"mxfp4", 4, 32),
            Self::Mx { .. } => (c"mxfp8", 8, 32),
            Self::Nvfp4 => (c"nvfp4", 4, 16),
            Self::Dense(dtype) => (c"", 8 * ffi::size_of(dtype), 1),
        }
    }
}

impl Window {
    fn row_list(&self) -> Vec<usize> {
        self.rows.ranges.iter().cloned().flatten().collect()
    }

    /// The first column of each run of `step`.
    fn column_list(&self, step: usize) -> Vec<usize> {
        self.columns.ranges.iter().flat_map(|range| range.clone().step_by(step)).collect()
    }

    /// The widest affine group that divides `size`, and that no edge of the window cuts.
    fn group_within(&self, size: usize) -> usize {
        let edges = self.columns.ranges.iter().flat_map(|range| [range.start, range.end]);
        let sizes: Vec<_> = edges.chain([size]).collect();
        exo_checkpoint::affine_group(&sizes).expect("a window is cut at a column step")
    }
}

impl<'a> Source<'a> {
    fn find(matrix: &Tensors<'a>, suffix: &str) -> Result<Self> {
        let name = format!("{}{suffix}", matrix.prefix);
        Ok(Self { info: matrix.root().info(&name)?, tensors: matrix.root().at(name) })
    }

    fn shaped(self, shape: &[usize]) -> Result<Self> {
        self.tensors.root().shaped(&self.tensors.prefix, shape)?;
        Ok(self)
    }

    fn fault(&self, fault: impl std::fmt::Display) -> Error {
        self.tensors.root().fault(&self.tensors.prefix, fault)
    }

    /// The bytes of these runs of elements, one after another.
    fn read(&self, runs: impl Iterator<Item = std::ops::Range<usize>> + Clone) -> Result<Vec<u8>> {
        let size = self.info.dtype.size();
        let runs = runs.map(|run| run.start * size..run.end * size);
        let mut bytes = vec![0; runs.clone().map(|run| run.len()).sum()];
        self.tensors.copy(self.info, runs, &mut bytes)?;
        Ok(bytes)
    }
}

/// The type for affine scales. One that differs from half-precision activations would widen them.
fn scale_type(tensors: &Tensors, preferred: Dtype) -> Dtype {
    if tensors.dtype() == Dtype::Float32 { preferred } else { tensors.dtype() }
}

/// Shares out the `rows` of `bytes` among threads, and gives their results in order.
fn in_bands<T: Send>(
    rows: &[usize],
    bytes: &mut [u8],
    work: impl Fn(&[usize], &mut [u8]) -> T + Sync,
) -> Vec<T> {
    if bytes.len() < 2 * MIN_BAND_BYTES {
        return vec![work(rows, bytes)];
    }
    let threads = thread::available_parallelism().map_or(1, NonZero::get);
    let band = rows.len().div_ceil(threads.min(bytes.len() / MIN_BAND_BYTES));
    let (row_bytes, work) = (bytes.len() / rows.len(), &work);
    thread::scope(|scope| {
        let bands = rows.chunks(band).zip(bytes.chunks_mut(band * row_bytes));
        let running: Vec<_> =
            bands.map(|(rows, bytes)| scope.spawn(move || work(rows, bytes))).collect();
        running.into_iter().map(|band| band.join().expect("a conversion cannot fail")).collect()
    })
}
