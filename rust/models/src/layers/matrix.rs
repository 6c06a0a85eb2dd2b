//! A weight matrix in whatever form the checkpoint has it, ready for the back end in use.

use std::ffi::CStr;
use std::sync::Arc;

use exo_kernels::{Cpu, Float, Source};
use mlx_rs::{Array, Dtype};

use crate::config::Config;
use crate::ffi::{self, Quantized};
use crate::weights::{Slice, Weights};
use crate::{Backend, Error, Result};

pub(crate) enum Matrix {
    Packed(Arc<Cpu>, Arc<exo_kernels::Matrix>),
    /// `[outputs, inputs]`.
    Dense(Array),
    Quantized(Quantized),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    Affine,
    Mxfp4,
    Nvfp4,
    Mxfp8,
}

impl Mode {
    fn name(self) -> &'static CStr {
        match self {
            Self::Affine => c"affine",
            Self::Mxfp4 => c"mxfp4",
            Self::Nvfp4 => c"nvfp4",
            Self::Mxfp8 => c"mxfp8",
        }
    }
}

#[derive(Clone, Copy)]
struct Quantization {
    mode: Mode,
    group: usize,
    bits: usize,
}

impl Quantization {
    /// Shapes tell the bits and the group, and the scales' type the mode. That holds for every
    /// per-layer override too, whatever name `config.json` lists it under.
    fn of(weights: &Weights, inputs: usize) -> Result<Option<Self>> {
        if !weights.has("scales") {
            return Ok(None);
        }
        let last = |name| weights.info(name).map(|info| info.shape.last().copied().unwrap_or(0));
        let (words, groups) = (last("weight")?, last("scales")?);
        let (bits, group) = (words * 32 / inputs, inputs.checked_div(groups).unwrap_or(0));
        let mode = match (weights.info("scales")?.dtype.size(), bits, group) {
            (1, 4, 32) => Mode::Mxfp4,
            (1, 4, 16) => Mode::Nvfp4,
            (1, 8, 32) => Mode::Mxfp8,
            (2.., 2..=6 | 8, 32 | 64 | 128) => Mode::Affine,
            _ => {
                let fault = format!(
                    "has {words} words and {groups} scales a row, which fits no quantisation of {inputs} columns"
                );
                return Err(weights.fault("weight", fault));
            }
        };
        Ok(Some(Self { mode, group, bits }))
    }

    /// The fewest columns that a split may separate.
    fn step(self) -> usize {
        self.group.max(32)
    }
}

impl Matrix {
    /// The columns of the matrix under `weights` can be split at multiples of this.
    pub(crate) fn column_step(weights: &Weights, inputs: usize) -> Result<usize> {
        Ok(Quantization::of(weights, inputs)?.map_or(1, Quantization::step))
    }

    /// Loads `slice` of a matrix that is `[outputs, inputs]` when whole.
    pub(crate) fn load(
        weights: &Weights,
        [outputs, inputs]: [usize; 2],
        slice: Option<&Slice>,
    ) -> Result<Self> {
        refuse_foreign_quantization(weights)?;
        let matrix = match Quantization::of(weights, inputs)? {
            None => Self::Dense(weights.floats("weight", &[outputs, inputs], slice)?),
            Some(quantization) => {
                Self::Quantized(read_quantized(weights, [outputs, inputs], slice, quantization)?)
            }
        };
        match (weights.backend(), matrix) {
            (Backend::Kernels(cpu), matrix) => matrix.pack(cpu, weights),
            (Backend::Mlx { .. }, matrix) => Ok(matrix),
        }
    }

