//! A VAE's convolutions, the moments for its norms, and its attention.

use mlx_rs::error::Exception;
use mlx_rs::{Array, Dtype, fast, ops};

use super::blocks::in_blocks;
use super::fusion::{Fusion, fused};
use crate::error::Result;
use crate::load::Tensors;
use crate::mlx::Device;
use crate::mlx::ffi::{self, dim, dims};
use crate::ops::spec::{
    ConvKind, ConvOp, ConvSpec, InputNorm, MapRows, OneHeadAttentionOp, UnaryOp,
};

/// How many scores are held at once, in float32.
const BLOCK_SCORES: usize = 1 << 24;

pub(crate) struct MlxConv {
    kind: ConvKind,
    kernel: Array,
    /// Whether the kernel is stored reversed, for MLX to flip back. Metal then computes directly,
    /// and not by Winograd's transform, whose error in bfloat16 is some forty times as large.
    is_flipped: bool,
    bias: Array,
    device: Device,
}

impl MlxConv {
    pub(crate) fn new(
        tensors: &Tensors,
        ConvSpec { kind, kernel, bias }: ConvSpec,
    ) -> Result<Self> {
        let device = tensors.device();
        // MLX's CPU follows Metal, so that the tests run what a Mac does.
        let is_flipped =
            device != Device::Cuda && matches!(kind, ConvKind::Same | ConvKind::Doubling);
        let kernel = if is_flipped {
            let reversed = Array::from_slice(&[2, 1, 0], &[3]);
            kernel.take_axis(&reversed, 1)?.take_axis(&reversed, 2)?
        } else {
            kernel
        };
        let kernel = tensors.like_activations(&kernel.contiguous()?)?;
        Ok(Self { kind, kernel, is_flipped, bias: tensors.like_activations(&bias)?, device })
    }

    fn normalised(&self, input: Array, norm: &InputNorm) -> Result<Array> {
        let input = match norm.rms_eps {
            Some(eps) => fast::rms_norm(&input, None, eps)?,
            None => input,
        };
        let operands = [input, norm.scale.clone(), norm.shift.clone()];
        if !norm.silu {
            return Ok(scaled(&operands)?.as_dtype(operands[0].dtype())?);
        }
        Ok(fused(self.device, Fusion::ScaledSilu, &operands, |operands: &[Array]| {
            let scaled = scaled(operands)?;
            scaled.multiply(ops::sigmoid(&scaled)?)?.as_dtype(operands[0].dtype())
        })?)
    }
}

/// `input * scale + shift`, in the float32 of the last two.
fn scaled(operands: &[Array]) -> Result<Array, Exception> {
    operands[0].multiply(&operands[1])?.add(&operands[2])
}

/// `[pixels, channels]`, without the padding.
fn joined(map: &MapRows) -> Result<Array> {
    let (wanted, mut first) = (map.rows.start * map.width..map.rows.end * map.width, 0);
    let mut parts = Vec::new();
    for band in &map.bands {
        let pixels = band.dim(0) as usize;
        let own = wanted.start.saturating_sub(first)..pixels.min(wanted.end - first);
        parts.push(ffi::narrow(band, 0, own)?);
        first += pixels;
    }
    Ok(ops::concatenate(&parts, 0)?)
}

impl ConvOp for MlxConv {
    fn forward(
        &self,
        input: &MapRows,
        norm: Option<&InputNorm>,
        residual: Option<&MapRows>,
    ) -> Result<Array> {
        let mut pixels = joined(input)?;
        if let Some(norm) = norm {
            pixels = self.normalised(pixels, norm)?;
        }
        let (width, channels) = (dim(input.width), pixels.dim(1));
        let mut image = pixels.reshape(&[1, -1, width, channels])?;
        // MLX pads both sides alike, so what is uneven is padded here.
        let ([above, below], [left, right]) = (dims(input.padding), dims(self.kind.halo()));
        if above + below > 0 || left != right {
            let widths = [(0, 0), (above, below), (0, right - left), (0, 0)];
            image = ops::pad(&image, &widths, None, None)?;
        }
        if self.kind == ConvKind::Doubling {
            let rows = image.dim(1);
            let cells = image.reshape(&[rows, 1, width, 1, channels])?;
            let doubled = ops::broadcast_to(&cells, &[rows, 2, width, 2, channels])?;
            let doubled = doubled.reshape(&[1, 2 * rows, 2 * width, channels])?;
            // The halo has been doubled too.
            image = ffi::narrow(&doubled, 1, 1..2 * rows as usize - 1)?;
        }
        let (strides, padding) = ([dim(self.kind.stride()); 2], [0, left]);
        let (kernel, flip) = (&self.kernel, self.is_flipped);
        let output =
            ops::conv_general(&image, kernel, &strides[..], &padding[..], None, None, 1, flip)?;
        let output = output.reshape(&[-1, kernel.dim(0)])?.add(&self.bias)?;
        match residual {
            Some(residual) => Ok(output.add(joined(residual)?)?),
            None => Ok(output),
        }
    }
}

pub(crate) struct MlxChannelMoments;

impl UnaryOp for MlxChannelMoments {
    fn forward(&self, input: &Array) -> Result<Array> {
        let input = input.as_dtype(Dtype::Float32)?;
        let means = input.mean_axis(0, true)?;
        let variances = input.subtract(&means)?.square()?.mean_axis(0, true)?;
        Ok(ops::concatenate(&[means, variances], 0)?)
    }
}

pub(crate) struct MlxOneHeadAttention {
    pub(crate) scale: f32,
}

impl OneHeadAttentionOp for MlxOneHeadAttention {
    fn over(&self, keys: &Array, values: &Array) -> Result<Box<dyn UnaryOp>> {
        let keys = keys.multiply(Array::from_f32(self.scale))?.transpose()?;
        Ok(Box::new(KeysAndValues { keys, values: values.as_dtype(Dtype::Float32)? }))
    }
}

/// In float32, as are the scores: 16 bits would round a large one by more than the softmax bears.
struct KeysAndValues {
    /// `[width, keys]`, and scaled.
    keys: Array,
    values: Array,
}

impl UnaryOp for KeysAndValues {
    fn forward(&self, queries: &Array) -> Result<Array> {
        let block = (BLOCK_SCORES / self.values.dim(0) as usize).max(1);
        in_blocks(queries, 0, block, |block, _| {
            let weights = ops::softmax_axis(block.matmul(&self.keys)?, -1, None)?;
            Ok(weights.matmul(&self.values)?.as_dtype(queries.dtype())?)
        })
    }
}
