//! MiniMax M2: queries and keys normalised over all heads at once, and experts in every layer.

use serde::Deserialize;

use super::mixtral;
use super::stack::Stack;
use crate::family::Family;
use crate::keys::{Keys, Result, Size, require};
use crate::layers::rope::RopeKeys;
use crate::layers::{AttentionConfig, LayerConfig, MixerConfig, MoeLayout, QkNorm, ScoringFunc};

#[derive(Deserialize)]
struct Config {
    hidden_act: Option<String>,
    scoring_func: Option<String>,
    qk_norm_type: Option<String>,
    use_qk_norm: Option<bool>,
    rms_norm_eps: Option<f32>,
    rotary_dim: Option<Size>,
}

pub(super) fn parse(keys: Keys, num_layers: usize) -> Result<Stack> {
    let config: Config = keys.read()?;
    require("hidden_act", &config.hidden_act, "silu")?;
    require("scoring_func", &config.scoring_func, "sigmoid")?;
    require("qk_norm_type", &config.qk_norm_type, "per_layer")?;
    let heads = AttentionConfig::read(keys)?;
    let rotary_dim = config.rotary_dim.map_or(heads.head_dim, Size::get);
    let rotated_share = rotary_dim as f64 / heads.head_dim as f64;
    let attention = MixerConfig::Attention(AttentionConfig {
        rope: Some(RopeKeys::read(keys)?.partial_rope(heads.head_dim, rotated_share)?),
        qk_norm: config.use_qk_norm.unwrap_or(true).then_some(QkNorm::Joint),
        ..heads
    });
    let moe = mixtral::experts(keys, MoeLayout::MiniMax, ScoringFunc::Sigmoid)?;
    let norm_eps = config.rms_norm_eps.unwrap_or(1e-6);
    Stack::new(Family::Decoder, norm_eps, num_layers, |_| Ok(LayerConfig::new(attention, moe)))
}
