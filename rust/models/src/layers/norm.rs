//! RMS norm and layer norm.

use mlx_rs::Array;

use super::weights::Weights;
use crate::error::Result;
use crate::mlx::ffi;
use crate::ops::UnaryOp;

/// What a model's RMS norms have in common.
#[derive(Clone, Copy)]
pub(crate) struct Norms {
    pub(crate) hidden_size: usize,
    pub(crate) eps: f32,
    /// The weights are stored less this.
    pub(crate) offset: f32,
}

impl Norms {
    /// A norm of the hidden state.
    pub(crate) fn load(self, weights: &Weights) -> Result<RmsNorm> {
        self.load_scaled(weights, 1.0)
    }

    /// The same, with its result multiplied by `factor`.
    pub(crate) fn load_scaled(self, weights: &Weights, factor: f32) -> Result<RmsNorm> {
        let stored = ffi::to_floats(&weights.floats("weight", &[self.hidden_size], None)?)?;
        let values: Vec<_> = stored.iter().map(|value| (value + self.offset) * factor).collect();
        RmsNorm::new(weights, &values, self.eps)
    }
}

pub(crate) struct RmsNorm(Box<dyn UnaryOp>);

impl RmsNorm {
    pub(crate) fn load(weights: &Weights, width: usize, eps: f32) -> Result<Self> {
        Self::with_offset(weights, width, eps, 0.0)
    }

    /// For a weight that is stored less `offset`.
    pub(crate) fn with_offset(
        weights: &Weights,
        width: usize,
        eps: f32,
        offset: f32,
    ) -> Result<Self> {
        let mut values = ffi::to_floats(&weights.floats("weight", &[width], None)?)?;
        for value in &mut values {
            *value += offset;
        }
        Self::new(weights, &values, eps)
    }

    pub(crate) fn unweighted(weights: &Weights, width: usize, eps: f32) -> Result<Self> {
        Self::new(weights, &vec![1.0; width], eps)
    }

    pub(crate) fn new(weights: &Weights, values: &[f32], eps: f32) -> Result<Self> {
        weights.ops.rms_norm(weights, values, eps).map(Self)
    }

    /// A row that is wider than the weight is normalised in runs, such as head by head.
    pub(crate) fn forward(&self, input: &Array) -> Result<Array> {
        self.0.forward(input)
    }
}

pub(crate) struct LayerNorm(Box<dyn UnaryOp>);

impl LayerNorm {
    pub(crate) fn load(weights: &Weights, width: usize, eps: f32) -> Result<Self> {
        // The first BERT checkpoints kept TensorFlow's names.
        let [weight, bias] =
            if weights.has("gamma") { ["gamma", "beta"] } else { ["weight", "bias"] };
        let read = |name| ffi::to_floats(&weights.floats(name, &[width], None)?);
        weights.ops.layer_norm(weights, [&read(weight)?, &read(bias)?], eps).map(Self)
    }

    pub(crate) fn forward(&self, input: &Array) -> Result<Array> {
        self.0.forward(input)
    }
}
