//! Qwen2.5-VL's vision tower, most of whose blocks attend within windows.

use std::ops::Range;
use std::sync::Arc;

use exo_checkpoint::diffusion::{Grid, TowerConfig};
use exo_checkpoint::{Activation, MlpConfig};
use exo_vision::{Pixels, Processor};
use mlx_rs::{Array, Dtype, ops};

use super::layer::{Layer, Norm, Pass, evaluated, feed_forward, rms_norm};
use crate::diffusion::loading::ComponentContext;
use crate::error::Result;
use crate::layers::{Linear, Mlp, Split, Weights};
use crate::mlx::ffi;
use crate::ops::{AttentionShape, Ops};
use crate::vision::{Axis, MlpProjector, PairLayout, TowerSource, VisionRope};

const NORM_EPS: f32 = 1e-6;

/// Prepares an edit's inputs for the tower. It needs no weights, and works on any thread.
#[derive(Clone, Debug)]
pub struct TowerProcessor(Processor);

/// A picture as the tower sees it.
#[derive(Clone, Debug)]
pub struct TowerView {
    /// Of its tokens in the prompt.
    pub grid: Grid,
    pixels: Arc<Pixels>,
}

impl TowerProcessor {
    pub fn new(config: &TowerConfig) -> Self {
        let TowerConfig { patch_size, merge_size, image_mean, image_std, .. } = *config;
        let area = [config.min_pixels, config.max_pixels];
        Self(Processor::qwen(patch_size, merge_size, area, [image_mean, image_std]))
    }

    /// `pixels` have the size [`exo_checkpoint::diffusion::InputPlan::tower`], and are resized
    /// again to whole tokens. The error is a phrase that follows the picture's name.
    pub fn view(&self, pixels: Pixels) -> Result<TowerView, String> {
        let pixels = self.0.views(pixels)?.swap_remove(0);
        let cell = self.0.patch * self.0.merge;
        let grid = Grid { rows: pixels.size.height / cell, columns: pixels.size.width / cell };
        Ok(TowerView { grid, pixels: Arc::new(pixels) })
    }
}

/// What stands for a view in the prompt.
#[derive(Clone)]
pub(super) struct Features {
    pub(super) grid: Grid,
    /// `[grid.tokens(), the decoder's hidden_size]`, row by row.
    pub(super) tokens: Array,
}

pub(super) struct Tower {
    processor: Processor,
    patch_embed: Linear,
    rope: VisionRope,
    layers: Vec<Layer>,
    merger_norm: Norm,
    merger: MlpProjector,
    config: TowerConfig,
    /// Of the activations, and of the weights.
    dtype: Dtype,
    stored: Dtype,
}

/// Its patches lie window by window.
pub(super) struct TowerPass {
    pass: Pass,
    grid: Grid,
    /// Each one's patches.
    windows: Vec<Range<usize>>,
    /// Where each of the grid's tokens lies meanwhile.
    ranks: Vec<u32>,
}

impl Tower {
    pub(super) fn load(
        context: &ComponentContext,
        config: &TowerConfig,
        text_hidden_size: usize,
    ) -> Result<Self> {
        let TowerConfig { hidden_size, num_heads, rope_theta, .. } = *config;
        let TowerProcessor(processor) = TowerProcessor::new(config);
        let weights = context.root().at("visual");
        let (blocks, merger) = (weights.at("blocks"), weights.at("merger"));
        let layers = (0..config.depth).map(|index| layer(&blocks.at(index), config));
        let source = TowerSource { weights, processor: &processor, text_hidden_size };
        let projections = ["mlp.0", "mlp.2"].map(|name| merger.at(name));
        let head_dim = hidden_size / num_heads;
        Ok(Self {
            patch_embed: patch_embed(context, &source.weights.at("patch_embed.proj"), config)?,
            rope: VisionRope::new(head_dim, rope_theta, Axis::Row, PairLayout::Halves),
            layers: layers.collect::<Result<_>>()?,
            merger_norm: rms_norm(&merger.at("ln_q"), hidden_size, NORM_EPS)?,
            merger: MlpProjector::load(&source, projections, hidden_size)?,
            config: config.clone(),
            dtype: merger.dtype(),
            stored: blocks.at("0.attn.proj").float_type("bias")?,
            processor,
        })
    }

