//! Projections, embeddings and the dense MLP.

use std::rc::Rc;

use mlx_rs::{Array, Dtype};

use super::elementwise::MlxActivation;
use crate::error::Result;
use crate::load::{LinearShard, LinearWeights, Matrix, MlpParts, Tensors};
use crate::ops::spec::{Activation, ActivationOp, EmbeddingOp, LinearOp, MlpOp};

pub(crate) struct MlxLinear {
    matrix: Rc<Matrix>,
    /// `[outputs]`.
    bias: Option<Array>,
}

impl MlxLinear {
    pub(crate) fn new(tensors: &Tensors, weights: LinearWeights) -> Result<Self> {
        let bias = match weights.bias {
            Some(bias) => Some(tensors.like_activations(&bias.reshape(&[-1])?)?),
            None => None,
        };
        Ok(Self { matrix: Rc::new(weights.matrix), bias })
    }
}

impl LinearOp for MlxLinear {
    fn forward(&self, input: &Array, residual: Option<&Array>) -> Result<Array> {
        let mut output = match &*self.matrix {
            Matrix::Dense(matrix) => input.matmul(matrix.transpose()?)?,
            Matrix::Quantized(matrix) => matrix.multiply(input)?,
        };
        for addend in self.bias.iter().chain(residual) {
            output = output.add(addend)?;
        }
        Ok(output)
    }
}

pub(crate) struct MlxEmbedding {
    table: Rc<Matrix>,
    dtype: Dtype,
}

impl MlxEmbedding {
    pub(crate) fn new(tensors: &Tensors, table: Matrix) -> Self {
        Self { table: Rc::new(table), dtype: tensors.dtype() }
    }
}

impl EmbeddingOp for MlxEmbedding {
    fn forward(&self, tokens: &Array) -> Result<Array> {
        match &*self.table {
            Matrix::Dense(table) => Ok(table.take_axis(tokens, 0)?),
            Matrix::Quantized(table) => table.rows(tokens, self.dtype),
        }
    }

    fn tied(&self) -> Box<dyn LinearOp> {
        Box::new(MlxLinear { matrix: Rc::clone(&self.table), bias: None })
    }
}

pub(crate) struct MlxMlp {
    linears: MlpParts<MlxLinear>,
    activation: MlxActivation,
}

impl MlxMlp {
    pub(crate) fn new(
        tensors: &Tensors,
        shards: &MlpParts<LinearShard>,
        activation: Activation,
    ) -> Result<Self> {
        Ok(Self {
            linears: shards.try_map(|shard| MlxLinear::new(tensors, shard.read()?))?,
            activation: MlxActivation::new(tensors, activation),
        })
    }
}

impl MlpOp for MlxMlp {
    fn forward(&self, input: &Array, residual: Option<&Array>) -> Result<Array> {
        let MlpParts { gate_proj, up_proj, down_proj } = &self.linears;
        let up = up_proj.forward(input, None)?;
        let gate = match gate_proj {
            Some(gate_proj) => gate_proj.forward(input, None)?,
            None => up.clone(),
        };
        down_proj.forward(&self.activation.forward(&gate, &up)?, residual)
    }
}
