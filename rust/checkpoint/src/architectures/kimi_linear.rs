//! Kimi Linear and Kimi K3: delta layers, with latent attention that has no positions in every few.
//! K3 adds attention residuals, a capped activation, and experts that work in a latent space.

use serde::Deserialize;
use serde_json::{Map, Value};

use super::deepseek_v3::LATENT_NORM_EPS;
use super::stack::Stack;
use crate::family::Family;
use crate::keys::{Keys, Result, Size, SizeIfUsed, missing, require};
use crate::layers::recurrent::RecurrentSizes;
use crate::layers::{
    Activation, FeedForwardConfig, IndexerSharing, LatentConfig, LayerConfig, MixerConfig,
    MlpConfig, MoeConfig, MoeLayout, RecurrentConfig, RecurrentRule, RouterConfig, ScoringFunc,
};
use crate::wiring::Wiring;

#[derive(Deserialize)]
struct Config {
    rms_norm_eps: Option<f32>,
    attn_res_block_size: Option<Size>,

    num_attention_heads: Size,
    q_lora_rank: Option<Size>,
    kv_lora_rank: Size,
    qk_nope_head_dim: Size,
    qk_rope_head_dim: Size,
    v_head_dim: Size,
    mla_use_nope: Option<bool>,
    #[serde(default)]
    mla_use_output_gate: bool,

    hidden_act: Option<String>,
    activation_situ_beta: Option<f32>,
    activation_situ_linear_beta: Option<f32>,
    intermediate_size: SizeIfUsed,
    #[serde(default)]
    first_k_dense_replace: usize,
    moe_layer_freq: Option<Size>,
    #[serde(default)]
    num_experts: usize,
    num_experts_per_token: SizeIfUsed,
    #[serde(default)]
    num_shared_experts: u8,
    moe_intermediate_size: SizeIfUsed,
    moe_router_activation_func: Option<String>,
    moe_renormalize: Option<bool>,
    routed_scaling_factor: Option<f32>,
    num_expert_group: Option<Size>,
    topk_group: Option<Size>,
    routed_expert_hidden_size: Option<Size>,
    #[serde(default)]
    latent_moe_use_norm: bool,
}

#[derive(Deserialize)]
struct LinearAttnConfig {
    /// Counted from 1. The others have latent attention.
    kda_layers: Vec<usize>,
    num_heads: Size,
    head_dim: Size,
    short_conv_kernel_size: Size,
    gate_lower_bound: Option<f32>,
    #[serde(default)]
    use_full_rank_gate: bool,
}

pub(super) fn parse(keys: Keys, num_layers: usize) -> Result<Stack> {
    let config: Config = keys.read()?;
    let section =
        keys.section("linear_attn_config").ok_or_else(|| missing("linear_attn_config"))?;
    let in_section = |fault| format!("linear_attn_config.{fault}");
    let linear: LinearAttnConfig = section.read().map_err(in_section)?;
    let delta = MixerConfig::Recurrent(linear.delta().map_err(in_section)?);
    let attention = MixerConfig::Latent(config.attention()?);
    let activation = config.activation(keys)?;
    let family = match config.attn_res_block_size {
        Some(size) => Family::AttentionResiduals { block_size: size.get() },
        None => Family::Decoder,
    };
    let stack = Stack::new(family, config.rms_norm_eps.unwrap_or(1e-5), num_layers, |layer| {
        let mixer = if linear.kda_layers.contains(&(layer + 1)) { delta } else { attention };
        Ok(LayerConfig::new(mixer, config.feed_forward(layer, activation)?))
    })?;
    Ok(Stack { wiring: Wiring { recurrent: "self_attn", ..Wiring::LLAMA }, ..stack })
}

/// Kimi Linear has a name of its own for its context.
pub(super) fn complete(config: &mut Map<String, Value>) {
    if let Some(context) = config.get("model_max_length").cloned() {
        config.entry("max_position_embeddings").or_insert(context);
    }
}

