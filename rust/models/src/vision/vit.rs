//! The plain vision transformer's parts, which most towers share under different names.

use exo_checkpoint::{MlpConfig, VitConfig};
use mlx_rs::{Array, Dtype};

use super::model::{Sublayer, TowerSource};
use crate::error::Result;
use crate::layers::{LayerNorm, Linear, Mlp, Split, Weights};
use crate::mlx::ffi;
use crate::ops::{Activation, ActivationOp, AttentionShape};

/// Of a layer's tensors.
pub(super) struct LayerNames<'a> {
    pub(super) norms: [&'a str; 2],
    /// One each, or one for all.
    pub(super) qkv: &'a [&'a str],
    pub(super) output: &'a str,
    pub(super) mlp: [&'a str; 2],
}

pub(super) fn norm(weights: &Weights, config: VitConfig) -> Result<LayerNorm> {
    LayerNorm::load(weights, config.hidden_size, config.norm_eps)
}

/// `list` is the prefix that the layers' indices follow.
pub(super) fn sublayers(
    list: &Weights,
    config: VitConfig,
    names: &LayerNames,
) -> Result<Vec<Sublayer>> {
    let mut sublayers = Vec::new();
    for index in 0..config.num_layers {
        let layer = list.at(index);
        sublayers.push(attention(&layer, config, names)?);
        sublayers.push(mlp(&layer, config, names)?);
    }
    Ok(sublayers)
}

fn attention(layer: &Weights, config: VitConfig, names: &LayerNames) -> Result<Sublayer> {
    let size = config.hidden_size;
    let whole = |name| Linear::load(&layer.at(name), [size, size], true, Split::Replicated);
    let project = |at: usize| match names.qkv {
        [fused] => {
            let rows = Split::ColumnParallel(at * size..(at + 1) * size);
            Linear::load(&layer.at(fused), [3 * size, size], true, rows)
        }
        separate => whole(separate[at]),
    };
    let qkv_proj = [project(0)?, project(1)?, project(2)?];
    let o_proj = whole(names.output)?;
    let shape = AttentionShape::new(config.num_heads, config.head_dim());
    let attention =
        layer.ops.bidirectional_attention(shape, layer.at(names.output).float_type("bias")?);
    let norm = norm(&layer.at(names.norms[0]), config)?;
    Ok(Box::new(move |hidden, rope| {
        let qkv = Linear::forward_all(qkv_proj.each_ref(), &norm.forward(hidden)?)?;
        o_proj.forward_onto(&attention.forward_one(qkv.each_ref(), rope)?, Some(hidden))
    }))
}

fn mlp(layer: &Weights, config: VitConfig, names: &LayerNames) -> Result<Sublayer> {
    let VitConfig { hidden_size, intermediate_size, activation, .. } = config;
    let mlp_config = MlpConfig { intermediate_size, bias: true, activation };
    let mlp = Mlp::ungated(layer, names.mlp, hidden_size, mlp_config)?;
    let norm = norm(&layer.at(names.norms[1]), config)?;
    Ok(Box::new(move |hidden, _| mlp.forward_onto(&norm.forward(hidden)?, Some(hidden))))
}

/// A convolution whose stride is its size, as a projection of [`exo_vision::Processor::patches`].
/// One over several `frames` sees a still image in each, so its frames' weights are summed.
pub(super) fn patch_embed(
    source: &TowerSource,
    weights: &Weights,
    hidden_size: usize,
    frames: Option<usize>,
) -> Result<Linear> {
    let side = source.processor.patch;
    let kernel: Vec<_> = frames.into_iter().chain([side, side]).collect();
    let converted = [&[hidden_size], &kernel[..], &[3]].concat();
    let filters = if weights.info("weight")?.shape == converted {
        weights.floats("weight", &converted, None)?
    } else {
        let published =
            weights.floats("weight", &[&[hidden_size, 3], &kernel[..]].concat(), None)?;
        published.reshape(&[ffi::dim(hidden_size), 3, -1])?.swap_axes(1, 2)?
    };
    let by_frame =
        filters.reshape(&ffi::dims([hidden_size, frames.unwrap_or(1), 3 * side * side]))?;
    let matrix = by_frame.as_dtype(Dtype::Float32)?.sum_axis(1, false)?;
    Linear::from_arrays(weights, &matrix, weights.floats("bias", &[hidden_size], None)?)
}

/// Puts the `count` patches of each token side by side.
pub(super) fn merge(patches: &Array, count: usize) -> Result<Array> {
    Ok(patches.reshape(&[-1, patches.dim(1) * ffi::dim(count)])?)
}

/// Two projections with a GELU between them, from a token's patches to the language model.
pub(crate) struct MlpProjector {
    fc1: Linear,
    gelu: Box<dyn ActivationOp>,
    fc2: Linear,
}

impl MlpProjector {
    pub(crate) fn load(
        source: &TowerSource,
        [fc1, fc2]: [Weights; 2],
        hidden_size: usize,
    ) -> Result<Self> {
        let merged = hidden_size * source.patches_per_token();
        Ok(Self {
            fc1: Linear::load(&fc1, [merged, merged], true, Split::Replicated)?,
            gelu: fc1.ops.activation(&fc1, Activation::Gelu),
            fc2: Linear::load(&fc2, [source.text_hidden_size, merged], true, Split::Replicated)?,
        })
    }

    pub(crate) fn forward(&self, tokens: &Array) -> Result<Array> {
        let intermediate = self.fc1.forward(tokens)?;
        self.fc2.forward(&self.gelu.forward(&intermediate, &intermediate)?)
    }
}
