//! What a multi-token prediction head needs of its architecture.

use mlx_rs::Array;

use super::architecture::Head;
use crate::cache::Step;
use crate::error::Result;

/// A row is a state and the token that follows it, and predicts the token after that one.
pub(crate) trait DraftLayer {
    /// The states for rows of the result of the model's last layer.
    fn states(&self, hidden: &Array, output: &Head) -> Result<Array> {
        output.norm.forward(hidden)
    }

    /// The part that reads and writes caches, which every row must go through.
    fn attend(&self, embedded: &Array, states: &Array, step: &mut Step) -> Result<Array>;

    /// The rest, for any rows of that result. No head routes by token, so `step` may have others.
    fn predict(&self, attended: &Array, output: &Head, step: &Step) -> Result<Prediction>;
}

pub struct Prediction {
    /// `[rows, vocab_size]`.
    pub logits: Array,
    /// What goes with the predicted tokens, to predict one more.
    pub states: Array,
}
