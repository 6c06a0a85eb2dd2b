//! The layer that most architectures are made of: a norm before each of two residual halves.

use mlx_rs::Array;

use super::Block;
use crate::config::Config;
use crate::layers::{FeedForward, Mixer, RmsNorm};
use crate::weights::Weights;
use crate::{Error, Result, Step};

/// What a model's norms of the hidden state have in common.
#[derive(Clone, Copy)]
pub(crate) struct Norms {
    pub(crate) width: usize,
    pub(crate) epsilon: f32,
    /// The weights are stored less this.
    pub(crate) offset: f32,
}

impl Norms {
    /// `epsilon` is the default for `rms_norm_eps`.
    pub(super) fn new(config: Config, epsilon: f32) -> Result<Self> {
        let (width, epsilon) = (config.size("hidden_size")?, config.or("rms_norm_eps", epsilon)?);
        Ok(Self { width, epsilon, offset: 0.0 })
    }

    pub(super) fn load(self, weights: &Weights) -> Result<RmsNorm> {
        RmsNorm::shifted(weights, self.width, self.epsilon, self.offset)
    }
}

/// What `layer_types` says of a layer's attention, if the config has that list.
pub(super) fn slides(config: Config, index: usize) -> Result<Option<bool>> {
    let slides = |kind: String| match kind.as_str() {
        "sliding_attention" => Ok(true),
        "full_attention" => Ok(false),
        _ => Err(Error::Config(format!("layer_types: {kind:?} is not supported"))),
    };
    config.of_layer("layer_types", index)?.map(slides).transpose()
}

/// `weights` is the layer's prefix.
pub(super) fn layer(
    weights: &Weights,
    norms: Norms,
    mixer: impl Mixer + 'static,
    feed_forward: FeedForward,
) -> Result<Box<dyn Block>> {
    Ok(Box::new(Layer {
        mixer_norm: norms.load(&weights.at("input_layernorm"))?,
        mixer,
        feed_forward_norm: norms.load(&weights.at("post_attention_layernorm"))?,
        feed_forward,
    }))
}

struct Layer<M> {
    mixer_norm: RmsNorm,
    mixer: M,
    feed_forward_norm: RmsNorm,
    feed_forward: FeedForward,
}

impl<M: Mixer> Block for Layer<M> {
    fn forward(&self, hidden: &Array, step: &mut Step) -> Result<Array> {
        let hidden =
            self.mixer.forward_onto(&self.mixer_norm.forward(hidden)?, Some(hidden), step)?;
        self.feed_forward.forward_onto(&self.feed_forward_norm.forward(&hidden)?, Some(&hidden))
    }
}
