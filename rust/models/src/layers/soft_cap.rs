use std::sync::Arc;

use exo_kernels::Cpu;
use mlx_rs::{Array, ops};

use crate::weights::Weights;
use crate::{Backend, Error, Result, ffi};

/// Squeezes values smoothly to within a bound: `cap * tanh(value / cap)`.
pub(crate) enum SoftCap {
    Kernels(Arc<Cpu>, f32),
    Mlx(Array),
}

impl SoftCap {
    pub(crate) fn new(weights: &Weights, cap: f32) -> Result<Self> {
        if cap <= 0.0 {
            return Err(Error::Config(format!(
                "final_logit_softcapping must be positive, not {cap}"
            )));
        }
        Ok(match weights.backend() {
            Backend::Kernels(cpu) => Self::Kernels(Arc::clone(cpu), cap),
            Backend::Mlx { .. } => Self::Mlx(weights.like_activations(&Array::from_f32(cap))?),
        })
    }

    pub(crate) fn forward(&self, input: &Array) -> Result<Array> {
        match self {
            Self::Mlx(cap) => Ok(ops::tanh(input.divide(cap)?)?.multiply(cap)?),
            &Self::Kernels(ref cpu, cap) => {
                let cpu = Arc::clone(cpu);
                ffi::single_kernel(&[input], ffi::matrix_shape(input), move |inputs, output| {
                    cpu.soft_cap(inputs[0], cap, output)
                })
            }
        }
    }
}