    fn pack(self, cpu: &Arc<Cpu>, weights: &Weights) -> Result<Self> {
        let [rows, columns] = self.shape();
        let pack = |source: Source| {
            cpu.pack(&mut weights.loader.arena.borrow_mut(), rows, columns, source)
        };
        let packed = match &self {
            Self::Packed(..) => return Ok(self),
            Self::Dense(array) => ffi::with_bytes(array, |values| {
                pack(Source::Dense { float: float(array), values })
            })?,
            Self::Quantized(matrix) => {
                let biases = matrix
                    .biases
                    .as_ref()
                    .map(|biases| ffi::with_bytes(biases, <[u8]>::to_vec))
                    .transpose()?;
                let scales = &ffi::with_bytes(&matrix.scales, <[u8]>::to_vec)?;
                let Quantized { group, bits, .. } = *matrix;
                ffi::with_bytes(&matrix.codes, |codes| {
                    pack(match (&biases, bits, group) {
                        (Some(biases), ..) => Source::Affine {
                            bits,
                            group,
                            codes,
                            float: float(&matrix.scales),
                            scales,
                            biases,
                        },
                        (None, 4, 32) => Source::Mxfp4 { codes, scales },
                        (None, 4, _) => Source::Nvfp4 { codes, scales },
                        (None, ..) => Source::Mxfp8 { codes, scales },
                    })
                })?
            }
        };
        let packed = packed
            .map_err(|error| weights.fault("weight", format!("cannot be loaded: {error}")))?;
        Ok(Self::Packed(Arc::clone(cpu), Arc::new(packed)))
    }

    /// `[outputs, inputs]` of this rank's part.
    pub(crate) fn shape(&self) -> [usize; 2] {
        match self {
            Self::Packed(_, matrix) => [matrix.rows(), matrix.columns()],
            Self::Dense(array) => [array.dim(0) as usize, array.dim(1) as usize],
            Self::Quantized(matrix) => {
                [matrix.scales.dim(0) as usize, matrix.scales.dim(1) as usize * matrix.group]
            }
        }
    }
}

fn float(array: &Array) -> Float {
    match array.dtype() {
        Dtype::Float16 => Float::F16,
        Dtype::Bfloat16 => Float::Bf16,
        _ => Float::F32,
    }
}

fn read_quantized(
    weights: &Weights,
    [outputs, inputs]: [usize; 2],
    slice: Option<&Slice>,
    quantization: Quantization,
) -> Result<Quantized> {
    let Quantization { mode, group, bits } = quantization;
    let cuts_columns = slice.filter(|slice| slice.axis == 1);
    let edges = cuts_columns
        .iter()
        .flat_map(|slice| &slice.ranges)
        .flat_map(|range| [range.start, range.end]);
    if let Some(edge) = edges.chain([inputs]).find(|edge| !edge.is_multiple_of(quantization.step()))
    {
        return Err(weights.fault(
            "weight",
            format!("cannot end or be split at column {edge}, inside a group of {group}"),
        ));
    }
    // The same slice, of a tensor that has `stored` entries for every 32 * `group` columns.
    let scaled = |stored: usize| {
        let mut slice = slice.cloned()?;
        if slice.axis == 1 {
            let scale = |column: usize| column * stored / (32 * group);
            slice.ranges.iter_mut().for_each(|range| *range = scale(range.start)..scale(range.end));
        }
        Some(slice)
    };
    let codes = weights.codes(
        "weight",
        &[outputs, inputs * bits / 32],
        scaled(bits * group).as_ref(),
        Dtype::Uint32,
    )?;
    let (shape, slice) = ([outputs, inputs / group], scaled(32));
    let (scales, biases) = if mode == Mode::Affine {
        let scales = weights.floats("scales", &shape, slice.as_ref())?;
        let biases = weights.floats("biases", &shape, slice.as_ref())?;
        if biases.dtype() != scales.dtype() {
            return Err(weights.fault("biases", "has another type than its scales"));
        }
        (scales, Some(biases))
    } else {
        (weights.codes("scales", &shape, slice.as_ref(), Dtype::Uint8)?, None)
    };
    Ok(Quantized { codes, scales, biases, mode: mode.name(), group, bits })
}

/// Says so, where a missing or misshapen tensor would only puzzle.
fn refuse_foreign_quantization(weights: &Weights) -> Result<()> {
    let foreign = ["qweight", "weight_scale_inv", "weight_scale", "weight.absmax", "global_scale"];
    if !foreign.iter().any(|name| weights.has(name)) {
        return Ok(());
    }
    let method = weights
        .config()
        .section("quantization_config")
        .map(|section: Config| section.optional::<String>("quant_method"));
    let method = method.transpose()?.flatten().unwrap_or_else(|| "its".into());
    Err(Error::Config(format!(
        "{method} quantisation is not supported; use an MLX or unquantised copy of the model"
    )))
}
