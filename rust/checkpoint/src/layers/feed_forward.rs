//! MLPs and mixtures of experts, and the two sets of keys that most sparse models follow.

use serde::Deserialize;

use crate::keys::{Keys, Result, Size, SizeIfUsed, require};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FeedForwardConfig {
    Dense(MlpConfig),
    Moe(MoeConfig),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MlpConfig {
    pub intermediate_size: usize,
    pub bias: bool,
    pub activation: Activation,
}

impl MlpConfig {
    /// SwiGLU, without biases.
    pub(crate) fn new(intermediate_size: usize) -> Self {
        Self { intermediate_size, bias: false, activation: Activation::SwiGlu }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// `silu(gate) * up`.
    SwiGlu,
    /// `gelu(gate) * up`, with the tanh approximation.
    GeGlu,
    /// `min(silu(gate), limit) * up`, with `up` clamped to the limit on both sides.
    CappedSwiGlu { limit: f32 },
    /// `silu(min(gate, limit)) * up`, with `up` clamped likewise.
    ClampedSwiGlu { limit: f32 },
    /// `gate * sigmoid(alpha * gate) * (up + 1)`, with both clamped likewise.
    ShiftedSwiGlu { alpha: f32, limit: f32 },
    /// `cap(gate) * sigmoid(gate) * cap(up)`, where a cap of `c` makes `x` into `c * tanh(x / c)`.
    SiTu { gate_cap: f32, up_cap: Option<f32> },
    /// `max(x, 0)^2`, with no gate.
    ReluSquared,
    /// GELU by the error function, with no gate.
    Gelu,
    /// GELU by the tanh approximation, with no gate.
    GeluTanh,
}

impl Activation {
    /// The GELU that `hidden_act` names, for an MLP without a gate.
    pub(crate) fn gelu(hidden_act: &Option<String>, default: Self) -> Result<Self> {
        match hidden_act.as_deref() {
            None => Ok(default),
            Some("gelu") => Ok(Self::Gelu),
            Some("gelu_new" | "gelu_pytorch_tanh" | "gelu_fast") => Ok(Self::GeluTanh),
            Some(other) => Err(format!("hidden_act {other:?} is not supported")),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MoeConfig {
    pub layout: MoeLayout,
    pub router: RouterConfig,
    pub expert: MlpConfig,
    /// What every token goes through as well.
    pub shared_expert: Option<MlpConfig>,
}

/// Which tensors a mixture has beside its experts, and what they are called.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MoeLayout {
    /// `gate`, and `shared_expert` weighted by `shared_expert_gate`.
    Qwen,
    /// `gate` with `e_score_correction_bias`, and `shared_experts`.
    Deepseek,
    /// As `Deepseek`, but a `hashed` layer looks a token's experts up in `gate.tid2eid`.
    DeepseekV4 { hashed: bool },
    /// As `Deepseek`, but the routed experts work on `size` values, between `fc1_latent_proj` and
    /// `fc2_latent_proj`. `bias` is for those two.
    Latent { size: usize, bias: bool },
    /// As `Deepseek`, under `mlp` or `block_sparse_moe`. With a `latent_size`, the routed experts
    /// work between `routed_expert_down_proj` and `routed_expert_up_proj`, and their sum may pass
    /// through `routed_expert_norm`.
    Kimi { latent_size: Option<usize>, has_latent_norm: bool },
    /// `router`, which has a bias.
    GptOss,
    /// `router` and `shared_expert`. A token has one expert, whose weight multiplies its input.
    Llama4,
    /// `gate` and `e_score_correction_bias`, under `block_sparse_moe`.
    MiniMax,
    /// `gate` with `router_bias`, and `share_expert`.
    Step,
    /// `router.proj`, with `router.scale` and `router.per_expert_scale`.
    Gemma,
    /// Wherever the architecture says.
    At(&'static MoePaths),
}

/// The names of a mixture's parts, within their layer.
#[derive(Debug, PartialEq, Eq)]
pub struct MoePaths {
    /// What holds the experts, in any of the arrangements that the loader knows.
    pub experts: &'static str,
    pub router: &'static str,
    /// A tensor that is added to the scores for choosing experts, but not for weighting them.
    pub correction_bias: Option<&'static str>,
    pub shared_expert: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RouterConfig {
    pub num_experts: usize,
    /// How many experts a token goes to.
    pub top_k: usize,
    pub scoring_func: ScoringFunc,
    /// The experts form this many equal groups, and a token stays within its best `topk_group`.
    pub n_group: usize,
    pub topk_group: usize,
    /// Whether the chosen scores are made to sum to one.
    pub norm_topk_prob: bool,
    /// Multiplies the weights last.
    pub routed_scaling_factor: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScoringFunc {
    Softmax,
    Sigmoid,
    SqrtSoftplus,
}

impl RouterConfig {
    /// Normalised, and without groups.
    pub(crate) fn new(num_experts: usize, top_k: usize, scoring_func: ScoringFunc) -> Self {
        Self {
            num_experts,
            top_k,
            scoring_func,
            n_group: 1,
            topk_group: 1,
            norm_topk_prob: true,
            routed_scaling_factor: 1.0,
        }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let Self { num_experts, top_k, n_group, topk_group, .. } = *self;
        if !num_experts.is_multiple_of(n_group) || topk_group > n_group {
            return Err(format!(
                "{num_experts} experts cannot form {n_group} equal groups of which {topk_group} \
                 are kept"
            ));
        }
        let available = num_experts / n_group * topk_group;
        if top_k > available {
            return Err(format!("a token cannot choose {top_k} of {available} experts"));
        }
        Ok(())
    }
}

/// Softmax routing, and perhaps a shared expert with a gate. Dense without `num_experts`.
#[derive(Deserialize)]
pub(crate) struct QwenMlpKeys {
    intermediate_size: SizeIfUsed,
    num_experts: Option<usize>,
    /// transformers saves `num_experts` under this name.
    num_local_experts: Option<usize>,
    num_experts_per_tok: SizeIfUsed,
    moe_intermediate_size: SizeIfUsed,
    shared_expert_intermediate_size: Option<usize>,
    norm_topk_prob: Option<bool>,
    decoder_sparse_step: SizeIfUsed,
    #[serde(default)]
    mlp_only_layers: Vec<usize>,
}

impl QwenMlpKeys {
    pub(crate) fn feed_forward(&self, layer: usize) -> Result<FeedForwardConfig> {
        let (count_key, num_experts) = match self.num_experts {
            Some(count) => ("num_experts", count),
            None => ("num_local_experts", self.num_local_experts.unwrap_or(0)),
        };
        if num_experts == 0 || !self.is_sparse(layer)? {
            let size = self.intermediate_size.get("intermediate_size")?;
            return Ok(FeedForwardConfig::Dense(MlpConfig::new(size)));
        }
        let num_experts = Size::new(count_key, num_experts)?.get();
        let shared_expert = match self.shared_expert_intermediate_size {
            None | Some(0) => None,
            Some(size) => {
                Some(MlpConfig::new(Size::new("shared_expert_intermediate_size", size)?.get()))
            }
        };
        let top_k = self.num_experts_per_tok.get("num_experts_per_tok")?;
        Ok(FeedForwardConfig::Moe(MoeConfig {
            layout: MoeLayout::Qwen,
            router: RouterConfig {
                // Qwen3.5 always normalises, and does not say so; Qwen3 does only if it says so.
                norm_topk_prob: self.norm_topk_prob.unwrap_or(shared_expert.is_some()),
                ..RouterConfig::new(num_experts, top_k, ScoringFunc::Softmax)
            },
            expert: MlpConfig::new(self.moe_intermediate_size.get("moe_intermediate_size")?),
            shared_expert,
        }))
    }

    fn is_sparse(&self, layer: usize) -> Result<bool> {
        let step = self.decoder_sparse_step.optional("decoder_sparse_step")?.unwrap_or(1);
        Ok((layer + 1).is_multiple_of(step) && !self.mlp_only_layers.contains(&layer))
    }
}

/// A few dense layers, and then [`deepseek_router`] with shared experts.
#[derive(Deserialize)]
pub(crate) struct DeepseekMlpKeys {
    intermediate_size: SizeIfUsed,
    #[serde(default)]
    first_k_dense_replace: usize,
    moe_layer_freq: Option<Size>,
    n_routed_experts: Option<Size>,
    #[serde(default)]
    n_shared_experts: u8,
    moe_intermediate_size: SizeIfUsed,
}

impl DeepseekMlpKeys {
    /// `keys` are those that `self` was read from.
    pub(crate) fn feed_forward(&self, keys: Keys, layer: usize) -> Result<FeedForwardConfig> {
        let is_sparse = self.n_routed_experts.is_some()
            && layer >= self.first_k_dense_replace
            && layer.is_multiple_of(self.moe_layer_freq.map_or(1, Size::get));
        if !is_sparse {
            let size = self.intermediate_size.get("intermediate_size")?;
            return Ok(FeedForwardConfig::Dense(MlpConfig::new(size)));
        }
        let router = deepseek_router(keys)?;
        let size = self.moe_intermediate_size.get("moe_intermediate_size")?;
        let num_shared = usize::from(self.n_shared_experts);
        Ok(FeedForwardConfig::Moe(MoeConfig {
            layout: MoeLayout::Deepseek,
            router,
            expert: MlpConfig::new(size),
            shared_expert: (num_shared > 0).then(|| MlpConfig::new(size * num_shared)),
        }))
    }
}

#[derive(Deserialize)]
struct DeepseekRouterKeys {
    scoring_func: Option<String>,
    topk_method: Option<String>,
    n_routed_experts: Size,
    num_experts_per_tok: Size,
    n_group: Option<Size>,
    topk_group: Option<Size>,
    norm_topk_prob: Option<bool>,
    routed_scaling_factor: Option<f32>,
}

/// Sigmoid scores with a learnt correction, within the best groups of experts.
pub(crate) fn deepseek_router(keys: Keys) -> Result<RouterConfig> {
    let keys: DeepseekRouterKeys = keys.read()?;
    require("scoring_func", &keys.scoring_func, "sigmoid")?;
    require("topk_method", &keys.topk_method, "noaux_tc")?;
    let top_k = keys.num_experts_per_tok.get();
    Ok(RouterConfig {
        num_experts: keys.n_routed_experts.get(),
        top_k,
        scoring_func: ScoringFunc::Sigmoid,
        n_group: keys.n_group.map_or(1, Size::get),
        topk_group: keys.topk_group.map_or(1, Size::get),
        norm_topk_prob: top_k > 1 && keys.norm_topk_prob.unwrap_or(true),
        routed_scaling_factor: keys.routed_scaling_factor.unwrap_or(1.0),
    })
}
