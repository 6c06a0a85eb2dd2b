//! The small operations between matrix products.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};

use crate::Cpu;
use crate::simd::{Kernel, LANES, Simd};
use crate::soft_cap::soft_cap;

/// Fewer values than this take less time than handing them to another thread.
const VALUES_PER_TASK: usize = 8 << 10;

/// How a feed-forward layer combines its gate and its up projection.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// `silu(gate) * up`.
    SwiGlu,
    /// `gelu(gate) * up`, with the tanh approximation.
    GeGlu,
    /// `sigmoid(gate) * up`.
    SigmoidGate,
    /// `max(gate, 0)^2`, with no up projection.
    ReluSquared,
    /// `gelu(gate)` by the error function, with no up projection.
    Gelu,
    /// The same by the tanh approximation.
    GeluTanh,
    /// `min(silu(gate), limit) * up`, with `up` clamped to the limit on both sides.
    CappedSwiGlu { limit: f32 },
    /// `silu(min(gate, limit)) * up`, with `up` clamped likewise.
    ClampedSwiGlu { limit: f32 },
    /// `gate * sigmoid(alpha * gate) * (up + 1)`, with `gate` clamped to the limit from above and
    /// `up` on both sides.
    ShiftedSwiGlu { alpha: f32, limit: f32 },
    /// `cap(gate) * sigmoid(gate) * cap(up)`, where a cap of `c` makes `x` into `c * tanh(x / c)`.
    SiTu { gate_cap: f32, up_cap: Option<f32> },
}

impl Activation {
    /// Whether there is an up projection.
    pub fn is_gated(self) -> bool {
        !matches!(self, Self::ReluSquared | Self::Gelu | Self::GeluTanh)
    }

    /// Ignores `up` unless it is gated.
    #[inline(always)]
    pub(crate) fn apply<S: Simd>(self, simd: S, gate: S::Floats, up: S::Floats) -> S::Floats {
        let (left, right) = match self {
            Self::SwiGlu => (times_sigmoid(simd, gate, gate), up),
            Self::GeGlu => (tanh_gelu(simd, gate), up),
            Self::GeluTanh => (tanh_gelu(simd, gate), simd.splat(1.0)),
            Self::Gelu => (exact_gelu(simd, gate), simd.splat(1.0)),
            Self::SigmoidGate => (times_sigmoid(simd, simd.splat(1.0), gate), up),
            Self::ReluSquared => {
                let positive = simd.max(simd.splat(0.0), gate);
                (positive, positive)
            }
            Self::CappedSwiGlu { limit } => {
                let silu = times_sigmoid(simd, gate, gate);
                (simd.min(simd.splat(limit), silu), clamp(simd, up, limit))
            }
            Self::ClampedSwiGlu { limit } => {
                let gate = simd.min(simd.splat(limit), gate);
                (times_sigmoid(simd, gate, gate), clamp(simd, up, limit))
            }
            Self::ShiftedSwiGlu { alpha, limit } => {
                let gate = simd.min(simd.splat(limit), gate);
                let swish = times_sigmoid(simd, gate, simd.mul(gate, simd.splat(alpha)));
                (swish, simd.add(clamp(simd, up, limit), simd.splat(1.0)))
            }
            Self::SiTu { gate_cap, up_cap } => {
                let gate = times_sigmoid(simd, soft_cap(simd, gate, gate_cap), gate);
                match up_cap {
                    Some(cap) => (gate, soft_cap(simd, up, cap)),
                    None => (gate, up),
                }
            }
        };
        simd.mul(left, right)
    }
}

impl Cpu {
    /// Normalises each run of `weight.len()` values by its root mean square, then scales it.
    pub fn rms_norm(&self, input: &[f32], weight: &[f32], epsilon: f32, output: &mut [f32]) {
        assert!(input.len() == output.len() && input.len().is_multiple_of(weight.len()));
        let size = VALUES_PER_TASK.next_multiple_of(weight.len());
        self.pool.for_chunks(output, size, |task, output| {
            self.run(RmsNorm { input: &input[task * size..], weight, epsilon, output });
        });
    }

    /// Gives each run of `weight.len()` values mean 0 and variance 1, then scales and shifts it.
    pub fn layer_norm(
        &self,
        input: &[f32],
        [weight, bias]: [&[f32]; 2],
        epsilon: f32,
        output: &mut [f32],
    ) {
        assert!(input.len() == output.len() && input.len().is_multiple_of(weight.len()));
        assert_eq!(weight.len(), bias.len());
        let size = VALUES_PER_TASK.next_multiple_of(weight.len());
        self.pool.for_chunks(output, size, |task, output| {
            self.run(LayerNorm { input: &input[task * size..], weight, bias, epsilon, output });
        });
    }

    /// `residual + gate * update`, where `gate` has a value for each column.
    pub fn add_gated(&self, residual: &[f32], gate: &[f32], update: &[f32], output: &mut [f32]) {
        assert!(residual.len() == output.len() && update.len() == output.len());
        assert!(output.len().is_multiple_of(gate.len()));
        let size = VALUES_PER_TASK.next_multiple_of(gate.len());
        self.pool.for_chunks(output, size, |task, output| {
            let [residual, update] = [residual, update].map(|values| &values[task * size..]);
            self.run(AddGated { residual, gate, update, output });
        });
    }

