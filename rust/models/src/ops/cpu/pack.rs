//! Repacks weights into the panels that our kernels read.

use std::cell::{RefCell, RefMut};
use std::sync::Arc;

use exo_kernels::{Arena, Cpu, Float, Matrix as PackedMatrix, Projection, Source};
use mlx_rs::{Array, Dtype};

use crate::error::Result;
use crate::load::{LinearWeights, Matrix, NESTED_MODES, Tensors};
use crate::mlx::ffi::{self, Quantized};

pub(super) struct Packer {
    cpu: Arc<Cpu>,
    arena: RefCell<Arena>,
    rounds_weights: bool,
}

impl Packer {
    pub(super) fn new(cpu: Arc<Cpu>, rounds_weights: bool) -> Self {
        Self { cpu, arena: RefCell::default(), rounds_weights }
    }

    pub(super) fn cpu(&self) -> Arc<Cpu> {
        Arc::clone(&self.cpu)
    }

    pub(super) fn arena(&self) -> RefMut<'_, Arena> {
        self.arena.borrow_mut()
    }

    pub(super) fn projection(
        &self,
        tensors: &Tensors,
        weights: LinearWeights,
    ) -> Result<Projection> {
        Ok(Projection {
            matrix: self.matrix(tensors, weights.matrix)?,
            bias: shared_floats(weights.bias.as_ref())?,
        })
    }

    /// `tensors` names the matrix in an error.
    pub(super) fn matrix(&self, tensors: &Tensors, matrix: Matrix) -> Result<Arc<PackedMatrix>> {
        let pack = |[rows, columns]: [usize; 2], source: Source| {
            let pack = if self.rounds_weights { Cpu::pack_rounded } else { Cpu::pack };
            pack(&self.cpu, &mut self.arena.borrow_mut(), rows, columns, source)
        };
        let packed = match &matrix {
            Matrix::Dense(array) => ffi::with_bytes(array, |values| {
                pack(
                    ffi::matrix_shape(array),
                    Source::Dense { float: float(array.dtype()), values },
                )
            })?,
            Matrix::Quantized(matrix) => {
                let Quantized { group, bits, .. } = *matrix;
                let [rows, groups] = ffi::matrix_shape(&matrix.scales);
                let to_bytes = |array| ffi::with_bytes(array, <[u8]>::to_vec);
                let biases = matrix.biases.as_ref().map(to_bytes).transpose()?;
                let scales = &to_bytes(&matrix.scales)?;
                let float = float(matrix.scales.dtype());
                let nested = NESTED_MODES.into_iter().find(|(_, mode, _)| *mode == matrix.mode);
                ffi::with_bytes(&matrix.codes, |codes| {
                    if let Some((.., kind)) = nested {
                        let source = Source::Nested { kind, codes, factors: scales };
                        let packed = pack([rows, groups / 2 * group], source)?;
                        // It is smaller than the tables that were counted as they were read.
                        let counted = &tensors.loader.bytes;
                        let read = (codes.len() + scales.len()) as u64;
                        counted.set(counted.get() - read + packed.bytes() as u64);
                        return Ok(packed);
                    }
                    let source = match (&biases, bits, group) {
                        (Some(biases), ..) => {
                            Source::Affine { bits, group, codes, float, scales, biases }
                        }
                        (None, 4, 32) => Source::Mxfp4 { codes, scales },
                        (None, 4, _) => Source::Nvfp4 { codes, scales },
                        (None, ..) => Source::Mxfp8 { codes, scales },
                    };
                    pack([rows, groups * group], source)
                })?
            }
        };
        let fault = |error| tensors.fault("weight", format!("cannot be loaded: {error}"));
        let packed = packed.map_err(fault)?;
        Ok(Arc::new(match &matrix {
            Matrix::Quantized(Quantized { factors: Some(factors), .. }) => {
                packed.with_factors(&ffi::to_floats(factors)?)
            }
            _ => packed,
        }))
    }
}

/// A small tensor's values, for graph nodes to share.
pub(super) fn shared_floats(array: Option<&Array>) -> Result<Option<Arc<[f32]>>> {
    Ok(array.map(ffi::to_floats).transpose()?.map(Arc::from))
}

pub(super) fn float(dtype: Dtype) -> Float {
    match dtype {
        Dtype::Float16 => Float::F16,
        Dtype::Bfloat16 => Float::Bf16,
        _ => Float::F32,
    }
}
