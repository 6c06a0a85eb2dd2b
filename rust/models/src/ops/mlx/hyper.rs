//! Hyper-connections, computed in float32.

use std::rc::Rc;

use mlx_rs::{Array, Dtype, fast, ops};

use super::linear::MlxLinear;
use super::metal_kernels::MetalKernels;
use super::sinkhorn::MetalSinkhorn;
use crate::error::Result;
use crate::load::{LinearWeights, Matrix, Tensors};
use crate::mlx::ffi::{dim, narrow};
use crate::ops::spec::{HyperConnectionOp, HyperShape, LinearOp};

pub(crate) struct MlxHyperConnection {
    shape: HyperShape,
    projection: MlxLinear,
    /// Not the projection's own, which would be rounded to the type of the activations.
    bias: Array,
    metal: Option<Rc<MetalSinkhorn>>,
}

impl MlxHyperConnection {
    pub(crate) fn new(
        tensors: &Tensors,
        shape: HyperShape,
        matrix: Array,
        bias: &[f32],
        metal: Option<&MetalKernels>,
    ) -> Result<Self> {
        let weights = LinearWeights { matrix: Matrix::Dense(matrix), bias: None };
        Ok(Self {
            shape,
            projection: MlxLinear::new(tensors, weights)?,
            bias: Array::from_slice(bias, &[dim(bias.len())]),
            metal: metal.and_then(|metal| metal.sinkhorn(shape.sinkhorn)),
        })
    }

    /// `[rows, streams, hidden_size]`.
    fn split_streams(&self, streams: &Array) -> Result<Array> {
        Ok(streams.reshape(&[-1, dim(self.shape.streams), dim(self.shape.hidden_size)])?)
    }
}

impl HyperConnectionOp for MlxHyperConnection {
    fn read(&self, streams: &Array) -> Result<(Array, Array)> {
        let shape = self.shape;
        let wide = streams.as_dtype(Dtype::Float32)?;
        let normed = fast::rms_norm(&wide, None, shape.epsilon)?;
        let logits = self.projection.forward(&normed, None)?.add(&self.bias)?;
        let pre = ops::sigmoid(narrow(&logits, 1, 0..shape.streams)?)?;
        let pre = pre.add(Array::from_f32(shape.sinkhorn.floor))?.expand_dims(1)?;
        let input = pre.matmul(self.split_streams(&wide)?)?.squeeze_axes(&[1])?;
        Ok((input.as_dtype(streams.dtype())?, logits))
    }

    fn write(&self, streams: &Array, output: &Array, logits: &Array) -> Result<Array> {
        let count = self.shape.streams;
        let post = ops::sigmoid(narrow(logits, 1, count..2 * count)?)?;
        let post = post.multiply(Array::from_f32(2.0))?;
        let comb = narrow(logits, 1, 2 * count..(2 + count) * count)?;
        let comb = match &self.metal {
            Some(metal) => metal.run(&comb)?,
            None => self.shape.sinkhorn.plain(&comb)?,
        };
        let comb = comb.reshape(&[-1, dim(count), dim(count)])?.swap_axes(1, 2)?;
        let gained = post.expand_dims(2)?.multiply(output.expand_dims(1)?)?;
        let next = comb.matmul(self.split_streams(streams)?)?.add(gained)?;
        Ok(next.reshape(streams.shape())?.as_dtype(streams.dtype())?)
    }
}
