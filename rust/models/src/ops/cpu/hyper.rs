//! Hyper-connections, token by token.

use std::sync::Arc;

use mlx_rs::Array;

use super::linear::CpuLinear;
use crate::error::Result;
use crate::mlx::ffi;
use crate::ops::spec::{HyperConnectionOp, HyperShape, LinearOp, Sinkhorn};

pub(super) struct CpuHyperConnection {
    pub(super) shape: HyperShape,
    pub(super) projection: CpuLinear,
    pub(super) bias: Arc<[f32]>,
}

impl HyperConnectionOp for CpuHyperConnection {
    fn read(&self, streams: &Array) -> Result<(Array, Array)> {
        let HyperShape { streams: count, hidden_size, epsilon, sinkhorn } = self.shape;
        let (bias, rows) = (Arc::clone(&self.bias), streams.dim(0) as usize);
        // The norm has no weight, so it can follow the projection.
        let projected = self.projection.forward(streams, None)?;
        let shapes = [[rows, hidden_size], [rows, bias.len()]];
        let outputs = ffi::kernel(&[streams, &projected], &shapes, move |inputs, outputs| {
            outputs[1].copy_from_slice(inputs[1]);
            for row in 0..rows {
                let streams = row_of(inputs[0], row, rows);
                let factor = (mean_square(streams) + epsilon).sqrt().recip();
                let logits = &mut outputs[1][row * bias.len()..];
                for (logit, bias) in logits.iter_mut().zip(&*bias) {
                    *logit = *logit * factor + bias;
                }
                let pre: Vec<_> =
                    logits[..count].iter().map(|&logit| sigmoid(logit) + sinkhorn.floor).collect();
                let input = &mut outputs[0][row * hidden_size..][..hidden_size];
                weighted_sum(pre.into_iter().zip(streams.chunks_exact(hidden_size)), input);
            }
        })?;
        let [input, logits] = outputs.try_into().expect("two outputs");
        Ok((input, logits))
    }

    fn write(&self, streams: &Array, output: &Array, logits: &Array) -> Result<Array> {
        let shape = self.shape;
        let (rows, width) = (streams.dim(0) as usize, shape.streams * shape.hidden_size);
        ffi::single_kernel(&[streams, output, logits], [rows, width], move |inputs, next| {
            for (row, next) in next.chunks_exact_mut(width).enumerate() {
                write_row(shape, [0, 1, 2].map(|at| row_of(inputs[at], row, rows)), next);
            }
        })
    }
}

fn write_row(shape: HyperShape, [streams, output, logits]: [&[f32]; 3], next: &mut [f32]) {
    let HyperShape { streams: count, hidden_size, sinkhorn, .. } = shape;
    let mut comb = logits[2 * count..].to_vec();
    sinkhorn.in_place(&mut comb);
    for (to, next) in next.chunks_exact_mut(hidden_size).enumerate() {
        let weights = comb[to..].iter().step_by(count).copied();
        let post = 2.0 * sigmoid(logits[count + to]);
        weighted_sum(weights.zip(streams.chunks_exact(hidden_size)).chain([(post, output)]), next);
    }
}

impl Sinkhorn {
    /// `entries` is `[size][size]`.
    pub(in crate::ops) fn in_place(self, entries: &mut [f32]) {
        let Self { size, passes, floor } = self;
        for row in entries.chunks_exact_mut(size) {
            let largest = row.iter().copied().fold(f32::MIN, f32::max);
            row.iter_mut().for_each(|entry| *entry = (*entry - largest).exp());
            let total: f32 = row.iter().sum();
            row.iter_mut().for_each(|entry| *entry = *entry / total + floor);
        }
        for (along, across) in [(size, 1), (1, size)].into_iter().cycle().take(passes) {
            for line in 0..size {
                let places = (0..size).map(|at| line * across + at * along);
                let total = floor + places.clone().map(|at| entries[at]).sum::<f32>();
                places.for_each(|at| entries[at] /= total);
            }
        }
    }
}

fn row_of(values: &[f32], row: usize, rows: usize) -> &[f32] {
    let width = values.len() / rows;
    &values[row * width..][..width]
}

fn sigmoid(logit: f32) -> f32 {
    (1.0 + (-logit).exp()).recip()
}

fn mean_square(values: &[f32]) -> f32 {
    // Independent sums, which the compiler can keep in vectors.
    let mut sums = [0.0; 16];
    for values in values.chunks(sums.len()) {
        sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value * value);
    }
    sums.iter().sum::<f32>() / values.len() as f32
}

fn weighted_sum<'a>(terms: impl Iterator<Item = (f32, &'a [f32])>, sums: &mut [f32]) {
    sums.fill(0.0);
    for (weight, values) in terms {
        sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += weight * value);
    }
}
