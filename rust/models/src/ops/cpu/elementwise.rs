//! Norms, activations and the soft cap.

use std::sync::Arc;

use exo_kernels::Cpu;
use mlx_rs::Array;

use crate::error::Result;
use crate::mlx::ffi;
use crate::ops::spec::{Activation, ActivationOp, UnaryOp};

#[derive(Clone)]
pub(super) struct CpuRmsNorm {
    pub(super) cpu: Arc<Cpu>,
    pub(super) weight: Arc<[f32]>,
    pub(super) eps: f32,
}

impl UnaryOp for CpuRmsNorm {
    fn forward(&self, input: &Array) -> Result<Array> {
        let Self { cpu, weight, eps } = self.clone();
        ffi::single_kernel(&[input], ffi::matrix_shape(input), move |inputs, output| {
            cpu.rms_norm(inputs[0], &weight, eps, output);
        })
    }
}

#[derive(Clone)]
pub(super) struct CpuLayerNorm {
    pub(super) cpu: Arc<Cpu>,
    pub(super) weight: Arc<[f32]>,
    pub(super) bias: Arc<[f32]>,
    pub(super) eps: f32,
}

impl UnaryOp for CpuLayerNorm {
    fn forward(&self, input: &Array) -> Result<Array> {
        let Self { cpu, weight, bias, eps } = self.clone();
        ffi::single_kernel(&[input], ffi::matrix_shape(input), move |inputs, output| {
            cpu.layer_norm(inputs[0], [&weight, &bias], eps, output);
        })
    }
}

#[derive(Clone)]
pub(super) struct CpuSoftCap {
    pub(super) cpu: Arc<Cpu>,
    pub(super) cap: f32,
}

impl UnaryOp for CpuSoftCap {
    fn forward(&self, input: &Array) -> Result<Array> {
        let Self { cpu, cap } = self.clone();
        ffi::single_kernel(&[input], ffi::matrix_shape(input), move |inputs, output| {
            cpu.soft_cap(inputs[0], cap, output);
        })
    }
}

#[derive(Clone)]
pub(super) struct CpuActivation {
    pub(super) cpu: Arc<Cpu>,
    pub(super) kind: Activation,
}

impl ActivationOp for CpuActivation {
    fn forward(&self, gate: &Array, up: &Array) -> Result<Array> {
        let Self { cpu, kind } = self.clone();
        let values_per_gate = up.size() / gate.size().max(1);
        ffi::single_kernel(&[gate, up], ffi::matrix_shape(up), move |inputs, output| {
            if values_per_gate == 1 {
                output.copy_from_slice(inputs[0]);
            } else {
                for (run, &gate) in output.chunks_mut(values_per_gate).zip(inputs[0]) {
                    run.fill(gate);
                }
            }
            cpu.activate(kind, output, inputs[1]);
        })
    }
}
