//! Phi-3, 3.5 and 4: Llama with fused projections, and LongRoPE for the long contexts.

use serde::Deserialize;

use super::stack::Stack;
use crate::family::Family;
use crate::keys::{Keys, Result, Size, require};
use crate::layers::attention::WindowKeys;
use crate::layers::rope::RopeKeys;
use crate::layers::{
    AttentionConfig, AttentionNames, FeedForwardConfig, LayerConfig, MixerConfig, MlpConfig,
};

const NAMES: AttentionNames = AttentionNames { qkv: Some("qkv_proj"), ..AttentionNames::LLAMA };

#[derive(Deserialize)]
struct Config {
    hidden_act: Option<String>,
    rms_norm_eps: Option<f32>,
    intermediate_size: Size,
    max_position_embeddings: Option<Size>,
}

pub(super) fn parse(keys: Keys, num_layers: usize) -> Result<Stack> {
    let config: Config = keys.read()?;
    require("hidden_act", &config.hidden_act, "silu")?;
    let windows: WindowKeys = keys.read()?;
    let heads = AttentionConfig::read(keys)?;
    let rope = RopeKeys::read(keys)?.partial_rope(heads.head_dim, 1.0)?;
    let mlp = FeedForwardConfig::Dense(MlpConfig::new(config.intermediate_size.get()));
    let context = config.max_position_embeddings.map_or(usize::MAX, Size::get);
    Stack::new(Family::Decoder, config.rms_norm_eps.unwrap_or(1e-5), num_layers, |layer| {
        // Some state a window of twice their context, which would only hamper the prefix cache.
        let sliding_window = windows.window(layer, true)?.filter(|&window| window < context);
        let attention =
            AttentionConfig { sliding_window, rope: Some(rope), names: &NAMES, ..heads };
        Ok(LayerConfig::new(MixerConfig::Attention(attention), mlp))
    })
}
