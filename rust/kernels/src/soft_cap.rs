//! The bound that some models put on their logits.

use std::f32::consts::LOG2_E;

use crate::Cpu;
use crate::simd::{Kernel, LANES, Simd};

const VALUES_PER_TASK: usize = 8 << 10;

impl Cpu {
    /// `output = cap * tanh(input / cap)`.
    pub fn soft_cap(&self, input: &[f32], cap: f32, output: &mut [f32]) {
        assert_eq!(input.len(), output.len());
        self.pool.for_chunks(output, VALUES_PER_TASK, |task, output| {
            self.run(SoftCap { input: &input[task * VALUES_PER_TASK..], cap, output });
        });
    }
}

struct SoftCap<'a> {
    input: &'a [f32],
    cap: f32,
    output: &'a mut [f32],
}

impl Kernel for SoftCap<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        for (output, input) in self.output.chunks_mut(LANES).zip(self.input.chunks(LANES)) {
            simd.store_some(output, soft_cap(simd, simd.load_some(input), self.cap));
        }
    }
}

#[inline(always)]
pub(crate) fn soft_cap<S: Simd>(simd: S, values: S::Floats, cap: f32) -> S::Floats {
    let one = simd.splat(1.0);
    let decay = simd.exp2(simd.mul(values, simd.splat(-2.0 * LOG2_E / cap)));
    let tanh = simd.div(simd.sub(one, decay), simd.add(one, decay));
    simd.mul(tanh, simd.splat(cap))
}
