//! The small input that each layer of E2B and E4B gets from the token, beside the hidden state.
//!
//! Layer 0 makes them all. A pipeline rank passes on those of later ranks as further columns of
//! the hidden state, so that only the first holds their table, which is half of the model.

use std::f32::consts::FRAC_1_SQRT_2;
use std::ops::Range;

use mlx_rs::{Array, ops};

use super::{Gemma, constant};
use crate::layers::{Activation, Embedding, Gate, Linear, RmsNorm, Split};
use crate::weights::Weights;
use crate::{Error, Result, Step, ffi};

pub(super) struct PerLayerInput {
    source: Source,
    /// This layer's, among the inputs from its rank's first layer on.
    columns: Range<usize>,
    /// Whether the next layer is on another rank.
    hands_over: bool,
    gate: Linear,
    activation: Activation,
    projection: Linear,
    norm: RmsNorm,
}

enum Source {
    Tokens(Box<Table>),
    /// Holds `hidden_size`.
    EarlierRank(usize),
    EarlierLayer,
}

struct Table {
    embedding: Embedding,
    embedding_scale: Array,
    projection: Linear,
    norm: RmsNorm,
    sum_scale: Array,
}

impl PerLayerInput {
    pub(super) fn load(gemma: &Gemma, model: &Weights, index: usize) -> Result<Self> {
        let (width, size) = (gemma.norms.width, gemma.per_layer_width);
        let (weights, layers) = (model.layer(index), &model.loader.layers);
        let linear = |name, shape| Linear::load(&weights.at(name), shape, false, Split::Whole);
        let offset = index - layers.start;
        Ok(Self {
            source: match (index, offset) {
                (0, _) => Source::Tokens(Box::new(Table::load(gemma, model)?)),
                (_, 0) => Source::EarlierRank(width),
                _ => Source::EarlierLayer,
            },
            columns: offset * size..(offset + 1) * size,
            hands_over: index + 1 == layers.end && layers.end < gemma.is_full.len(),
            gate: linear("per_layer_input_gate", [size, width])?,
            activation: Activation::new(&weights, Gate::Gelu),
            projection: linear("per_layer_projection", [width, size])?,
            norm: gemma.norms.load(&weights.at("post_per_layer_input_norm"))?,
        })
    }

    /// Leaves the inputs in `step`, and returns the hidden state alone.
    pub(super) fn enter(&self, hidden: Array, step: &mut Step) -> Result<Array> {
        match self.source {
            Source::Tokens(ref table) => step.carried = Some(table.forward(&hidden, step)?),
            Source::EarlierRank(width) => {
                step.carried = Some(ffi::narrow(&hidden, 1, width..hidden.dim(1) as usize)?);
                return ffi::narrow(&hidden, 1, 0..width);
            }
            Source::EarlierLayer => {}
        }
        Ok(hidden)
    }

    /// What this layer's input adds to `hidden`.
    pub(super) fn forward(&self, hidden: &Array, step: &Step) -> Result<Array> {
        let input = ffi::narrow(carried(step)?, 1, self.columns.clone())?;
        let gated = self.activation.apply(&self.gate.forward(hidden)?, &input)?;
        self.norm.forward(&self.projection.forward(&gated)?)
    }

    pub(super) fn leave(&self, hidden: Array, step: &Step) -> Result<Array> {
        if !self.hands_over {
            return Ok(hidden);
        }
        let inputs = carried(step)?;
        let later = ffi::narrow(inputs, 1, self.columns.end..inputs.dim(1) as usize)?;
        Ok(ops::concatenate(&[hidden, later], 1)?)
    }
}

fn carried<'a>(step: &'a Step) -> Result<&'a Array> {
    step.carried.as_ref().ok_or_else(|| Error::Split("no layer made the per-layer inputs".into()))
}

impl Table {
    fn load(gemma: &Gemma, model: &Weights) -> Result<Self> {
        let (width, size) = (gemma.norms.width, gemma.per_layer_width);
        let (vocabulary, all) = (model.config().size("vocab_size")?, gemma.is_full.len() * size);
        let projection = model.at("per_layer_model_projection");
        // The projection is divided by the root of `width` first, which only epsilon notices.
        let epsilon = gemma.norms.epsilon * width as f32;
        Ok(Self {
            embedding: Embedding::load(&model.at("embed_tokens_per_layer"), vocabulary, all)?,
            embedding_scale: constant(model, (size as f32).sqrt())?,
            projection: Linear::load(&projection, [all, width], false, Split::Whole)?,
            norm: RmsNorm::load(&model.at("per_layer_projection_norm"), size, epsilon)?,
            sum_scale: constant(model, FRAC_1_SQRT_2)?,
        })
    }

    fn forward(&self, embedded: &Array, step: &Step) -> Result<Array> {
        let looked_up = self.embedding.forward(&step.tokens)?.multiply(&self.embedding_scale)?;
        let projected = self.norm.forward(&self.projection.forward(embedded)?)?;
        Ok(projected.add(looked_up)?.multiply(&self.sum_scale)?)
    }
}
