//! A layer's second half, and the two families of configuration that most sparse models follow.

use exo_kernels::{Routing, Score};
use mlx_rs::Array;

use super::{Experts, Linear, Mlp, MlpShape, Router, Split};
use crate::Result;
use crate::config::Config;
use crate::weights::Weights;

pub(crate) enum FeedForward {
    Dense(Box<Mlp>),
    Sparse(Box<(Router, Experts)>),
}

impl FeedForward {
    pub(crate) fn dense(weights: &Weights, shape: MlpShape) -> Result<Self> {
        Ok(Self::Dense(Box::new(Mlp::with(weights, shape)?)))
    }

    pub(crate) fn sparse(router: Router, experts: Experts) -> Self {
        Self::Sparse(Box::new((router, experts)))
    }

    /// Softmax routing, and perhaps a shared expert with a gate. Dense without `num_experts`.
    pub(crate) fn qwen(weights: &Weights, index: usize) -> Result<Self> {
        let config = weights.config();
        let width = config.size("hidden_size")?;
        let shape = |key| config.size(key).map(|inner| MlpShape::new(width, inner));
        // transformers saves the count under the second name.
        let count_key = config.first_of(["num_experts", "num_local_experts"]);
        let is_sparse = config.or(count_key, 0usize)? > 0
            && (index + 1)
                .is_multiple_of(config.optional_size("decoder_sparse_step")?.unwrap_or(1))
            && !config.or("mlp_only_layers", Vec::<usize>::new())?.contains(&index);
        if !is_sparse {
            return Self::dense(weights, shape("intermediate_size")?);
        }
        let count = config.size(count_key)?;
        let has_shared = config.or("shared_expert_intermediate_size", 0usize)? > 0;
        let routing = Routing {
            // Qwen3.5 always normalises, and does not say so; Qwen3 does only if it says so.
            normalize: config.or("norm_topk_prob", has_shared)?,
            ..Routing::new(count, config.size("num_experts_per_tok")?, Score::Softmax)
        };
        let router = Router::load(&weights.at("gate"), width, routing)?;
        let mut experts = Experts::load(weights, count, shape("moe_intermediate_size")?)?;
        if has_shared {
            let mlp =
                Mlp::with(&weights.at("shared_expert"), shape("shared_expert_intermediate_size")?)?;
            let gate =
                Linear::load(&weights.at("shared_expert_gate"), [1, width], false, Split::Whole)?;
            experts = experts.with_shared(mlp, Some(gate));
        }
        Ok(Self::sparse(router, experts))
    }

    /// A few dense layers, and then [`deepseek_router`] with shared experts.
    pub(crate) fn deepseek(weights: &Weights, index: usize) -> Result<Self> {
        let config = weights.config();
        let width = config.size("hidden_size")?;
        let is_sparse = index >= config.or("first_k_dense_replace", 0)?
            && index.is_multiple_of(config.optional_size("moe_layer_freq")?.unwrap_or(1));
        let Some(count) = config.optional_size("n_routed_experts")?.filter(|_| is_sparse) else {
            return Self::dense(weights, MlpShape::new(width, config.size("intermediate_size")?));
        };
        let (router, inner) = (deepseek_router(weights)?, config.size("moe_intermediate_size")?);
        let mut experts = Experts::load(weights, count, MlpShape::new(width, inner))?;
        if let shared @ 1.. = config.or::<u8>("n_shared_experts", 0)? {
            let shape = MlpShape::new(width, inner * usize::from(shared));
            experts = experts.with_shared(Mlp::with(&weights.at("shared_experts"), shape)?, None);
        }
        Ok(Self::sparse(router, experts))
    }

    /// The layer's output, plus `residual`.
    pub(crate) fn forward_onto(&self, input: &Array, residual: Option<&Array>) -> Result<Array> {
        match self {
            Self::Dense(mlp) => mlp.forward_onto(input, residual),
            Self::Sparse(sparse) => {
                let (router, experts) = &**sparse;
                experts.forward_onto(input, &router.choose(input)?, residual)
            }
        }
    }
}

/// Sigmoid scores with a learnt correction, within the best groups of experts.
pub(crate) fn deepseek_router(weights: &Weights) -> Result<Router> {
    let (config, gate) = (weights.config(), weights.at("gate"));
    Router::load(&gate, config.size("hidden_size")?, deepseek_routing(config)?)?
        .with_correction(&gate, "e_score_correction_bias")
}

fn deepseek_routing(config: Config) -> Result<Routing> {
    config.require("scoring_func", "sigmoid")?;
    config.require("topk_method", "noaux_tc")?;
    let chosen = config.size("num_experts_per_tok")?;
    Ok(Routing {
        groups: config.optional_size("n_group")?.unwrap_or(1),
        kept_groups: config.optional_size("topk_group")?.unwrap_or(1),
        normalize: chosen > 1 && config.or("norm_topk_prob", true)?,
        scale: config.or("routed_scaling_factor", 1.0)?,
        ..Routing::new(config.size("n_routed_experts")?, chosen, Score::Sigmoid)
    })
}
