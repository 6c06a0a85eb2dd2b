//! The usual head: a projection of the token and the state side by side, then a decoder layer.

use exo_checkpoint::{LayerConfig, ModelConfig};
use mlx_rs::{Array, ops};

use crate::architectures::architecture::Head;
use crate::architectures::draft_layer::{DraftLayer, Prediction};
use crate::architectures::sublayers;
use crate::cache::Step;
use crate::error::Result;
use crate::layers::{FeedForward, Linear, Mixer, Norms, RmsNorm, Weights};

/// Where a family keeps each part.
pub(super) struct Layout<'a> {
    pub(super) enorm: Weights<'a>,
    pub(super) hnorm: Weights<'a>,
    pub(super) eh_proj: Weights<'a>,
    pub(super) attention_norm: Weights<'a>,
    pub(super) attention: Weights<'a>,
    pub(super) feed_forward_norm: Weights<'a>,
    pub(super) feed_forward: (Weights<'a>, &'static str),
    pub(super) final_norm: Weights<'a>,
    /// Norm weights are stored less this.
    pub(super) norm_offset: f32,
}

pub(super) struct MtpLayer {
    enorm: RmsNorm,
    hnorm: RmsNorm,
    eh_proj: Linear,
    attention_norm: RmsNorm,
    attention: Box<dyn Mixer>,
    feed_forward_norm: RmsNorm,
    feed_forward: FeedForward,
    final_norm: RmsNorm,
}

impl MtpLayer {
    pub(super) fn load(layout: &Layout, model: &ModelConfig) -> Result<Self> {
        let Some(LayerConfig { mixer: Some(attention), feed_forward: Some(feed_forward) }) =
            &model.draft_layer
        else {
            unreachable!("a head's layer has both parts")
        };
        let hidden_size = model.hidden_size;
        let norms = Norms { hidden_size, eps: model.norm_eps, offset: layout.norm_offset };
        let (layer, name) = &layout.feed_forward;
        Ok(Self {
            enorm: norms.load(&layout.enorm)?,
            hnorm: norms.load(&layout.hnorm)?,
            eh_proj: Linear::replicated(&layout.eh_proj, [hidden_size, 2 * hidden_size])?,
            attention_norm: norms.load(&layout.attention_norm)?,
            attention: sublayers::mixer(&layout.attention, norms, attention)?,
            feed_forward_norm: norms.load(&layout.feed_forward_norm)?,
            feed_forward: sublayers::feed_forward(layer, name, model, feed_forward)?,
            final_norm: norms.load(&layout.final_norm)?,
        })
    }
}

impl DraftLayer for MtpLayer {
    fn attend(&self, embedded: &Array, states: &Array, step: &mut Step) -> Result<Array> {
        let both = [self.enorm.forward(embedded)?, self.hnorm.forward(states)?];
        let hidden = self.eh_proj.forward(&ops::concatenate(&both, 1)?)?;
        self.attention.forward_onto(&self.attention_norm.forward(&hidden)?, Some(&hidden), step)
    }

    fn predict(&self, attended: &Array, output: &Head, step: &Step) -> Result<Prediction> {
        let normed = self.feed_forward_norm.forward(attended)?;
        let hidden = self.feed_forward.forward_onto(&normed, Some(attended), step)?;
        let states = self.final_norm.forward(&hidden)?;
        Ok(Prediction { logits: output.lm_head.forward(&states)?, states })
    }
}
