//! DeepSeek V4: compressed attention and experts, each inside a hyper-connection.

use exo_checkpoint::{HyperConnectionConfig, LayerConfig, MixerConfig, ModelConfig};
use mlx_rs::Array;

use super::architecture::{Architecture, Block, Head, first_matrix};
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
        let HyperConnectionConfig { hc_mult, hc_sinkhorn_iters, hc_eps } = hyper;
        let hyper = HyperShape {
            streams: hc_mult,
            hidden_size: config.hidden_size,
            epsilon: config.norm_eps,
            // The softmax is the first iteration's pass over the rows.
            sinkhorn: Sinkhorn { size: hc_mult, passes: 2 * hc_sinkhorn_iters - 1, floor: hc_eps },
        };
        Self { config, hyper }
    }
}

impl Architecture for DeepseekV4<'_> {
    fn config(&self) -> &ModelConfig {
        self.config
    }

    fn block(&self, weights: &Weights, index: usize) -> Result<Box<dyn Block>> {
        let LayerConfig {
            mixer: Some(MixerConfig::Compressed(attention)),
            feed_forward: Some(ffn),
        } = &self.config.layers[index]
        else {
            unreachable!("a layer of DeepSeek V4 has compressed attention and experts")
        };
        let (layer, norms) = (weights.layer(index), self.norms());
        let is_last = index + 1 == self.config.layers.len();
        let load_hc_head = || HyperConnection::before_head(&weights.text(), self.hyper);
        Ok(Box::new(DeepseekV4Layer {
            is_first: index == 0,
            attn: CompressedAttention::load(&layer.at("attn"), norms, attention)?,
            ffn: sublayers::feed_forward(&layer, "ffn", self.config, ffn)?,
            attn_norm: norms.load(&layer.at("attn_norm"))?,
            attn_hc: HyperConnection::around_sublayer(&layer, self.hyper, "attn")?,
            ffn_norm: norms.load(&layer.at("ffn_norm"))?,
            ffn_hc: HyperConnection::around_sublayer(&layer, self.hyper, "ffn")?,
            hc_head: is_last.then(load_hc_head).transpose()?,
        }))
    }

    fn embedding(&self, weights: &Weights) -> Result<Embedding> {
        let table = first_matrix(&weights.text(), &["embed_tokens", "embed"]);
        Embedding::load(&table, self.config.vocab_size, self.config.hidden_size)
    }

    fn head(&self, weights: &Weights, _: Option<&Embedding>) -> Result<Head> {
        let place = first_matrix(weights, &["lm_head", "language_model.lm_head", "head"]);
        let lm_head =
            Linear::replicated(&place, [self.config.vocab_size, self.config.hidden_size])?;
        Ok(Head::new(self.norms().load(&weights.text().at("norm"))?, lm_head))
    }
}

/// Between layers, the hidden state is all of the streams: `[rows, hc_mult * hidden_size]`.
struct DeepseekV4Layer {
    is_first: bool,
    attn_hc: HyperConnection,
    attn_norm: RmsNorm,
    attn: CompressedAttention,
    ffn_hc: HyperConnection,
    ffn_norm: RmsNorm,
    ffn: FeedForward,
    /// The last layer merges the streams.
    hc_head: Option<HyperConnection>,
}

impl Block for DeepseekV4Layer {
    fn forward(&self, hidden: &Array, step: &mut Step) -> Result<Array> {
        let streams = if self.is_first { self.attn_hc.expand(hidden)? } else { hidden.clone() };
        let attn = |input: &Array| self.attn.forward(&self.attn_norm.forward(input)?, step);
        let streams = self.attn_hc.around(&streams, attn)?;
        let ffn = |input: &Array| self.ffn.forward_onto(&self.ffn_norm.forward(input)?, None, step);
        let streams = self.ffn_hc.around(&streams, ffn)?;
        match &self.hc_head {
            Some(hc_head) => hc_head.collapse(&streams),
            None => Ok(streams),
        }
    }
}
