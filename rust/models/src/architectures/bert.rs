//! BERT and RoBERTa: encoders with learned positions.

use exo_checkpoint::{BertConfig, ModelConfig};

use super::architecture::{Architecture, Block, FinalNorm};
use super::encoder::{self, EncoderEmbeddings, EncoderLayer};
use super::readout::Readout;
use crate::error::Result;
use crate::layers::{Embedding, Linear, Mlp, Split, Weights};

const PREFIXES: &[&str] = &["bert", "roberta"];

pub(super) struct Bert<'a> {
    pub(super) config: &'a ModelConfig,
    pub(super) bert: BertConfig,
}

impl Bert<'_> {
    fn embeddings(&self, model: &Weights) -> Result<EncoderEmbeddings> {
        let BertConfig { max_position_embeddings, first_position, type_vocab_size } = self.bert;
        let table = |name, rows| encoder::table(model, self.config, name, rows);
        Ok(EncoderEmbeddings {
            positions: Some((
                table("position_embeddings", max_position_embeddings)?,
                first_position,
            )),
            token_types: Some((table("token_type_embeddings", type_vocab_size)?, type_vocab_size)),
            norm: encoder::layer_norm(&model.at("embeddings.LayerNorm"), self.config)?,
        })
    }
}

impl Architecture for Bert<'_> {
    fn config(&self) -> &ModelConfig {
        self.config
    }

    fn embedding(&self, weights: &Weights) -> Result<Embedding> {
        let model = encoder::base_model(weights, PREFIXES);
        encoder::table(&model, self.config, "word_embeddings", self.config.vocab_size)
    }

    fn final_norm(&self, _: &Weights) -> Result<Option<FinalNorm>> {
        Ok(None)
    }

    fn classifier(&self, weights: &Weights) -> Result<Vec<Readout>> {
        let model = encoder::base_model(weights, PREFIXES);
        let parts = match self.config.model_type {
            "bert" => [model.at("pooler.dense"), weights.at("classifier")],
            _ => [weights.at("classifier.dense"), weights.at("classifier.out_proj")],
        };
        encoder::classifier(parts, self.config.hidden_size)
    }

    fn block(&self, weights: &Weights, index: usize) -> Result<Box<dyn Block>> {
        let (attention, mlp) = encoder::sublayers(self.config, index);
        let model = encoder::base_model(weights, PREFIXES);
        let layer = model.at("encoder.layer").at(index);
        let hidden_size = self.config.hidden_size;
        let all_heads = attention.num_heads * attention.head_dim;
        let linear = |name, shape| Linear::load(&layer.at(name), shape, true, Split::Replicated);
        let norm = |name| encoder::layer_norm(&layer.at(name), self.config);
        Ok(Box::new(EncoderLayer {
            embeddings: (index == 0).then(|| self.embeddings(&model)).transpose()?,
            qkv_proj: [
                linear("attention.self.query", [all_heads, hidden_size])?,
                linear("attention.self.key", [all_heads, hidden_size])?,
                linear("attention.self.value", [all_heads, hidden_size])?,
            ],
            rope: None,
            attention: weights.ops.bidirectional_attention(
                (&attention).into(),
                layer.float_type("attention.output.dense.bias")?,
            ),
            o_proj: linear("attention.output.dense", [hidden_size, all_heads])?,
            attention_norm: norm("attention.output.LayerNorm")?,
            mlp: Mlp::ungated(&layer, ["intermediate.dense", "output.dense"], hidden_size, mlp)?,
            mlp_norm: norm("output.LayerNorm")?,
        }))
    }
}
