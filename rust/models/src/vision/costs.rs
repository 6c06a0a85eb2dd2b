//! The memory that a tower takes for a prompt's images, beside its weights.

use std::collections::HashMap;

use exo_checkpoint::MAX_PREFILL_CHUNK;
use exo_vision::ImageSpan;

use super::model::LayerWidths;
use crate::ops::MAX_BLOCK_SCORES;

/// Alive at once in a sublayer, for each patch: the residual, its norm, the projections and their
/// rotations, or else the steps of an unfused activation.
const HIDDEN_COPIES: usize = 12;
const INTERMEDIATE_COPIES: usize = 4;
/// A view's pixels as floats: ours, MLX's, and those in the tower's type.
const PIXEL_COPIES: usize = 3;
/// Attention that is not fused holds a block's scores and their softmax.
const SCORE_COPIES: usize = 2;

#[derive(Clone, Copy, Debug)]
pub struct EncodingCosts {
    pub(super) widths: LayerWidths,
    pub(super) patches_per_token: usize,
    pub(super) values_per_patch: usize,
    /// Of a token's features.
    pub(super) output_width: usize,
    pub(super) value_bytes: usize,
    /// Our kernels never do, and MLX does for some head sizes.
    pub(super) may_hold_scores: bool,
}

impl EncodingCosts {
    /// The most that these views take at once. They are encoded one at a time, no further than a
    /// chunk ahead of the prefill, and a picture's pixels are held until its last view.
    pub fn peak_bytes(&self, views: &[ImageSpan]) -> u64 {
        let mut largest_view = 0;
        let mut by_picture = HashMap::new();
        for image in views {
            let tokens = image.span.rows * image.span.columns;
            largest_view = largest_view.max(tokens);
            *by_picture.entry(image.digest).or_insert(0) += tokens;
        }
        let total: usize = by_picture.values().sum();
        let largest_picture = by_picture.into_values().max().unwrap_or(0);
        let features = total.min(largest_view + MAX_PREFILL_CHUNK) * self.output_width;
        let pixels = largest_picture * self.patches_per_token * self.values_per_patch;
        (self.activation_bytes(largest_view) + features * self.value_bytes + pixels) as u64
    }

    fn activation_bytes(&self, tokens: usize) -> usize {
        let LayerWidths { hidden_size, intermediate_size, num_heads } = self.widths;
        let patches = tokens * self.patches_per_token;
        let mut values =
            patches * (HIDDEN_COPIES * hidden_size + INTERMEDIATE_COPIES * intermediate_size);
        if self.may_hold_scores {
            values += SCORE_COPIES * (num_heads * patches * patches).min(MAX_BLOCK_SCORES);
        }
        let pixels = PIXEL_COPIES * patches * self.values_per_patch;
        values * self.value_bytes + pixels * size_of::<f32>()
    }
}
