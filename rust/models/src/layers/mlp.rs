//! The dense feed-forward layer, split between ranks along its intermediate size.

use exo_checkpoint::MlpConfig;
use mlx_rs::Array;

use super::adapted::AdaptedMlp;
use super::linear::{AllReduce, Split};
use super::weights::Weights;
use crate::error::Result;
use crate::load::{FUSED_MLP_NAMES, LinearShard, MLP_NAMES, MlpParts, StoredMatrix};
use crate::ops::{Activation, MlpOp};

pub(crate) struct Mlp {
    op: Box<dyn MlpOp>,
    all_reduce: AllReduce,
}

impl Mlp {
    pub(crate) fn load(weights: &Weights, hidden_size: usize, config: MlpConfig) -> Result<Self> {
        let is_stored = |[both, _]: &[&str; 2]| StoredMatrix::exists(&weights.at(both));
        if let Some([both, down]) = FUSED_MLP_NAMES.into_iter().find(is_stored) {
            return Self::named(weights, [both, both, down], hidden_size, config);
        }
        let [usual, numbered @ [_, _, down], _] = MLP_NAMES;
        let names = if StoredMatrix::exists(&weights.at(down)) { numbered } else { usual };
        Self::named(weights, names, hidden_size, config)
    }

    /// Whether there is one under this prefix, going by its down projection.
    pub(crate) fn exists(weights: &Weights) -> bool {
        let fused = FUSED_MLP_NAMES.map(|[_, down]| down);
        let mut names = MLP_NAMES.map(|[_, _, down]| down).into_iter().chain(fused);
        names.any(|down| StoredMatrix::exists(&weights.at(down)))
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

    /// A gate with the up projection's name is the first half of that matrix.
    pub(crate) fn named(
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
        let first_up = if activation.is_gated() && gate == up { intermediate_size } else { 0 };
        let column_parallel = |name, first: usize| {
            let split = Split::ColumnParallel(first + part.start..first + part.end);
            split.find(&weights.at(name), [first_up + intermediate_size, hidden_size], bias)
        };
        let shards = MlpParts {
            gate_proj: activation.is_gated().then(|| column_parallel(gate, 0)).transpose()?,
            up_proj: column_parallel(up, first_up)?,
            down_proj: Split::RowParallel(part).find(&down, down_shape, bias)?,
        };
        Self::from_shards(weights, &shards, activation)
    }

    pub(crate) fn from_shards(
        weights: &Weights,
        shards: &MlpParts<LinearShard>,
        activation: Activation,
    ) -> Result<Self> {
        let op = if shards.any(|shard| shard.update.is_some()) {
            Box::new(AdaptedMlp::load(weights, shards, activation)?)
        } else {
            weights.ops.mlp(weights, shards, activation)?
        };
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
        Named::SiTu { gate_cap, up_cap } => Activation::SiTu { gate_cap, up_cap },
        Named::ReluSquared => Activation::ReluSquared,
        Named::Gelu => Activation::Gelu,
        Named::GeluTanh => Activation::GeluTanh,
    }
}
