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

impl Weight {
    fn new(weights: &Weights, values: &[f32]) -> Result<Self> {
        Ok(match weights.backend() {
            Backend::Kernels(cpu) => Self::Kernels(Arc::clone(cpu), values.into()),
            Backend::Mlx { .. } => Self::Mlx(
                weights.like_activations(&Array::from_slice(values, &[ffi::dim(values.len())]))?,
            ),
        })
    }
}

impl RmsNorm {
    pub(crate) fn load(weights: &Weights, width: usize, epsilon: f32) -> Result<Self> {
        Self::shifted(weights, width, epsilon, 0.0)
    }

    /// For a weight that is stored less `offset`.
    pub(crate) fn shifted(
        weights: &Weights,
        width: usize,
        epsilon: f32,
        offset: f32,
    ) -> Result<Self> {
        let mut values = ffi::to_floats(&weights.floats("weight", &[width], None)?)?;
        values.iter_mut().for_each(|value| *value += offset);
        Self::new(weights, &values, epsilon)
    }

    pub(crate) fn new(weights: &Weights, values: &[f32], epsilon: f32) -> Result<Self> {
        Ok(Self { weight: Weight::new(weights, values)?, epsilon })
    }

    /// A row that is wider than the weight is normalised in runs, such as head by head.
    pub(crate) fn forward(&self, input: &Array) -> Result<Array> {
        let epsilon = self.epsilon;
        match &self.weight {
            Weight::Mlx(weight) if weight.dim(0) == input.dim(-1) => {
                Ok(fast::rms_norm(input, Some(weight), epsilon)?)
            }
            Weight::Mlx(weight) => {
                let runs = input.reshape(&[-1, weight.dim(0)])?;
                Ok(fast::rms_norm(runs, Some(weight), epsilon)?.reshape(input.shape())?)
            }
            Weight::Kernels(cpu, weight) => {
                let (cpu, weight) = (Arc::clone(cpu), Arc::clone(weight));
                ffi::single_kernel(&[input], ffi::matrix_shape(input), move |inputs, output| {
                    cpu.rms_norm(inputs[0], &weight, epsilon, output)
                })
            }
        }
    }
}

pub(crate) struct LayerNorm {
    /// The weight, then the bias.
    terms: [Weight; 2],
    epsilon: f32,
}

impl LayerNorm {
    pub(crate) fn load(weights: &Weights, width: usize, epsilon: f32) -> Result<Self> {
        // The first BERT checkpoints kept TensorFlow's names.
        let names = if weights.has("gamma") { ["gamma", "beta"] } else { ["weight", "bias"] };
        let [weight, bias] = names.map(|name| {
            Weight::new(weights, &ffi::to_floats(&weights.floats(name, &[width], None)?)?)
        });
        Ok(Self { terms: [weight?, bias?], epsilon })
    }

    pub(crate) fn forward(&self, input: &Array) -> Result<Array> {
        let epsilon = self.epsilon;
        match &self.terms {
            [Weight::Kernels(cpu, weight), Weight::Kernels(_, bias)] => {
                let (cpu, weight, bias) = (Arc::clone(cpu), Arc::clone(weight), Arc::clone(bias));
                ffi::single_kernel(&[input], ffi::matrix_shape(input), move |inputs, output| {
                    cpu.layer_norm(inputs[0], [&weight, &bias], epsilon, output)
                })
            }
            [Weight::Mlx(weight), Weight::Mlx(bias)] => {
                Ok(fast::layer_norm(input, weight, bias, epsilon)?)
            }
            _ => unreachable!("a model has one back end"),
        }
    }
}
