//! Routed experts. Each is split between ranks along its intermediate size, with one sum for the
//! layer.

use exo_checkpoint::{MlpConfig, MoeConfig};
use mlx_rs::Array;

use super::linear::{AllReduce, Linear};
use super::mlp::{Mlp, activation_of};
use super::weights::Weights;
use crate::error::Result;
use crate::load::{ExpertsShard, MlpParts, Slice, find_experts};
use crate::ops::{Activation, ActivationOp, ExpertsOp, TopK};

pub(crate) struct Experts {
    routed: Box<dyn ExpertsOp>,
    shared: Option<SharedExpert>,
    all_reduce: AllReduce,
}

/// An expert that every token goes to.
pub(crate) struct SharedExpert {
    mlp: Mlp,
    gate: Option<(Linear, Box<dyn ActivationOp>)>,
}

impl SharedExpert {
    pub(crate) fn load(weights: &Weights, hidden_size: usize, config: MlpConfig) -> Result<Self> {
        Ok(Self { mlp: Mlp::load(weights, hidden_size, config)?, gate: None })
    }

    /// Weights it by the sigmoid of a projection with one output.
    pub(crate) fn with_gate(self, weights: &Weights, hidden_size: usize) -> Result<Self> {
        let gate = Linear::replicated(weights, [1, hidden_size])?;
        let sigmoid = weights.ops.activation(weights, Activation::SigmoidGate);
        Ok(Self { gate: Some((gate, sigmoid)), ..self })
    }

    /// This rank's term of the sum over ranks.
    fn partial(&self, input: &Array) -> Result<Array> {
        let output = self.mlp.partial(input)?;
        let Some((gate, sigmoid)) = &self.gate else { return Ok(output) };
        sigmoid.forward(&gate.forward(input)?, &output)
    }
}

impl Experts {
    /// `weights` is the feed-forward layer's prefix; see [`find_experts`] for what is under it.
    pub(crate) fn load(weights: &Weights, hidden_size: usize, config: &MoeConfig) -> Result<Self> {
        let MlpConfig { intermediate_size, bias, .. } = config.expert;
        let activation = activation_of(config.expert);
        let count = config.router.num_experts;
        let MlpParts { gate_proj, up_proj, down_proj } =
            find_experts(weights, count, [intermediate_size, hidden_size], activation.is_gated())?;
        if bias {
            for stored in gate_proj.iter().chain([&up_proj, &down_proj]).flatten() {
                stored.require_bias()?;
            }
        }
        let part = down_proj[0].column_part("groups of an expert's columns")?;
        let column_parallel =
            |stored| ExpertsShard { stored, slice: Slice::new(0, part.clone()), with_biases: true };
        let shards = MlpParts {
            gate_proj: gate_proj.as_deref().map(column_parallel),
            up_proj: column_parallel(&up_proj),
            down_proj: ExpertsShard {
                stored: &down_proj,
                slice: Slice::new(1, part.clone()),
                with_biases: weights.is_first_rank(),
            },
        };
        let routed = weights.ops.experts(weights, &shards, activation)?;
        Ok(Self { routed, shared: None, all_reduce: AllReduce::new(weights) })
    }

    pub(crate) fn with_shared(self, shared: SharedExpert) -> Self {
        Self { shared: Some(shared), ..self }
    }

    /// The layer's output, plus `residual`.
    pub(crate) fn forward_onto(
        &self,
        input: &Array,
        top_k: &TopK,
        residual: Option<&Array>,
    ) -> Result<Array> {
        self.all_reduce.sum(residual, |residual| {
            let shared = self.shared.as_ref().map(|shared| shared.partial(input)).transpose()?;
            let addends: Vec<_> = shared.iter().chain(residual).collect();
            self.routed.forward(input, top_k, &addends)
        })
    }
}
