//! Gated delta and Mamba-2 layers, split between ranks by group of heads.
//!
//! The two are one recurrence under different rules, which [`exo_kernels::Rule`] describes.
//! Checkpoints differ in where they put a head's rows; loading sorts them into one order.

mod load;
mod metal;
mod plain;
mod portable;
#[cfg(test)]
mod tests;

use std::cell::OnceCell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use exo_kernels::{Cpu, Recurrence, RecurrentInputs, RecurrentShape, RecurrentState, Rule};
use mlx_rs::{Array, Dtype, ops};

use super::shaders::{Compile, on_metal};
use super::{Linear, Mixer};
use crate::cache::{CacheCosts, KernelState, Shared, State, StateKey};
use crate::weights::Weights;
use crate::{Backend, Error, Result, Step, ffi};
use metal::Metal;
use portable::Stored;

/// What all of a model's recurrent layers share.
pub(crate) struct RecurrentPlan {
    /// With the groups of all ranks.
    whole: RecurrentShape,
    /// This rank's groups.
    part: Range<usize>,
    metal: OnceCell<Option<Rc<Metal>>>,
}

/// See [`crate::MetalKernel::check`].
pub(crate) fn check_metal(rule: Rule, dtype: Dtype, compile: Compile) -> Result<()> {
    let value_width = if rule == Rule::Delta { 128 } else { 64 };
    let shape = RecurrentShape {
        rule,
        groups: 1,
        heads_per_group: 2,
        key_width: 128,
        value_width,
        taps: 4,
        epsilon: 1e-6,
    };
    Metal::checked(&shape, dtype, compile).map(drop)
}

impl RecurrentPlan {
    fn new(weights: &Weights, whole: RecurrentShape) -> Result<Self> {
        let part = weights.part(whole.groups, "groups of recurrent heads")?;
        Ok(Self { whole, part, metal: OnceCell::new() })
    }

    /// Checked when the first layer has loaded, so on a shape that the checkpoint bears out.
    fn metal(&self, weights: &Weights) -> Option<Rc<Metal>> {
        let checked =
            |compile: Compile| Metal::checked(&self.shape(), weights.loader.dtype, compile);
        self.metal.get_or_init(|| on_metal(weights, "recurrent layers", checked)).clone()
    }

    /// Of this rank.
    fn shape(&self) -> RecurrentShape {
        RecurrentShape { groups: self.part.len(), ..self.whole }
    }
}

pub(crate) struct Recurrent {
    channels: Linear,
    gates: Linear,
    steps: Linear,
    strengths: Option<Linear>,
    core: Core,
    output: Linear,
}

enum Core {
    Kernels(Arc<Cpu>, Arc<Recurrence>, StateKey<Shared<RecurrentState>>),
    Mlx(Parameters, Option<Rc<Metal>>, StateKey<ArrayState>),
}

impl Core {
    fn new(weights: &Weights, plan: &RecurrentPlan, layer: Recurrence) -> Self {
        let costs = |bytes: usize| CacheCosts {
            fixed_bytes: bytes as u64,
            rewind: Some(0),
            ..Default::default()
        };
        match weights.backend() {
            Backend::Kernels(cpu) => {
                let key = weights.declare_state(&costs(RecurrentState::bytes(&layer.shape)));
                portable::declare(weights, plan, Stored::Kernels(key.clone()));
                Self::Kernels(Arc::clone(cpu), Arc::new(layer), key)
            }
            Backend::Mlx { .. } => {
                let values = Memory::shapes(&layer.shape).map(|[rows, columns]| rows * columns);
                let key = weights.declare_state(&costs((values[0] + values[1]) * size_of::<f32>()));
                portable::declare(weights, plan, Stored::Arrays(key.clone()));
                Self::Mlx(Parameters::new(&layer), plan.metal(weights), key)
            }
        }
    }

