//! What an adapter adds to one matrix, whatever the layout of its tensors.

use std::sync::Arc;

use crate::header::HeaderEntry;

/// The matrix gains `scale * up^T * down`.
#[derive(Clone, Debug)]
pub struct Update {
    /// The matrix's `[outputs, inputs]`, or an embedding's `[tokens, width]`.
    pub shape: [usize; 2],
    pub rank: usize,
    /// `[rank, inputs]`: LoRA's A.
    pub down: Factor,
    /// `[rank, outputs]`: LoRA's B, transposed.
    pub up: Factor,
    pub scale: f32,
    /// DoRA's `[outputs]`: the length that each row is then given.
    pub magnitude: Option<Arc<HeaderEntry>>,
    /// What the base calls the matrix, if it stores it alone and whole.
    pub base_name: Option<String>,
    /// The size of a head, if the base has the rows of each one's two halves in turn.
    pub(super) interleaved_head: Option<usize>,
}

impl Update {
    /// Which of the adapter's outputs is for this row of the base.
    pub fn output_of(&self, row: usize) -> usize {
        let Some(head) = self.interleaved_head else { return row };
        let within = row % head;
        row - within + within % 2 * (head / 2) + within / 2
    }
}

/// A strided view of `[rank, width]` in a tensor of floats.
#[derive(Clone, Debug)]
pub struct Factor {
    pub tensor: Arc<HeaderEntry>,
    pub(super) offset: usize,
    pub(super) strides: [usize; 2],
}

impl Factor {
    pub(super) fn new(tensor: &Arc<HeaderEntry>, offset: usize, strides: [usize; 2]) -> Self {
        Self { tensor: Arc::clone(tensor), offset, strides }
    }

    /// Every `step`th column, from `first` on.
    pub(super) fn columns(&self, first: usize, step: usize) -> Self {
        Self::new(&self.tensor, self.index(0, first), [self.strides[0], self.strides[1] * step])
    }

    /// Among the tensor's values.
    pub fn index(&self, row: usize, column: usize) -> usize {
        self.offset + row * self.strides[0] + column * self.strides[1]
    }
}
