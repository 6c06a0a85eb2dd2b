//! Routed experts, as products that gather each row's matrices from a stack.

use mlx_rs::{Array, Dtype, ops};

use super::elementwise::MlxActivation;
use crate::error::Result;
use crate::load::{ExpertsShard, LowRank, Matrix, MlpParts, StoredMatrix, Tensors};
use crate::mlx::Device;
use crate::ops::spec::{Activation, ActivationOp, ExpertsOp, TopK};

/// From this many choices on, sorting them by expert repays itself on a GPU. The sorting and this
/// threshold are mlx-lm's, from its `SwitchGLU`.
const SORT_THRESHOLD: usize = 64;

pub(crate) struct MlxExperts {
    stacks: MlpParts<Stack>,
    activation: MlxActivation,
}

/// One projection of every expert.
struct Stack {
    /// `[experts, outputs, inputs]`.
    matrices: Matrix,
    /// `[experts, 1, outputs]`.
    biases: Option<Array>,
    updates: Option<LowRank>,
    device: Device,
}

/// Whether the rows of a product come in the order of their experts.
#[derive(Clone, Copy, PartialEq, Eq)]
enum RowOrder {
    ByToken,
    ByExpert,
}

impl MlxExperts {
    pub(crate) fn new(
        tensors: &Tensors,
        shards: &MlpParts<ExpertsShard>,
        activation: Activation,
    ) -> Result<Self> {
        Ok(Self {
            stacks: shards.try_map(|shard| Stack::read(tensors, shard))?,
            activation: MlxActivation::new(tensors, activation),
        })
    }

    /// `input` is `[..., 1, hidden_size]`, whose leading axes broadcast against `experts`.
    fn mlp(&self, input: &Array, experts: &Array, order: RowOrder) -> Result<Array> {
        let MlpParts { gate_proj, up_proj, down_proj } = &self.stacks;
        let up = up_proj.forward(input, experts, order)?;
        let gate = match gate_proj {
            Some(gate_proj) => gate_proj.forward(input, experts, order)?,
            None => up.clone(),
        };
        down_proj.forward(&self.activation.forward(&gate, &up)?, experts, order)
    }

    /// `[rows * top_k, 1, hidden_size]`, back in the order of the tokens.
    fn sorted_mlp(&self, input: &Array, experts: &Array) -> Result<Array> {
        let top_k = Array::from_int(experts.dim(1)).as_dtype(Dtype::Uint32)?;
        let experts = experts.reshape(&[-1])?;
        let order = ops::argsort(&experts)?;
        let sorted_input = input.expand_dims(1)?.take_axis(order.floor_divide(top_k)?, 0)?;
        let output = self.mlp(&sorted_input, &experts.take_axis(&order, 0)?, RowOrder::ByExpert)?;
        Ok(output.take_axis(ops::argsort(&order)?, 0)?)
    }
}

impl ExpertsOp for MlxExperts {
    fn forward(&self, input: &Array, top_k: &TopK, addends: &[&Array]) -> Result<Array> {
        let TopK { experts, weights } = top_k;
        // Our kernels' router gives floats that hold the indices' bits.
        let experts = &match experts.dtype() {
            Dtype::Float32 => experts.view_dtype(Dtype::Uint32)?,
            _ => experts.clone(),
        };
        let rows = input.dim(0);
        let outputs = if experts.size() < SORT_THRESHOLD {
            self.mlp(&input.reshape(&[rows, 1, 1, -1])?, experts, RowOrder::ByToken)?
        } else {
            self.sorted_mlp(input, experts)?
        };
        let outputs = outputs.reshape(&[rows, experts.dim(1), -1])?;
        let weighted = outputs.multiply(weights.expand_dims(2)?)?;
        let mut sum = weighted.sum_axis(1, false)?.as_dtype(input.dtype())?;
        for addend in addends {
            sum = sum.add(addend)?;
        }
        Ok(sum)
    }
}

impl Stack {
    fn read(tensors: &Tensors, shard: &ExpertsShard) -> Result<Self> {
        let ExpertsShard { stored, slice, .. } = shard;
        let matrices = StoredMatrix::read_all(stored, &[stored.len()], Some(slice))?;
        let biases = match shard.read_biases()? {
            Some(biases) => Some(tensors.like_activations(&biases)?),
            None => None,
        };
        Ok(Self {
            matrices,
            biases,
            updates: shard.read_updates(tensors)?,
            device: tensors.device(),
        })
    }

    fn forward(&self, input: &Array, experts: &Array, order: RowOrder) -> Result<Array> {
        let sorted = order == RowOrder::ByExpert;
        let dense = |input: &Array, matrices: &Array| -> Result<Array> {
            // On a CPU, MLX has this product in float32 only.
            let dtype = if self.device == Device::Cpu { Dtype::Float32 } else { input.dtype() };
            let matrices = matrices.as_dtype(dtype)?.swap_axes(1, 2)?;
            let output = ops::gather_mm(input.as_dtype(dtype)?, matrices, None, experts, sorted)?;
            Ok(output.as_dtype(input.dtype())?)
        };
        let mut output = match &self.matrices {
            Matrix::Quantized(matrices) => matrices.gather(input, experts, sorted)?,
            Matrix::Dense(matrices) => dense(input, matrices)?,
        };
        if let Some(LowRank { down, up }) = &self.updates {
            output = output.add(dense(&dense(input, down)?, up)?)?;
        }
        let Some(biases) = &self.biases else { return Ok(output) };
        Ok(output.add(biases.take_axis(experts, 0)?)?)
    }
}
