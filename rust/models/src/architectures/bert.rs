//! BERT and RoBERTa: encoders with learned positions, and a norm after each residual sublayer.

use exo_checkpoint::{
    BertConfig, Checkpoint, FeedForwardConfig, LayerConfig, MixerConfig, ModelConfig,
};
use mlx_rs::Array;

use super::architecture::{Architecture, Block, FinalNorm};
use super::readout::Readout;
use crate::cache::Step;
use crate::error::Result;
use crate::layers::{Embedding, LayerNorm, Linear, Mlp, Split, Weights};
use crate::mlx::ffi;
use crate::ops::BidirectionalAttentionOp;

pub(super) struct Bert<'a> {
    config: &'a ModelConfig,
    bert: BertConfig,
    /// Empty, unless the checkpoint was saved with a head for some task.
    prefix: &'static str,
}

impl<'a> Bert<'a> {
    pub(super) fn new(config: &'a ModelConfig, bert: BertConfig, checkpoint: &Checkpoint) -> Self {
        let is_used = |prefix: &&str| {
            checkpoint.contains(&format!("{prefix}.embeddings.word_embeddings.weight"))
        };
        let prefix = ["bert", "roberta"].into_iter().find(is_used).unwrap_or_default();
        Self { config, bert, prefix }
    }

    fn norm(&self, weights: &Weights) -> Result<LayerNorm> {
        LayerNorm::load(&weights.at("LayerNorm"), self.config.hidden_size, self.config.norm_eps)
    }

    fn embeddings(&self, weights: &Weights) -> Result<BertEmbeddings> {
        let table = |name, rows| Embedding::load(&weights.at(name), rows, self.config.hidden_size);
        Ok(BertEmbeddings {
            positions: table("position_embeddings", self.bert.max_position_embeddings)?,
            first_position: self.bert.first_position,
            token_types: table("token_type_embeddings", self.bert.type_vocab_size)?,
            last_type: self.bert.type_vocab_size as u32 - 1,
            norm: self.norm(weights)?,
        })
    }
}

impl Architecture for Bert<'_> {
    fn config(&self) -> &ModelConfig {
        self.config
    }

    fn embedding(&self, weights: &Weights) -> Result<Embedding> {
        let table = weights.at(self.prefix).at("embeddings.word_embeddings");
        Embedding::load(&table, self.config.vocab_size, self.config.hidden_size)
    }

    fn final_norm(&self, _: &Weights) -> Result<Option<FinalNorm>> {
        Ok(None)
    }

    fn classifier(&self, weights: &Weights) -> Result<Vec<Readout>> {
        let (dense, output) = match self.config.model_type {
            "bert" => (weights.at(self.prefix).at("pooler.dense"), weights.at("classifier")),
            _ => (weights.at("classifier.dense"), weights.at("classifier.out_proj")),
        };
        let width = self.config.hidden_size;
        let linear = |weights, outputs| {
            Linear::load(weights, [outputs, width], true, Split::Replicated).map(Readout::Linear)
        };
        Ok(vec![linear(&dense, width)?, Readout::Tanh, linear(&output, 1)?])
    }

    fn block(&self, weights: &Weights, index: usize) -> Result<Box<dyn Block>> {
        let LayerConfig {
            mixer: Some(MixerConfig::Bidirectional(attention)),
            feed_forward: Some(FeedForwardConfig::Dense(mlp)),
        } = &self.config.layers[index]
        else {
            unreachable!("a layer of BERT has bidirectional attention and an MLP")
        };
        let model = weights.at(self.prefix);
        let layer = model.at("encoder.layer").at(index);
        let hidden_size = self.config.hidden_size;
        let all_heads = attention.num_heads * attention.head_dim;
        let linear = |name, shape| Linear::load(&layer.at(name), shape, true, Split::Replicated);
        Ok(Box::new(BertLayer {
            embeddings: (index == 0)
                .then(|| self.embeddings(&model.at("embeddings")))
                .transpose()?,
            qkv_proj: [
                linear("attention.self.query", [all_heads, hidden_size])?,
                linear("attention.self.key", [all_heads, hidden_size])?,
                linear("attention.self.value", [all_heads, hidden_size])?,
            ],
            attention: weights.ops.bidirectional_attention(
                attention.into(),
                layer.float_type("attention.output.dense.bias")?,
            ),
            o_proj: linear("attention.output.dense", [hidden_size, all_heads])?,
            attention_norm: self.norm(&layer.at("attention.output"))?,
            mlp: Mlp::ungated(&layer, ["intermediate.dense", "output.dense"], hidden_size, *mlp)?,
            mlp_norm: self.norm(&layer.at("output"))?,
        }))
    }
}

/// What is added to the words' embeddings before the first layer.
struct BertEmbeddings {
    positions: Embedding,
    first_position: usize,
    token_types: Embedding,
    /// Some models have one type for both texts of a pair.
    last_type: u32,
    norm: LayerNorm,
}

impl BertEmbeddings {
    fn forward(&self, words: &Array, step: &Step) -> Result<Array> {
        let rows: Vec<_> = step.positions().map(|at| (at + self.first_position) as u32).collect();
        let positions =
            self.positions.forward(&Array::from_slice(&rows, &[ffi::dim(rows.len())]))?;
        let types: Vec<_> = match &step.token_types {
            Some(types) => types.iter().map(|&kind| kind.min(self.last_type)).collect(),
            None => vec![0],
        };
        let types =
            self.token_types.forward(&Array::from_slice(&types, &[ffi::dim(types.len())]))?;
        self.norm.forward(&words.add(types)?.add(positions)?)
    }
}

struct BertLayer {
    embeddings: Option<BertEmbeddings>,
    qkv_proj: [Linear; 3],
    attention: Box<dyn BidirectionalAttentionOp>,
    o_proj: Linear,
    attention_norm: LayerNorm,
    mlp: Mlp,
    mlp_norm: LayerNorm,
}

impl Block for BertLayer {
    fn forward(&self, hidden: &Array, step: &mut Step) -> Result<Array> {
        let hidden = match &self.embeddings {
            Some(embeddings) => embeddings.forward(hidden, step)?,
            None => hidden.clone(),
        };
        let texts: Vec<_> = step.segments.iter().map(|segment| segment.rows.clone()).collect();
        let qkv = Linear::forward_all(self.qkv_proj.each_ref(), &hidden)?;
        let attended = self.attention.forward(qkv.each_ref(), &texts, None)?;
        let hidden =
            self.attention_norm.forward(&self.o_proj.forward_onto(&attended, Some(&hidden))?)?;
        self.mlp_norm.forward(&self.mlp.forward_onto(&hidden, Some(&hidden))?)
    }
}
