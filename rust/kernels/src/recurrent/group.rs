//! One group of heads over one sequence's rows: convolution, scan and gated norm.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::scan::{Column, DecayAndBeta, Scan, TILE, TileRow};
use super::{RecurrentInputs, RecurrentParams, RecurrentShape, Rule};
use crate::pool::Disjoint;
use crate::simd::{Kernel, LANES, Simd};

/// Rows that are convolved and then scanned together: few enough to stay in the cache.
const BLOCK: usize = 32;

/// A decay with a lower logarithm counts as zero, since subnormal products are very slow.
const MIN_LOG_DECAY: f32 = -40.0;

#[derive(Clone, Default)]
pub(super) struct GroupState {
    /// `[token][channel]`: the last `conv_kernel - 1` inputs of the convolution.
    conv_state: Vec<f32>,
    /// `[tile][key]`.
    ssm_state: Vec<TileRow>,
}

impl GroupState {
    fn sizes(shape: &RecurrentShape) -> [usize; 2] {
        let vectors = shape.heads_per_group * shape.value_head_dim.div_ceil(LANES);
        [
            (shape.conv_kernel - 1) * shape.group_channels(),
            vectors.div_ceil(TILE) * shape.key_head_dim,
        ]
    }

    pub(super) fn bytes(shape: &RecurrentShape) -> usize {
        let [conv_state, ssm_state] = Self::sizes(shape);
        conv_state * size_of::<f32>() + ssm_state * size_of::<TileRow>()
    }

    /// For each entry of `[value][key]` in turn: its row of `ssm_state`, its vector and its lane.
    fn places(shape: &RecurrentShape) -> impl Iterator<Item = (usize, usize, usize)> {
        let (keys, vectors) =
            (shape.key_head_dim, Self::sizes(shape)[1] / shape.key_head_dim * TILE);
        (0..vectors).flat_map(move |vector| {
            (0..Column::new(shape, vector).values.len()).flat_map(move |lane| {
                (0..keys).map(move |key| (vector / TILE * keys + key, vector % TILE, lane))
            })
        })
    }

    pub(super) fn read(&self, shape: &RecurrentShape) -> [Vec<f32>; 2] {
        let entry =
            |(row, vector, lane): (usize, usize, usize)| self.ssm_state[row].0[vector][lane];
        [self.conv_state.clone(), Self::places(shape).map(entry).collect()]
    }

    pub(super) fn new(shape: &RecurrentShape, [conv_state, entries]: [Vec<f32>; 2]) -> Self {
        let mut ssm_state = vec![TileRow::default(); Self::sizes(shape)[1]];
        for ((row, vector, lane), entry) in Self::places(shape).zip(entries) {
            ssm_state[row].0[vector][lane] = entry;
        }
        Self { conv_state, ssm_state }
    }
}

pub(super) struct Advance<'a> {
    pub(super) layer: &'a RecurrentParams,
    pub(super) inputs: RecurrentInputs<&'a [f32]>,
    pub(super) rows: Range<usize>,
    pub(super) group: usize,
    pub(super) state: &'a mut GroupState,
    pub(super) output: &'a Disjoint<'a, f32>,
}

impl Kernel for Advance<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(mut self, simd: S) {
        let shape = &self.layer.shape;
        let (channels, width, heads) =
            (shape.group_channels(), shape.group_width(), shape.heads_per_group);
        let [conv_state, ssm_state] = GroupState::sizes(shape);
        self.state.conv_state.resize(conv_state, 0.0);
        self.state.ssm_state.resize(ssm_state, TileRow::default());

