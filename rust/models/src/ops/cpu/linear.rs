//! Projections, embeddings and the dense MLP.

use std::any::Any;
use std::sync::Arc;

use exo_kernels::{Cpu, Matrix as PackedMatrix, Mlp, Product, Projection};
use mlx_rs::{Array, Dtype, ops};

use super::pack::Packer;
use crate::error::Result;
use crate::load::{LinearShard, LinearWeights, Matrix, MlpParts, StoredMatrix, Tensors};
use crate::mlx::ffi;
use crate::ops::spec::{Activation, EmbeddingOp, LinearOp, MlpOp, PerHeadShard, UnaryOp};

pub(super) struct CpuLinear {
    cpu: Arc<Cpu>,
    projection: Projection,
}

impl CpuLinear {
    pub(super) fn new(packer: &Packer, tensors: &Tensors, weights: LinearWeights) -> Result<Self> {
        Ok(Self { cpu: packer.cpu(), projection: packer.projection(tensors, weights)? })
    }

    /// One node, which encodes the input once and shares out all products as one job.
    fn multiply(
        &self,
        projections: Vec<Projection>,
        input: &Array,
        residual: Option<&Array>,
    ) -> Result<Vec<Array>> {
        let cpu = Arc::clone(&self.cpu);
        let rows = input.size() / self.projection.matrix.columns();
        let shapes: Vec<_> = projections.iter().map(|it| [rows, it.matrix.rows()]).collect();
        let inputs: Vec<_> = [input].into_iter().chain(residual).collect();
        ffi::kernel(&inputs, &shapes, move |inputs, outputs| {
            let residual = inputs.get(1).copied();
            let products = projections.iter().zip(outputs);
            let products =
                products.map(|(projection, output)| product(projection, residual, output));
            cpu.multiply(inputs[0], &mut products.collect::<Vec<_>>());
        })
    }
}

pub(super) fn product<'a>(
    projection: &'a Projection,
    residual: Option<&'a [f32]>,
    output: &'a mut [f32],
) -> Product<'a> {
    let Projection { matrix, bias } = projection;
    Product { bias: bias.as_deref(), residual, ..Product::new(matrix, output) }
}

impl LinearOp for CpuLinear {
    fn forward(&self, input: &Array, residual: Option<&Array>) -> Result<Array> {
        Ok(self.multiply(vec![self.projection.clone()], input, residual)?.swap_remove(0))
    }

    fn forward_all(&self, all: &[&dyn LinearOp], input: &Array) -> Result<Vec<Array>> {
        let packed = all.iter().map(|&linear| {
            let linear: &dyn Any = linear;
            linear.downcast_ref::<Self>().map(|linear| linear.projection.clone())
        });
        match packed.collect() {
            Some(projections) => self.multiply(projections, input, None),
            None => all.iter().map(|linear| linear.forward(input, None)).collect(),
        }
    }
}

pub(super) struct CpuEmbedding {
    pub(super) cpu: Arc<Cpu>,
    pub(super) table: Arc<PackedMatrix>,
}

impl EmbeddingOp for CpuEmbedding {
    fn forward(&self, tokens: &Array) -> Result<Array> {
        let table = Arc::clone(&self.table);
        ffi::single_kernel(&[tokens], [tokens.size(), table.columns()], move |inputs, output| {
            for (token, row) in inputs[0].iter().zip(output.chunks_exact_mut(table.columns())) {
                table.read_row(token.to_bits() as usize, row);
            }
        })
    }

    fn tied(&self) -> Box<dyn LinearOp> {
        let projection = Projection { matrix: Arc::clone(&self.table), bias: None };
        Box::new(CpuLinear { cpu: Arc::clone(&self.cpu), projection })
    }
}

/// All three projections and the activation in one node.
pub(super) struct CpuMlp {
    cpu: Arc<Cpu>,
    mlp: Arc<Mlp>,
    activation: Activation,
}

