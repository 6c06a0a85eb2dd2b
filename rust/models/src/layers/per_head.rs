//! Projections in which each head has a matrix of its own.

use std::ops::Range;
use std::sync::Arc;

use exo_kernels::{Cpu, Product};
use mlx_rs::{Array, Dtype};

use super::Stored;
use super::blocks::indices;
use super::matrix::Matrix;
use crate::Result;
use crate::ffi::{self, Quantized};

/// This rank's matrices, not yet read.
pub(super) struct StoredPerHead<'a> {
    pub(super) heads: Vec<Stored<'a>>,
    /// Whether they are stored as `[inputs, outputs]`.
    pub(super) transposed: bool,
}

impl StoredPerHead<'_> {
    pub(super) fn stack(&self) -> Result<PerHead> {
        let matrices = match Stored::read_all(&self.heads, &[self.heads.len()], None)? {
            Matrix::Dense(matrices) => Stack::Dense(matrices),
            Matrix::Quantized(matrices) => Stack::Quantized(matrices),
            Matrix::Packed(..) => unreachable!("a stack is never packed"),
        };
        Ok(PerHead { matrices, transposed: self.transposed })
    }

    pub(super) fn pack(&self, cpu: &Cpu) -> Result<PackedPerHead> {
        let pack = |stored: &Stored| {
            let matrix = match stored.read(None)? {
                matrix if !self.transposed => matrix,
                Matrix::Dense(matrix) => Matrix::Dense(matrix.transpose()?),
                // Our kernels need groups along the inputs, and quantising again would lose more.
                Matrix::Quantized(matrix) => {
                    let rows =
                        matrix.rows(&indices(matrix.scales.dim(0) as usize)?, Dtype::Float16)?;
                    stored.weights.count_bytes(rows.nbytes() - matrix.codes.nbytes());
                    Matrix::Dense(rows.transpose()?)
                }
                Matrix::Packed(..) => unreachable!("reading packs nothing"),
            };
            matrix.pack(cpu, &stored.weights)
        };
        self.heads.iter().map(pack).collect::<Result<_>>().map(PackedPerHead)
    }
}

/// For MLX's operations.
pub(super) struct PerHead {
    matrices: Stack,
    transposed: bool,
}

enum Stack {
    Dense(Array),
    Quantized(Quantized),
}

impl PerHead {
    pub(super) fn of_heads(&self, heads: Range<usize>) -> Result<Self> {
        let part = |stack: &Array| ffi::narrow(stack, 0, heads.clone());
        let matrices = match &self.matrices {
            Stack::Dense(matrices) => Stack::Dense(part(matrices)?),
            Stack::Quantized(matrices) => Stack::Quantized(Quantized {
                codes: part(&matrices.codes)?,
                scales: part(&matrices.scales)?,
                biases: matrices.biases.as_ref().map(part).transpose()?,
                ..*matrices
            }),
        };
        Ok(Self { matrices, ..*self })
    }

    /// The projection from the outputs' side to the inputs'.
    pub(super) fn transposed(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }

    /// From `[1, heads, rows, inputs]`, or one head that all share, to `[1, heads, rows, outputs]`.
    pub(super) fn forward(&self, input: &Array) -> Result<Array> {
        match &self.matrices {
            Stack::Dense(matrices) if self.transposed => Ok(input.matmul(matrices)?),
            Stack::Dense(matrices) => Ok(input.matmul(matrices.swap_axes(1, 2)?)?),
            Stack::Quantized(matrices) => matrices.product(input, !self.transposed),
        }
    }
}

/// For our kernels.
pub(super) struct PackedPerHead(Vec<Arc<exo_kernels::Matrix>>);

impl PackedPerHead {
    /// From `[head][row][input]` to `[head][row][output]`.
    pub(super) fn multiply(&self, cpu: &Cpu, input: &[f32]) -> Vec<f32> {
        let (heads, outputs) = (self.0.len(), self.0[0].rows());
        let rows = input.len() / (heads * self.0[0].columns());
        let mut output = vec![0.0; heads * rows * outputs];
        let parts = self.0.iter().zip(output.chunks_exact_mut(rows * outputs)).enumerate();
        let products = parts.map(|(head, (matrix, output))| Product {
            rows: head * rows..(head + 1) * rows,
            ..Product::new(matrix, output)
        });
        cpu.multiply(input, &mut products.collect::<Vec<_>>());
        output
    }

    /// From `[head][row][input]` to `[row][head][output]`.
    pub(super) fn multiply_into_rows(&self, cpu: &Cpu, input: &[f32], output: &mut [f32]) {
        swap_outer_axes(&self.multiply(cpu, input), self.0.len(), self.0[0].rows(), output);
    }
}

/// `from` is `[outer][any][width]`, and `to` becomes `[any][outer][width]`.
pub(super) fn swap_outer_axes(from: &[f32], outer: usize, width: usize, to: &mut [f32]) {
    let inner = from.len() / (outer * width);
    for (at, to) in to.chunks_exact_mut(width).enumerate() {
        to.copy_from_slice(&from[(at % outer * inner + at / outer) * width..][..width]);
    }
}
