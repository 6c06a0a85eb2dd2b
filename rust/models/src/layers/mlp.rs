//! The dense feed-forward layer, split between ranks along its intermediate size.

use exo_checkpoint::MlpConfig;
use mlx_rs::Array;

use super::linear::{AllReduce, Split};
use super::weights::Weights;
use crate::error::Result;
use crate::load::{MLP_NAMES, MlpParts, StoredMatrix};
use crate::ops::{Activation, MlpOp};

pub(crate) struct Mlp {
    op: Box<dyn MlpOp>,
    all_reduce: AllReduce,
}

impl Mlp {
    pub(crate) fn load(weights: &Weights, hidden_size: usize, config: MlpConfig) -> Result<Self> {
        let [usual, numbered @ [_, _, down], _] = MLP_NAMES;
        let names = if StoredMatrix::exists(&weights.at(down)) { numbered } else { usual };
        Self::named(weights, names, hidden_size, config)
    }

    /// For an activation that takes one operand.
    pub(crate) fn ungated(
        weights: &Weights,
        [up, down]: [&str; 2],
        hidden_size: usize,
        config: MlpConfig,
    ) -> Result<Self> {
        assert!(!activation_of(config).is_gated());
        Self::named(weights, [up, up, down], hidden_size, config)
    }

    fn named(
        weights: &Weights,
        [gate, up, down]: [&str; 3],
        hidden_size: usize,
        config: MlpConfig,
    ) -> Result<Self> {
        let MlpConfig { intermediate_size, bias, .. } = config;
        let activation = activation_of(config);
        let (down, down_shape) = (weights.at(down), [hidden_size, intermediate_size]);
        let part =
            StoredMatrix::find(&down, down_shape)?.column_part("groups of feed-forward columns")?;
        let column_parallel = |name| {
            let split = Split::ColumnParallel(part.clone());
            split.find(&weights.at(name), [intermediate_size, hidden_size], bias)
        };
        let shards = MlpParts {
            gate_proj: activation.is_gated().then(|| column_parallel(gate)).transpose()?,
            up_proj: column_parallel(up)?,
            down_proj: Split::RowParallel(part).find(&down, down_shape, bias)?,
        };
        let op = weights.ops.mlp(weights, &shards, activation)?;
        Ok(Self { op, all_reduce: AllReduce::new(weights) })
    }

    /// The layer's output, plus `residual`.
    pub(crate) fn forward_onto(&self, input: &Array, residual: Option<&Array>) -> Result<Array> {
        self.all_reduce.sum(residual, |residual| self.op.forward(input, residual))
    }

    /// This rank's term of the sum over ranks.
    pub(super) fn partial(&self, input: &Array) -> Result<Array> {
        self.op.forward(input, None)
    }
}

pub(super) fn activation_of(config: MlpConfig) -> Activation {
    use exo_checkpoint::Activation as Named;
    match config.activation {
        Named::SwiGlu => Activation::SwiGlu,
        Named::GeGlu => Activation::GeGlu,
        Named::CappedSwiGlu { limit } => Activation::CappedSwiGlu { limit },
        Named::ClampedSwiGlu { limit } => Activation::ClampedSwiGlu { limit },
        Named::ShiftedSwiGlu { alpha, limit } => Activation::ShiftedSwiGlu { alpha, limit },
        Named::ReluSquared => Activation::ReluSquared,
        Named::Gelu => Activation::Gelu,
        Named::GeluTanh => Activation::GeluTanh,
    }
}
