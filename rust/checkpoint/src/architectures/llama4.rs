//! Llama 4: most layers rotate and attend within a chunk, and every few layers one sees the whole
//! context without positions. A token goes to one expert, and to a shared one.

use serde::Deserialize;
use serde_json::Value;

use super::stack::Stack;
use crate::family::Family;
use crate::keys::{Keys, PerLayer, Result, Size, SizeIfUsed, require};
use crate::layers::rope::RopeKeys;
use crate::layers::{
    AttentionConfig, FeedForwardConfig, LayerConfig, MixerConfig, MlpConfig, MoeConfig, MoeLayout,
    QkNorm, QueryScaling, RopeScaling, RouterConfig, ScoringFunc,
};
use crate::wiring::Wiring;

/// The default size of a chunk, and period of the queries' scaling.
const CHUNK: usize = 8192;

#[derive(Deserialize)]
struct Config {
    hidden_act: Option<String>,
    rms_norm_eps: Option<f32>,
    #[serde(default)]
    attention_bias: bool,
    use_qk_norm: Option<bool>,
    /// Despite its name, 1 for a layer that rotates.
    no_rope_layers: PerLayer<u8>,
    no_rope_layer_interval: Option<Size>,
    layer_types: PerLayer<String>,
    attention_chunk_size: Option<Size>,
    /// A boolean, or in the first configs a number.
    attn_temperature_tuning: Option<Value>,
    floor_scale: Option<Size>,
    attn_scale: Option<f32>,

    moe_layers: Option<Vec<usize>>,
    interleave_moe_layer_step: SizeIfUsed,
    intermediate_size_mlp: SizeIfUsed,
    /// Of an expert.
    intermediate_size: SizeIfUsed,
    num_local_experts: SizeIfUsed,
    num_experts_per_tok: SizeIfUsed,
}

pub(super) fn parse(keys: Keys, num_layers: usize) -> Result<Stack> {
    let config: Config = keys.read()?;
    require("hidden_act", &config.hidden_act, "silu")?;
    let bias = config.attention_bias;
    let heads =
        AttentionConfig { qkv_bias: bias, output_bias: bias, ..AttentionConfig::read(keys)? };
    let (rotating, without_positions) = (config.rotating(keys, heads)?, config.unrotated(heads));
    let chunk = match keys.0.get("attention_chunk_size") {
        Some(Value::Null) => None,
        _ => Some(config.attention_chunk_size.map_or(CHUNK, Size::get)),
    };
    let interval = config.no_rope_layer_interval.map_or(4, Size::get);
    let norm_eps = config.rms_norm_eps.unwrap_or(1e-5);
    let stack = Stack::new(Family::Decoder, norm_eps, num_layers, |layer| {
        let rotates = match config.no_rope_layers.get("no_rope_layers", layer)? {
            Some(&listed) => listed != 0,
            None => !(layer + 1).is_multiple_of(interval),
        };
        let sliding_window = match config.layer_types.get("layer_types", layer)?.map(String::as_str)
        {
            None => chunk.filter(|_| rotates),
            Some("chunked_attention") => chunk,
            Some("full_attention") => None,
            Some(kind) => return Err(format!("layer_types: {kind:?} is not supported")),
        };
        let attention = AttentionConfig {
            sliding_window,
            is_chunked: sliding_window.is_some(),
            ..if rotates { rotating } else { without_positions }
        };
        Ok(LayerConfig::new(MixerConfig::Attention(attention), config.feed_forward(layer)?))
    })?;
    Ok(Stack { wiring: Wiring { mlp: &["feed_forward"], ..Wiring::LLAMA }, ..stack })
}

impl Config {
    fn rotating(&self, keys: Keys, heads: AttentionConfig) -> Result<AttentionConfig> {
        let mut rope = RopeKeys::read(keys)?.or_theta(5e5).rope(heads.head_dim, true)?;
        let qk_norm = self.use_qk_norm.unwrap_or(true).then_some(QkNorm::Unweighted);
        // The model normalises after rotating, and we before. That differs only in undoing these.
        match &mut rope.scaling {
            RopeScaling::Yarn(yarn) if qk_norm.is_some() => yarn.attention_factor = 1.0,
            RopeScaling::LongRope(long) if qk_norm.is_some() => long.attention_factor = 1.0,
            _ => {}
        }
        Ok(AttentionConfig { rope: Some(rope), qk_norm, ..heads })
    }

    fn unrotated(&self, heads: AttentionConfig) -> AttentionConfig {
        let is_on = |setting: &Value| *setting != false && *setting != 0;
        let is_tuned = self.attn_temperature_tuning.as_ref().is_none_or(is_on);
        let scaling = QueryScaling {
            beta: self.attn_scale.unwrap_or(0.1),
            period: self.floor_scale.map_or(CHUNK, Size::get),
            first: 1,
        };
        AttentionConfig { query_scaling: is_tuned.then_some(scaling), ..heads }
    }

    fn feed_forward(&self, layer: usize) -> Result<FeedForwardConfig> {
        let is_sparse = match &self.moe_layers {
            Some(listed) => listed.contains(&layer),
            None => {
                let step = self.interleave_moe_layer_step.optional("interleave_moe_layer_step")?;
                (layer + 1).is_multiple_of(step.unwrap_or(1))
            }
        };
        if !is_sparse {
            let size = self.intermediate_size_mlp.get("intermediate_size_mlp")?;
            return Ok(FeedForwardConfig::Dense(MlpConfig::new(size)));
        }
        if let Some(top_k @ 2..) = self.num_experts_per_tok.optional("num_experts_per_tok")? {
            return Err(format!("num_experts_per_tok must be 1, not {top_k}"));
        }
        let num_experts = self.num_local_experts.get("num_local_experts")?;
        let expert = MlpConfig::new(self.intermediate_size.get("intermediate_size")?);
        Ok(FeedForwardConfig::Moe(MoeConfig {
            layout: MoeLayout::Llama4,
            router: RouterConfig {
                norm_topk_prob: false,
                ..RouterConfig::new(num_experts, 1, ScoringFunc::Sigmoid)
            },
            expert,
            shared_expert: Some(expert),
        }))
    }
}
