//! BERT and RoBERTa: encoders with learned positions.

use exo_checkpoint::{BertConfig, ModelConfig};

use super::encoder::{self, EncoderEmbeddings, EncoderLayer, Variant};
use crate::error::Result;
use crate::layers::{Linear, Mlp, Split, Weights};
use crate::ops::BidirectionalAttentionOp;

const NAMES: AttentionNames = AttentionNames {
    qkv: ["self.query", "self.key", "self.value"],
    output: "output.dense",
    norm: "output.LayerNorm",
};

impl Variant for BertConfig {
    const PREFIXES: &[&str] = &["bert", "roberta"];

    fn embeddings(&self, model: &Weights, config: &ModelConfig) -> Result<EncoderEmbeddings> {
        let Self { max_position_embeddings, first_position, type_vocab_size } = *self;
        let table = |name, rows| encoder::table(model, config, name, rows);
        let positions = table("position_embeddings", max_position_embeddings)?;
        Ok(EncoderEmbeddings {
            positions: Some((positions, first_position)),
            token_types: Some((table("token_type_embeddings", type_vocab_size)?, type_vocab_size)),
            norm: encoder::layer_norm(&model.at("embeddings.LayerNorm"), config)?,
        })
    }

    fn layer(&self, model: &Weights, config: &ModelConfig, index: usize) -> Result<EncoderLayer> {
        let (attention, _) = encoder::sublayers(config, index);
        let stored =
            model.at("encoder.layer").at(index).float_type("attention.output.dense.bias")?;
        let op = model.ops.bidirectional_attention((&attention).into(), stored);
        layer(model, config, index, &NAMES, op)
    }
}

/// Within a layer's `attention`.
pub(super) struct AttentionNames {
    pub(super) qkv: [&'static str; 3],
    pub(super) output: &'static str,
    pub(super) norm: &'static str,
}

/// A layer that has BERT's names, apart from its attention's.
pub(super) fn layer(
    model: &Weights,
    config: &ModelConfig,
    index: usize,
    names: &AttentionNames,
    op: Box<dyn BidirectionalAttentionOp>,
) -> Result<EncoderLayer> {
    let (heads, mlp) = encoder::sublayers(config, index);
    let (hidden_size, all_heads) = (config.hidden_size, heads.num_heads * heads.head_dim);
    let layer = model.at("encoder.layer").at(index);
    let attention = layer.at("attention");
    let linear = |name, shape| Linear::load(&attention.at(name), shape, true, Split::Replicated);
    let project = |at: usize| linear(names.qkv[at], [all_heads, hidden_size]);
    Ok(EncoderLayer {
        embeddings: None,
        qkv_proj: [project(0)?, project(1)?, project(2)?],
        rope: None,
        attention: op,
        o_proj: linear(names.output, [hidden_size, all_heads])?,
        attention_norm: encoder::layer_norm(&attention.at(names.norm), config)?,
        mlp: Mlp::ungated(&layer, ["intermediate.dense", "output.dense"], hidden_size, mlp)?,
        mlp_norm: encoder::layer_norm(&layer.at("output.LayerNorm"), config)?,
    })
}
