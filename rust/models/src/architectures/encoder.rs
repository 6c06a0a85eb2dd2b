//! The parts that BERT and its relatives share: a norm after each residual sublayer.

use std::rc::Rc;

use exo_checkpoint::{
    AttentionConfig, FeedForwardConfig, LayerConfig, MixerConfig, MlpConfig, ModelConfig,
};
use mlx_rs::Array;

use super::architecture::Block;
use super::readout::Readout;
use crate::cache::Step;
use crate::error::Result;
use crate::layers::{Embedding, LayerNorm, Linear, Mlp, Split, Weights};
use crate::mlx::ffi;
use crate::ops::{BidirectionalAttentionOp, Rope};

/// The model without any head. It has one of `prefixes` if it was saved with a head for some task.
pub(super) fn base_model<'a>(weights: &Weights<'a>, prefixes: &[&str]) -> Weights<'a> {
    let mut places = prefixes.iter().map(|prefix| weights.at(prefix));
    let found = places.find(|place| place.has("embeddings.word_embeddings.weight"));
    found.unwrap_or_else(|| weights.clone())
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

/// Two projections with a tanh between them, from the first token's row to one logit.
pub(super) fn classifier([dense, output]: [Weights; 2], width: usize) -> Result<Vec<Readout>> {
    let linear = |weights: &Weights, outputs| {
        Linear::load(weights, [outputs, width], true, Split::Replicated).map(Readout::Linear)
    };
    Ok(vec![linear(&dense, width)?, Readout::Tanh, linear(&output, 1)?])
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
    fn forward(&self, hidden: &Array, step: &mut Step) -> Result<Array> {
        let hidden = match &self.embeddings {
            Some(embeddings) => embeddings.forward(hidden, step)?,
            None => hidden.clone(),
        };
        let qkv = Linear::forward_all(self.qkv_proj.each_ref(), &hidden)?;
        let attended = self.attention.forward_step(qkv.each_ref(), step, self.rope.as_deref())?;
        let hidden =
            self.attention_norm.forward(&self.o_proj.forward_onto(&attended, Some(&hidden))?)?;
        self.mlp_norm.forward(&self.mlp.forward_onto(&hidden, Some(&hidden))?)
    }
}
