//! Routed experts. Each is split between ranks along its intermediate size, with one sum for the
//! layer.

use exo_checkpoint::{MlpConfig, MoeConfig, MoeLayout};
use mlx_rs::{Array, ops};

use super::adapted;
use super::linear::{AllReduce, Linear, Split};
use super::mlp::{Mlp, activation_of};
use super::norm::RmsNorm;
use super::weights::Weights;
use crate::error::Result;
use crate::load::{ExpertsShard, LinearShard, MlpParts, Slice, StoredMatrix, find_experts};
use crate::ops::{Activation, ActivationOp, ExpertsOp, TopK};

pub(crate) struct Experts {
    routed: Box<dyn ExpertsOp>,
    latent: Option<LatentProjections>,
    shared: Option<SharedExpert>,
    /// Whether a token's one weight multiplies its expert's input, rather than the output.
    weighs_input: bool,
    all_reduce: AllReduce,
}

/// Into and out of the narrower space in which Nemotron's and Kimi K3's routed experts work.
struct LatentProjections {
    fc1: Linear,
    /// Every rank applies all of it to its own term, so that the layer still needs only one sum.
    fc2: Linear,
    /// Of the experts' sum, which the ranks must then find before `fc2`.
    norm: Option<RmsNorm>,
}

impl LatentProjections {
    fn load([fc1, fc2]: [Weights; 2], hidden_size: usize, size: usize, bias: bool) -> Result<Self> {
        // This split leaves the bias to the first rank.
        let whole = Split::RowParallel(0..size).find(&fc2, [hidden_size, size], bias)?;
        Ok(Self {
            fc1: Linear::load(&fc1, [size, hidden_size], bias, Split::Replicated)?,
            fc2: Linear::from_op(adapted::linear(&fc2, &whole)?),
            norm: None,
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
                let places = ["fc1_latent_proj", "fc2_latent_proj"].map(|name| weights.at(name));
                (size, Some(LatentProjections::load(places, hidden_size, size, bias)?))
            }
            MoeLayout::Kimi { latent_size: Some(size), .. } => {
                let places = ["routed_expert_down_proj", "routed_expert_up_proj"]
                    .map(|name| weights.at(name));
                (size, Some(LatentProjections::load(places, hidden_size, size, false)?))
            }
            _ => (hidden_size, None),
        };
        // Some conversions stack the shared expert after the routed ones.
        let is_shared_stacked = config.shared_expert == Some(config.expert)
            && (weights.info("switch_mlp.down_proj.weight"))
                .is_ok_and(|stack| stack.shape.first() == Some(&(count + 1)));
        let stacked = count + usize::from(is_shared_stacked);
        let MlpParts { mut gate_proj, mut up_proj, mut down_proj } =
            find_experts(weights, stacked, [intermediate_size, width], activation.is_gated())?;
        if bias {
            for stored in gate_proj.iter().chain([&up_proj, &down_proj]).flatten() {
                stored.require_bias()?;
            }
        }
        let part = down_proj[0].column_part("groups of an expert's columns")?;
        let mut shared = None;
        if is_shared_stacked {
            let slice = |axis| Slice::new(axis, part.clone());
            let shards = MlpParts {
                gate_proj: gate_proj.as_mut().map(|stack| take_last(stack, slice(0), true)),
                up_proj: take_last(&mut up_proj, slice(0), true),
                down_proj: take_last(&mut down_proj, slice(1), weights.is_first_rank()),
            };
            let mlp = Mlp::from_shards(weights, &shards, activation)?;
            shared = Some(SharedExpert { mlp, gate: None });
        }
        // An adapter's updates have these names, however the base stores its experts.
        let updates = |name: &str, shape| -> Result<Vec<_>> {
            (0..count)
                .map(|expert| weights.at("experts").at(expert).at(name).update(shape))
                .collect()
        };
        let column_parallel = |name, stored| -> Result<_> {
            let updates = updates(name, [intermediate_size, width])?;
            Ok(ExpertsShard {
                stored,
                slice: Slice::new(0, part.clone()),
                with_biases: true,
                updates,
            })
        };
        let shards = MlpParts {
            gate_proj: gate_proj
                .as_deref()
                .map(|it| column_parallel("gate_proj", it))
                .transpose()?,
            up_proj: column_parallel("up_proj", &up_proj)?,
            down_proj: ExpertsShard {
                stored: &down_proj,
                slice: Slice::new(1, part.clone()),
                with_biases: weights.is_first_rank(),
                updates: updates("down_proj", [width, intermediate_size])?,
            },
        };
        let routed = weights.ops.experts(weights, &shards, activation)?;
        let weighs_input = config.layout == MoeLayout::Llama4;
        Ok(Self { routed, latent, shared, weighs_input, all_reduce: AllReduce::new(weights) })
    }

    /// Whether the shared expert has been found among the routed ones.
    pub(crate) fn has_shared(&self) -> bool {
        self.shared.is_some()
    }

    pub(crate) fn with_shared(self, shared: SharedExpert) -> Self {
        Self { shared: Some(shared), ..self }
    }

    pub(crate) fn with_latent_norm(mut self, norm: RmsNorm) -> Self {
        self.latent.as_mut().expect("the experts work on a latent").norm = Some(norm);
        self
    }

    /// The sums over ranks of the experts' `latent`, and of the shared expert with `residual`. They
    /// travel side by side, so that the layer still needs only one collective.
    fn sum_apart(
        &self,
        latent: Array,
        input: &Array,
        residual: Option<&Array>,
    ) -> Result<(Array, Option<Array>)> {
        let Some(shared) = &self.shared else {
            return Ok((self.all_reduce.sum(None, |_| Ok(latent))?, residual.cloned()));
        };
        let both = ops::concatenate(&[&latent, &shared.partial(input)?], 1)?;
        let both = self.all_reduce.sum(None, |_| Ok(both))?;
        let [latent, shared]: [Array; 2] =
            both.split_at_indices(&[latent.dim(1)], 1)?.try_into().expect("one cut");
        Ok((latent, Some(residual.map_or(Ok(shared.clone()), |residual| shared.add(residual))?)))
    }

    /// The layer's output, plus `residual`.
    pub(crate) fn forward_onto(
        &self,
        input: &Array,
        top_k: &TopK,
        residual: Option<&Array>,
    ) -> Result<Array> {
        if let Some(LatentProjections { fc1, fc2, norm: Some(norm) }) = &self.latent {
            let routed = self.routed.forward(&fc1.forward(input)?, top_k, &[])?;
            let (routed, rest) = self.sum_apart(routed, input, residual)?;
            return fc2.forward_onto(&norm.forward(&routed)?, rest.as_ref());
        }
        self.all_reduce.sum(residual, |residual| {
            let shared = self.shared.as_ref().map(|shared| shared.partial(input)).transpose()?;
            let Some(LatentProjections { fc1, fc2, .. }) = &self.latent else {
                let addends: Vec<_> = shared.iter().chain(residual).collect();
                if !self.weighs_input {
                    return self.routed.forward(input, top_k, &addends);
                }
                let weights = top_k.weights.as_dtype(input.dtype())?;
                let unit =
                    TopK { experts: top_k.experts.clone(), weights: ops::ones_like(&weights)? };
                return self.routed.forward(&input.multiply(weights)?, &unit, &addends);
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

fn take_last<'a>(
    stack: &mut Vec<StoredMatrix<'a>>,
    slice: Slice,
    with_bias: bool,
) -> LinearShard<'a> {
    let stored = stack.pop().expect("the stack has one more than the routed experts");
    LinearShard { stored, slice: Some(slice), with_bias, update: None }
}
