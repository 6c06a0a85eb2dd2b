//! Hyper-connections: several residual streams side by side, `[rows, streams * hidden_size]`.
//!
//! For each token, a projection of all streams gives three runs of logits: `pre`, how much of each
//! stream a layer reads; `post`, how much of its output each gains; and `comb`, `[from][to]`, how
//! the streams mix on their way round the layer.

use mlx_rs::Array;

use crate::error::Result;

#[derive(Clone, Copy)]
pub(crate) struct HyperShape {
    pub(crate) streams: usize,
    pub(crate) hidden_size: usize,
    /// Of the norm before the projection.
    pub(crate) epsilon: f32,
    pub(crate) sinkhorn: Sinkhorn,
}

/// Turns logits into a square matrix whose rows and columns each sum to about one: a softmax of
/// each row, and then passes that rescale the columns and the rows in turn.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Sinkhorn {
    pub(crate) size: usize,
    pub(crate) passes: usize,
    /// Added to each entry, and to each sum that divides.
    pub(crate) floor: f32,
}

pub(crate) trait HyperConnectionOp {
    /// A layer's input, `[rows, hidden_size]`, and the logits in float32.
    fn read(&self, streams: &Array) -> Result<(Array, Array)>;

    /// The streams after a layer, from its `output` and the logits that `read` gave.
    fn write(&self, streams: &Array, output: &Array, logits: &Array) -> Result<Array>;
}