    fn forward(&self, inputs: [&Array; 4], step: &mut Step) -> Result<Array> {
        match self {
            Self::Kernels(cpu, layer, key) => {
                let (cpu, layer) = (Arc::clone(cpu), Arc::clone(layer));
                let shape = [step.rows(), layer.shape.width()];
                let states = step.lend(key);
                ffi::single_kernel(&inputs, shape, move |inputs, output| {
                    let mut locked = states.lock();
                    let mut sequences: Vec<_> = locked
                        .iter_mut()
                        .map(|(rows, state)| (rows.clone(), &mut **state))
                        .collect();
                    cpu.recur(&layer, named(|at| inputs[at]), &mut sequences, output);
                })
            }
            Self::Mlx(parameters, metal, key) => step.by_sequence(|segment| {
                let rows = inputs.iter().map(|input| ffi::narrow(input, 0, segment.rows.clone()));
                let rows = rows.collect::<Result<Vec<_>>>()?;
                let (inputs, state) = (named(|at| &rows[at]), &mut segment.state(key).0);
                let memory = state.take().map_or_else(|| Memory::empty(&parameters.shape), Ok)?;
                let (output, memory) = match metal {
                    Some(metal) => metal.advance(parameters, inputs, &memory)?,
                    None => plain::advance(parameters, inputs, &memory)?,
                };
                *state = Some(memory);
                Ok(output)
            }),
        }
    }
}

fn named<T>(input: impl Fn(usize) -> T) -> RecurrentInputs<T> {
    RecurrentInputs { channels: input(0), gates: input(1), steps: input(2), strengths: input(3) }
}

impl Mixer for Recurrent {
    fn forward_onto(
        &self,
        input: &Array,
        residual: Option<&Array>,
        step: &mut Step,
    ) -> Result<Array> {
        let Self { channels, gates, steps, .. } = self;
        let projected = match &self.strengths {
            Some(strengths) => Linear::forward_all([channels, gates, steps, strengths], input)?,
            None => {
                let [channels, gates, steps] =
                    Linear::forward_all([channels, gates, steps], input)?;
                [channels, gates, steps.clone(), steps]
            }
        };
        self.output.forward_onto(&self.core.forward(projected.each_ref(), step)?, residual)
    }
}

/// A [`Recurrence`] as float32 arrays.
struct Parameters {
    shape: RecurrentShape,
    /// `[taps, channels]`; the others have one row.
    filter: Array,
    filter_bias: Array,
    rates: Array,
    step_bias: Array,
    skips: Array,
    norm: Array,
}

impl Parameters {
    fn new(layer: &Recurrence) -> Self {
        let rows = |values: &[f32], rows| {
            Array::from_slice(values, &ffi::dims([rows, values.len() / rows]))
        };
        Self {
            shape: layer.shape,
            filter: rows(&layer.filter, layer.shape.taps),
            filter_bias: rows(&layer.filter_bias, 1),
            rates: rows(&layer.rates, 1),
            step_bias: rows(&layer.step_bias, 1),
            skips: rows(&layer.skips, 1),
            norm: rows(&layer.norm, 1),
        }
    }
}

/// One sequence's state on MLX's operations, in float32 since rounding would build up in it.
#[derive(Clone)]
struct Memory {
    /// `[taps - 1, channels]`: the latest inputs of the convolution.
    history: Array,
    /// `[heads * value_width, key_width]`.
    matrices: Array,
}

impl Memory {
    fn shapes(shape: &RecurrentShape) -> [[usize; 2]; 2] {
        [[shape.taps - 1, shape.channels()], [shape.width(), shape.key_width]]
    }

    fn empty(shape: &RecurrentShape) -> Result<Self> {
        let [history, matrices] =
            Self::shapes(shape).map(|shape| ops::zeros_dtype(&ffi::dims(shape), Dtype::Float32));
        Ok(Self { history: history?, matrices: matrices? })
    }
}

#[derive(Default)]
struct ArrayState(Option<Memory>);

impl State for ArrayState {
    fn fork(&self) -> Box<dyn State> {
        Box::new(Self(self.0.clone()))
    }

    fn truncate(&mut self, tokens: usize) -> Result<()> {
        restart(self, tokens)
    }
}

impl KernelState for RecurrentState {
    fn keep_first(&mut self, tokens: usize) -> Result<()> {
        restart(self, tokens)
    }
}

/// The start is the only earlier point that a recurrent state can return to.
fn restart(state: &mut impl Default, tokens: usize) -> Result<()> {
    if tokens > 0 {
        return Err(Error::Mlx(format!("a recurrent state cannot go back to token {tokens}")));
    }
    *state = Default::default();
    Ok(())
}