    /// Replaces each value of `gate` with its combination with `up`, if the kind takes one.
    pub fn activate(&self, kind: Activation, gate: &mut [f32], up: &[f32]) {
        assert!(gate.len() == up.len() || !kind.is_gated());
        self.pool.for_chunks(gate, VALUES_PER_TASK, |task, gate| {
            let up = up.get(task * VALUES_PER_TASK..).unwrap_or_default();
            self.run(Gated { kind, gate, up });
        });
    }
}

#[inline(always)]
pub(crate) fn inverse_rms<S: Simd>(simd: S, row: &[f32], epsilon: f32) -> f32 {
    let mut squares = simd.splat(0.0);
    for values in row.chunks(LANES) {
        let values = simd.load_some(values);
        squares = simd.fma(values, values, squares);
    }
    (simd.sum(squares) / row.len() as f32 + epsilon).sqrt().recip()
}

struct RmsNorm<'a> {
    input: &'a [f32],
    weight: &'a [f32],
    epsilon: f32,
    output: &'a mut [f32],
}

impl Kernel for RmsNorm<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let width = self.weight.len();
        for (input, output) in
            self.input.chunks_exact(width).zip(self.output.chunks_exact_mut(width))
        {
            let factor = inverse_rms(simd, input, self.epsilon);
            for ((output, input), weight) in output.iter_mut().zip(input).zip(self.weight) {
                *output = input * factor * weight;
            }
        }
    }
}

struct LayerNorm<'a> {
    input: &'a [f32],
    weight: &'a [f32],
    bias: &'a [f32],
    epsilon: f32,
    output: &'a mut [f32],
}

impl Kernel for LayerNorm<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let width = self.weight.len();
        for (input, output) in
            self.input.chunks_exact(width).zip(self.output.chunks_exact_mut(width))
        {
            let mut sums = simd.splat(0.0);
            for values in input.chunks(LANES) {
                sums = simd.add(sums, simd.load_some(values));
            }
            let mean = simd.sum(sums) / width as f32;
            for (output, input) in output.iter_mut().zip(input) {
                *output = input - mean;
            }
            let factor = inverse_rms(simd, output, self.epsilon);
            for ((output, weight), bias) in output.iter_mut().zip(self.weight).zip(self.bias) {
                *output = *output * factor * weight + bias;
            }
        }
    }
}

struct AddGated<'a> {
    residual: &'a [f32],
    gate: &'a [f32],
    update: &'a [f32],
    output: &'a mut [f32],
}

impl Kernel for AddGated<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        let width = self.gate.len();
        let inputs = self.residual.chunks_exact(width).zip(self.update.chunks_exact(width));
        for (output, (residual, update)) in self.output.chunks_exact_mut(width).zip(inputs) {
            let terms = residual.iter().zip(self.gate).zip(update);
            for (output, ((residual, gate), update)) in output.iter_mut().zip(terms) {
                *output = residual + gate * update;
            }
        }
    }
}

struct Gated<'a> {
    kind: Activation,
    gate: &'a mut [f32],
    up: &'a [f32],
}

impl Kernel for Gated<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        for (index, gates) in self.gate.chunks_mut(LANES).enumerate() {
            let gate = simd.load_some(gates);
            let up = simd.load_some(self.up.get(index * LANES..).unwrap_or_default());
            simd.store_some(gates, self.kind.apply(simd, gate, up));
        }
    }
}

#[inline(always)]
pub(crate) fn times_sigmoid<S: Simd>(simd: S, value: S::Floats, argument: S::Floats) -> S::Floats {
    let decay = simd.exp2(simd.mul(argument, simd.splat(-LOG2_E)));
    simd.div(value, simd.add(simd.splat(1.0), decay))
}

/// (1 + tanh(y)) / 2 = sigmoid(2y).
#[inline(always)]
fn tanh_gelu<S: Simd>(simd: S, value: S::Floats) -> S::Floats {
    let slope =
        simd.fma(simd.mul(value, value), simd.splat(0.071_354_814), simd.splat(1.595_769_2));
    times_sigmoid(simd, value, simd.mul(value, slope))
}

/// `max(x, 0) - |x| * erfc(|x| / sqrt(2)) / 2`, with Abramowitz and Stegun's formula 7.1.26.
#[inline(always)]
fn exact_gelu<S: Simd>(simd: S, value: S::Floats) -> S::Floats {
    const SERIES: [f32; 5] = [1.061_405_4, -1.453_152, 1.421_413_7, -0.284_496_74, 0.254_829_6];
    let size = simd.with_bits(simd.mask(simd.to_bits(value), !(1 << 31)));
    let one = simd.splat(1.0);
    let term = simd.div(one, simd.fma(size, simd.splat(0.327_591_1 * FRAC_1_SQRT_2), one));
    let mut series = simd.splat(0.0);
    for coefficient in SERIES {
        series = simd.mul(simd.add(series, simd.splat(coefficient)), term);
    }
    let bell = simd.exp2(simd.mul(simd.mul(size, size), simd.splat(-0.5 * LOG2_E)));
    let tail = simd.mul(simd.mul(series, bell), simd.splat(-0.5));
    simd.fma(size, tail, simd.max(simd.splat(0.0), value))
}

#[inline(always)]
fn clamp<S: Simd>(simd: S, value: S::Floats, limit: f32) -> S::Floats {
    simd.min(simd.splat(limit), simd.max(simd.splat(-limit), value))
}
