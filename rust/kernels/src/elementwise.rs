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

    /// Replaces each value of `gate` with its combination with `up`.
    pub fn gate(&self, kind: Gate, gate: &mut [f32], up: &[f32]) {
        assert_eq!(gate.len(), up.len());
        self.pool.for_chunks(gate, VALUES_PER_TASK, |task, gate| {
            self.run(Gated { kind, gate, up: &up[task * VALUES_PER_TASK..] });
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
        for (gates, ups) in self.gate.chunks_mut(LANES).zip(self.up.chunks(LANES)) {
            let gate = simd.load_some(gates);
            // Both activations are `x * sigmoid(f(x))`, since (1 + tanh(y)) / 2 = sigmoid(2y).
            let argument = match self.kind {
                Gate::Silu => gate,
                Gate::Gelu => {
                    let slope = simd.fma(
                        simd.mul(gate, gate),
                        simd.splat(0.071_354_814),
                        simd.splat(1.595_769_2),
                    );
                    simd.mul(gate, slope)
                }
            };
            let decay = simd.exp2(simd.mul(argument, simd.splat(-LOG2_E)));
            let activated = simd.div(gate, simd.add(simd.splat(1.0), decay));
            simd.store_some(gates, simd.mul(activated, simd.load_some(ups)));
        }
    }
}
