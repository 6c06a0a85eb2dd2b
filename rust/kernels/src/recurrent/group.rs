//! One group of heads over one sequence's rows: convolution, scan and gated norm.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::scan::{Column, Pace, Scan, TILE, TileRow};
use super::{Recurrence, RecurrentInputs, RecurrentShape, Rule};
use crate::pool::Disjoint;
use crate::simd::{Kernel, LANES, Simd};

/// Rows that are convolved and then scanned together: few enough to stay in the cache.
const BLOCK: usize = 32;

/// A decay with a lower logarithm counts as zero, since subnormal products are very slow.
const FASTEST_DECAY: f32 = -40.0;

#[derive(Clone, Default)]
pub(super) struct Memory {
    /// `[token][channel]`: the last `taps - 1` inputs of the convolution.
    history: Vec<f32>,
    /// `[tile][key]`.
    matrices: Vec<TileRow>,
}

impl Memory {
    fn sizes(shape: &RecurrentShape) -> [usize; 2] {
        let vectors = shape.heads_per_group * shape.value_width.div_ceil(LANES);
        [(shape.taps - 1) * shape.group_channels(), vectors.div_ceil(TILE) * shape.key_width]
    }

    pub(super) fn bytes(shape: &RecurrentShape) -> usize {
        let [history, matrices] = Self::sizes(shape);
        history * size_of::<f32>() + matrices * size_of::<TileRow>()
    }

    /// For each entry of `[value][key]` in turn: its row of `matrices`, its vector and its lane.
    fn places(shape: &RecurrentShape) -> impl Iterator<Item = (usize, usize, usize)> {
        let (keys, vectors) = (shape.key_width, Self::sizes(shape)[1] / shape.key_width * TILE);
        (0..vectors).flat_map(move |vector| {
            (0..Column::new(shape, vector).values.len()).flat_map(move |lane| {
                (0..keys).map(move |key| (vector / TILE * keys + key, vector % TILE, lane))
            })
        })
    }

    pub(super) fn read(&self, shape: &RecurrentShape) -> [Vec<f32>; 2] {
        let entry = |(row, vector, lane): (usize, usize, usize)| self.matrices[row].0[vector][lane];
        [self.history.clone(), Self::places(shape).map(entry).collect()]
    }

    pub(super) fn new(shape: &RecurrentShape, [history, entries]: [Vec<f32>; 2]) -> Self {
        let mut matrices = vec![TileRow::default(); Self::sizes(shape)[1]];
        for ((row, vector, lane), entry) in Self::places(shape).zip(entries) {
            matrices[row].0[vector][lane] = entry;
        }
        Self { history, matrices }
    }
}

pub(super) struct Advance<'a> {
    pub(super) layer: &'a Recurrence,
    pub(super) inputs: RecurrentInputs<&'a [f32]>,
    pub(super) rows: Range<usize>,
    pub(super) group: usize,
    pub(super) memory: &'a mut Memory,
    pub(super) output: &'a Disjoint<'a, f32>,
}

impl Kernel for Advance<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(mut self, simd: S) {
        let shape = &self.layer.shape;
        let (channels, width, heads) =
            (shape.group_channels(), shape.group_width(), shape.heads_per_group);
        let [history, matrices] = Memory::sizes(shape);
        self.memory.history.resize(history, 0.0);
        self.memory.matrices.resize(matrices, TileRow::default());

        let block = BLOCK.min(self.rows.len());
        let (mut mixed, mut read) = (vec![0.0; block * channels], vec![0.0; block * width]);
        let mut paces = Vec::with_capacity(block * heads);
        for start in self.rows.clone().step_by(BLOCK) {
            let rows = start..self.rows.end.min(start + BLOCK);
            let mixed = &mut mixed[..rows.len() * channels];
            paces.clear();
            for (row, mixed) in rows.clone().zip(mixed.chunks_exact_mut(channels)) {
                self.convolve(simd, row, mixed);
                paces.extend((0..heads).map(|head| self.pace(row, self.group * heads + head)));
            }
            for (tile, matrix) in self.memory.matrices.chunks_exact_mut(shape.key_width).enumerate()
            {
                let columns = std::array::from_fn(|at| Column::new(shape, tile * TILE + at));
                simd.run(Scan { shape, columns, mixed, paces: &paces, matrix, read: &mut read });
            }
            let pairs = mixed.chunks_exact(channels).zip(read.chunks_exact_mut(width));
            for (row, (mixed, read)) in rows.zip(pairs) {
                self.finish(simd, row, &mixed[2 * shape.key_width..], read);
            }
        }
        self.remember();
    }
}

