//! From a prompt's tokens, and an edit's pictures, to what the transformer knows of them.
//!
//! Activations here reach tens of thousands, and in T5 pass float16's limit. So float16 weights
//! are used with float32 activations.

mod clip;
mod layer;
mod qwen;
mod t5;
#[cfg(test)]
mod tests;
mod tower;

use exo_checkpoint::diffusion::{Component, Pipeline, TextEncoderConfig, TokenizedPrompt};
use mlx_rs::Array;

use self::clip::Clip;
use self::layer::Pass;
use self::qwen::{Qwen, Readout};
use self::t5::T5;
use self::tower::{Features, Tower, TowerPass};
pub use self::tower::{TowerProcessor, TowerView};
use super::Conditioning;
use super::loading::ComponentContext;
use crate::error::Result;
use crate::ops::{Backend, Ops};

/// All of a pipeline's text encoders, with any vision tower.
pub struct TextEncoder {
    pub weight_bytes: u64,
    clip: Option<Clip>,
    tower: Option<Tower>,
    main: MainEncoder,
    /// Makes the attention of each prompt, whose mask is its own.
    ops: Box<dyn Ops>,
}

/// The one whose states the transformer attends to.
enum MainEncoder {
    T5(T5),
    Qwen(Qwen),
}

/// A prompt on its way through the tower, CLIP and the main encoder, in that order.
pub struct TextEncoding {
    prompt: TokenizedPrompt,
    views: Vec<TowerView>,
    /// Of the views that the tower has finished.
    features: Vec<Features>,
    tower_pass: Option<TowerPass>,
    pooled: Option<Array>,
    /// Through CLIP until `pooled` is set, and then through the main encoder.
    pass: Option<Pass>,
}

impl TextEncoder {
    pub fn load(pipeline: &Pipeline, backend: &Backend) -> Result<Self> {
        let open = |part| ComponentContext::new(pipeline, part, backend).without_float16();
        let context = open(Component::TextEncoder);
        let (mut clip, mut tower, mut weight_bytes) = (None, None, 0);
        let main = match pipeline.text_encoder()? {
            TextEncoderConfig::ClipAndT5 { clip: clip_config, t5: t5_config } => {
                clip = Some(Clip::load(&context.root(), clip_config)?);
                let second = open(Component::TextEncoder2);
                let t5 = T5::load(&second.root(), t5_config)?;
                weight_bytes += second.finish(|_| true)?;
                MainEncoder::T5(t5)
            }
            TextEncoderConfig::Qwen25Vl { decoder, tower: tower_config } => {
                if let Some(config) = tower_config {
                    tower = Some(Tower::load(&context, config, decoder.hidden_size)?);
                }
                MainEncoder::Qwen(Qwen::load(&context.root(), decoder, Readout::FinalNorm)?)
            }
            TextEncoderConfig::Qwen3 { decoder, output_layers } => {
                let readout = Readout::After(output_layers);
                MainEncoder::Qwen(Qwen::load(&context.root(), decoder, readout)?)
            }
        };
        weight_bytes += context.finish(|_| true)?;
        Ok(Self { weight_bytes, clip, tower, main, ops: backend.ops(false) })
    }

    /// `views` are those whose grids the prompt was tokenized with; without a tower there are none.
    /// Nothing is computed yet.
    pub fn start(&self, prompt: &TokenizedPrompt, views: &[TowerView]) -> Result<TextEncoding> {
        assert!(views.is_empty() || self.tower.is_some(), "only a tower takes pictures");
        match &self.main {
            MainEncoder::T5(t5) => t5.tokens.check(&prompt.ids)?,
            MainEncoder::Qwen(qwen) => qwen.tokens.check(&prompt.ids)?,
        }
        if let Some(clip) = &self.clip {
            clip.tokens.check(&prompt.pooled_ids)?;
        }
        Ok(TextEncoding {
            prompt: prompt.clone(),
            views: views.to_vec(),
            features: Vec::new(),
            tower_pass: None,
            pooled: None,
            pass: None,
        })
    }

    /// Starts another prompt about the same pictures, such as the negative one. What the tower has
    /// made of them for `earlier` is not computed again.
    pub fn start_another(
        &self,
        prompt: &TokenizedPrompt,
        earlier: &TextEncoding,
    ) -> Result<TextEncoding> {
        let features = earlier.features.clone();
        Ok(TextEncoding { features, ..self.start(prompt, &earlier.views)? })
    }

    /// Computes one layer. The last call gives the result, evaluated and in the type of the
    /// encoder's activations, which need not be the transformer's.
    pub fn advance(&self, encoding: &mut TextEncoding) -> Result<Option<Conditioning>> {
        let TextEncoding { prompt, views, features, tower_pass, pooled, pass } = encoding;
        let ops = &*self.ops;
        if let (Some(tower), Some(view)) = (&self.tower, views.get(features.len())) {
            let start = || tower.start(ops, view);
            features.extend(resume(tower_pass, start, |pass| tower.advance(pass))?);
            return Ok(None);
        }
        if let (Some(clip), None) = (&self.clip, &pooled) {
            let start = || clip.start(ops, &prompt.pooled_ids);
            *pooled = resume(pass, start, |pass| clip.advance(pass))?;
            return Ok(None);
        }
        let text = match &self.main {
            MainEncoder::T5(t5) => resume(pass, || t5.start(ops, &prompt.ids), |it| t5.advance(it)),
            MainEncoder::Qwen(qwen) => {
                let start = || qwen.start(ops, prompt, features);
                resume(pass, start, |pass| qwen.advance(pass, prompt.dropped))
            }
        }?;
        Ok(text.map(|text| Conditioning { text, pooled: pooled.clone() }))
    }
}

/// Advances the pass in `slot`, or else a new one. A pass that has given its result is dropped.
fn resume<P, T>(
    slot: &mut Option<P>,
    start: impl FnOnce() -> Result<P>,
    advance: impl FnOnce(&mut P) -> Result<Option<T>>,
) -> Result<Option<T>> {
    let mut pass = slot.take().map_or_else(start, Ok)?;
    let result = advance(&mut pass)?;
    *slot = result.is_none().then_some(pass);
    Ok(result)
}
