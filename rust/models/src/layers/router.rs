//! Chooses each token's experts, and their weights. Every rank has the whole router.

use exo_checkpoint::{Dtype as StoredType, RouterConfig};
use mlx_rs::{Array, Dtype};

use super::linear::Split;
use super::weights::Weights;
use crate::error::Result;
use crate::load::Matrix;
use crate::mlx::ffi;
use crate::ops::{RouterOp, RouterSpec, Routing, ScoringFunc, TopK};

/// Tensors are given by their full names. See [`RouterSpec`] for what each does.
#[derive(Default)]
pub(crate) struct RouterOptions {
    pub(crate) requires_bias: bool,
    pub(crate) correction_bias: Option<String>,
    pub(crate) expert_scales: Option<String>,
    pub(crate) float32_logits: bool,
}

pub(crate) struct Router {
    op: Box<dyn RouterOp>,
    routing: Routing,
    /// `[vocab_size, top_k]` of `u32`: each token's experts, where the scores only weigh them.
    hash_table: Option<Array>,
}

impl Router {
    /// `weights` is the prefix of the projection onto the experts.
    pub(crate) fn load(
        weights: &Weights,
        hidden_size: usize,
        config: RouterConfig,
        options: RouterOptions,
    ) -> Result<Self> {
        let routing = routing_of(config);
        let shape = [routing.experts, hidden_size];
        let mut gate = Split::Replicated.find(weights, shape, options.requires_bias)?;
        // DeepSeek V4's correction has the name that the projection's own bias would have.
        gate.with_bias = options.correction_bias != Some(weights.path("bias"));
        let per_expert = |name: String| -> Result<_> {
            let values = weights.root().floats(&name, &[routing.experts], None)?;
            let values = values.as_dtype(Dtype::Float32)?;
            ffi::evaluate([&values])?;
            Ok(values)
        };
        let mut projection = gate.read()?;
        // The matrix is small, and in float32 it loses nothing of the update.
        if let Some(update) = &gate.update {
            let merged = update.merge(&gate.stored.to_floats(None)?, None)?;
            ffi::evaluate([&merged])?;
            weights.count_bytes(merged.nbytes());
            projection.matrix = Matrix::Dense(merged);
        }
        let spec = RouterSpec {
            gate: projection,
            routing,
            correction_bias: options.correction_bias.map(per_expert).transpose()?,
            expert_scales: options.expert_scales.map(per_expert).transpose()?,
            float32_logits: options.float32_logits,
        };
        Ok(Self { op: weights.ops.router(weights, spec)?, routing, hash_table: None })
    }

    /// Takes the experts from the tensor `name`, by each row's token.
    pub(crate) fn with_hash_table(
        self,
        weights: &Weights,
        name: &str,
        vocab_size: usize,
    ) -> Result<Self> {
        let dtype = match weights.info(name)?.dtype {
            StoredType::I64 => Dtype::Int64,
            StoredType::I32 => Dtype::Int32,
            StoredType::U32 => Dtype::Uint32,
            found => return Err(weights.fault(name, format!("has type {found}, not I64 or I32"))),
        };
        let shape = [vocab_size, self.routing.top_k];
        let table = weights.read(name, &shape, None, dtype)?.as_dtype(Dtype::Int64)?;
        ffi::evaluate([&table])?;
        let known = 0..self.routing.experts as i64;
        let unknown = table.as_slice::<i64>().iter().find(|expert| !known.contains(expert));
        if let Some(expert) = unknown {
            return Err(weights.fault(name, format!("names expert {expert}, of {}", known.end)));
        }
        let table = table.as_dtype(Dtype::Uint32)?;
        ffi::evaluate([&table])?;
        Ok(Self { hash_table: Some(table), ..self })
    }

    /// `tokens` is `[rows]` of `u32`, which only a hash table looks at.
    pub(crate) fn forward(&self, input: &Array, tokens: &Array) -> Result<TopK> {
        let given = self.hash_table.as_ref().map(|table| table.take_axis(tokens, 0)).transpose()?;
        self.op.forward(input, given)
    }
}

fn routing_of(config: RouterConfig) -> Routing {
    Routing {
        experts: config.num_experts,
        top_k: config.top_k,
        score: match config.scoring_func {
            exo_checkpoint::ScoringFunc::Softmax => ScoringFunc::Softmax,
            exo_checkpoint::ScoringFunc::Sigmoid => ScoringFunc::Sigmoid,
            exo_checkpoint::ScoringFunc::SqrtSoftplus => ScoringFunc::SqrtSoftplus,
        },
        groups: config.n_group,
        top_k_groups: config.topk_group,
        normalize: config.norm_topk_prob,
        scale: config.routed_scaling_factor,
    }
}
