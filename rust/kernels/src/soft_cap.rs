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
        let (one, rate) = (simd.splat(1.0), simd.splat(-2.0 * LOG2_E / self.cap));
        for (output, input) in self.output.chunks_mut(LANES).zip(self.input.chunks(LANES)) {
            let decay = simd.exp2(simd.mul(simd.load_some(input), rate));
            let tanh = simd.div(simd.sub(one, decay), simd.add(one, decay));
            simd.store_some(output, simd.mul(tanh, simd.splat(self.cap)));
        }
    }
}
