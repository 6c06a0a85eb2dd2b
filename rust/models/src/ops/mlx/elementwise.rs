//! Norms, activations and the soft cap.

use std::f32::consts::FRAC_1_SQRT_2;

use mlx_rs::error::Exception;
use mlx_rs::{Array, Dtype, fast, ops};

use super::fusion::{Fusion, fused};
use crate::error::Result;
use crate::load::Tensors;
use crate::mlx::{Device, ffi};
use crate::ops::spec::{Activation, ActivationOp, UnaryOp};

fn vector(tensors: &Tensors, values: &[f32]) -> Result<Array> {
    tensors.like_activations(&Array::from_slice(values, &[ffi::dim(values.len())]))
}

pub(crate) struct MlxRmsNorm {
    weight: Array,
    eps: f32,
}

impl MlxRmsNorm {
    pub(crate) fn new(tensors: &Tensors, weight: &[f32], eps: f32) -> Result<Self> {
        Ok(Self { weight: vector(tensors, weight)?, eps })
    }
}

impl UnaryOp for MlxRmsNorm {
    fn forward(&self, input: &Array) -> Result<Array> {
        let width = self.weight.dim(0);
        if input.dim(-1) == width {
            return Ok(fast::rms_norm(input, Some(&self.weight), self.eps)?);
        }
        let runs = input.reshape(&[-1, width])?;
        Ok(fast::rms_norm(runs, Some(&self.weight), self.eps)?.reshape(input.shape())?)
    }
}

pub(crate) struct MlxLayerNorm {
    weight: Array,
    bias: Array,
    eps: f32,
}

impl MlxLayerNorm {
    pub(crate) fn new(tensors: &Tensors, [weight, bias]: [&[f32]; 2], eps: f32) -> Result<Self> {
        Ok(Self { weight: vector(tensors, weight)?, bias: vector(tensors, bias)?, eps })
    }
}

impl UnaryOp for MlxLayerNorm {
    fn forward(&self, input: &Array) -> Result<Array> {
        Ok(fast::layer_norm(input, &self.weight, &self.bias, self.eps)?)
    }
}

pub(crate) struct MlxSoftCap(Array);

impl MlxSoftCap {
    pub(crate) fn new(tensors: &Tensors, cap: f32) -> Result<Self> {
        tensors.like_activations(&Array::from_f32(cap)).map(Self)
    }
}

impl UnaryOp for MlxSoftCap {
    fn forward(&self, input: &Array) -> Result<Array> {
        Ok(ops::tanh(input.divide(&self.0)?)?.multiply(&self.0)?)
    }
}

pub(crate) struct MlxActivation {
    kind: Activation,
    device: Device,
}

impl MlxActivation {
    pub(crate) fn new(tensors: &Tensors, kind: Activation) -> Self {
        Self { kind, device: tensors.device() }
    }
}

impl ActivationOp for MlxActivation {
    fn forward(&self, gate: &Array, up: &Array) -> Result<Array> {
        let values_per_gate = up.size() / gate.size().max(1);
        if values_per_gate > 1 {
            let gate = gate.reshape(&[-1, 1])?;
            let runs = up.reshape(&[-1, ffi::dim(values_per_gate)])?;
            return Ok(activate(self.kind, &gate, &runs)?.reshape(up.shape())?);
        }
        let (kind, name) = (self.kind, Fusion::Activation(self.kind));
        let function = move |operands: &[Array]| activate(kind, &operands[0], &operands[1]);
        Ok(fused(self.device, name, &[gate.clone(), up.clone()], function)?)
    }
}

fn activate(kind: Activation, gate: &Array, up: &Array) -> Result<Array, Exception> {
    // A float32 constant would widen the result.
    let constant = |value: f32| Array::from_f32(value).as_dtype(gate.dtype());
    let silu = || gate.multiply(ops::sigmoid(gate)?);
    let clamped = |limit: f32| ops::minimum(ops::maximum(up, constant(-limit)?)?, constant(limit)?);
    match kind {
        Activation::SwiGlu => silu()?.multiply(up),
        Activation::GeGlu => activate(Activation::GeluTanh, gate, up)?.multiply(up),
        // (1 + tanh(y)) / 2 = sigmoid(2y).
        Activation::GeluTanh => {
            let slope =
                gate.square()?.multiply(constant(0.071_354_814)?)?.add(constant(1.595_769_2)?)?;
            gate.multiply(ops::sigmoid(gate.multiply(slope)?)?)
        }
        Activation::Gelu => {
            let error = ops::erf(gate.multiply(constant(FRAC_1_SQRT_2)?)?)?;
            gate.multiply(constant(0.5)?)?.multiply(error.add(constant(1.0)?)?)
        }
        Activation::SigmoidGate => ops::sigmoid(gate)?.multiply(up),
        Activation::ReluSquared => ops::maximum(gate, constant(0.0)?)?.square(),
        Activation::CappedSwiGlu { limit } => {
            ops::minimum(silu()?, constant(limit)?)?.multiply(clamped(limit)?)
        }
        Activation::ClampedSwiGlu { limit } => {
            activate(Activation::SwiGlu, &ops::minimum(gate, constant(limit)?)?, &clamped(limit)?)
        }
        Activation::ShiftedSwiGlu { alpha, limit } => {
            let gate = ops::minimum(gate, constant(limit)?)?;
            let swish = gate.multiply(ops::sigmoid(gate.multiply(constant(alpha)?)?)?)?;
            swish.multiply(clamped(limit)?.add(constant(1.0)?)?)
        }
        // In float32, as its publisher computes it.
        Activation::SiTu { gate_cap, up_cap } => {
            let capped = |values: &Array, cap: f32| {
                let cap = Array::from_f32(cap);
                ops::tanh(values.divide(&cap)?)?.multiply(&cap)
            };
            let wide = gate.as_dtype(Dtype::Float32)?;
            let up = up_cap.map_or_else(|| Ok(up.clone()), |cap| capped(up, cap))?;
            let result = capped(&wide, gate_cap)?.multiply(ops::sigmoid(&wide)?)?.multiply(up)?;
            result.as_dtype(gate.dtype())
        }
    }
}
