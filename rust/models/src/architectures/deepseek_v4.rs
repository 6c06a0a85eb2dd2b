//! DeepSeek V4: compressed attention and experts, each inside a hyper-connection.

use std::rc::Rc;

use exo_checkpoint::{HyperConnectionConfig, LayerConfig, MixerConfig, ModelConfig};
use mlx_rs::Array;

use super::architecture::{Architecture, Block, FinalNorm, Head, first_matrix};
use super::sublayers;
use crate::cache::Step;
use crate::error::Result;
use crate::layers::{
    CompressedAttention, Embedding, FeedForward, HyperConnection, Linear, RmsNorm, Weights,
};
use crate::ops::{HyperShape, Sinkhorn};

pub(super) struct DeepseekV4<'a> {
    config: &'a ModelConfig,
    hyper: HyperShape,
}

impl<'a> DeepseekV4<'a> {
    pub(super) fn new(config: &'a ModelConfig, hyper: HyperConnectionConfig) -> Self {
        Self { config, hyper: hyper_shape(config, hyper) }
    }

    pub(super) fn layer(&self, layer: &Weights, config: &LayerConfig) -> Result<DeepseekV4Layer> {
        let LayerConfig {
            mixer: Some(MixerConfig::Compressed(attention)),
            feed_forward: Some(ffn),
        } = config
        else {
            unreachable!("a layer of DeepSeek V4 has compressed attention and experts")
        };
        let norms = self.norms();
        Ok(DeepseekV4Layer {
            is_first: false,
            attn: CompressedAttention::load(&layer.at("attn"), norms, attention)?,
            ffn: sublayers::feed_forward(layer, "ffn", self.config, ffn)?,
            attn_norm: norms.load(&layer.at("attn_norm"))?,
            attn_hc: HyperConnection::around_sublayer(layer, self.hyper, "attn")?,
            ffn_norm: norms.load(&layer.at("ffn_norm"))?,
            ffn_hc: HyperConnection::around_sublayer(layer, self.hyper, "ffn")?,
        })
    }

    pub(super) fn final_norm_in(&self, weights: &Weights) -> Result<FinalNorm> {
        Ok(FinalNorm {
            hc_head: Some(HyperConnection::before_head(weights, self.hyper)?),
            norm: self.norms().load(&weights.at("norm"))?,
        })
    }
}

impl Architecture for DeepseekV4<'_> {
    fn config(&self) -> &ModelConfig {
        self.config
    }

    fn block(&self, weights: &Weights, index: usize) -> Result<Box<dyn Block>> {
        let layer = self.layer(&weights.layer(index), &self.config.layers[index])?;
        Ok(Box::new(DeepseekV4Layer { is_first: index == 0, ..layer }))
    }

    fn final_norm(&self, weights: &Weights) -> Result<Option<FinalNorm>> {
        self.final_norm_in(&weights.text()).map(Some)
    }

    fn embedding(&self, weights: &Weights) -> Result<Embedding> {
        embedding(weights, self.config)
    }

    fn head(&self, weights: &Weights, _: Option<&Rc<Embedding>>) -> Result<Head> {
        let lm_head = lm_head(weights, self.config)?;
        Ok(Head::new(self.final_norm_in(&weights.text())?, lm_head))
    }
}

pub(super) fn hyper_shape(config: &ModelConfig, hyper: HyperConnectionConfig) -> HyperShape {
    let HyperConnectionConfig { hc_mult, hc_sinkhorn_iters, hc_eps } = hyper;
    HyperShape {
        streams: hc_mult,
        hidden_size: config.hidden_size,
        epsilon: config.norm_eps,
        // The softmax is the first iteration's pass over the rows.
        sinkhorn: Sinkhorn { size: hc_mult, passes: 2 * hc_sinkhorn_iters - 1, floor: hc_eps },
    }
}

pub(super) fn embedding(weights: &Weights, config: &ModelConfig) -> Result<Embedding> {
    let table = first_matrix(&weights.text(), &["embed_tokens", "embed"]);
    Embedding::load(&table, config.vocab_size, config.hidden_size)
}

pub(super) fn lm_head(weights: &Weights, config: &ModelConfig) -> Result<Linear> {
    let names = ["lm_head", "language_model.lm_head", "head", "language_model.head"];
    Linear::replicated(&first_matrix(weights, &names), [config.vocab_size, config.hidden_size])
}

/// After a layer, the hidden state is all of the streams: `[rows, hc_mult * hidden_size]`.
pub(super) struct DeepseekV4Layer {
    is_first: bool,
    attn_hc: HyperConnection,
    attn_norm: RmsNorm,
    attn: CompressedAttention,
    ffn_hc: HyperConnection,
    ffn_norm: RmsNorm,
    ffn: FeedForward,
}

impl DeepseekV4Layer {
    pub(super) fn attend(&self, streams: &Array, step: &mut Step) -> Result<Array> {
        let attn = |input: &Array| self.attn.forward(&self.attn_norm.forward(input)?, step);
        self.attn_hc.around(streams, attn)
    }

    pub(super) fn feed_forward(&self, streams: &Array, step: &Step) -> Result<Array> {
        let ffn = |input: &Array| self.ffn.forward_onto(&self.ffn_norm.forward(input)?, None, step);
        self.ffn_hc.around(streams, ffn)
    }
}

impl Block for DeepseekV4Layer {
    fn forward(&self, hidden: &Array, step: &mut Step) -> Result<Array> {
        let streams = if self.is_first { self.attn_hc.expand(hidden)? } else { hidden.clone() };
        let streams = self.attend(&streams, step)?;
        self.feed_forward(&streams, step)
    }
}
