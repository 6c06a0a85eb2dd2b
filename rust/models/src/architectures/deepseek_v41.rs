//! DeepSeek V4.1: V4's parts, with Engram before some layers. How much of each stream a sublayer
//! reads is decided by the hyper-connection of the sublayer before it.

use std::cell::OnceCell;
use std::rc::Rc;

use exo_checkpoint::{EngramConfig, HyperConnectionConfig, LayerConfig, MixerConfig, ModelConfig};
use mlx_rs::{Array, ops};

use super::architecture::{Architecture, Block, Head};
use super::{deepseek_v4, sublayers};
use crate::cache::Step;
use crate::error::Result;
use crate::layers::{
    CompressedAttention, Embedding, Engram, FeedForward, HyperConnection, RmsNorm, Weights,
};
use crate::load::TokenClasses;
use crate::mlx::ffi::{dim, narrow};
use crate::ops::HyperShape;

pub(super) struct DeepseekV41<'a> {
    config: &'a ModelConfig,
    hyper: HyperShape,
    /// Made for the first layer that has Engram.
    token_classes: OnceCell<TokenClasses>,
}

impl<'a> DeepseekV41<'a> {
    pub(super) fn new(config: &'a ModelConfig, hyper: HyperConnectionConfig) -> Self {
        let hyper = deepseek_v4::hyper_shape(config, hyper);
        Self { config, hyper, token_classes: OnceCell::new() }
    }

    fn engram(&self, weights: &Weights, config: &EngramConfig) -> Result<Engram> {
        let dir = weights.loader.checkpoint.dir();
        let classes = match self.token_classes.get() {
            Some(classes) => classes,
            None => {
                let loaded = TokenClasses::load(dir, self.config.vocab_size, config)?;
                self.token_classes.get_or_init(|| loaded)
            }
        };
        Engram::load(weights, self.hyper, config, classes.clone())
    }
}

impl Architecture for DeepseekV41<'_> {
    fn config(&self) -> &ModelConfig {
        self.config
    }

    fn block(&self, weights: &Weights, index: usize) -> Result<Box<dyn Block>> {
        let LayerConfig {
            mixer: Some(MixerConfig::Compressed(attention)),
            feed_forward: Some(ffn),
        } = &self.config.layers[index]
        else {
            unreachable!("a layer of DeepSeek V4.1 has compressed attention and experts")
        };
        let (layer, norms) = (&weights.layer(index), self.norms());
        let engram = attention.engram.map(|engram| self.engram(&layer.at("engram"), &engram));
        Ok(Box::new(Layer {
            hyper: self.hyper,
            is_first: index == 0,
            is_last: index + 1 == self.config.layers.len(),
            engram: engram.transpose()?,
            attn_hc: HyperConnection::around_sublayer(layer, self.hyper, "attn")?,
            attn_norm: norms.load(&layer.at("attn_norm"))?,
            attn: CompressedAttention::load(&layer.at("attn"), norms, attention)?,
            ffn_hc: HyperConnection::around_sublayer(layer, self.hyper, "ffn")?,
            ffn_norm: norms.load(&layer.at("ffn_norm"))?,
            ffn: sublayers::feed_forward(layer, "ffn", self.config, ffn)?,
        }))
    }

    fn embedding(&self, weights: &Weights) -> Result<Embedding> {
        deepseek_v4::embedding(weights, self.config)
    }

    fn head(&self, weights: &Weights, _: Option<&Rc<Embedding>>) -> Result<Head> {
        let lm_head = deepseek_v4::lm_head(weights, self.config)?;
        Ok(Head::new(self.head_norm(weights)?.into(), lm_head))
    }
}

/// Between layers, the hidden state is all of the streams, and then how much of each the next
/// layer reads: `[rows, hc_mult * (hidden_size + 1)]`. The last layer merges the streams.
struct Layer {
    hyper: HyperShape,
    is_first: bool,
    is_last: bool,
    engram: Option<Engram>,
    attn_hc: HyperConnection,
    attn_norm: RmsNorm,
    attn: CompressedAttention,
    ffn_hc: HyperConnection,
    ffn_norm: RmsNorm,
    ffn: FeedForward,
}

impl Layer {
    /// The streams, and their weights.
    fn unpack(&self, hidden: &Array) -> Result<(Array, Array)> {
        let HyperShape { streams: count, hidden_size, .. } = self.hyper;
        if self.is_first {
            let first_only: Vec<_> = (0..count).map(|stream| f32::from(stream == 0)).collect();
            let pre = Array::from_slice(&first_only, &[1, dim(count)]);
            return Ok((self.attn_hc.expand(hidden)?, pre));
        }
        let width = count * hidden_size;
        Ok((narrow(hidden, 1, 0..width)?, narrow(hidden, 1, width..width + count)?))
    }
}

impl Block for Layer {
    fn forward(&self, hidden: &Array, step: &mut Step) -> Result<Array> {
        let (mut streams, pre) = self.unpack(hidden)?;
        if let Some(engram) = &self.engram {
            streams = engram.forward(&streams, step)?;
        }
        let attn = |input: &Array| self.attn.forward(&self.attn_norm.forward(input)?, step);
        let (streams, pre) = self.attn_hc.around_given(&streams, &pre, attn)?;
        let ffn = |input: &Array| self.ffn.forward_onto(&self.ffn_norm.forward(input)?, None, step);
        let (streams, pre) = self.ffn_hc.around_given(&streams, &pre, ffn)?;
        if self.is_last {
            return self.ffn_hc.weighted_sum(&streams, &pre);
        }
        Ok(ops::concatenate(&[&streams, &pre.as_dtype(streams.dtype())?], 1)?)
    }
}
