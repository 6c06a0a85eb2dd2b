//! Granite: Llama with constant factors. In Granite 4.0 most layers may be Mamba-2, and the
//! feed-forward part may be experts beside a shared MLP.

use serde::Deserialize;
use serde_json::Value;

use super::llama;
use super::stack::Stack;
use crate::family::Family;
use crate::keys::{Keys, PerLayer, Result, Size, SizeIfUsed, require};
use crate::layers::recurrent::{RecurrentSizes, time_step_bounds};
use crate::layers::rope::RopeKeys;
use crate::layers::{
    AttentionConfig, FeedForwardConfig, LayerConfig, MixerConfig, MlpConfig, MoeConfig, MoeLayout,
    MoePaths, RecurrentConfig, RecurrentRule, RouterConfig, ScoringFunc,
};
use crate::wiring::Wiring;

const PATHS: MoePaths = MoePaths {
    experts: "block_sparse_moe",
    router: "block_sparse_moe.router.layer",
    correction_bias: None,
    shared_expert: Some("shared_mlp"),
};

#[derive(Deserialize)]
struct Factors {
    attention_multiplier: Option<f32>,
    embedding_multiplier: Option<f32>,
    residual_multiplier: Option<f32>,
    logits_scaling: Option<f32>,
}

#[derive(Deserialize)]
struct HybridConfig {
    hidden_act: Option<String>,
    normalization_function: Option<String>,
    rms_norm_eps: Option<f32>,
    layer_types: PerLayer<String>,
    /// Another spelling of `layer_types`.
    layers_block_type: PerLayer<String>,
    #[serde(default)]
    attention_bias: bool,
    /// Anything but `"rope"` means no positions.
    position_embedding_type: Option<String>,
    #[serde(default)]
    rope_traditional: bool,
    intermediate_size: Size,
    shared_intermediate_size: SizeIfUsed,
    #[serde(default)]
    num_local_experts: usize,
    num_experts_per_tok: SizeIfUsed,
}

#[derive(Deserialize)]
struct MambaKeys {
    hidden_size: Size,
    mamba_n_heads: Size,
    mamba_n_groups: Option<Size>,
    mamba_d_state: Size,
    mamba_d_conv: Size,
    /// If it is `"auto"`, the heads share `mamba_expand` times the hidden size.
    #[serde(default)]
    mamba_d_head: Value,
    mamba_expand: Option<Size>,
    #[serde(default)]
    mamba_proj_bias: bool,
    mamba_conv_bias: Option<bool>,
    #[serde(default)]
    time_step_limit: [Value; 2],
}

pub(super) fn parse(keys: Keys, num_layers: usize) -> Result<Stack> {
    with_factors(keys, llama::parse(keys, num_layers)?)
}

pub(super) fn parse_hybrid(keys: Keys, num_layers: usize) -> Result<Stack> {
    let config: HybridConfig = keys.read()?;
    require("hidden_act", &config.hidden_act, "silu")?;
    require("normalization_function", &config.normalization_function, "rmsnorm")?;
    let heads = AttentionConfig::read(keys)?;
    let rotates = config.position_embedding_type.as_deref() == Some("rope");
    let rope = || RopeKeys::read(keys)?.rope(heads.head_dim, config.rope_traditional);
    let attention = MixerConfig::Attention(AttentionConfig {
        rope: rotates.then(rope).transpose()?,
        qkv_bias: config.attention_bias,
        output_bias: config.attention_bias,
        ..heads
    });
    let feed_forward = config.feed_forward()?;
    let norm_eps = config.rms_norm_eps.unwrap_or(1e-6);
    let stack = Stack::new(Family::Decoder, norm_eps, num_layers, |layer| {
        let kind = config.layer_types.get("layer_types", layer)?;
        let kind = kind.or(config.layers_block_type.get("layers_block_type", layer)?);
        let mixer = match kind.map(String::as_str) {
            Some("attention" | "full_attention") => attention,
            Some("mamba" | "linear_attention") | None => MixerConfig::Recurrent(mamba(keys)?),
            Some(kind) => return Err(format!("layer_types: {kind:?} is not supported")),
        };
        Ok(LayerConfig::new(mixer, feed_forward))
    })?;
    // Converting a dense model for MLX renames its MLP.
    let wiring = Wiring { recurrent: "mamba", mlp: &["shared_mlp", "mlp"], ..stack.wiring };
    with_factors(keys, Stack { wiring, ..stack })
}

fn with_factors(keys: Keys, mut stack: Stack) -> Result<Stack> {
    let factors: Factors = keys.read()?;
    let positive = |key: &str, given: Option<f32>| match given.unwrap_or(1.0) {
        factor if factor > 0.0 && factor.is_normal() => Ok(factor),
        factor => Err(format!("{key} must be positive, not {factor}")),
    };
    let scale = positive("attention_multiplier", factors.attention_multiplier)?;
    for attention in stack.attentions_mut() {
        attention.scale = scale;
    }
    stack.wiring = Wiring {
        embedding_multiplier: positive("embedding_multiplier", factors.embedding_multiplier)?,
        residual_multiplier: positive("residual_multiplier", factors.residual_multiplier)?,
        logits_scaling: positive("logits_scaling", factors.logits_scaling)?,
        ..stack.wiring
    };
    Ok(stack)
}

impl HybridConfig {
    fn feed_forward(&self) -> Result<FeedForwardConfig> {
        let size = self.intermediate_size.get();
        let shared_size = self.shared_intermediate_size.optional("shared_intermediate_size")?;
        let shared = MlpConfig::new(shared_size.unwrap_or(size));
        if self.num_local_experts == 0 {
            return Ok(FeedForwardConfig::Dense(shared));
        }
        let num_experts = Size::new("num_local_experts", self.num_local_experts)?.get();
        let top_k = self.num_experts_per_tok.get("num_experts_per_tok")?;
        Ok(FeedForwardConfig::Moe(MoeConfig {
            layout: MoeLayout::At(&PATHS),
            router: RouterConfig::new(num_experts, top_k, ScoringFunc::Softmax),
            expert: MlpConfig::new(size),
            shared_expert: Some(shared),
        }))
    }
}

fn mamba(keys: Keys) -> Result<RecurrentConfig> {
    let keys: MambaKeys = keys.read()?;
    let (dt_min, dt_max) = time_step_bounds(&keys.time_step_limit)?;
    let rule = RecurrentRule::Mamba2 {
        dt_min,
        dt_max,
        proj_bias: keys.mamba_proj_bias,
        conv_bias: keys.mamba_conv_bias.unwrap_or(true),
    };
    let width = keys.mamba_expand.map_or(2, Size::get) * keys.hidden_size.get();
    let head_dim = keys.mamba_d_head.as_u64().map(|size| size as usize);
    let head_dim = Size::new("mamba_d_head", head_dim.unwrap_or(width / keys.mamba_n_heads.get()))?;
    let num_groups = Size::new("mamba_n_groups", keys.mamba_n_groups.map_or(1, Size::get))?;
    let sizes = RecurrentSizes {
        num_groups: ("mamba_n_groups", num_groups),
        num_heads: ("mamba_n_heads", keys.mamba_n_heads),
        key_head_dim: ("mamba_d_state", keys.mamba_d_state),
        value_head_dim: ("mamba_d_head", head_dim),
        conv_kernel: ("mamba_d_conv", keys.mamba_d_conv),
    };
    RecurrentConfig::new(rule, sizes)
}
