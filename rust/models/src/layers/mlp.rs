//! The dense feed-forward layer.

use std::sync::Arc;

use exo_kernels::{Gate, Network};
use mlx_rs::Array;

use super::expert_layout::NAMES;
use super::{Activation, Linear, Split, Stored};
use crate::weights::Weights;
use crate::{Result, ffi};

#[derive(Clone, Copy)]
pub(crate) struct MlpShape {
    pub(crate) width: usize,
    pub(crate) inner: usize,
    pub(crate) bias: bool,
    pub(crate) gate: Gate,
}

impl MlpShape {
    /// SwiGLU, without biases.
    pub(crate) fn new(width: usize, inner: usize) -> Self {
        Self { width, inner, bias: false, gate: Gate::Silu }
    }
}

pub(crate) struct Mlp {
    /// Unset where the activation takes one operand.
    gate: Option<Linear>,
    up: Linear,
    activation: Activation,
    down: Linear,
}

impl Mlp {
    pub(crate) fn with(weights: &Weights, shape: MlpShape) -> Result<Self> {
        Self::named(weights, NAMES[usize::from(Stored::exists(&weights.at(NAMES[1][2])))], shape)
    }

    /// For an activation that takes one operand.
    pub(crate) fn ungated(
        weights: &Weights,
        [up, down]: [&str; 2],
        shape: MlpShape,
    ) -> Result<Self> {
        Self::named(weights, [up, up, down], shape)
    }

    fn named(weights: &Weights, names: [&str; 3], shape: MlpShape) -> Result<Self> {
        let MlpShape { width, inner, bias, gate } = shape;
        let [gate_name, up_name, down_name] = names;
        let down = weights.at(down_name);
        let part =
            Stored::find(&down, [width, inner])?.column_part("groups of feed-forward columns")?;
        let widen = |name| {
            Linear::load(&weights.at(name), [inner, width], bias, Split::Outputs(part.clone()))
        };
        Ok(Self {
            gate: gate.takes_two().then(|| widen(gate_name)).transpose()?,
            up: widen(up_name)?,
            activation: Activation::new(weights, gate),
            down: Linear::load(&down, [width, inner], bias, Split::Inputs(part))?,
        })
    }

    /// The layer's output, plus `residual`.
    pub(crate) fn forward_onto(&self, input: &Array, residual: Option<&Array>) -> Result<Array> {
        self.down.summed(residual, |residual| self.partial_onto(input, residual))
    }

    /// This rank's term of the sum over ranks.
    pub(super) fn partial_onto(&self, input: &Array, residual: Option<&Array>) -> Result<Array> {
        let (Some(up), Some(down)) = (self.up.packed(), self.down.packed()) else {
            let up = self.up.forward(input)?;
            let gate = self.gate.as_ref().map(|gate| gate.forward(input)).transpose()?;
            let inner = self.activation.apply(gate.as_ref().unwrap_or(&up), &up)?;
            return self.down.partial_onto(&inner, residual);
        };
        let (cpu, kind) = (Arc::clone(&down.cpu), self.activation.kind);
        let gate = self.gate.as_ref().and_then(Linear::packed);
        let network = Network::new(gate.map(Into::into), up.into(), down.into());
        let inputs: Vec<_> = [input].into_iter().chain(residual).collect();
        ffi::single_kernel(&inputs, ffi::matrix_shape(input), move |inputs, output| {
            cpu.feed_forward(&network, kind, inputs[0], inputs.get(1).copied(), output);
        })
    }
}
