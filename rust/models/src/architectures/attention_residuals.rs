//! Kimi K3's layout. Layers form blocks, and each block adds its sublayers' results up from zero.
//! A sublayer's input is a weighted mean of the embedding, the finished blocks' sums, and the sum
//! of its own block so far.
//!
//! Between layers the hidden state is all of those side by side, in that order, so a pipeline may
//! be cut anywhere. The last layer returns their final mean.

use exo_checkpoint::{LayerConfig, ModelConfig};
use mlx_rs::{Array, ops};

use super::architecture::{Architecture, Block};
use super::sublayers;
use crate::cache::Step;
use crate::error::Result;
use crate::layers::{AttentionResidual, FeedForward, Mixer, RmsNorm, Weights};
use crate::mlx::ffi;

pub(super) struct AttentionResiduals<'a> {
    pub(super) config: &'a ModelConfig,
    pub(super) block_size: usize,
}

impl Architecture for AttentionResiduals<'_> {
    fn config(&self) -> &ModelConfig {
        self.config
    }

    fn block(&self, weights: &Weights, index: usize) -> Result<Box<dyn Block>> {
        let LayerConfig { mixer: Some(mixer), feed_forward: Some(feed_forward) } =
            &self.config.layers[index]
        else {
            unreachable!("a layer of Kimi K3 has both parts")
        };
        let (layer, norms) = (weights.layer(index), self.norms());
        let load_output_res = || AttentionResidual::load(&weights.text(), norms, "output_attn_res");
        Ok(Box::new(Layer {
            starts_block: index.is_multiple_of(self.block_size),
            self_attention_res: AttentionResidual::load(&layer, norms, "self_attention_res")?,
            input_layernorm: norms.load(&layer.at("input_layernorm"))?,
            self_attn: sublayers::mixer(&layer.at("self_attn"), norms, mixer)?,
            mlp_res: AttentionResidual::load(&layer, norms, "mlp_res")?,
            post_attention_layernorm: norms.load(&layer.at("post_attention_layernorm"))?,
            mlp: sublayers::feed_forward(&layer, "mlp", self.config, feed_forward)?,
            output_res: (index + 1 == self.config.layers.len())
                .then(load_output_res)
                .transpose()?,
        }))
    }
}

struct Layer {
    starts_block: bool,
    self_attention_res: AttentionResidual,
    input_layernorm: RmsNorm,
    self_attn: Box<dyn Mixer>,
    mlp_res: AttentionResidual,
    post_attention_layernorm: RmsNorm,
    mlp: FeedForward,
    /// Only in the last layer.
    output_res: Option<AttentionResidual>,
}

impl Block for Layer {
    fn forward(&self, states: &Array, step: &mut Step) -> Result<Array> {
        let input = self.input_layernorm.forward(&self.self_attention_res.forward(states)?)?;
        let (finished, sum) = if self.starts_block {
            (states.clone(), None)
        } else {
            let (width, hidden_size) = (states.dim(1) as usize, input.dim(1) as usize);
            let part = |columns| ffi::narrow(states, 1, columns);
            (part(0..width - hidden_size)?, Some(part(width - hidden_size..width)?))
        };
        let with = |sum: &Array| ops::concatenate(&[&finished, sum], 1);

        let sum = self.self_attn.forward_onto(&input, sum.as_ref(), step)?;
        let input = self.post_attention_layernorm.forward(&self.mlp_res.forward(&with(&sum)?)?)?;
        let states = with(&self.mlp.forward_onto(&input, Some(&sum), step)?)?;
        match &self.output_res {
            Some(output_res) => output_res.forward(&states),
            None => Ok(states),
        }
    }
}
