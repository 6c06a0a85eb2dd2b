use std::sync::Arc;

use exo_kernels::Cpu;
use mlx_rs::{Array, fast};

use crate::weights::Weights;
use crate::{Backend, Result, ffi};

pub(crate) struct RmsNorm {
    weight: Weight,
    epsilon: f32,
}

enum Weight {
    Kernels(Arc<Cpu>, Arc<[f32]>),
    Mlx(Array),
}

impl RmsNorm {
    pub(crate) fn load(weights: &Weights, width: usize, epsilon: f32) -> Result<Self> {
        let values = weights.floats("weight", &[width], None)?;
        let weight = match weights.backend() {
            Backend::Kernels(cpu) => {
                Weight::Kernels(Arc::clone(cpu), ffi::to_floats(&values)?.into())
            }
            Backend::Mlx { .. } => Weight::Mlx(weights.like_activations(&values)?),
        };
        Ok(Self { weight, epsilon })
    }

    pub(crate) fn forward(&self, input: &Array) -> Result<Array> {
        let epsilon = self.epsilon;
        match &self.weight {
            Weight::Mlx(weight) => Ok(fast::rms_norm(input, Some(weight), epsilon)?),
            Weight::Kernels(cpu, weight) => {
                let (cpu, weight) = (Arc::clone(cpu), Arc::clone(weight));
                let shape = [input.dim(0) as usize, input.dim(1) as usize];
                ffi::single_kernel(&[input], shape, move |inputs, output| {
                    cpu.rms_norm(inputs[0], &weight, epsilon, output)
                })
            }
        }
    }
}
