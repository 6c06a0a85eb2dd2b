//! The small input that each layer of E2B and E4B gets from the token, beside the hidden state.
//!
//! Layer 0 makes them all. A pipeline rank passes on those of later ranks as further columns of
//! the hidden state, so that only the first holds their table, which is half of the model.

use std::f32::consts::FRAC_1_SQRT_2;
use std::ops::Range;

use exo_checkpoint::ModelConfig;
use mlx_rs::{Array, ops};

use crate::cache::Step;
use crate::error::Result;
use crate::layers::{Embedding, Linear, RmsNorm, Weights};
use crate::mlx::ffi;
use crate::ops::{Activation, ActivationOp};

pub(super) struct PerLayerInput {
    source: Source,
    /// This layer's, among the inputs from its rank's first layer on.
    columns: Range<usize>,
    /// Whether the next layer is on another rank.
    hands_over: bool,
    gate: Linear,
    activation: Box<dyn ActivationOp>,
    projection: Linear,
    norm: RmsNorm,
}

enum Source {
    Tokens(Box<PerLayerEmbedding>),
    /// Holds `hidden_size`.
    EarlierRank(usize),
    EarlierLayer,
}

struct PerLayerEmbedding {
    embedding: Embedding,
    embedding_scale: Array,
    projection: Linear,
    norm: RmsNorm,
    sum_scale: Array,
}

impl PerLayerInput {
    /// `size` is `hidden_size_per_layer_input`.
    pub(super) fn load(
        model: &Weights,
        config: &ModelConfig,
        size: usize,
        index: usize,
    ) -> Result<Self> {
        let hidden_size = config.hidden_size;
        let (weights, layers) = (model.layer(index), &model.loader.layers);
        let linear = |name, shape| Linear::replicated(&weights.at(name), shape);
        let offset = index - layers.start;
        Ok(Self {
            source: match (index, offset) {
                (0, _) => Source::Tokens(Box::new(PerLayerEmbedding::load(model, config, size)?)),
                (_, 0) => Source::EarlierRank(hidden_size),
                _ => Source::EarlierLayer,
            },
            columns: offset * size..(offset + 1) * size,
            hands_over: index + 1 == layers.end && layers.end < config.layers.len(),
            gate: linear("per_layer_input_gate", [size, hidden_size])?,
            activation: weights.ops.activation(&weights, Activation::GeGlu),
            projection: linear("per_layer_projection", [hidden_size, size])?,
            norm: RmsNorm::load(
                &weights.at("post_per_layer_input_norm"),
                hidden_size,
                config.norm_eps,
            )?,
        })
    }

    /// Leaves the inputs in `step`, and returns the hidden state alone.
    pub(super) fn enter(&self, hidden: Array, step: &mut Step) -> Result<Array> {
        match self.source {
            Source::Tokens(ref table) => {
                step.per_layer_inputs = Some(table.forward(&hidden, step)?)
            }
            Source::EarlierRank(hidden_size) => {
                step.per_layer_inputs =
                    Some(ffi::narrow(&hidden, 1, hidden_size..hidden.dim(1) as usize)?);
                return ffi::narrow(&hidden, 1, 0..hidden_size);
            }
            Source::EarlierLayer => {}
        }
        Ok(hidden)
    }

    /// What this layer's input adds to `hidden`.
    pub(super) fn forward(&self, hidden: &Array, step: &Step) -> Result<Array> {
        let input = ffi::narrow(per_layer_inputs(step), 1, self.columns.clone())?;
        let gated = self.activation.forward(&self.gate.forward(hidden)?, &input)?;
        self.norm.forward(&self.projection.forward(&gated)?)
    }

    pub(super) fn leave(&self, hidden: Array, step: &Step) -> Result<Array> {
        if !self.hands_over {
            return Ok(hidden);
        }
        let inputs = per_layer_inputs(step);
        let later = ffi::narrow(inputs, 1, self.columns.end..inputs.dim(1) as usize)?;
        Ok(ops::concatenate(&[hidden, later], 1)?)
    }
}

fn per_layer_inputs<'a>(step: &'a Step) -> &'a Array {
    step.per_layer_inputs.as_ref().expect("a rank's first layer leaves the per-layer inputs")
}

impl PerLayerEmbedding {
    fn load(model: &Weights, config: &ModelConfig, size: usize) -> Result<Self> {
        let ModelConfig { hidden_size, vocab_size, .. } = *config;
        let all = config.layers.len() * size;
        let constant = |value| model.like_activations(&Array::from_f32(value));
        let projection = model.at("per_layer_model_projection");
        // The projection is divided by the root of `hidden_size` first, which only epsilon notices.
        let epsilon = config.norm_eps * hidden_size as f32;
        Ok(Self {
            embedding: Embedding::load(&model.at("embed_tokens_per_layer"), vocab_size, all)?,
            embedding_scale: constant((size as f32).sqrt())?,
            projection: Linear::replicated(&projection, [all, hidden_size])?,
            norm: RmsNorm::load(&model.at("per_layer_projection_norm"), size, epsilon)?,
            sum_scale: constant(FRAC_1_SQRT_2)?,
        })
    }

    fn forward(&self, embedded: &Array, step: &Step) -> Result<Array> {
        let looked_up = self.embedding.forward(&step.tokens)?.multiply(&self.embedding_scale)?;
        let projected = self.norm.forward(&self.projection.forward(embedded)?)?;
        Ok(projected.add(looked_up)?.multiply(&self.sum_scale)?)
    }
}
