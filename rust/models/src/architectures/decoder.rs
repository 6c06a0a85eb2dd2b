//! Llama's layout, which most architectures share: a norm before each of two residual sublayers.
//! The config's [`Wiring`] says how a model departs from it.

use exo_checkpoint::{Checkpoint, LayerConfig, MixerConfig, ModelConfig, Wiring};
use mlx_rs::{Array, Dtype};

use super::architecture::{Architecture, Block};
use super::sublayers;
use crate::cache::Step;
use crate::error::Result;
use crate::layers::{FeedForward, Mixer, Mlp, Norms, RmsNorm, Weights};

/// Gemma 3's residual stream outgrows float16, which some of its conversions use. A power of two
/// changes no rounding, and every rank uses it, so that a pipeline may mix types.
const HEADROOM: f32 = 64.0;

pub(super) struct Decoder<'a> {
    config: &'a ModelConfig,
    /// Norm weights are stored less this.
    norm_offset: f32,
}

impl<'a> Decoder<'a> {
    pub(super) fn new(config: &'a ModelConfig) -> Self {
        Self { config, norm_offset: config.wiring.norm_offset }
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

    /// The residual stream is kept multiplied by this. Only norms read it, and they undo that.
    /// Dividing the stream by `residual_multiplier` saves multiplying each sublayer's result.
    fn stream_scale(&self) -> f32 {
        self.output_scale() / self.config.wiring.residual_multiplier
    }

    /// What a sublayer's result is multiplied by, which only a norm after it can do for nothing.
    fn output_scale(&self) -> f32 {
        if self.config.wiring.output_norms.is_some() { HEADROOM.recip() } else { 1.0 }
    }

    /// The norms of anything but the residual stream.
    fn inner_norms(&self) -> Norms {
        let ModelConfig { hidden_size, norm_eps, .. } = *self.config;
        Norms { hidden_size, eps: norm_eps, offset: self.norm_offset }
    }
}

impl Architecture for Decoder<'_> {
    fn config(&self) -> &ModelConfig {
        self.config
    }

    fn norms(&self) -> Norms {
        Norms { eps: self.config.norm_eps * self.stream_scale().powi(2), ..self.inner_norms() }
    }

    fn head_norm(&self, weights: &Weights) -> Result<RmsNorm> {
        let Wiring { final_norm, logits_scaling, .. } = self.config.wiring;
        self.norms().load_scaled(&weights.text().at(final_norm), logits_scaling.recip())
    }

    fn block(&self, weights: &Weights, index: usize) -> Result<Box<dyn Block>> {
        let LayerConfig { mixer: Some(mixer), feed_forward: Some(feed_forward) } =
            &self.config.layers[index]
        else {
            unreachable!("a decoder layer has both parts")
        };
        let (layer, wiring) = (weights.layer(index), &self.config.wiring);
        let mixer_name = match mixer {
            MixerConfig::Recurrent(_) | MixerConfig::ShortConv(_) => wiring.recurrent,
            _ => "self_attn",
        };
        let is_stored = |name: &&&str| Mlp::exists(&layer.at(name));
        let mlp_name = wiring.mlp.iter().find(is_stored).unwrap_or(&wiring.mlp[0]);
        let residual = |part: usize| -> Result<_> {
            let output_norm = wiring.output_norms.map(|names| {
                self.inner_norms().load_scaled(&layer.at(names[part]), self.output_scale())
            });
            Ok(Residual {
                input_norm: self.norms().load(&layer.at(wiring.input_norms[part]))?,
                output_norm: output_norm.transpose()?,
            })
        };
        let embed_scale = Some(wiring.embedding_multiplier * self.stream_scale())
            .filter(|&scale| index == 0 && scale != 1.0)
            .map(|scale| layer.like_activations(&Array::from_f32(scale)));
        Ok(Box::new(DecoderLayer {
            embed_scale: embed_scale.transpose()?,
            stream_scale: self.stream_scale(),
            mixer: sublayers::mixer(&layer.at(mixer_name), self.inner_norms(), mixer)?,
            feed_forward: sublayers::feed_forward(&layer, mlp_name, self.config, feed_forward)?,
            around_mixer: residual(0)?,
            around_feed_forward: residual(1)?,
        }))
    }
}

/// The norms around a sublayer.
struct Residual {
    input_norm: RmsNorm,
    output_norm: Option<RmsNorm>,
}

impl Residual {
    /// `sublayer` takes its input, and what to add to its result.
    fn forward(
        &self,
        hidden: &Array,
        sublayer: impl FnOnce(&Array, Option<&Array>) -> Result<Array>,
    ) -> Result<Array> {
        let normed = self.input_norm.forward(hidden)?;
        match &self.output_norm {
            None => sublayer(&normed, Some(hidden)),
            Some(norm) => Ok(hidden.add(norm.forward(&sublayer(&normed, None)?)?)?),
        }
    }
}

struct DecoderLayer {
    /// Only in layer 0.
    embed_scale: Option<Array>,
    /// See [`Decoder::stream_scale`].
    stream_scale: f32,
    mixer: Box<dyn Mixer>,
    around_mixer: Residual,
    feed_forward: FeedForward,
    around_feed_forward: Residual,
}

impl DecoderLayer {
    fn scaled_embedding(&self, hidden: &Array) -> Result<Option<Array>> {
        Ok(self.embed_scale.as_ref().map(|scale| hidden.multiply(scale)).transpose()?)
    }
}

impl Block for DecoderLayer {
    fn input_state(&self, hidden: &Array, _: &Step) -> Result<Array> {
        let scaled = self.scaled_embedding(hidden)?;
        let stream = scaled.as_ref().unwrap_or(hidden).as_dtype(Dtype::Float32)?;
        Ok(stream.divide(Array::from_f32(self.stream_scale))?)
    }

    fn forward(&self, hidden: &Array, step: &mut Step) -> Result<Array> {
        let scaled = self.scaled_embedding(hidden)?;
        let hidden = scaled.as_ref().unwrap_or(hidden);
        let mix = |input: &Array, onto: Option<&Array>| self.mixer.forward_onto(input, onto, step);
        let hidden = self.around_mixer.forward(hidden, mix)?;
        self.around_feed_forward
            .forward(&hidden, |input, onto| self.feed_forward.forward_onto(input, onto, step))
    }
}