impl CpuMlp {
    pub(super) fn new(
        packer: &Packer,
        shards: &MlpParts<LinearShard>,
        activation: Activation,
    ) -> Result<Self> {
        let MlpParts { gate_proj, up_proj, down_proj } =
            shards.try_map(|shard| packer.projection(&shard.stored.tensors, shard.read()?))?;
        let mlp = Arc::new(Mlp::new(gate_proj, up_proj, down_proj));
        Ok(Self { cpu: packer.cpu(), mlp, activation })
    }
}

impl MlpOp for CpuMlp {
    fn forward(&self, input: &Array, residual: Option<&Array>) -> Result<Array> {
        let (cpu, mlp) = (Arc::clone(&self.cpu), Arc::clone(&self.mlp));
        let activation = self.activation;
        let inputs: Vec<_> = [input].into_iter().chain(residual).collect();
        ffi::single_kernel(&inputs, ffi::matrix_shape(input), move |inputs, output| {
            cpu.feed_forward(&mlp, activation, inputs[0], inputs.get(1).copied(), output);
        })
    }
}

/// A matrix for each head.
#[derive(Clone)]
pub(super) struct PackedPerHead {
    cpu: Arc<Cpu>,
    matrices: Arc<[Arc<PackedMatrix>]>,
}

impl PackedPerHead {
    pub(super) fn new(packer: &Packer, shard: &PerHeadShard) -> Result<Self> {
        let pack = |stored: &StoredMatrix| {
            if !shard.transposed {
                return packer.matrix(&stored.tensors, stored.read(None)?);
            }
            let matrix = match stored.read_for_mlx(None)? {
                Matrix::Dense(matrix) => Matrix::Dense(matrix.transpose()?),
                // Our kernels need groups along the inputs, and quantising again would lose more.
                Matrix::Quantized(matrix) => {
                    let all_rows = ops::arange::<_, i32>(0, matrix.scales.dim(0), None)?;
                    let rows = matrix.rows(&all_rows, Dtype::Float16)?;
                    stored.tensors.count_bytes(rows.nbytes() - matrix.codes.nbytes());
                    Matrix::Dense(rows.transpose()?)
                }
            };
            packer.matrix(&stored.tensors, matrix)
        };
        let matrices = shard.heads.iter().map(pack).collect::<Result<_>>()?;
        Ok(Self { cpu: packer.cpu(), matrices })
    }

    /// Of one head.
    fn outputs(&self) -> usize {
        self.matrices[0].rows()
    }

    /// From `[head][row][input]` to `[head][row][output]`.
    pub(super) fn multiply(&self, input: &[f32]) -> Vec<f32> {
        let (heads, outputs) = (self.matrices.len(), self.outputs());
        let rows = input.len() / (heads * self.matrices[0].columns());
        let mut output = vec![0.0; heads * rows * outputs];
        let parts = self.matrices.iter().zip(output.chunks_exact_mut(rows * outputs)).enumerate();
        let products = parts.map(|(head, (matrix, output))| Product {
            rows: head * rows..(head + 1) * rows,
            ..Product::new(matrix, output)
        });
        self.cpu.multiply(input, &mut products.collect::<Vec<_>>());
        output
    }

    /// From `[head][row][input]` to `[row][head][output]`.
    pub(super) fn multiply_into_rows(&self, input: &[f32], output: &mut [f32]) {
        swap_outer_axes(&self.multiply(input), self.matrices.len(), self.outputs(), output);
    }
}

impl UnaryOp for PackedPerHead {
    fn forward(&self, input: &Array) -> Result<Array> {
        let [rows, width] = ffi::matrix_shape(input);
        let (packed, heads) = (self.clone(), self.matrices.len());
        ffi::single_kernel(&[input], [rows, heads * self.outputs()], move |inputs, output| {
            let mut by_head = vec![0.0; rows * width];
            swap_outer_axes(inputs[0], rows, width / heads, &mut by_head);
            packed.multiply_into_rows(&by_head, output);
        })
    }
}

/// `from` is `[outer][any][width]`, and `to` becomes `[any][outer][width]`.
fn swap_outer_axes(from: &[f32], outer: usize, width: usize, to: &mut [f32]) {
    let inner = from.len() / (outer * width);
    for (at, to) in to.chunks_exact_mut(width).enumerate() {
        to.copy_from_slice(&from[(at % outer * inner + at / outer) * width..][..width]);
    }
}
