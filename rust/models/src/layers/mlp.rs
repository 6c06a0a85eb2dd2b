//! The gated feed-forward layer.

use std::cell::RefCell;
use std::mem::ManuallyDrop;

use exo_kernels::Gate;
use mlx_rs::error::Exception;
use mlx_rs::transforms::compile::compile;
use mlx_rs::{Array, ops};

use super::matrix::Matrix;
use super::{Linear, Split};
use crate::weights::Weights;
use crate::{Result, ffi};

pub(crate) struct Mlp {
    gate: Linear,
    up: Linear,
    down: Linear,
    /// On a CPU, MLX would compile by running a C++ compiler.
    compiled: bool,
}

type Activation = Box<dyn for<'a> FnMut((&'a Array, &'a Array)) -> Result<Array, Exception>>;

thread_local! {
    /// The gate and up projections, which never leave the kernel that computes all three.
    static SCRATCH: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
    /// One GPU kernel in place of three. Never dropped, as MLX's own thread state may go first.
    static COMPILED_SWIGLU: ManuallyDrop<RefCell<Activation>> =
        ManuallyDrop::new(RefCell::new(Box::new(compile(swiglu, true))));
}

fn swiglu((gate, up): (&Array, &Array)) -> Result<Array, Exception> {
    gate.multiply(ops::sigmoid(gate)?)?.multiply(up)
}

impl Mlp {
    pub(crate) fn load(weights: &Weights, width: usize, inner: usize, bias: bool) -> Result<Self> {
        let down = weights.at("down_proj");
        let step = Matrix::column_step(&down, inner)?;
        let part = weights.part(inner.div_ceil(step), "groups of feed-forward columns")?;
        let part = part.start * step..inner.min(part.end * step);
        let widen = |name| {
            Linear::load(&weights.at(name), [inner, width], bias, Split::Outputs(part.clone()))
        };
        Ok(Self {
            gate: widen("gate_proj")?,
            up: widen("up_proj")?,
            down: Linear::load(&down, [width, inner], bias, Split::Inputs(part))?,
            compiled: weights.backend().is_gpu(),
        })
    }

    /// The layer's output, plus `residual`.
    pub(crate) fn forward_onto(&self, input: &Array, residual: Option<&Array>) -> Result<Array> {
        let (Some(gate), Some(up), Some(down)) =
            (self.gate.packed(), self.up.packed(), self.down.packed())
        else {
            let [gate, up] = &Linear::forward_all([&self.gate, &self.up], input)?;
            let inner = if self.compiled {
                COMPILED_SWIGLU.with(|compiled| compiled.borrow_mut()((gate, up)))
            } else {
                swiglu((gate, up))
            };
            return self.down.forward_onto(&inner?, residual);
        };
        let rows = input.dim(0) as usize;
        self.down.summed(residual, |residual| {
            let inputs: Vec<_> = [input].into_iter().chain(residual).collect();
            ffi::single_kernel(&inputs, [rows, down.matrix.rows()], move |inputs, output| {
                SCRATCH.with_borrow_mut(|scratch| {
                    let (cpu, size) = (&down.cpu, rows * gate.matrix.rows());
                    scratch.resize(scratch.len().max(2 * size), 0.0);
                    let (gates, ups) = scratch[..2 * size].split_at_mut(size);
                    cpu.multiply(
                        inputs[0],
                        &mut [gate.product(None, gates), up.product(None, ups)],
                    );
                    cpu.gate(Gate::Silu, gates, ups);
                    cpu.multiply(gates, &mut [down.product(inputs.get(1).copied(), output)]);
                });
            })
        })
    }
}
