//! Mixtures of experts.

use exo_kernels::Routing;
use mlx_rs::Array;

use crate::error::Result;
use crate::load::LinearWeights;

/// Each row's experts. Both are `[rows, top_k]`.
pub(crate) struct TopK {
    /// Of `u32`, which our kernels carry in the bits of a float.
    pub(crate) experts: Array,
    /// Of `f32`, or on MLX's operations perhaps of the activations' type.
    pub(crate) weights: Array,
}

pub(crate) struct RouterSpec {
    /// Onto the experts' logits.
    pub(crate) gate: LinearWeights,
    pub(crate) routing: Routing,
    /// `[experts]` of `f32`: added to the scores for choosing, but not to the weights.
    pub(crate) correction_bias: Option<Array>,
    /// `[experts]` of `f32`: multiplies each expert's weight.
    pub(crate) expert_scales: Option<Array>,
    /// Whether to keep the logits from being rounded to the type of the activations.
    pub(crate) float32_logits: bool,
}

pub(crate) trait RouterOp {
    /// Only weighs the experts if they are `given`, as `[rows, top_k]` of `u32`.
    fn forward(&self, input: &Array, given: Option<Array>) -> Result<TopK>;
}

pub(crate) trait ExpertsOp {
    /// The weighted sum of each row's experts, plus all `addends`.
    fn forward(&self, input: &Array, top_k: &TopK, addends: &[&Array]) -> Result<Array>;
}
