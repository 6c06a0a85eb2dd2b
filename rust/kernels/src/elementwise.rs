//! The small operations between matrix products.

use std::f32::consts::LOG2_E;

use crate::Cpu;
use crate::simd::{Kernel, LANES, Simd};

/// Fewer values than this take less time than handing them to another thread.
const VALUES_PER_TASK: usize = 8 << 10;

/// How a feed-forward layer combines its gate and its up projection.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Gate {
    /// `silu(gate) * up`.
    Silu,
    /// `gelu(gate) * up`, with the tanh approximation.
    Gelu,
    /// `sigmoid(gate) * up`.
    Sigmoid,
    /// `max(gate, 0)^2`, with no up projection.
    ReluSquared,
    /// `min(silu(gate), limit) * up`, with `up` clamped to the limit on both sides.
    CappedSilu { limit: f32 },
    /// `silu(min(gate, limit)) * up`, with `up` clamped likewise.
    ClampedSilu { limit: f32 },
    /// `gate * sigmoid(slope * gate) * (up + 1)`, with `gate` clamped to the limit from above and
    /// `up` on both sides.
    ShiftedSwish { slope: f32, limit: f32 },
}

impl Gate {
    /// Whether there is an up projection.
    pub fn takes_two(self) -> bool {
        self != Self::ReluSquared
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

    /// Replaces each value of `gate` with its combination with `up`, if the kind takes one.
    pub fn gate(&self, kind: Gate, gate: &mut [f32], up: &[f32]) {
        assert!(gate.len() == up.len() || !kind.takes_two());
        self.pool.for_chunks(gate, VALUES_PER_TASK, |task, gate| {
            let up = up.get(task * VALUES_PER_TASK..).unwrap_or_default();
            self.run(Gated { kind, gate, up });
        });
    }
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
            let mut squares = simd.splat(0.0);
            for values in input.chunks(LANES) {
                let values = simd.load_some(values);
                squares = simd.fma(values, values, squares);
            }
            let factor = (simd.sum(squares) / width as f32 + self.epsilon).sqrt().recip();
            for ((output, input), weight) in output.iter_mut().zip(input).zip(self.weight) {
                *output = input * factor * weight;
            }
        }
    }
}

struct Gated<'a> {
    kind: Gate,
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
            let (left, right) = match self.kind {
                Gate::Silu => (times_sigmoid(simd, gate, gate), up),
                // (1 + tanh(y)) / 2 = sigmoid(2y).
                Gate::Gelu => {
                    let slope = simd.fma(
                        simd.mul(gate, gate),
                        simd.splat(0.071_354_814),
                        simd.splat(1.595_769_2),
                    );
                    (times_sigmoid(simd, gate, simd.mul(gate, slope)), up)
                }
                Gate::Sigmoid => (times_sigmoid(simd, simd.splat(1.0), gate), up),
                Gate::ReluSquared => {
                    let positive = simd.max(simd.splat(0.0), gate);
                    (positive, positive)
                }
                Gate::CappedSilu { limit } => {
                    let silu = times_sigmoid(simd, gate, gate);
                    (simd.min(simd.splat(limit), silu), clamp(simd, up, limit))
                }
                Gate::ClampedSilu { limit } => {
                    let gate = simd.min(simd.splat(limit), gate);
                    (times_sigmoid(simd, gate, gate), clamp(simd, up, limit))
                }
                Gate::ShiftedSwish { slope, limit } => {
                    let gate = simd.min(simd.splat(limit), gate);
                    let swish = times_sigmoid(simd, gate, simd.mul(gate, simd.splat(slope)));
                    (swish, simd.add(clamp(simd, up, limit), simd.splat(1.0)))
                }
            };
            simd.store_some(gates, simd.mul(left, right));
        }
    }
}

#[inline(always)]
fn times_sigmoid<S: Simd>(simd: S, value: S::Floats, argument: S::Floats) -> S::Floats {
    let decay = simd.exp2(simd.mul(argument, simd.splat(-LOG2_E)));
    simd.div(value, simd.add(simd.splat(1.0), decay))
}

#[inline(always)]
fn clamp<S: Simd>(simd: S, value: S::Floats, limit: f32) -> S::Floats {
    simd.min(simd.splat(limit), simd.max(simd.splat(-limit), value))
}