        let block = BLOCK.min(self.rows.len());
        let (mut conv_out, mut read) = (vec![0.0; block * channels], vec![0.0; block * width]);
        let mut decay_and_beta = Vec::with_capacity(block * heads);
        for start in self.rows.clone().step_by(BLOCK) {
            let rows = start..self.rows.end.min(start + BLOCK);
            let conv_out = &mut conv_out[..rows.len() * channels];
            decay_and_beta.clear();
            for (row, conv_out) in rows.clone().zip(conv_out.chunks_exact_mut(channels)) {
                self.convolve(simd, row, conv_out);
                decay_and_beta.extend(
                    (0..heads).map(|head| self.decay_and_beta(row, self.group * heads + head)),
                );
            }
            for (tile, tile_state) in
                self.state.ssm_state.chunks_exact_mut(shape.key_head_dim).enumerate()
            {
                let columns = std::array::from_fn(|at| Column::new(shape, tile * TILE + at));
                simd.run(Scan {
                    shape,
                    columns,
                    conv_out,
                    decay_and_beta: &decay_and_beta,
                    tile_state,
                    read: &mut read,
                });
            }
            let pairs = conv_out.chunks_exact(channels).zip(read.chunks_exact_mut(width));
            for (row, (conv_out, read)) in rows.zip(pairs) {
                self.finish(simd, row, &conv_out[2 * shape.key_head_dim..], read);
            }
        }
        self.save_conv_state();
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
            &self.state.conv_state[(shape.conv_kernel - 1 + seen - age) * channels..][..channels]
        }
    }

    fn save_conv_state(&mut self) {
        let ages = (1..self.layer.shape.conv_kernel).rev();
        let latest: Vec<_> = ages.map(|age| self.input(self.rows.end, age)).collect();
        self.state.conv_state = latest.concat();
    }

    #[inline(always)]
    fn convolve<S: Simd>(&self, simd: S, row: usize, conv_out: &mut [f32]) {
        let RecurrentParams { shape, conv_weight, conv_bias, .. } = self.layer;
        let own = self.group * conv_out.len()..(self.group + 1) * conv_out.len();
        conv_out.copy_from_slice(&conv_bias[own.clone()]);
        for (tap, conv_weight) in conv_weight.chunks_exact(shape.channels()).enumerate() {
            let terms =
                self.input(row, shape.conv_kernel - 1 - tap).iter().zip(&conv_weight[own.clone()]);
            for (sum, (input, weight)) in conv_out.iter_mut().zip(terms) {
                *sum += input * weight;
            }
        }
        for values in conv_out.chunks_mut(LANES) {
            simd.store_some(values, silu(simd, simd.load_some(values)));
        }
        if shape.rule == Rule::GatedDelta {
            let lengths = [(shape.key_head_dim as f32).sqrt().recip(), 1.0];
            for (vector, length) in conv_out.chunks_exact_mut(shape.key_head_dim).zip(lengths) {
                let factor = length / (squares(simd, vector) + Rule::L2_NORM_EPSILON).sqrt();
                vector.iter_mut().for_each(|value| *value *= factor);
            }
        }
    }

    fn decay_and_beta(&self, row: usize, head: usize) -> DecayAndBeta {
        let at = row * self.layer.shape.heads() + head;
        let logit = self.inputs.dt[at] + self.layer.dt_bias[head];
        let dt = logit.max(0.0) + (-logit.abs()).exp().ln_1p();
        let (dt, beta) = match self.layer.shape.rule {
            Rule::GatedDelta => (dt, (1.0 + (-self.inputs.beta[at]).exp()).recip()),
            Rule::Mamba { dt_min, dt_max } => {
                let dt = dt.clamp(dt_min, dt_max);
                (dt, dt)
            }
        };
        let exponent = dt * self.layer.a[head];
        DecayAndBeta { decay: if exponent < MIN_LOG_DECAY { 0.0 } else { exponent.exp() }, beta }
    }

    /// Turns what the heads have `read` into the group's part of an output row.
    #[inline(always)]
    fn finish<S: Simd>(&self, simd: S, row: usize, values: &[f32], read: &mut [f32]) {
        let RecurrentParams { shape, d, norm, .. } = self.layer;
        let width = read.len();
        let start = (row * shape.groups + self.group) * width;
        let gates = &self.inputs.gates[start..start + width];
        let heads = read.chunks_mut(shape.value_head_dim).zip(values.chunks(shape.value_head_dim));
        for ((read, values), d) in heads.zip(&d[self.group * shape.heads_per_group..]) {
            read.iter_mut().zip(values).for_each(|(read, value)| *read += d * value);
        }
        if shape.rule != Rule::GatedDelta {
            gate(simd, read, gates);
        }
        let weights = norm[self.group * width..].chunks(shape.norm_width());
        for (read, weights) in read.chunks_mut(shape.norm_width()).zip(weights) {
            let factor = (squares(simd, read) / read.len() as f32 + shape.epsilon).sqrt().recip();
            read.iter_mut().zip(weights).for_each(|(read, weight)| *read *= factor * weight);
        }
        if shape.rule == Rule::GatedDelta {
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
