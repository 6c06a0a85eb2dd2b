//! The parts that BERT and its relatives share: a norm after each residual sublayer.

use std::rc::Rc;

use exo_checkpoint::{
    AttentionConfig, FeedForwardConfig, LayerConfig, MixerConfig, MlpConfig, ModelConfig,
};
use mlx_rs::Array;

use super::architecture::{Architecture, Block, FinalNorm};
use super::readout::Readout;
use crate::cache::Step;
use crate::error::Result;
use crate::layers::{Embedding, LayerNorm, Linear, Mlp, Split, Weights};
use crate::mlx::ffi;
use crate::ops::{BidirectionalAttentionOp, Rope};

/// What one relative of BERT has of its own. `model` is the checkpoint without any head.
pub(super) trait Variant {
    /// The model has one of these if it was saved with a head for some task.
    const PREFIXES: &[&str];

    fn embeddings(&self, model: &Weights, config: &ModelConfig) -> Result<EncoderEmbeddings>;

    /// Without the embeddings.
    fn layer(&self, model: &Weights, config: &ModelConfig, index: usize) -> Result<EncoderLayer>;
}

pub(super) struct Encoder<'a, V> {
    pub(super) config: &'a ModelConfig,
    pub(super) variant: V,
}

impl<V: Variant> Encoder<'_, V> {
    fn base_model<'w>(weights: &Weights<'w>) -> Weights<'w> {
        let mut places = V::PREFIXES.iter().map(|prefix| weights.at(prefix));
        let found = places.find(|place| place.has("embeddings.word_embeddings.weight"));
        found.unwrap_or_else(|| weights.clone())
    }
}

impl<V: Variant> Architecture for Encoder<'_, V> {
    fn config(&self) -> &ModelConfig {
        self.config
    }

    fn embedding(&self, weights: &Weights) -> Result<Embedding> {
        table(&Self::base_model(weights), self.config, "word_embeddings", self.config.vocab_size)
    }

    fn final_norm(&self, _: &Weights) -> Result<Option<FinalNorm>> {
        Ok(None)
    }

    /// Two projections with a tanh between them, from the first token's row to one logit.
    fn classifier(&self, weights: &Weights) -> Result<Vec<Readout>> {
        let [dense, output] = match self.config.model_type {
            "bert" => [Self::base_model(weights).at("pooler.dense"), weights.at("classifier")],
            _ => [weights.at("classifier.dense"), weights.at("classifier.out_proj")],
        };
        let width = self.config.hidden_size;
        let linear = |weights: &Weights, outputs| {
            Linear::load(weights, [outputs, width], true, Split::Replicated).map(Readout::Linear)
        };
        Ok(vec![linear(&dense, width)?, Readout::Tanh, linear(&output, 1)?])
    }

    fn block(&self, weights: &Weights, index: usize) -> Result<Box<dyn Block>> {
        let model = Self::base_model(weights);
        let embeddings = (index == 0).then(|| self.variant.embeddings(&model, self.config));
        Ok(Box::new(EncoderLayer {
            embeddings: embeddings.transpose()?,
            ..self.variant.layer(&model, self.config, index)?
        }))
    }
}

/// `name` is that of a table under `embeddings`.
pub(super) fn table(
    model: &Weights,
    config: &ModelConfig,
    name: &str,
    rows: usize,
) -> Result<Embedding> {
    Embedding::load(&model.at("embeddings").at(name), rows, config.hidden_size)
}

pub(super) fn layer_norm(weights: &Weights, config: &ModelConfig) -> Result<LayerNorm> {
    LayerNorm::load(weights, config.hidden_size, config.norm_eps)
}

pub(super) fn sublayers(config: &ModelConfig, index: usize) -> (AttentionConfig, MlpConfig) {
    let LayerConfig {
        mixer: Some(MixerConfig::Bidirectional(attention)),
        feed_forward: Some(FeedForwardConfig::Dense(mlp)),
    } = config.layers[index]
    else {
        unreachable!("a layer of an encoder has bidirectional attention and an MLP")
    };
    (attention, mlp)
}

/// What is added to the words' embeddings before the first layer.
pub(super) struct EncoderEmbeddings {
    /// With the row that a text starts at.
    pub(super) positions: Option<(Embedding, usize)>,
    /// With their number. Some models have one type for both texts of a pair.
    pub(super) token_types: Option<(Embedding, usize)>,
    pub(super) norm: LayerNorm,
}

impl EncoderEmbeddings {
    fn forward(&self, words: &Array, step: &Step) -> Result<Array> {
        let look_up = |table: &Embedding, rows: Vec<u32>| {
            table.forward(&Array::from_slice(&rows, &[ffi::dim(rows.len())]))
        };
        let mut sum = words.clone();
        if let Some((table, count)) = &self.token_types {
            let types = step.token_types.as_deref().unwrap_or(&[0]);
            let rows = types.iter().map(|&kind| kind.min(*count as u32 - 1));
            sum = sum.add(look_up(table, rows.collect())?)?;
        }
        if let Some((table, first)) = &self.positions {
            let rows = step.positions().map(|at| (first + at) as u32);
            sum = sum.add(look_up(table, rows.collect())?)?;
        }
        self.norm.forward(&sum)
    }
}

pub(super) struct EncoderLayer {
    /// Only the first layer has them.
    pub(super) embeddings: Option<EncoderEmbeddings>,
    pub(super) qkv_proj: [Linear; 3],
    pub(super) rope: Option<Rc<Rope>>,
    pub(super) attention: Box<dyn BidirectionalAttentionOp>,
    pub(super) o_proj: Linear,
    pub(super) attention_norm: LayerNorm,
    pub(super) mlp: Mlp,
    pub(super) mlp_norm: LayerNorm,
}

impl Block for EncoderLayer {
    fn input_state(&self, hidden: &Array, step: &Step) -> Result<Array> {
        match &self.embeddings {
            Some(embeddings) => embeddings.forward(hidden, step),
            None => Ok(hidden.clone()),
        }
    }

    fn forward(&self, hidden: &Array, step: &mut Step) -> Result<Array> {
        let hidden = self.input_state(hidden, step)?;
        let qkv = Linear::forward_all(self.qkv_proj.each_ref(), &hidden)?;
        let attended = self.attention.forward_step(qkv.each_ref(), step, self.rope.as_deref())?;
        let hidden =
            self.attention_norm.forward(&self.o_proj.forward_onto(&attended, Some(&hidden))?)?;
        self.mlp_norm.forward(&self.mlp.forward_onto(&hidden, Some(&hidden))?)
    }
}