impl LinearAttnConfig {
    fn delta(&self) -> Result<RecurrentConfig> {
        let lower_bound = self.gate_lower_bound;
        if let Some(bound) = lower_bound.filter(|bound| !(f32::MIN..0.0).contains(bound)) {
            return Err(format!("gate_lower_bound must be negative and finite, not {bound}"));
        }
        let sizes = RecurrentSizes {
            num_groups: ("num_heads", self.num_heads),
            num_heads: ("num_heads", self.num_heads),
            key_head_dim: ("head_dim", self.head_dim),
            value_head_dim: ("head_dim", self.head_dim),
            conv_kernel: ("short_conv_kernel_size", self.short_conv_kernel_size),
        };
        let full_rank_gate = self.use_full_rank_gate;
        RecurrentConfig::new(RecurrentRule::KimiDelta { lower_bound, full_rank_gate }, sizes)
    }
}

impl Config {
    fn attention(&self) -> Result<LatentConfig> {
        if self.mla_use_nope == Some(false) {
            return Err("mla_use_nope false is not supported".into());
        }
        let qk_nope_head_dim = self.qk_nope_head_dim.get();
        let qk_rope_head_dim = self.qk_rope_head_dim.get();
        Ok(LatentConfig {
            num_heads: self.num_attention_heads.get(),
            q_lora_rank: self.q_lora_rank.map(Size::get),
            kv_lora_rank: self.kv_lora_rank.get(),
            qk_nope_head_dim,
            qk_rope_head_dim,
            v_head_dim: self.v_head_dim.get(),
            scale: ((qk_nope_head_dim + qk_rope_head_dim) as f32).sqrt().recip(),
            norm_eps: LATENT_NORM_EPS,
            attention_bias: false,
            output_gate: self.mla_use_output_gate,
            rope: None,
            query_scaling: None,
            indexer: None,
            indexer_sharing: IndexerSharing::None,
        })
    }

    fn activation(&self, Keys(config): Keys) -> Result<Activation> {
        let is_k3 = config["model_type"] == "kimi_k3" || config["outer_model_type"] == "kimi_k3";
        let cap = |key: &str, given: Option<f32>| match given {
            Some(cap) if !cap.is_normal() || cap < 0.0 => {
                Err(format!("{key} must be positive and finite, not {cap}"))
            }
            _ => Ok(given),
        };
        match self.hidden_act.as_deref().unwrap_or(if is_k3 { "situ" } else { "silu" }) {
            "silu" => Ok(Activation::SwiGlu),
            "situ" => Ok(Activation::SiTu {
                gate_cap: cap("activation_situ_beta", self.activation_situ_beta)?.unwrap_or(1.0),
                up_cap: cap("activation_situ_linear_beta", self.activation_situ_linear_beta)?,
            }),
            other => Err(format!("hidden_act {other:?} is not supported")),
        }
    }

    fn feed_forward(&self, layer: usize, activation: Activation) -> Result<FeedForwardConfig> {
        let mlp = |size| MlpConfig { activation, ..MlpConfig::new(size) };
        let is_sparse = self.num_experts > 0
            && layer >= self.first_k_dense_replace
            && layer.is_multiple_of(self.moe_layer_freq.map_or(1, Size::get));
        if !is_sparse {
            let size = self.intermediate_size.get("intermediate_size")?;
            return Ok(FeedForwardConfig::Dense(mlp(size)));
        }
        require("moe_router_activation_func", &self.moe_router_activation_func, "sigmoid")?;
        let top_k = self.num_experts_per_token.get("num_experts_per_token")?;
        let size = self.moe_intermediate_size.get("moe_intermediate_size")?;
        let num_shared = usize::from(self.num_shared_experts);
        let latent_size = self.routed_expert_hidden_size.map(Size::get);
        let has_latent_norm = self.latent_moe_use_norm && latent_size.is_some();
        Ok(FeedForwardConfig::Moe(MoeConfig {
            layout: MoeLayout::Kimi { latent_size, has_latent_norm },
            router: RouterConfig {
                n_group: self.num_expert_group.map_or(1, Size::get),
                topk_group: self.topk_group.map_or(1, Size::get),
                norm_topk_prob: top_k > 1 && self.moe_renormalize.unwrap_or(true),
                routed_scaling_factor: self.routed_scaling_factor.unwrap_or(1.0),
                ..RouterConfig::new(
                    Size::new("num_experts", self.num_experts)?.get(),
                    top_k,
                    ScoringFunc::Sigmoid,
                )
            },
            expert: mlp(size),
            shared_expert: (num_shared > 0).then(|| mlp(size * num_shared)),
        }))
    }
}
