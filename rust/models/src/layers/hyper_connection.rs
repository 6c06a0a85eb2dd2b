//! DeepSeek V4's residual connections, through several streams side by side.

use mlx_rs::{Array, Dtype, ops};

use super::weights::Weights;
use crate::error::Result;
use crate::mlx::ffi::{self, dim};
use crate::ops::{HyperConnectionOp, HyperShape};

pub(crate) struct HyperConnection {
    shape: HyperShape,
    op: Box<dyn HyperConnectionOp>,
}

impl HyperConnection {
    /// `site` is `attn` or `ffn`.
    pub(crate) fn around_sublayer(
        weights: &Weights,
        shape: HyperShape,
        site: &str,
    ) -> Result<Self> {
        let stems = [format!("hc_{site}_"), format!("{site}_hc."), format!("hc_{site}.")];
        let streams = shape.streams;
        Self::load(weights, shape, &stems, &[streams, streams, streams * streams])
    }

    /// A connection that only reads.
    pub(crate) fn before_head(weights: &Weights, shape: HyperShape) -> Result<Self> {
        Self::load(weights, shape, &["hc_head_".into(), "hc_head.".into()], &[shape.streams])
    }

    /// `stems` start the publisher's names, then those of MLX's conversions, which differ. Each of
    /// `sections` of the logits has a scale, which is folded into the matrix.
    fn load(
        weights: &Weights,
        shape: HyperShape,
        stems: &[String],
        sections: &[usize],
    ) -> Result<Self> {
        let stem = stems.iter().find(|stem| weights.has(&format!("{stem}fn"))).unwrap_or(&stems[0]);
        let read = |name, shape: &[usize]| weights.floats(&format!("{stem}{name}"), shape, None);
        let logits = sections.iter().sum();
        let scales = ffi::to_floats(&read("scale", &[sections.len()])?)?;
        let scales = scales.iter().zip(sections).flat_map(|(&scale, &count)| vec![scale; count]);
        let scales = Array::from_slice(&scales.collect::<Vec<_>>(), &[dim(logits), 1]);
        let matrix = read("fn", &[logits, shape.streams * shape.hidden_size])?.multiply(scales)?;
        ffi::evaluate([&matrix])?;
        let bias = ffi::to_floats(&read("base", &[logits])?)?;
        let op = weights.ops.hyper_connection(weights, shape, matrix, &bias)?;
        Ok(Self { shape, op })
    }

    /// From `[rows, hidden_size]` to a copy of it in every stream.
    pub(crate) fn expand(&self, hidden: &Array) -> Result<Array> {
        Ok(ops::concatenate(&vec![hidden; self.shape.streams], 1)?)
    }

    /// From all streams to `[rows, hidden_size]`.
    pub(crate) fn collapse(&self, streams: &Array) -> Result<Array> {
        let (hidden, _) = self.op.read(streams)?;
        Ok(hidden)
    }

    /// The streams after `sublayer`, which takes and gives `[rows, hidden_size]`.
    pub(crate) fn around(
        &self,
        streams: &Array,
        sublayer: impl FnOnce(&Array) -> Result<Array>,
    ) -> Result<Array> {
        let (input, logits) = self.op.read(streams)?;
        self.op.write(streams, &sublayer(&input)?, &logits)
    }

    /// As [`Self::around`], but `pre` says how much of each stream the sublayer reads. This
    /// connection's own `pre` is given beside the streams, for the next one.
    pub(crate) fn around_given(
        &self,
        streams: &Array,
        pre: &Array,
        sublayer: impl FnOnce(&Array) -> Result<Array>,
    ) -> Result<(Array, Array)> {
        let (_, logits) = self.op.read(streams)?;
        let output = sublayer(&self.weighted_sum(streams, pre)?)?;
        let next_pre = ops::sigmoid(ffi::narrow(&logits, 1, 0..self.shape.streams)?)?;
        let next_pre = next_pre.add(Array::from_f32(self.shape.sinkhorn.floor))?;
        Ok((self.op.write(streams, &output, &logits)?, next_pre))
    }

    /// `[rows, hidden_size]`, for a `pre` of `[rows or 1, streams]`.
    pub(crate) fn weighted_sum(&self, streams: &Array, pre: &Array) -> Result<Array> {
        let HyperShape { streams: count, hidden_size, .. } = self.shape;
        let wide =
            streams.as_dtype(Dtype::Float32)?.reshape(&[-1, dim(count), dim(hidden_size)])?;
        let sum = pre.expand_dims(1)?.matmul(wide)?.squeeze_axes(&[1])?;
        Ok(sum.as_dtype(streams.dtype())?)
    }
}
