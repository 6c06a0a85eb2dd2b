//! Routed experts. Each is split between ranks along its intermediate size, with one sum for the
//! layer.

use exo_checkpoint::{MlpConfig, MoeConfig, MoeLayout};
use mlx_rs::Array;

use super::linear::{AllReduce, Linear, Split};
use super::mlp::{Mlp, activation_of};
use super::weights::Weights;
use crate::error::Result;
use crate::load::{ExpertsShard, MlpParts, Slice, find_experts};
use crate::ops::{Activation, ActivationOp, ExpertsOp, TopK};

pub(crate) struct Experts {
    routed: Box<dyn ExpertsOp>,
    latent: Option<LatentProjections>,
    shared: Option<SharedExpert>,
    all_reduce: AllReduce,
}

/// Into and out of the narrower space in which Nemotron's routed experts work.
struct LatentProjections {
    fc1: Linear,
    /// Every rank applies all of it to its own term, so that the layer still needs only one sum.
    fc2: Linear,
}

impl LatentProjections {
    fn load(weights: &Weights, hidden_size: usize, size: usize, bias: bool) -> Result<Self> {
        let (fc1, fc2) = (weights.at("fc1_latent_proj"), weights.at("fc2_latent_proj"));
        // This split leaves the bias to the first rank.
        let whole = Split::RowParallel(0..size).find(&fc2, [hidden_size, size], bias)?;
        Ok(Self {
            fc1: Linear::load(&fc1, [size, hidden_size], bias, Split::Replicated)?,
            fc2: Linear::from_op(fc2.ops.linear(&fc2, whole.read()?)?),
        })
    }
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
        let (width, latent) = match config.layout {
            MoeLayout::Latent { size, bias } => {
                (size, Some(LatentProjections::load(weights, hidden_size, size, bias)?))
            }
            _ => (hidden_size, None),
        };
        let MlpParts { gate_proj, up_proj, down_proj } =
            find_experts(weights, count, [intermediate_size, width], activation.is_gated())?;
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
        Ok(Self { routed, latent, shared: None, all_reduce: AllReduce::new(weights) })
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
            let Some(LatentProjections { fc1, fc2 }) = &self.latent else {
                let addends: Vec<_> = shared.iter().chain(residual).collect();
                return self.routed.forward(input, top_k, &addends);
            };
            let routed = self.routed.forward(&fc1.forward(input)?, top_k, &[])?;
            let output = fc2.forward_onto(&routed, shared.as_ref())?;
            Ok(match residual {
                Some(residual) => output.add(residual)?,
                None => output,
            })
        })
    }
}
