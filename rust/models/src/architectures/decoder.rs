//! Llama's layout, which most architectures share: a norm before each of two residual sublayers.

use exo_checkpoint::{Checkpoint, LayerConfig, MixerConfig, ModelConfig};
use mlx_rs::Array;

use super::architecture::{Architecture, Block};
use super::sublayers;
use crate::cache::Step;
use crate::error::Result;
use crate::layers::{FeedForward, Mixer, Norms, RmsNorm, Weights};

pub(super) struct Decoder<'a> {
    config: &'a ModelConfig,
    /// Norm weights are stored less this.
    norm_offset: f32,
}

impl<'a> Decoder<'a> {
    pub(super) fn new(config: &'a ModelConfig) -> Self {
        Self { config, norm_offset: 0.0 }
    }

    /// The publisher stores each norm's weight less one. Converting for MLX adds the one, and
    /// transposes the convolutions; a rank whose files have none of those goes by MLX's names.
    pub(super) fn qwen3_next(config: &'a ModelConfig, checkpoint: &Checkpoint) -> Self {
        let is_mlx =
            |name: &str| name.starts_with("language_model.") || name.contains(".switch_mlp.");
        let conv =
            checkpoint.tensors().find(|(name, _)| name.ends_with("linear_attn.conv1d.weight"));
        let is_converted = match conv {
            Some((_, weight)) => weight.shape.last() == Some(&1),
            None => checkpoint.names().any(is_mlx),
        };
        Self { config, norm_offset: if is_converted { 0.0 } else { 1.0 } }
    }

    pub(super) fn step3p5(config: &'a ModelConfig, checkpoint: &Checkpoint) -> Self {
        let norm_offset = if sublayers::is_step_as_published(checkpoint) { 1.0 } else { 0.0 };
        Self { config, norm_offset }
    }
}

impl Architecture for Decoder<'_> {
    fn config(&self) -> &ModelConfig {
        self.config
    }

    fn norms(&self) -> Norms {
        let ModelConfig { hidden_size, norm_eps, .. } = *self.config;
        Norms { hidden_size, eps: norm_eps, offset: self.norm_offset }
    }

    fn block(&self, weights: &Weights, index: usize) -> Result<Box<dyn Block>> {
        let LayerConfig { mixer: Some(mixer), feed_forward: Some(feed_forward) } =
            &self.config.layers[index]
        else {
            unreachable!("a decoder layer has both parts")
        };
        let (layer, norms) = (weights.layer(index), self.norms());
        let mixer_name = match mixer {
            MixerConfig::Recurrent(_) => "linear_attn",
            _ => "self_attn",
        };
        Ok(Box::new(DecoderLayer {
            mixer: sublayers::mixer(&layer.at(mixer_name), norms, mixer)?,
            feed_forward: sublayers::feed_forward(&layer, "mlp", self.config, feed_forward)?,
            input_layernorm: norms.load(&layer.at("input_layernorm"))?,
            post_attention_layernorm: norms.load(&layer.at("post_attention_layernorm"))?,
        }))
    }
}

struct DecoderLayer {
    input_layernorm: RmsNorm,
    mixer: Box<dyn Mixer>,
    post_attention_layernorm: RmsNorm,
    feed_forward: FeedForward,
}

impl Block for DecoderLayer {
    fn forward(&self, hidden: &Array, step: &mut Step) -> Result<Array> {
        let normed = self.input_layernorm.forward(hidden)?;
        let hidden = self.mixer.forward_onto(&normed, Some(hidden), step)?;
        let normed = self.post_attention_layernorm.forward(&hidden)?;
        self.feed_forward.forward_onto(&normed, Some(&hidden), step)
    }
}
