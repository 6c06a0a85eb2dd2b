//! The statistics that a group norm is made of.

use crate::Cpu;
use crate::simd::{Kernel, Simd};

/// It is fixed, so that the result does not depend on the threads.
const PIXELS_PER_TASK: usize = 256;

impl Cpu {
    /// `input` is `[pixel][channel]`. `output` gets each channel's mean, then each one's variance.
    pub fn channel_moments(&self, input: &[f32], output: &mut [f32]) {
        let channels = output.len() / 2;
        assert!(input.len().is_multiple_of(channels));
        let pixels = input.len() / channels;
        // In float64, since a mean may be far larger than the deviations from it.
        let mut partial = vec![0.0; pixels.div_ceil(PIXELS_PER_TASK) * 2 * channels];
        self.pool.for_chunks(&mut partial, 2 * channels, |task, totals| {
            let own = task * PIXELS_PER_TASK..pixels.min((task + 1) * PIXELS_PER_TASK);
            self.run(Sum { input: &input[own.start * channels..own.end * channels], totals });
        });
        let mut totals = vec![0.0; 2 * channels];
        for partial in partial.chunks(2 * channels) {
            totals.iter_mut().zip(partial).for_each(|(total, part)| *total += part);
        }
        for channel in 0..channels {
            let [mean, square] = [channel, channels + channel].map(|at| totals[at] / pixels as f64);
            output[channel] = mean as f32;
            output[channels + channel] = (square - mean * mean).abs() as f32;
        }
    }
}

/// Adds up each channel's values, and then their squares.
struct Sum<'a> {
    input: &'a [f32],
    totals: &'a mut [f64],
}

impl Kernel for Sum<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        let (sums, squares) = self.totals.split_at_mut(self.totals.len() / 2);
        for pixel in self.input.chunks_exact(sums.len()) {
            for ((sum, square), &value) in sums.iter_mut().zip(squares.iter_mut()).zip(pixel) {
                let value = f64::from(value);
                *sum += value;
                *square += value * value;
            }
        }
    }
}
