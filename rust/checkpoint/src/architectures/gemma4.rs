//! Gemma 4: sliding and full layers of different shapes, of which the last may share caches.

use serde::Deserialize;
use serde_json::Value;

use super::stack::Stack;
use crate::family::{Family, Gemma4Config};
use crate::keys::{Keys, Result, Size, SizeIfUsed, missing, require};
use crate::layers::attention::WindowKeys;
use crate::layers::rope::RopeKeys;
use crate::layers::{
    Activation, AttentionConfig, FeedForwardConfig, LayerConfig, MixerConfig, MlpConfig, MoeConfig,
    MoeLayout, QkNorm, RouterConfig, ScoringFunc,
};

#[derive(Deserialize)]
struct Config {
    hidden_activation: Option<String>,
    rms_norm_eps: Option<f32>,
    hidden_size_per_layer_input: Option<u16>,

    num_attention_heads: Size,
    num_key_value_heads: Size,
    head_dim: Size,
    /// Of full layers, if their keys double as values.
    num_global_key_value_heads: Option<Size>,
    global_head_dim: Option<Size>,
    #[serde(default)]
    attention_k_eq_v: bool,
    /// `"vision"` or `"all"`. Anything else means causal.
    #[serde(default)]
    use_bidirectional_attention: Value,
    /// So many layers at the end read the cache of the last earlier one of their type.
    #[serde(default)]
    num_kv_shared_layers: usize,

    intermediate_size: Size,
    /// For the layers that share a cache.
    #[serde(default)]
    use_double_wide_mlp: bool,
    #[serde(default)]
    enable_moe_block: bool,
    num_experts: SizeIfUsed,
    top_k_experts: SizeIfUsed,
    moe_intermediate_size: SizeIfUsed,
    /// Another spelling of `moe_intermediate_size`.
    expert_intermediate_size: SizeIfUsed,
}

/// Newer files give the full layers' sizes in `per_layer_config`, once for each of them.
#[derive(Deserialize)]
struct FullLayerKeys {
    num_key_value_heads: Option<Size>,
    head_dim: Option<Size>,
}

pub(super) fn parse(keys: Keys, num_layers: usize) -> Result<Stack> {
    parse_with(keys, keys.read()?, num_layers)
}

/// The 12B model, which has no inputs for each layer, and need not say so.
pub(super) fn parse_unified(keys: Keys, num_layers: usize) -> Result<Stack> {
    let mut config: Config = keys.read()?;
    config.hidden_size_per_layer_input.get_or_insert(0);
    parse_with(keys, config, num_layers)
}

/// An assistant's layers. They all read caches of another model, which their configs do not name.
pub(crate) fn parse_assistant(keys: Keys, num_layers: usize) -> Result<Stack> {
    parse_with(keys, Config { num_kv_shared_layers: 0, ..keys.read()? }, num_layers)
}

fn parse_with(keys: Keys, config: Config, num_layers: usize) -> Result<Stack> {
    require("hidden_activation", &config.hidden_activation, "gelu_pytorch_tanh")?;
    if config.use_bidirectional_attention == "all" {
        return Err("use_bidirectional_attention \"all\" is not supported".into());
    }
    let windows: WindowKeys = keys.read()?;
    let is_sliding = (0..num_layers)
        .map(|layer| windows.is_sliding(layer)?.ok_or_else(|| missing("layer_types")))
        .collect::<Result<Vec<_>>>()?;
    let sliding = config.sliding_attention(keys, &windows)?;
    let full = config.full_attention(keys)?;
    let first_sharing = num_layers.saturating_sub(config.num_kv_shared_layers);
    let family = Family::Gemma4(Gemma4Config {
        hidden_size_per_layer_input: config.hidden_size_per_layer_input.unwrap_or(256).into(),
        moe: if config.enable_moe_block { Some(config.moe()?) } else { None },
    });
    Stack::new(family, config.rms_norm_eps.unwrap_or(1e-6), num_layers, |layer| {
        let mut attention = if is_sliding[layer] { sliding } else { full };
        let mut mlp = geglu(config.intermediate_size.get());
        if layer >= first_sharing {
            let source = (0..first_sharing)
                .rfind(|&earlier| is_sliding[earlier] == is_sliding[layer])
                .ok_or("num_kv_shared_layers leaves a layer no cache to share")?;
            attention.kv_source_layer = Some(source);
            if config.use_double_wide_mlp {
                mlp.intermediate_size *= 2;
            }
        }
        Ok(LayerConfig::new(MixerConfig::Attention(attention), FeedForwardConfig::Dense(mlp)))
    })
}

impl Config {
    fn attention(&self, num_kv_heads: usize, head_dim: usize) -> Result<AttentionConfig> {
        let heads = AttentionConfig::new(self.num_attention_heads.get(), num_kv_heads, head_dim)?;
        Ok(AttentionConfig { scale: 1.0, qk_norm: Some(QkNorm::PerHead), ..heads })
    }

    fn sliding_attention(&self, keys: Keys, windows: &WindowKeys) -> Result<AttentionConfig> {
        let head_dim = self.head_dim.get();
        let rope = rope_keys(keys.0["rope_parameters"].get("sliding_attention"));
        Ok(AttentionConfig {
            sliding_window: Some(windows.sliding_window.get("sliding_window")?),
            rope: Some(rope.rope(head_dim, false)?),
            bidirectional_images: self.use_bidirectional_attention == "vision",
            ..self.attention(self.num_key_value_heads.get(), head_dim)?
        })
    }

    fn full_attention(&self, keys: Keys) -> Result<AttentionConfig> {
        let listed = keys.0["per_layer_config"].as_object().and_then(|all| all.values().next());
        let listed: FullLayerKeys = Keys(listed.unwrap_or(&Value::Null)).read()?;
        let num_kv_heads = listed
            .num_key_value_heads
            .or(self.num_global_key_value_heads.filter(|_| self.attention_k_eq_v))
            .unwrap_or(self.num_key_value_heads);
        let head_dim = listed.head_dim.or(self.global_head_dim).map_or(512, Size::get);
        let default = serde_json::json!({
            "rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25,
        });
        let rope = rope_keys(keys.0["rope_parameters"].get("full_attention").or(Some(&default)));
        Ok(AttentionConfig {
            rope: Some(rope.rope(head_dim, false)?),
            k_eq_v: self.attention_k_eq_v,
            ..self.attention(num_kv_heads.get(), head_dim)?
        })
    }

    fn moe(&self) -> Result<MoeConfig> {
        let num_experts = self.num_experts.get("num_experts")?;
        let top_k = self.top_k_experts.get("top_k_experts")?;
        let size = self.moe_intermediate_size.or(
            "moe_intermediate_size",
            &self.expert_intermediate_size,
            "expert_intermediate_size",
        )?;
        Ok(MoeConfig {
            layout: MoeLayout::Gemma,
            router: RouterConfig::new(num_experts, top_k, ScoringFunc::Softmax),
            expert: geglu(size),
            shared_expert: None,
        })
    }
}

/// Each layer type has `rope_parameters` of its own.
fn rope_keys(parameters: Option<&Value>) -> RopeKeys<'_> {
    RopeKeys { rope_parameters: parameters.map(Keys), ..RopeKeys::default() }
}

fn geglu(intermediate_size: usize) -> MlpConfig {
    MlpConfig { intermediate_size, bias: false, activation: Activation::GeGlu }
}
