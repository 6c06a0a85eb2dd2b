//! Step 3.5: sliding layers with more heads than the full ones, a gate on each head, and
//! rotation and activation limits that are set layer by layer.

use serde::Deserialize;
use serde_json::Value;

use super::stack::Stack;
use crate::family::Family;
use crate::keys::{Keys, PerLayer, Result, Size, SizeIfUsed, require};
use crate::layers::attention::WindowKeys;
use crate::layers::rope::{BaseKeys, RopeKeys};
use crate::layers::{
    Activation, AttentionConfig, FeedForwardConfig, LayerConfig, MixerConfig, MlpConfig, MoeConfig,
    MoeLayout, OutputGate, QkNorm, RopeConfig, RouterConfig, ScoringFunc,
};

#[derive(Deserialize)]
struct Config {
    rms_norm_eps: Option<f32>,
    head_dim: Size,
    use_head_wise_attn_gate: Option<bool>,
    rope_theta: PerLayer<f64>,
    partial_rotary_factors: PerLayer<f64>,
    /// The layer types whose RoPE is scaled; empty means all.
    #[serde(default)]
    yarn_only_types: Vec<String>,

    intermediate_size: SizeIfUsed,
    /// The layers with experts: a list, or its numbers in one string. Unset means all but the first.
    moe_layers_enum: Option<Value>,
    moe_router_activation: Option<String>,
    moe_num_experts: SizeIfUsed,
    moe_top_k: SizeIfUsed,
    moe_intermediate_size: SizeIfUsed,
    norm_expert_weight: Option<bool>,
    moe_router_scaling_factor: Option<f32>,
    share_expert_dim: SizeIfUsed,
    /// Another spelling of `share_expert_dim`.
    share_expert_dims: SizeIfUsed,
    swiglu_limits: PerLayer<Option<f32>>,
    /// Of the shared expert, and of a dense layer.
    swiglu_limits_shared: PerLayer<Option<f32>>,
}

/// At the top level, and for sliding layers in `attention_other_setting`.
#[derive(Deserialize)]
struct HeadKeys {
    num_attention_heads: Size,
    num_attention_groups: Size,
}

pub(super) fn parse(keys: Keys, num_layers: usize) -> Result<Stack> {
    let config: Config = keys.read()?;
    require("moe_router_activation", &config.moe_router_activation, "sigmoid")?;
    let windows: WindowKeys = keys.read()?;
    let moe_layers = config.moe_layers().map_err(|error| format!("moe_layers_enum: {error}"))?;
    Stack::new(Family::Step3p5, config.rms_norm_eps.unwrap_or(1e-5), num_layers, |layer| {
        let attention = MixerConfig::Attention(config.attention(keys, &windows, layer)?);
        let is_sparse = moe_layers.as_ref().map_or(layer > 0, |layers| layers.contains(&layer));
        let feed_forward = if is_sparse {
            FeedForwardConfig::Moe(config.moe(layer)?)
        } else {
            let size = config.intermediate_size.get("intermediate_size")?;
            FeedForwardConfig::Dense(config.unrouted_mlp(size, layer)?)
        };
        Ok(LayerConfig::new(attention, feed_forward))
    })
}

impl Config {
    fn moe_layers(&self) -> Result<Option<Vec<usize>>> {
        let layers = match &self.moe_layers_enum {
            None => return Ok(None),
            Some(Value::String(text)) => {
                let numbers = text.split(',').map(|number| number.trim().parse::<usize>());
                numbers.collect::<Result<Vec<_>, _>>().map_err(|error| error.to_string())?
            }
            Some(list) => Vec::deserialize(list).map_err(|error| error.to_string())?,
        };
        Ok(Some(layers))
    }

    fn attention(&self, keys: Keys, windows: &WindowKeys, layer: usize) -> Result<AttentionConfig> {
        let is_sliding = windows.is_sliding(layer)?.unwrap_or(layer.is_multiple_of(2));
        let sliding_heads = keys.section("attention_other_setting").filter(|_| is_sliding);
        let heads: HeadKeys = sliding_heads.unwrap_or(keys).read()?;
        let has_gate = self.use_head_wise_attn_gate.unwrap_or(true);
        Ok(AttentionConfig {
            sliding_window: windows.window(layer, is_sliding)?,
            rope: Some(self.rope(keys, layer, is_sliding)?),
            qk_norm: Some(QkNorm::PerHead),
            output_gate: has_gate.then_some(OutputGate::PerHead),
            ..AttentionConfig::new(
                heads.num_attention_heads.get(),
                heads.num_attention_groups.get(),
                self.head_dim.get(),
            )?
        })
    }

    fn rope(&self, keys: Keys, layer: usize, is_sliding: bool) -> Result<RopeConfig> {
        let layer_type = if is_sliding { "sliding_attention" } else { "full_attention" };
        let scaled_types = &self.yarn_only_types;
        let is_scaled = scaled_types.is_empty() || scaled_types.iter().any(|it| it == layer_type);
        let scaling = keys.section("rope_scaling").or(keys.section("rope_parameters"));
        let shares = &self.partial_rotary_factors;
        let rope = RopeKeys {
            top_level: BaseKeys {
                rope_theta: self.rope_theta.get("rope_theta", layer)?.copied(),
                partial_rotary_factor: shares.get("partial_rotary_factors", layer)?.copied(),
                max_position_embeddings: keys.0["max_position_embeddings"].as_f64(),
                ..BaseKeys::default()
            },
            rope_scaling: scaling.filter(|_| is_scaled),
            rope_parameters: None,
        };
        rope.partial_rope(self.head_dim.get(), 1.0)
    }

    fn unrouted_mlp(&self, size: usize, layer: usize) -> Result<MlpConfig> {
        Ok(capped_mlp(size, self.swiglu_limits_shared.get("swiglu_limits_shared", layer)?))
    }

    fn moe(&self, layer: usize) -> Result<MoeConfig> {
        let num_experts = self.moe_num_experts.get("moe_num_experts")?;
        let top_k = self.moe_top_k.get("moe_top_k")?;
        let size = self.moe_intermediate_size.get("moe_intermediate_size")?;
        let shared_size = self.share_expert_dim.or(
            "share_expert_dim",
            &self.share_expert_dims,
            "share_expert_dims",
        )?;
        Ok(MoeConfig {
            layout: MoeLayout::Step,
            router: RouterConfig {
                norm_topk_prob: self.norm_expert_weight.unwrap_or(true),
                routed_scaling_factor: self.moe_router_scaling_factor.unwrap_or(3.0),
                ..RouterConfig::new(num_experts, top_k, ScoringFunc::Sigmoid)
            },
            expert: capped_mlp(size, self.swiglu_limits.get("swiglu_limits", layer)?),
            shared_expert: Some(self.unrouted_mlp(shared_size, layer)?),
        })
    }
}

/// A limit that is null or 0 means none.
fn capped_mlp(intermediate_size: usize, limit: Option<&Option<f32>>) -> MlpConfig {
    let activation = match limit {
        Some(&Some(limit)) if limit > 0.0 => Activation::CappedSwiGlu { limit },
        _ => Activation::SwiGlu,
    };
    MlpConfig { intermediate_size, bias: false, activation }
}
