//! How two projections of one input are combined.

use std::cell::RefCell;
use std::f32::consts::FRAC_1_SQRT_2;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use exo_kernels::Gate;
use mlx_rs::error::Exception;
use mlx_rs::transforms::compile::compile;
use mlx_rs::{Array, ops};

use crate::config::Config;
use crate::weights::Weights;
use crate::{Backend, Device, Error, Result, ffi};

type Compiled = Box<dyn for<'a> FnMut((&'a Array, &'a Array)) -> Result<Array, Exception>>;

thread_local! {
    /// One GPU kernel in place of several. Never dropped, as MLX's own thread state may go first.
    static COMPILED: ManuallyDrop<RefCell<Vec<(Gate, Compiled)>>> =
        const { ManuallyDrop::new(RefCell::new(Vec::new())) };
}

pub(crate) struct Activation {
    pub(super) kind: Gate,
    backend: Backend,
}

impl Activation {
    pub(crate) fn new(weights: &Weights, kind: Gate) -> Self {
        Self::on(weights.backend(), kind)
    }

    /// The GELU that `hidden_act` names, for a layer without a gate.
    pub(crate) fn gelu_of(config: Config, default: Gate) -> Result<Gate> {
        match config.optional::<String>("hidden_act")?.as_deref() {
            None => Ok(default),
            Some("gelu") => Ok(Gate::ExactGelu),
            Some("gelu_new" | "gelu_pytorch_tanh" | "gelu_fast") => Ok(Gate::TanhGelu),
            Some(other) => Err(Error::Config(format!("hidden_act {other:?} is not supported"))),
        }
    }

    pub(super) fn on(backend: &Backend, kind: Gate) -> Self {
        Self { kind, backend: backend.clone() }
    }

    /// `gate` may be narrower than `up`; each of its values then serves a run of neighbours.
    /// A kind that takes one operand ignores `up`.
    pub(crate) fn apply(&self, gate: &Array, up: &Array) -> Result<Array> {
        let (kind, run) = (self.kind, up.size() / gate.size().max(1));
        match &self.backend {
            Backend::Kernels(cpu) => {
                let cpu = Arc::clone(cpu);
                ffi::single_kernel(&[gate, up], ffi::matrix_shape(up), move |inputs, output| {
                    if run == 1 {
                        output.copy_from_slice(inputs[0]);
                    } else {
                        output
                            .chunks_mut(run)
                            .zip(inputs[0])
                            .for_each(|(run, &gate)| run.fill(gate));
                    }
                    cpu.gate(kind, output, inputs[1]);
                })
            }
            Backend::Mlx { .. } if run > 1 => {
                let (gate, runs) = (gate.reshape(&[-1, 1])?, up.reshape(&[-1, ffi::dim(run)])?);
                Ok(combine(kind, &gate, &runs)?.reshape(up.shape())?)
            }
            // On a CPU, MLX would compile by running a C++ compiler.
            Backend::Mlx { device: Device::Cpu } => Ok(combine(kind, gate, up)?),
            Backend::Mlx { .. } => Ok(compiled(kind, gate, up)?),
        }
    }
}

fn compiled(kind: Gate, gate: &Array, up: &Array) -> Result<Array, Exception> {
    COMPILED.with(|functions| {
        let functions = &mut *functions.borrow_mut();
        let index = functions.iter().position(|(known, _)| *known == kind).unwrap_or_else(|| {
            let function = move |(gate, up): (&Array, &Array)| combine(kind, gate, up);
            functions.push((kind, Box::new(compile(function, true))));
            functions.len() - 1
        });
        functions[index].1((gate, up))
    })
}

fn combine(kind: Gate, gate: &Array, up: &Array) -> Result<Array, Exception> {
    // A float32 constant would widen the result.
    let constant = |value: f32| Array::from_f32(value).as_dtype(gate.dtype());
    let silu = || gate.multiply(ops::sigmoid(gate)?);
    let clamped = |limit: f32| ops::minimum(ops::maximum(up, constant(-limit)?)?, constant(limit)?);
    match kind {
        Gate::Silu => silu()?.multiply(up),
        Gate::Gelu => combine(Gate::TanhGelu, gate, up)?.multiply(up),
        // (1 + tanh(y)) / 2 = sigmoid(2y).
        Gate::TanhGelu => {
            let slope =
                gate.square()?.multiply(constant(0.071_354_814)?)?.add(constant(1.595_769_2)?)?;
            gate.multiply(ops::sigmoid(gate.multiply(slope)?)?)
        }
        Gate::ExactGelu => {
            let error = ops::erf(gate.multiply(constant(FRAC_1_SQRT_2)?)?)?;
            gate.multiply(constant(0.5)?)?.multiply(error.add(constant(1.0)?)?)
        }
        Gate::Sigmoid => ops::sigmoid(gate)?.multiply(up),
        Gate::ReluSquared => ops::maximum(gate, constant(0.0)?)?.square(),
        Gate::CappedSilu { limit } => {
            ops::minimum(silu()?, constant(limit)?)?.multiply(clamped(limit)?)
        }
        Gate::ClampedSilu { limit } => {
            combine(Gate::Silu, &ops::minimum(gate, constant(limit)?)?, &clamped(limit)?)
        }
        Gate::ShiftedSwish { slope, limit } => {
            let gate = ops::minimum(gate, constant(limit)?)?;
            let swish = gate.multiply(ops::sigmoid(gate.multiply(constant(slope)?)?)?)?;
            swish.multiply(clamped(limit)?.add(constant(1.0)?)?)
        }
    }
}