    pub(super) fn start(&self, ops: &dyn Ops, view: &TowerView) -> Result<TowerPass> {
        let TowerConfig { hidden_size, num_heads, patch_size, merge_size, .. } = self.config;
        let (grid, per_token) = (view.grid, merge_size.pow(2));
        let side = self.config.window_size / (patch_size * merge_size);
        let window_of = |&token: &usize| (token / grid.columns / side, token % grid.columns / side);
        let mut order: Vec<_> = (0..grid.tokens()).collect();
        order.sort_by_key(window_of);

        let (mut windows, mut end) = (Vec::new(), 0);
        for window in order.chunk_by(|left, right| window_of(left) == window_of(right)) {
            windows.push(end..end + window.len() * per_token);
            end += window.len() * per_token;
        }
        let mut ranks = vec![0; order.len()];
        for (rank, &token) in (0..).zip(&order) {
            ranks[token] = rank;
        }

        let places = reordered(&self.processor.places(view.pixels.size), &order);
        let values = reordered(&self.processor.patches(&view.pixels), &order);
        let pixels = Array::from_slice(&values, &ffi::dims([places.len(), 3 * patch_size.pow(2)]));
        let hidden = evaluated(self.patch_embed.forward(&pixels.as_dtype(self.dtype)?)?)?;
        let shape = AttentionShape::new(num_heads, hidden_size / num_heads);
        let attention = ops.bidirectional_attention(shape, self.stored);
        let pass = Pass::new(hidden, attention, Some(self.rope.table(&places)));
        Ok(TowerPass { pass, grid, windows, ranks })
    }

    pub(super) fn advance(&self, tower_pass: &mut TowerPass) -> Result<Option<Features>> {
        let TowerPass { pass, grid, windows, ranks } = tower_pass;
        let is_windowed = !self.config.full_attention.contains(&pass.layers_done);
        pass.advance(&self.layers, is_windowed.then_some(&windows[..]))?;
        if pass.layers_done < self.layers.len() {
            return Ok(None);
        }
        let count = ffi::dim(grid.tokens());
        let merged = (self.merger_norm)(&pass.hidden)?.reshape(&[count, -1])?;
        let tokens =
            self.merger.forward(&merged)?.take_axis(Array::from_slice(ranks, &[count]), 0)?;
        Ok(Some(Features { grid: *grid, tokens: evaluated(tokens)? }))
    }
}

/// `values` has equally many for each token.
fn reordered<T: Copy>(values: &[T], order: &[usize]) -> Vec<T> {
    let each = values.len() / order.len();
    order.iter().flat_map(|token| &values[token * each..][..each]).copied().collect()
}

/// The convolution as a projection of [`Processor::patches`]. It sees a still picture in each of
/// its frames, so their weights are summed.
fn patch_embed(
    context: &ComponentContext,
    weights: &Weights,
    config: &TowerConfig,
) -> Result<Linear> {
    let TowerConfig { hidden_size, temporal_patch_size: frames, patch_size: side, .. } = *config;
    let kernel = context.kernel(weights, &[hidden_size, frames, side, side, 3])?;
    let by_frame = kernel.reshape(&ffi::dims([hidden_size, frames, 3 * side * side]))?;
    let matrix = by_frame.as_dtype(Dtype::Float32)?.sum_axis(1, false)?;
    let no_bias = ops::zeros_dtype(&[ffi::dim(hidden_size)], Dtype::Float32)?;
    Linear::from_arrays(weights, &matrix, no_bias)
}

fn layer(block: &Weights, config: &TowerConfig) -> Result<Layer> {
    let TowerConfig { hidden_size: size, intermediate_size, .. } = *config;
    let project = |third: usize| {
        let rows = Split::ColumnParallel(third * size..(third + 1) * size);
        Linear::load(&block.at("attn.qkv"), [3 * size, size], true, rows)
    };
    let mlp = MlpConfig { intermediate_size, bias: true, activation: Activation::SwiGlu };
    Ok(Layer {
        attention_norm: rms_norm(&block.at("norm1"), size, NORM_EPS)?,
        qkv_proj: [project(0)?, project(1)?, project(2)?],
        qk_norm: None,
        o_proj: Linear::load(&block.at("attn.proj"), [size, size], true, Split::Replicated)?,
        mlp_norm: rms_norm(&block.at("norm2"), size, NORM_EPS)?,
        mlp: feed_forward(Mlp::load(&block.at("mlp"), size, mlp)?),
    })
}
