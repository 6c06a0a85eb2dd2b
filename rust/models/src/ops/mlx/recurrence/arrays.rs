//! A recurrent layer's parameters and state as float32 arrays, since rounding would build up.

use mlx_rs::{Array, Dtype, ops};

use crate::error::Result;
use crate::mlx::ffi;
use crate::ops::spec::{RecurrentParams, RecurrentShape, recurrent_state_shapes};

/// As [`RecurrentParams`].
pub(crate) struct ArrayParams {
    pub(crate) shape: RecurrentShape,
    /// `[conv_kernel, channels]`; the others have one row.
    pub(super) conv_weight: Array,
    pub(super) conv_bias: Array,
    pub(super) a: Array,
    pub(super) dt_bias: Array,
    pub(super) d: Array,
    pub(super) norm: Array,
}

impl ArrayParams {
    pub(crate) fn new(params: &RecurrentParams) -> Self {
        let array = |values: &[f32], rows| {
            Array::from_slice(values, &ffi::dims([rows, values.len() / rows]))
        };
        Self {
            shape: params.shape,
            conv_weight: array(&params.conv_weight, params.shape.conv_kernel),
            conv_bias: array(&params.conv_bias, 1),
            a: array(&params.a, 1),
            dt_bias: array(&params.dt_bias, 1),
            d: array(&params.d, 1),
            norm: array(&params.norm, 1),
        }
    }
}

#[derive(Clone)]
pub(crate) struct StateArrays {
    /// `[conv_kernel - 1, channels]`: the latest inputs of the convolution.
    pub(crate) conv_state: Array,
    /// `[heads * value_head_dim, key_head_dim]`.
    pub(crate) ssm_state: Array,
}

impl StateArrays {
    pub(crate) fn zeros(shape: &RecurrentShape) -> Result<Self> {
        let zeros = |shape| ops::zeros_dtype(&ffi::dims(shape), Dtype::Float32);
        let [conv, ssm] = recurrent_state_shapes(shape);
        Ok(Self { conv_state: zeros(conv)?, ssm_state: zeros(ssm)? })
    }
}