impl Advance<'_> {
    /// The group's channels, `age` tokens before `row`.
    #[inline(always)]
    fn input(&self, row: usize, age: usize) -> &[f32] {
        let shape = &self.layer.shape;
        let (channels, seen) = (shape.group_channels(), row - self.rows.start);
        if age <= seen {
            &self.inputs.channels[((row - age) * shape.groups + self.group) * channels..]
                [..channels]
        } else {
            &self.memory.history[(shape.taps - 1 + seen - age) * channels..][..channels]
        }
    }

    fn remember(&mut self) {
        let ages = (1..self.layer.shape.taps).rev();
        let latest: Vec<_> = ages.map(|age| self.input(self.rows.end, age)).collect();
        self.memory.history = latest.concat();
    }

    #[inline(always)]
    fn convolve<S: Simd>(&self, simd: S, row: usize, mixed: &mut [f32]) {
        let Recurrence { shape, filter, filter_bias, .. } = self.layer;
        let own = self.group * mixed.len()..(self.group + 1) * mixed.len();
        mixed.copy_from_slice(&filter_bias[own.clone()]);
        for (tap, filter) in filter.chunks_exact(shape.channels()).enumerate() {
            let terms = self.input(row, shape.taps - 1 - tap).iter().zip(&filter[own.clone()]);
            for (sum, (input, weight)) in mixed.iter_mut().zip(terms) {
                *sum += input * weight;
            }
        }
        for values in mixed.chunks_mut(LANES) {
            simd.store_some(values, silu(simd, simd.load_some(values)));
        }
        if shape.rule == Rule::Delta {
            let lengths = [(shape.key_width as f32).sqrt().recip(), 1.0];
            for (vector, length) in mixed.chunks_exact_mut(shape.key_width).zip(lengths) {
                let factor = length / (squares(simd, vector) + Rule::LENGTH_EPSILON).sqrt();
                vector.iter_mut().for_each(|value| *value *= factor);
            }
        }
    }

    fn pace(&self, row: usize, head: usize) -> Pace {
        let at = row * self.layer.shape.heads() + head;
        let logit = self.inputs.steps[at] + self.layer.step_bias[head];
        let step = logit.max(0.0) + (-logit.abs()).exp().ln_1p();
        let (step, strength) = match self.layer.shape.rule {
            Rule::Delta => (step, (1.0 + (-self.inputs.strengths[at]).exp()).recip()),
            Rule::Mamba { shortest_step, longest_step } => {
                let step = step.clamp(shortest_step, longest_step);
                (step, step)
            }
        };
        let exponent = step * self.layer.rates[head];
        Pace { decay: if exponent < FASTEST_DECAY { 0.0 } else { exponent.exp() }, strength }
    }

    /// Turns what the heads have `read` into the group's part of an output row.
    #[inline(always)]
    fn finish<S: Simd>(&self, simd: S, row: usize, values: &[f32], read: &mut [f32]) {
        let Recurrence { shape, skips, norm, .. } = self.layer;
        let width = read.len();
        let start = (row * shape.groups + self.group) * width;
        let gates = &self.inputs.gates[start..start + width];
        let heads = read.chunks_mut(shape.value_width).zip(values.chunks(shape.value_width));
        for ((read, values), skip) in heads.zip(&skips[self.group * shape.heads_per_group..]) {
            read.iter_mut().zip(values).for_each(|(read, value)| *read += skip * value);
        }
        if shape.rule != Rule::Delta {
            gate(simd, read, gates);
        }
        let weights = norm[self.group * width..].chunks(shape.norm_width());
        for (read, weights) in read.chunks_mut(shape.norm_width()).zip(weights) {
            let factor = (squares(simd, read) / read.len() as f32 + shape.epsilon).sqrt().recip();
            read.iter_mut().zip(weights).for_each(|(read, weight)| *read *= factor * weight);
        }
        if shape.rule == Rule::Delta {
            gate(simd, read, gates);
        }
        // SAFETY: sequences have different rows, and each group of a sequence has one task.
        unsafe { self.output.slice(start..start + width) }.copy_from_slice(read);
    }
}

#[inline(always)]
fn silu<S: Simd>(simd: S, x: S::Floats) -> S::Floats {
    simd.div(x, simd.add(simd.splat(1.0), simd.exp2(simd.mul(x, simd.splat(-LOG2_E)))))
}

#[inline(always)]
fn gate<S: Simd>(simd: S, values: &mut [f32], gates: &[f32]) {
    for (values, gates) in values.chunks_mut(LANES).zip(gates.chunks(LANES)) {
        let gated = simd.mul(simd.load_some(values), silu(simd, simd.load_some(gates)));
        simd.store_some(values, gated);
    }
}

#[inline(always)]
fn squares<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let mut sums = simd.splat(0.0);
    for values in values.chunks(LANES) {
        let values = simd.load_some(values);
        sums = simd.fma(values, values, sums);
    }
    simd.sum(sums)
}
