//! Routed experts. Each is split between ranks along its inner width, with one sum for the layer.

use std::sync::Arc;

use exo_kernels::{Choice, Cpu, Gate, Network, Projection};
use mlx_rs::{Array, Dtype, ops};

use super::expert_layout::ExpertLayout;
use super::linear::Sum;
use super::matrix::Matrix;
use super::router::Choices;
use super::{Activation, Linear, Mlp, MlpShape, Stored};
use crate::weights::{Slice, Weights};
use crate::{Backend, Result, ffi};

/// From this many choices on, sorting them by expert repays itself on a GPU.
const SORTED_FROM: usize = 64;

pub(crate) struct Experts {
    routed: Routed,
    activation: Activation,
    shared: Option<Shared>,
    sum: Sum,
    backend: Backend,
}

enum Routed {
    Kernels(Arc<Cpu>, Arc<[Network]>),
    Mlx(Box<Stacks>),
}

/// An expert that every token goes to.
struct Shared {
    mlp: Mlp,
    gate: Option<(Linear, Activation)>,
}

struct Stacks {
    gate: Option<Stack>,
    up: Stack,
    down: Stack,
}

/// One projection of every expert.
struct Stack {
    /// `[experts, outputs, inputs]`.
    matrices: Matrix,
    /// `[experts, 1, outputs]`.
    biases: Option<Array>,
}

/// What to read of one projection.
struct Part<'a> {
    stored: &'a [Stored<'a>],
    slice: Slice,
    with_biases: bool,
}

impl Part<'_> {
    fn biases(&self) -> Result<Option<Array>> {
        if self.with_biases {
            Stored::read_biases(self.stored, Some(&self.slice))
        } else {
            Ok(None)
        }
    }

    fn stack(&self, weights: &Weights) -> Result<Stack> {
        Ok(Stack {
            matrices: Stored::read_all(self.stored, &[self.stored.len()], Some(&self.slice))?,
            biases: self.biases()?.map(|biases| weights.like_activations(&biases)).transpose()?,
        })
    }

    /// Expert by expert, so that no more than one is in memory twice.
    fn pack(&self, cpu: &Cpu) -> Result<Vec<Projection>> {
        self.stored[0].check_alike(self.stored)?;
        let biases = self.biases()?.as_ref().map(ffi::to_floats).transpose()?;
        let pack = |(expert, stored): (usize, &Stored)| {
            let matrix = stored.read(Some(&self.slice))?.pack(cpu, &stored.weights)?;
            let bias =
                biases.as_ref().map(|all| all[expert * matrix.rows()..][..matrix.rows()].into());
            Ok(Projection { matrix, bias })
        };
        self.stored.iter().enumerate().map(pack).collect()
    }
}

impl Experts {
    /// `weights` is the feed-forward layer's prefix; see [`ExpertLayout`] for what is under it.
    pub(crate) fn load(weights: &Weights, count: usize, shape: MlpShape) -> Result<Self> {
        let (layout, sum) = (ExpertLayout::find(weights, count, shape)?, Sum::over_ranks(weights));
        if shape.bias {
            let mut all = layout.gate.iter().chain([&layout.up, &layout.down]).flatten();
            all.try_for_each(Stored::require_bias)?;
        }
        let inner = layout.down[0].column_part("groups of an expert's columns")?;
        let part = |stored, axis| Part {
            stored,
            slice: Slice::new(axis, inner.clone()),
            with_biases: axis == 0 || sum.leads(),
        };
        let gate = layout.gate.as_deref().map(|stored| part(stored, 0));
        let (up, down) = (part(&layout.up, 0), part(&layout.down, 1));
        let routed = match weights.backend() {
            Backend::Kernels(cpu) => {
                let mut gates = gate.map(|gate| gate.pack(cpu)).transpose()?.into_iter().flatten();
                let pairs = up.pack(cpu)?.into_iter().zip(down.pack(cpu)?);
                let networks = pairs.map(|(up, down)| Network::new(gates.next(), up, down));
                Routed::Kernels(Arc::clone(cpu), networks.collect())
            }
            Backend::Mlx { .. } => Routed::Mlx(Box::new(Stacks {
                gate: gate.map(|gate| gate.stack(weights)).transpose()?,
                up: up.stack(weights)?,
                down: down.stack(weights)?,
            })),
        };
        let (activation, backend) =
            (Activation::new(weights, shape.gate), weights.backend().clone());
        Ok(Self { routed, activation, shared: None, sum, backend })
    }

    /// Adds an expert for all tokens, weighted by the sigmoid of `gate`'s one output.
    pub(crate) fn with_shared(self, mlp: Mlp, gate: Option<Linear>) -> Self {
        let gate = gate.map(|gate| (gate, Activation::on(&self.backend, Gate::Sigmoid)));
        Self { shared: Some(Shared { mlp, gate }), ..self }
    }

