//! Operations with an adapter's update beside their weights, which stay as they are stored.

use exo_checkpoint::{Checkpoint, Dtype as StoredType, HeaderEntry};
use mlx_rs::{Array, Dtype};

use super::weights::Weights;
use crate::error::Result;
use crate::load::{LinearShard, LinearWeights, Loader, LowRank, Matrix, MlpParts, StoredUpdate};
use crate::mlx::ffi;
use crate::ops::{Activation, ActivationOp, EmbeddingOp, LinearOp, MlpOp};

fn dense(weights: &Weights, matrix: Array) -> Result<Box<dyn LinearOp>> {
    weights.ops.linear(weights, LinearWeights { matrix: Matrix::Dense(matrix), bias: None })
}

/// The projection with these weights, and with its update if it has one.
pub(super) fn linear(weights: &Weights, shard: &LinearShard) -> Result<Box<dyn LinearOp>> {
    let LinearShard { stored, slice, update, .. } = shard;
    let LinearWeights { matrix, mut bias } = shard.read()?;
    let matrix = stored.tensors.no_wider(matrix)?;
    let Some(update) = update else {
        return weights.ops.linear(&stored.tensors, LinearWeights { matrix, bias });
    };
    // DoRA's gains apply before the bias.
    let late_bias = bias.take_if(|_| update.is_dora());
    let base = weights.ops.linear(&stored.tensors, LinearWeights { matrix, bias })?;
    let op = with_update(weights, base, update.read(slice.as_ref())?)?;
    let Some(gains) = update.gains(stored, slice.as_ref())? else { return Ok(op) };
    let bias = late_bias.map(|bias| weights.like_activations(&bias.reshape(&[-1])?)).transpose()?;
    // Gains are near one, where half precision is too coarse.
    ffi::evaluate([&gains])?;
    Ok(Box::new(Dora { op, gains, bias }))
}

pub(super) fn with_update(
    weights: &Weights,
    base: Box<dyn LinearOp>,
    update: LowRank,
) -> Result<Box<dyn LinearOp>> {
    let LowRank { down, up } = update.kept(weights)?;
    Ok(Box::new(Lora { base, down: dense(weights, down)?, up: dense(weights, up)? }))
}

/// The update is linear, so the ranks' terms of a row-parallel projection still sum to the whole.
struct Lora {
    base: Box<dyn LinearOp>,
    down: Box<dyn LinearOp>,
    up: Box<dyn LinearOp>,
}

impl LinearOp for Lora {
    fn forward(&self, input: &Array, residual: Option<&Array>) -> Result<Array> {
        let output = self.base.forward(input, residual)?;
        self.up.forward(&self.down.forward(input, None)?, Some(&output))
    }
}

struct Dora {
    op: Box<dyn LinearOp>,
    /// `[outputs]` of `f32`.
    gains: Array,
    bias: Option<Array>,
}

impl LinearOp for Dora {
    fn forward(&self, input: &Array, residual: Option<&Array>) -> Result<Array> {
        let output = self.op.forward(input, None)?;
        let mut output = output.multiply(&self.gains)?.as_dtype(output.dtype())?;
        for addend in self.bias.iter().chain(residual) {
            output = output.add(addend)?;
        }
        Ok(output)
    }
}

/// An MLP of separate projections, where a back end would fuse them.
pub(super) struct AdaptedMlp {
    linears: MlpParts<Box<dyn LinearOp>>,
    activation: Box<dyn ActivationOp>,
}

impl AdaptedMlp {
    pub(super) fn load(
        weights: &Weights,
        shards: &MlpParts<LinearShard>,
        activation: Activation,
    ) -> Result<Self> {
        Ok(Self {
            linears: shards.try_map(|shard| linear(weights, shard))?,
            activation: weights.ops.activation(weights, activation),
        })
    }
}

impl MlpOp for AdaptedMlp {
    fn forward(&self, input: &Array, residual: Option<&Array>) -> Result<Array> {
        let MlpParts { gate_proj, up_proj, down_proj } = &self.linears;
        let up = up_proj.forward(input, None)?;
        let gate = gate_proj.as_ref().map(|gate| gate.forward(input, None)).transpose()?;
        down_proj.forward(&self.activation.forward(gate.as_ref().unwrap_or(&up), &up)?, residual)
    }
}

pub(super) struct AdaptedEmbedding {
    base: Box<dyn EmbeddingOp>,
    /// `[tokens, rank]`.
    table: Box<dyn EmbeddingOp>,
    onto_width: Box<dyn LinearOp>,
}

impl AdaptedEmbedding {
    pub(super) fn load(
        weights: &Weights,
        base: Box<dyn EmbeddingOp>,
        update: &StoredUpdate,
    ) -> Result<Self> {
        let LowRank { down, up } = update.read(None)?;
        Ok(Self {
            base,
            table: weights.ops.embedding(weights, Matrix::Dense(weights.keep(&up)?))?,
            onto_width: dense(weights, weights.keep(&down.transpose()?)?)?,
        })
    }
}

impl EmbeddingOp for AdaptedEmbedding {
    fn forward(&self, tokens: &Array) -> Result<Array> {
        self.onto_width.forward(&self.table.forward(tokens)?, Some(&self.base.forward(tokens)?))
    }

    /// A head has an update of its own, or none.
    fn tied(&self) -> Box<dyn LinearOp> {
        self.base.tied()
    }
}

/// A checkpoint of one computed matrix, for an operation that reads its weights itself. The matrix
/// is under the prefix of `weights`, and is counted as this rank's.
pub(super) fn in_memory(weights: &Weights, matrix: &Array) -> Result<Loader> {
    let matrix = weights.keep(matrix)?;
    let dtype = match matrix.dtype() {
        Dtype::Float16 => StoredType::F16,
        Dtype::Bfloat16 => StoredType::BF16,
        _ => StoredType::F32,
    };
    let (name, shape) = (weights.path("weight"), ffi::matrix_shape(&matrix).into());
    let entry = HeaderEntry { name, dtype, shape, bytes: 0..matrix.nbytes() as u64 };
    let checkpoint = Checkpoint::in_memory(vec![entry], ffi::with_bytes(&matrix, <[u8]>::to_vec)?);
    let adaptation = weights.loader.checkpoint.adaptation().expect("the model has an adapter");
    Ok(Loader::new(checkpoint, &adaptation.config, weights.device(), weights.dtype()))
}
