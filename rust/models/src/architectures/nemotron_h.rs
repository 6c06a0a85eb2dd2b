//! Nemotron-H: each layer is Mamba-2, attention without positions, or a feed-forward layer alone.

use std::rc::Rc;

use exo_checkpoint::{LayerConfig, ModelConfig};
use mlx_rs::Array;

use super::architecture::{Architecture, Block, Head};
use super::sublayers;
use crate::cache::Step;
use crate::error::Result;
use crate::layers::{Embedding, FeedForward, Linear, Mixer, RmsNorm, Weights};

pub(super) struct NemotronH<'a>(pub(super) &'a ModelConfig);

impl Architecture for NemotronH<'_> {
    fn config(&self) -> &ModelConfig {
        self.0
    }

    fn block(&self, weights: &Weights, index: usize) -> Result<Box<dyn Block>> {
        let layer = weights.layer(index);
        let sublayer = match &self.0.layers[index] {
            LayerConfig { mixer: Some(config), feed_forward: None } => {
                Sublayer::Mixer(sublayers::mixer(&layer.at("mixer"), self.norms(), config)?)
            }
            LayerConfig { mixer: None, feed_forward: Some(config) } => {
                Sublayer::FeedForward(sublayers::feed_forward(&layer, "mixer", self.0, config)?)
            }
            _ => unreachable!("a layer of Nemotron-H has one part"),
        };
        Ok(Box::new(NemotronLayer { norm: self.norms().load(&layer.at("norm"))?, sublayer }))
    }

    fn embedding(&self, weights: &Weights) -> Result<Embedding> {
        Embedding::load(&weights.text().at("embeddings"), self.0.vocab_size, self.0.hidden_size)
    }

    fn head(&self, weights: &Weights, _: Option<&Rc<Embedding>>) -> Result<Head> {
        let shape = [self.0.vocab_size, self.0.hidden_size];
        let lm_head = Linear::replicated(&weights.at("lm_head"), shape)?;
        Ok(Head::new(self.norms().load(&weights.text().at("norm_f"))?.into(), lm_head))
    }
}

enum Sublayer {
    Mixer(Box<dyn Mixer>),
    FeedForward(FeedForward),
}

struct NemotronLayer {
    norm: RmsNorm,
    sublayer: Sublayer,
}

impl Block for NemotronLayer {
    fn forward(&self, hidden: &Array, step: &mut Step) -> Result<Array> {
        let normed = self.norm.forward(hidden)?;
        match &self.sublayer {
            Sublayer::Mixer(mixer) => mixer.forward_onto(&normed, Some(hidden), step),
            Sublayer::FeedForward(mlp) => mlp.forward_onto(&normed, Some(hidden), step),
        }
    }
}