    /// The layer's output, plus `residual`.
    pub(crate) fn forward_onto(
        &self,
        input: &Array,
        choices: &Choices,
        residual: Option<&Array>,
    ) -> Result<Array> {
        self.sum.apply(residual, |residual| {
            let shared = self.shared.as_ref().map(|shared| shared.partial(input)).transpose()?;
            let terms = shared.iter().chain(residual);
            match &self.routed {
                Routed::Kernels(cpu, experts) => {
                    self.with_kernels(cpu, experts, input, choices, terms)
                }
                Routed::Mlx(stacks) => {
                    let mut terms = terms;
                    Ok(terms.try_fold(self.with_mlx(stacks, input, choices)?, |sum, term| {
                        sum.add(term)
                    })?)
                }
            }
        })
    }

    fn with_kernels<'a>(
        &self,
        cpu: &Arc<Cpu>,
        experts: &Arc<[Network]>,
        input: &'a Array,
        choices: &'a Choices,
        terms: impl Iterator<Item = &'a Array>,
    ) -> Result<Array> {
        let (cpu, experts, gate) = (Arc::clone(cpu), Arc::clone(experts), self.activation.kind);
        let inputs: Vec<_> =
            [input, &choices.experts, &choices.weights].into_iter().chain(terms).collect();
        ffi::single_kernel(&inputs, ffi::matrix_shape(input), move |inputs, output| {
            output.fill(0.0);
            for term in &inputs[3..] {
                output.iter_mut().zip(*term).for_each(|(sum, term)| *sum += term);
            }
            let choice =
                |(expert, &weight): (&f32, _)| Choice { expert: expert.to_bits() as usize, weight };
            let choices: Vec<_> = inputs[1].iter().zip(inputs[2]).map(choice).collect();
            cpu.add_experts(&experts, gate, inputs[0], &choices, output);
        })
    }

    fn with_mlx(&self, stacks: &Stacks, input: &Array, choices: &Choices) -> Result<Array> {
        let (rows, chosen) = (input.dim(0), choices.experts.dim(1));
        let through = |input: &Array, experts: &Array, sorted| {
            let project =
                |stack: &Stack, input: &Array| stack.project(input, experts, sorted, &self.backend);
            let up = project(&stacks.up, input)?;
            let gate = stacks.gate.as_ref().map(|gate| project(gate, input)).transpose()?;
            project(&stacks.down, &self.activation.apply(gate.as_ref().unwrap_or(&up), &up)?)
        };
        let results = if choices.experts.size() < SORTED_FROM {
            through(&input.reshape(&[rows, 1, 1, -1])?, &choices.experts, false)?
        } else {
            let experts = choices.experts.reshape(&[-1])?;
            let order = ops::argsort(&experts)?;
            let sources = order.floor_divide(Array::from_int(chosen).as_dtype(Dtype::Uint32)?)?;
            let sorted = input.expand_dims(1)?.take_axis(sources, 0)?;
            through(&sorted, &experts.take_axis(&order, 0)?, true)?
                .take_axis(ops::argsort(&order)?, 0)?
        };
        let weighted =
            results.reshape(&[rows, chosen, -1])?.multiply(choices.weights.expand_dims(2)?)?;
        Ok(weighted.sum_axis(1, false)?.as_dtype(input.dtype())?)
    }
}

impl Shared {
    fn partial(&self, input: &Array) -> Result<Array> {
        let output = self.mlp.partial_onto(input, None)?;
        let Some((gate, sigmoid)) = &self.gate else { return Ok(output) };
        sigmoid.apply(&gate.forward(input)?, &output)
    }
}

impl Stack {
    /// `input` is `[..., 1, inputs]`, whose leading axes broadcast against `experts`.
    fn project(
        &self,
        input: &Array,
        experts: &Array,
        sorted: bool,
        backend: &Backend,
    ) -> Result<Array> {
        let output = match &self.matrices {
            Matrix::Quantized(matrices) => matrices.gather(input, experts, sorted)?,
            Matrix::Dense(matrices) => {
                // On a CPU, MLX has this product in float32 only.
                let dtype = if backend.is_gpu() { input.dtype() } else { Dtype::Float32 };
                let (wide, matrices) =
                    (input.as_dtype(dtype)?, matrices.as_dtype(dtype)?.swap_axes(1, 2)?);
                ops::gather_mm(wide, matrices, None, experts, sorted)?.as_dtype(input.dtype())?
            }
            Matrix::Packed(..) => unreachable!("a stack is never packed"),
        };
        let Some(biases) = &self.biases else { return Ok(output) };
        Ok(output.add(biases.take_axis(experts, 0)?)?)
    }
}
