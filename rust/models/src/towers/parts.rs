//! The plain vision transformer's parts, which most towers share under different names.

use mlx_rs::{Array, Dtype};

use super::{Half, Plan};
use crate::layers::{
    Activation, AttentionShape, Gate, LayerNorm, Linear, Mlp, MlpShape, MutualAttention, Split,
};
use crate::weights::Weights;
use crate::{Error, Result, ffi};

/// What the layers of one tower have in common.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub(super) width: usize,
    pub(super) inner: usize,
    pub(super) heads: usize,
    pub(super) epsilon: f32,
    pub(super) gate: Gate,
}

/// Of a layer's tensors.
pub(super) struct Names<'a> {
    pub(super) norms: [&'a str; 2],
    /// Of the queries, keys and values: one each, or one for all.
    pub(super) inputs: &'a [&'a str],
    pub(super) output: &'a str,
    pub(super) mlp: [&'a str; 2],
}

impl Shape {
    pub(super) fn head_width(self) -> Result<usize> {
        let Self { width, heads, .. } = self;
        let fault = || Error::Config(format!("{heads} heads cannot share a width of {width}"));
        width.is_multiple_of(heads).then_some(width / heads).ok_or_else(fault)
    }

    pub(super) fn norm(self, weights: &Weights) -> Result<LayerNorm> {
        LayerNorm::load(weights, self.width, self.epsilon)
    }

    /// The halves of the first `count` layers in `list`.
    pub(super) fn layers(self, list: &Weights, count: usize, names: &Names) -> Result<Vec<Half>> {
        let mut halves = Vec::new();
        for layer in (0..count).map(|index| list.at(index)) {
            halves.extend([self.attention(&layer, names)?, self.feed_forward(&layer, names)?]);
        }
        Ok(halves)
    }

    fn attention(self, layer: &Weights, names: &Names) -> Result<Half> {
        let width = self.width;
        let whole = |name| Linear::load(&layer.at(name), [width, width], true, Split::Whole);
        let input = |at: usize| match names.inputs {
            [fused] => {
                let rows = Split::Outputs(at * width..(at + 1) * width);
                Linear::load(&layer.at(fused), [3 * width, width], true, rows)
            }
            separate => whole(separate[at]),
        };
        let (inputs, output) = ([input(0)?, input(1)?, input(2)?], whole(names.output)?);
        let shape = AttentionShape::new(self.heads, self.heads, self.head_width()?);
        let attention = MutualAttention::new(layer, shape);
        let norm = self.norm(&layer.at(names.norms[0]))?;
        Ok(Box::new(move |hidden, angles| {
            let projected = Linear::forward_all(inputs.each_ref(), &norm.forward(hidden)?)?;
            output.forward_onto(&attention.among_all(projected.each_ref(), angles)?, Some(hidden))
        }))
    }

    fn feed_forward(self, layer: &Weights, names: &Names) -> Result<Half> {
        let Self { width, inner, gate, .. } = self;
        let mlp = Mlp::ungated(layer, names.mlp, MlpShape { width, inner, bias: true, gate })?;
        let norm = self.norm(&layer.at(names.norms[1]))?;
        Ok(Box::new(move |hidden, _| mlp.forward_onto(&norm.forward(hidden)?, Some(hidden))))
    }
}

/// A convolution whose stride is its size, as a projection of [`exo_vision::Processor::patches`].
/// One over several `frames` sees a still image in each, so its frames' weights are summed.
pub(super) fn patch_projection(
    plan: &Plan,
    weights: &Weights,
    width: usize,
    frames: Option<usize>,
) -> Result<Linear> {
    let (side, count) = (plan.processor.patch, frames.unwrap_or(1));
    let area: Vec<_> = frames.into_iter().chain([side, side]).collect();
    let converted = [&[width], &area[..], &[3]].concat();
    let filters = if weights.info("weight")?.shape == converted {
        weights.floats("weight", &converted, None)?
    } else {
        let published = weights.floats("weight", &[&[width, 3], &area[..]].concat(), None)?;
        published.reshape(&[ffi::dim(width), 3, -1])?.swap_axes(1, 2)?
    };
    let by_frame = filters.reshape(&ffi::dims([width, count, 3 * side * side]))?;
    let matrix = by_frame.as_dtype(Dtype::Float32)?.sum_axis(1, false)?;
    Linear::from_arrays(weights, &matrix, &weights.floats("bias", &[width], None)?)
}

/// Puts the `count` patches of each token side by side.
pub(super) fn merge(patches: &Array, count: usize) -> Result<Array> {
    Ok(patches.reshape(&[-1, patches.dim(1) * ffi::dim(count)])?)
}

/// Two projections with a GELU between them, from a token's patches to the language model.
pub(super) struct Projector([Linear; 2], Activation);

impl Projector {
    pub(super) fn load(plan: &Plan, places: [Weights; 2], width: usize) -> Result<Self> {
        let width = width * plan.merged();
        let load = |at: usize, rows| Linear::load(&places[at], [rows, width], true, Split::Whole);
        let activation = Activation::new(&plan.weights, Gate::ExactGelu);
        Ok(Self([load(0, width)?, load(1, plan.output)?], activation))
    }

    pub(super) fn forward(&self, tokens: &Array) -> Result<Array> {
        let Self([first, second], activation) = self;
        let inner = first.forward(tokens)?;
        second.forward(&activation.apply(&inner, &inner)?)
    }
}
