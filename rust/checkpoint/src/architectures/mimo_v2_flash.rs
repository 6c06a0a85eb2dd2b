//! MiMo-V2-Flash: sliding layers with sinks between a few full ones, values that are narrower than
//! keys, and DeepSeek's experts.

use serde::Deserialize;

use super::stack::Stack;
use crate::family::Family;
use crate::keys::{Keys, PerLayer, Result, Size, SizeIfUsed, missing, require};
use crate::layers::feed_forward::deepseek_router;
use crate::layers::rope::RopeKeys;
use crate::layers::{
    AttentionConfig, FeedForwardConfig, LayerConfig, MixerConfig, MlpConfig, MoeConfig, MoeLayout,
};

#[derive(Deserialize)]
struct Config {
    hidden_act: Option<String>,
    layernorm_epsilon: Option<f32>,

    /// 1 for a sliding layer, whose sizes are under the keys with `swa`.
    hybrid_layer_pattern: PerLayer<u8>,
    num_attention_heads: Size,
    num_key_value_heads: Size,
    head_dim: Size,
    v_head_dim: Size,
    #[serde(default)]
    add_full_attention_sink_bias: bool,
    swa_num_attention_heads: Size,
    swa_num_key_value_heads: Size,
    swa_head_dim: Size,
    swa_v_head_dim: Size,
    swa_rope_theta: f64,
    #[serde(default)]
    add_swa_attention_sink_bias: bool,
    sliding_window_size: Size,
    #[serde(default)]
    attention_bias: bool,
    attention_value_scale: Option<f32>,

    /// 1 for a layer with experts.
    moe_layer_freq: PerLayer<u8>,
    intermediate_size: SizeIfUsed,
    moe_intermediate_size: Size,
    #[serde(default)]
    n_shared_experts: u8,
}

pub(super) fn parse(keys: Keys, num_layers: usize) -> Result<Stack> {
    let config: Config = keys.read()?;
    require("hidden_act", &config.hidden_act, "silu")?;
    let rope = RopeKeys::read(keys)?;
    let (full, sliding) = (config.full_attention(rope)?, config.sliding_attention(rope)?);
    Stack::new(Family::Decoder, config.layernorm_epsilon.unwrap_or(1e-5), num_layers, |layer| {
        let is_set = |key, flags: &PerLayer<u8>| -> Result<bool> {
            Ok(*flags.get(key, layer)?.ok_or_else(|| missing(key))? == 1)
        };
        let is_sliding = is_set("hybrid_layer_pattern", &config.hybrid_layer_pattern)?;
        let feed_forward = if is_set("moe_layer_freq", &config.moe_layer_freq)? {
            FeedForwardConfig::Moe(config.moe(keys)?)
        } else {
            let size = config.intermediate_size.get("intermediate_size")?;
            FeedForwardConfig::Dense(MlpConfig::new(size))
        };
        let attention = if is_sliding { sliding } else { full };
        Ok(LayerConfig::new(MixerConfig::Attention(attention), feed_forward))
    })
}

impl Config {
    fn attention(&self, sizes: [Size; 4], rope: RopeKeys) -> Result<AttentionConfig> {
        let [num_heads, num_kv_heads, head_dim, v_head_dim] = sizes.map(Size::get);
        Ok(AttentionConfig {
            v_head_dim: Some(v_head_dim),
            value_scale: self.attention_value_scale,
            rope: Some(rope.partial_rope(head_dim, 1.0)?),
            qkv_bias: self.attention_bias,
            ..AttentionConfig::new(num_heads, num_kv_heads, head_dim)?
        })
    }

    fn full_attention(&self, rope: RopeKeys) -> Result<AttentionConfig> {
        let sizes =
            [self.num_attention_heads, self.num_key_value_heads, self.head_dim, self.v_head_dim];
        let sinks = self.add_full_attention_sink_bias;
        Ok(AttentionConfig { sinks, ..self.attention(sizes, rope)? })
    }

    fn sliding_attention(&self, rope: RopeKeys) -> Result<AttentionConfig> {
        let sizes = [
            self.swa_num_attention_heads,
            self.swa_num_key_value_heads,
            self.swa_head_dim,
            self.swa_v_head_dim,
        ];
        let mut attention = self.attention(sizes, rope)?;
        attention.sinks = self.add_swa_attention_sink_bias;
        attention.sliding_window = Some(self.sliding_window_size.get());
        if let Some(rope) = &mut attention.rope {
            rope.theta = self.swa_rope_theta;
        }
        Ok(attention)
    }

    fn moe(&self, keys: Keys) -> Result<MoeConfig> {
        let (size, shared) = (self.moe_intermediate_size.get(), usize::from(self.n_shared_experts));
        Ok(MoeConfig {
            layout: MoeLayout::Deepseek,
            router: deepseek_router(keys)?,
            expert: MlpConfig::new(size),
            shared_expert: (shared > 0).then(|| MlpConfig::new(size * shared)),
        })
    }
}
