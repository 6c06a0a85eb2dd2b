//! What a family's builder is given, and what it makes.

use exo_checkpoint::VitConfig;
use exo_vision::Processor;
use mlx_rs::Array;

use super::positions::{PositionEmbedding, VisionRope};
use crate::error::Result;
use crate::layers::{Linear, Weights};
use crate::ops::RopeTable;

/// A layer's attention or its MLP, with the residual, on `[patches, hidden_size]`.
pub(super) type Sublayer = Box<dyn Fn(&Array, Option<&RopeTable>) -> Result<Array>>;
/// From `[patches, hidden_size]` to `[tokens, text_hidden_size]`.
pub(super) type Projector = Box<dyn Fn(&Array) -> Result<Array>>;

pub(super) struct VisionModel {
    pub(super) patch_embed: Linear,
    pub(super) positions: PositionEmbedding,
    pub(super) rope: Option<VisionRope>,
    pub(super) sublayers: Vec<Sublayer>,
    /// Each reads the state after so many sublayers. They are in the order of the output's columns.
    pub(super) projectors: Vec<(usize, Projector)>,
    pub(super) widths: LayerWidths,
}

/// What the size of a layer's activations depends on.
#[derive(Clone, Copy, Debug)]
pub(super) struct LayerWidths {
    pub(super) hidden_size: usize,
    pub(super) intermediate_size: usize,
    pub(super) num_heads: usize,
}

impl From<VitConfig> for LayerWidths {
    fn from(VitConfig { hidden_size, intermediate_size, num_heads, .. }: VitConfig) -> Self {
        Self { hidden_size, intermediate_size, num_heads }
    }
}

pub(crate) struct TowerSource<'a> {
    /// The checkpoint's root.
    pub(crate) weights: Weights<'a>,
    pub(crate) processor: &'a Processor,
    /// The language model's `hidden_size`.
    pub(crate) text_hidden_size: usize,
}

impl<'a> TowerSource<'a> {
    /// The first of `prefixes` that the checkpoint uses. Publishers and converters differ.
    pub(super) fn under(&self, prefixes: &[&str]) -> Weights<'a> {
        let is_used = |prefix: &&&str| {
            let mut names = self.weights.loader.checkpoint.names();
            names.any(|name| name.strip_prefix(**prefix).is_some_and(|it| it.starts_with('.')))
        };
        self.weights.at(prefixes.iter().find(is_used).unwrap_or(&prefixes[0]))
    }

    pub(super) fn patches_per_token(&self) -> usize {
        self.processor.merge.pow(2)
    }
}
