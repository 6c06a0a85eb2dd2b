//! A weight matrix in whatever form the checkpoint has it, ready for the back end in use.

use std::sync::Arc;

use exo_kernels::{Cpu, Float, Source};
use mlx_rs::{Array, Dtype};

use super::Stored;
use crate::ffi::{self, Quantized};
use crate::weights::{Slice, Weights};
use crate::{Backend, Result};

pub(crate) enum Matrix {
    Packed(Arc<Cpu>, Arc<exo_kernels::Matrix>),
    /// `[outputs, inputs]`.
    Dense(Array),
    Quantized(Quantized),
}

impl Matrix {
    pub(crate) fn load(stored: &Stored, slice: Option<&Slice>) -> Result<Self> {
        stored.read(slice)?.for_backend(&stored.weights)
    }

    pub(super) fn for_backend(self, weights: &Weights) -> Result<Self> {
        Ok(match weights.backend() {
            Backend::Kernels(cpu) => Self::Packed(Arc::clone(cpu), self.pack(cpu, weights)?),
            Backend::Mlx { .. } => self,
        })
    }

    pub(crate) fn pack(self, cpu: &Cpu, weights: &Weights) -> Result<Arc<exo_kernels::Matrix>> {
        let [rows, columns] = self.shape();
        let pack = |source: Source| {
            cpu.pack(&mut weights.loader.arena.borrow_mut(), rows, columns, source)
        };
        let packed = match &self {
            Self::Packed(_, matrix) => return Ok(Arc::clone(matrix)),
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
        let fault = |error| weights.fault("weight", format!("cannot be loaded: {error}"));
        packed.map(Arc::new).map_err(fault)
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
