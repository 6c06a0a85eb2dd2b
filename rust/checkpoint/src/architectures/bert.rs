//! BERT and RoBERTa: encoders with learned positions.

use serde::Deserialize;

use super::stack::Stack;
use crate::family::{BertConfig, Family};
use crate::keys::{Keys, Result, Size, require};
use crate::layers::{
    Activation, AttentionConfig, FeedForwardConfig, LayerConfig, MixerConfig, MlpConfig,
};

#[derive(Deserialize)]
struct Config {
    position_embedding_type: Option<String>,
    #[serde(default)]
    is_decoder: bool,
    max_position_embeddings: Size,
    type_vocab_size: Option<Size>,
    layer_norm_eps: Option<f32>,
    intermediate_size: Size,
    hidden_act: Option<String>,
}

#[derive(Deserialize)]
struct RobertaKeys {
    pad_token_id: Option<u16>,
}

pub(super) fn parse(keys: Keys, num_layers: usize) -> Result<Stack> {
    stack(keys, num_layers, 0)
}

/// RoBERTa counts positions from after its padding token's id.
pub(super) fn parse_roberta(keys: Keys, num_layers: usize) -> Result<Stack> {
    let pad_token_id = keys.read::<RobertaKeys>()?.pad_token_id.unwrap_or(1);
    stack(keys, num_layers, usize::from(pad_token_id) + 1)
}

pub(super) fn stack(keys: Keys, num_layers: usize, first_position: usize) -> Result<Stack> {
    let config: Config = keys.read()?;
    require("position_embedding_type", &config.position_embedding_type, "absolute")?;
    if config.is_decoder {
        return Err("is_decoder is not supported".into());
    }
    let max_position_embeddings = config.max_position_embeddings.get();
    if max_position_embeddings <= first_position {
        return Err("pad_token_id leaves no positions".into());
    }
    let family = Family::Bert(BertConfig {
        max_position_embeddings,
        first_position,
        type_vocab_size: config.type_vocab_size.map_or(2, Size::get),
    });
    let attention = MixerConfig::Bidirectional(AttentionConfig {
        qkv_bias: true,
        output_bias: true,
        ..AttentionConfig::read(keys)?
    });
    let mlp = FeedForwardConfig::Dense(MlpConfig {
        intermediate_size: config.intermediate_size.get(),
        bias: true,
        activation: Activation::gelu(&config.hidden_act, Activation::Gelu)?,
    });
    let norm_eps = config.layer_norm_eps.unwrap_or(1e-12);
    Stack::new(family, norm_eps, num_layers, |_| Ok(LayerConfig::new(attention, mlp)))
}
