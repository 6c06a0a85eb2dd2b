//! Nemotron-H: each layer is Mamba-2, attention without positions, or a feed-forward layer alone.

use serde::Deserialize;
use serde_json::{Map, Value};

use super::stack::Stack;
use crate::family::Family;
use crate::keys::{Keys, Result, Size, SizeIfUsed, missing, require};
use crate::layers::feed_forward::deepseek_router;
use crate::layers::recurrent::{RecurrentSizes, time_step_bounds};
use crate::layers::{
    Activation, AttentionConfig, FeedForwardConfig, LayerConfig, MixerConfig, MlpConfig, MoeConfig,
    MoeLayout, RecurrentConfig, RecurrentRule,
};

#[derive(Deserialize)]
struct Config {
    /// A letter for each layer. Newer files have a word for each, under one of the next two keys.
    hybrid_override_pattern: Option<String>,
    layers_block_type: Option<Vec<String>>,
    layer_types: Option<Vec<String>>,
    rms_norm_eps: Option<f32>,
    layer_norm_epsilon: Option<f32>,
    #[serde(default)]
    attention_bias: bool,

    mamba_hidden_act: Option<String>,
    n_groups: Size,
    mamba_num_heads: Size,
    ssm_state_size: Size,
    mamba_head_dim: Size,
    conv_kernel: Size,
    /// transformers writes an infinite bound as an object, where older versions wrote Infinity.
    #[serde(default)]
    time_step_limit: [Value; 2],
    mamba_proj_bias: Option<bool>,
    #[serde(default)]
    use_bias: bool,
    use_conv_bias: Option<bool>,

    mlp_hidden_act: Option<String>,
    #[serde(default)]
    mlp_bias: bool,
    intermediate_size: SizeIfUsed,
    moe_latent_size: Option<Size>,
    moe_intermediate_size: SizeIfUsed,
    #[serde(default)]
    n_shared_experts: usize,
    moe_shared_expert_intermediate_size: SizeIfUsed,
}

pub(super) fn parse(keys: Keys, num_layers: usize) -> Result<Stack> {
    let config: Config = keys.read()?;
    require("mlp_hidden_act", &config.mlp_hidden_act, "relu2")?;
    require("mamba_hidden_act", &config.mamba_hidden_act, "silu")?;
    let kinds = config.layer_kinds(num_layers)?;
    let mamba = MixerConfig::Recurrent(config.mamba()?);
    let mixer = |mixer| LayerConfig { mixer: Some(mixer), feed_forward: None };
    let feed_forward = |part| LayerConfig { mixer: None, feed_forward: Some(part) };
    let norm_eps = config.rms_norm_eps.or(config.layer_norm_epsilon).unwrap_or(1e-5);
    let layer_of_kind = |layer: usize| match kinds[layer].as_str() {
        "M" | "mamba" | "linear_attention" => Ok(mixer(mamba)),
        "*" | "attention" | "full_attention" => {
            Ok(mixer(MixerConfig::Attention(AttentionConfig {
                qkv_bias: config.attention_bias,
                output_bias: config.attention_bias,
                ..AttentionConfig::read(keys)?
            })))
        }
        "-" | "mlp" => {
            let mlp = config.mlp(config.intermediate_size.get("intermediate_size")?);
            Ok(feed_forward(FeedForwardConfig::Dense(mlp)))
        }
        "E" | "moe" => Ok(feed_forward(FeedForwardConfig::Moe(config.moe(keys)?))),
        kind => Err(format!("layer {layer} is of an unknown kind, {kind:?}")),
    };
    let stack = Stack::new(Family::NemotronH, norm_eps, num_layers, layer_of_kind)?;
    Ok(Stack { draft_layer: draft_layer(&stack.layers), ..stack })
}

/// Nemotron 3 Ultra lists its layers, and does not count them.
pub(super) fn complete(config: &mut Map<String, Value>) {
    if let Some(count) = config.get("layers_block_type").and_then(Value::as_array).map(Vec::len) {
        config.entry("num_hidden_layers").or_insert(count.into());
    }
}

/// The head is an attention layer and then a feed-forward one, each like the model's last.
fn draft_layer(layers: &[LayerConfig]) -> Option<LayerConfig> {
    let mut mixers = layers.iter().filter_map(|layer| layer.mixer);
    let attention = mixers.rfind(|mixer| matches!(mixer, MixerConfig::Attention(_)))?;
    let feed_forward = layers.iter().rev().find_map(|layer| layer.feed_forward)?;
    Some(LayerConfig::new(attention, feed_forward))
}

impl Config {
    fn layer_kinds(&self, num_layers: usize) -> Result<Vec<String>> {
        let (key, kinds): (_, Vec<String>) = if let Some(letters) = &self.hybrid_override_pattern {
            ("hybrid_override_pattern", letters.chars().map(String::from).collect())
        } else if let Some(words) = &self.layers_block_type {
            ("layers_block_type", words.clone())
        } else if let Some(words) = &self.layer_types {
            ("layer_types", words.clone())
        } else {
            return Err(missing("hybrid_override_pattern"));
        };
        if kinds.len() != num_layers {
            return Err(format!("{key} must list {num_layers} layers, not {}", kinds.len()));
        }
        Ok(kinds)
    }

    fn mamba(&self) -> Result<RecurrentConfig> {
        let (dt_min, dt_max) = time_step_bounds(&self.time_step_limit)?;
        let rule = RecurrentRule::Mamba2 {
            dt_min,
            dt_max,
            proj_bias: self.mamba_proj_bias.unwrap_or(self.use_bias),
            conv_bias: self.use_conv_bias.unwrap_or(true),
        };
        let sizes = RecurrentSizes {
            num_groups: ("n_groups", self.n_groups),
            num_heads: ("mamba_num_heads", self.mamba_num_heads),
            key_head_dim: ("ssm_state_size", self.ssm_state_size),
            value_head_dim: ("mamba_head_dim", self.mamba_head_dim),
            conv_kernel: ("conv_kernel", self.conv_kernel),
        };
        RecurrentConfig::new(rule, sizes)
    }

    fn mlp(&self, intermediate_size: usize) -> MlpConfig {
        MlpConfig { intermediate_size, bias: self.mlp_bias, activation: Activation::ReluSquared }
    }

    fn moe(&self, keys: Keys) -> Result<MoeConfig> {
        let router = deepseek_router(keys)?;
        let size = self.moe_intermediate_size.get("moe_intermediate_size")?;
        let mut shared_expert = None;
        if self.n_shared_experts > 0 {
            let size = &self.moe_shared_expert_intermediate_size;
            shared_expert = Some(self.mlp(size.get("moe_shared_expert_intermediate_size")?));
        }
        let expert = MlpConfig { bias: false, ..self.mlp(size) };
        let layout = match self.moe_latent_size {
            Some(size) => MoeLayout::Latent { size: size.get(), bias: self.mlp_bias },
            None => MoeLayout::Deepseek,
        };
        Ok(MoeConfig { layout, router, expert, shared_expert })
    }
}
