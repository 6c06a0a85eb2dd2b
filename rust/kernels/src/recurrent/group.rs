//! One group of heads over one sequence's rows: convolution, scan and gated norm.

use std::ops::Range;

use super::scan::{Column, Scan, TILE, TileRow};
use super::{RecurrentInputs, RecurrentParams, RecurrentShape, Rule};
use crate::elementwise::times_sigmoid;
use crate::pool::Disjoint;
use crate::simd::{Kernel, LANES, Simd};

/// Rows that are convolved and then scanned together: few enough to stay in the cache.
const BLOCK: usize = 32;

/// A decay with a lower logarithm counts as zero, since subnormal products are very slow.
const MIN_LOG_DECAY: f32 = -40.0;

#[derive(Clone, Default)]
pub(super) struct GroupState {
    /// `[token][channel]`: the convolution's inputs at the last `conv_kernel - 1` settled tokens,
    /// and then at the unsettled ones.
    conv_state: Vec<f32>,
    /// As [`Scan::decay_and_beta`], of the unsettled tokens.
    decay_and_beta: Vec<f32>,
    /// `[tile][key]`, after the settled tokens.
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

    /// Of one token.
    fn decays_and_betas(shape: &RecurrentShape) -> usize {
        shape.heads_per_group * (shape.decays_per_head() + 1)
    }

    pub(super) fn bytes(shape: &RecurrentShape, unsettled: usize) -> usize {
        let [conv_state, ssm_state] = Self::sizes(shape);
        let token = shape.group_channels() + Self::decays_and_betas(shape);
        (conv_state + unsettled * token) * size_of::<f32>() + ssm_state * size_of::<TileRow>()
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
        let conv_state = self.conv_state[..Self::sizes(shape)[0]].to_vec();
        [conv_state, Self::places(shape).map(entry).collect()]
    }

    pub(super) fn new(shape: &RecurrentShape, [conv_state, entries]: [Vec<f32>; 2]) -> Self {
        let mut ssm_state = vec![TileRow::default(); Self::sizes(shape)[1]];
        for ((row, vector, lane), entry) in Self::places(shape).zip(entries) {
            ssm_state[row].0[vector][lane] = entry;
        }
        Self { conv_state, decay_and_beta: Vec::new(), ssm_state }
    }
}

/// What a step takes a state through: the tokens that it held unsettled, and then the step's rows.
#[derive(Clone, Copy)]
pub(super) struct Tokens {
    pub(super) replayed: usize,
    pub(super) first_row: usize,
    pub(super) count: usize,
    /// So many of the first go into the state for good.
    pub(super) settling: usize,
}

impl Tokens {
    /// Unset for a replayed token.
    fn row(&self, token: usize) -> Option<usize> {
        token.checked_sub(self.replayed).map(|new| self.first_row + new)
    }

    /// The unsettled tokens are one block, the last.
    fn blocks(self) -> impl Iterator<Item = Range<usize>> {
        let Self { settling, count, .. } = self;
        let settled = (0..settling).step_by(BLOCK).map(move |at| at..settling.min(at + BLOCK));
        settled.chain((settling < count).then_some(settling..count))
    }
}

pub(super) struct Advance<'a> {
    pub(super) layer: &'a RecurrentParams,
    pub(super) inputs: RecurrentInputs<&'a [f32]>,
    pub(super) tokens: Tokens,
    pub(super) group: usize,
    pub(super) state: &'a mut GroupState,
    pub(super) output: &'a Disjoint<'a, f32>,
}

impl Kernel for Advance<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(mut self, simd: S) {
        let shape = &self.layer.shape;
        let (channels, width) = (shape.group_channels(), shape.group_width());
        let [conv_state, ssm_state] = GroupState::sizes(shape);
        if self.state.ssm_state.is_empty() {
            self.state.conv_state = vec![0.0; conv_state];
            self.state.ssm_state = vec![TileRow::default(); ssm_state];
        }

        let block = self.tokens.blocks().map(|block| block.len()).max().unwrap_or(0);
        let (mut conv_out, mut read) = (vec![0.0; block * channels], vec![0.0; block * width]);
        let mut decay_and_beta = Vec::with_capacity(block * GroupState::decays_and_betas(shape));
        let mut tile_copy = Vec::new();
        for tokens in self.tokens.blocks() {
            let conv_out = &mut conv_out[..tokens.len() * channels];
            decay_and_beta.clear();
            for (token, conv_out) in tokens.clone().zip(conv_out.chunks_exact_mut(channels)) {
                self.convolve(simd, token, conv_out);
                self.add_decay_and_beta(token, &mut decay_and_beta);
            }
            for (tile, mut tile_state) in
                self.state.ssm_state.chunks_exact_mut(shape.key_head_dim).enumerate()
            {
                if tokens.start >= self.tokens.settling {
                    tile_state.clone_into(&mut tile_copy);
                    tile_state = &mut tile_copy;
                }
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
            for (token, (conv_out, read)) in tokens.zip(pairs) {
                if let Some(row) = self.tokens.row(token) {
                    self.finish(simd, row, &conv_out[2 * shape.key_head_dim..], read);
                }
            }
        }
        self.save_inputs();
    }
}

impl Advance<'_> {
    /// The group's channels at `index`, which counts from `conv_kernel - 1` before the first token.
    #[inline(always)]
    fn input(&self, index: usize) -> &[f32] {
        let shape = &self.layer.shape;
        let channels = shape.group_channels();
        match index.checked_sub(shape.conv_kernel - 1).and_then(|token| self.tokens.row(token)) {
            Some(row) => {
                &self.inputs.channels[(row * shape.groups + self.group) * channels..][..channels]
            }
            None => &self.state.conv_state[index * channels..][..channels],
        }
    }

    fn save_inputs(&mut self) {
        let (shape, Tokens { settling, count, .. }) = (&self.layer.shape, self.tokens);
        let size = (count - settling) * GroupState::decays_and_betas(shape);
        let mut decay_and_beta = Vec::with_capacity(size);
        for token in settling..count {
            self.add_decay_and_beta(token, &mut decay_and_beta);
        }
        let indices = settling..count + shape.conv_kernel - 1;
        let latest: Vec<_> = indices.map(|index| self.input(index)).collect();
        self.state.conv_state = latest.concat();
        self.state.decay_and_beta = decay_and_beta;
    }

    #[inline(always)]
    fn convolve<S: Simd>(&self, simd: S, token: usize, conv_out: &mut [f32]) {
        let RecurrentParams { shape, conv_weight, conv_bias, .. } = self.layer;
        let own = self.group * conv_out.len()..(self.group + 1) * conv_out.len();
        conv_out.copy_from_slice(&conv_bias[own.clone()]);
        for (tap, conv_weight) in conv_weight.chunks_exact(shape.channels()).enumerate() {
            let terms = self.input(token + tap).iter().zip(&conv_weight[own.clone()]);
            for (sum, (input, weight)) in conv_out.iter_mut().zip(terms) {
                *sum += input * weight;
            }
        }
        for values in conv_out.chunks_mut(LANES) {
            simd.store_some(values, silu(simd, simd.load_some(values)));
        }
        if shape.rule.is_delta() {
            let lengths = [(shape.key_head_dim as f32).sqrt().recip(), 1.0];
            for (vector, length) in conv_out.chunks_exact_mut(shape.key_head_dim).zip(lengths) {
                let factor = length / (squares(simd, vector) + Rule::L2_NORM_EPSILON).sqrt();
                vector.iter_mut().for_each(|value| *value *= factor);
            }
        }
    }

    /// Appends a row of [`Scan::decay_and_beta`].
    fn add_decay_and_beta(&self, token: usize, out: &mut Vec<f32>) {
        let RecurrentParams { shape, a, dt_bias, .. } = self.layer;
        let Some(row) = self.tokens.row(token) else {
            let size = GroupState::decays_and_betas(shape);
            return out.extend(&self.state.decay_and_beta[token * size..][..size]);
        };
        let sigmoid = |logit: f32| (1.0 + (-logit).exp()).recip();
        let logit = |at: usize| self.inputs.dt[row * shape.decays() + at] + dt_bias[at];
        let dt = |at: usize| {
            let softplus = logit(at).max(0.0) + (-logit(at).abs()).exp().ln_1p();
            match shape.rule {
                Rule::Mamba { dt_min, dt_max } => softplus.clamp(dt_min, dt_max),
                _ => softplus,
            }
        };
        let decay = |at: usize| {
            let exponent = match shape.rule {
                Rule::KimiDelta { lower_bound: Some(bound) } => bound * sigmoid(-a[at] * logit(at)),
                _ => dt(at) * a[at],
            };
            if exponent < MIN_LOG_DECAY { 0.0 } else { exponent.exp() }
        };
        let (heads, decays) = (shape.heads_per_group, shape.decays_per_head());
        for head in self.group * heads..(self.group + 1) * heads {
            out.extend((head * decays..(head + 1) * decays).map(decay));
            out.push(match shape.rule {
                Rule::Mamba { .. } => dt(head),
                _ => sigmoid(self.inputs.beta[row * shape.heads() + head]),
            });
        }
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
        if !shape.rule.is_delta() {
            gate(simd, shape.rule, read, gates);
        }
        let weights = norm[self.group * width..].chunks(shape.norm_width());
        for (read, weights) in read.chunks_mut(shape.norm_width()).zip(weights) {
            let factor = (squares(simd, read) / read.len() as f32 + shape.epsilon).sqrt().recip();
            read.iter_mut().zip(weights).for_each(|(read, weight)| *read *= factor * weight);
        }
        if shape.rule.is_delta() {
            gate(simd, shape.rule, read, gates);
        }
        // SAFETY: sequences have different rows, and each group of a sequence has one task.
        unsafe { self.output.slice(start..start + width) }.copy_from_slice(read);
    }
}

#[inline(always)]
fn silu<S: Simd>(simd: S, x: S::Floats) -> S::Floats {
    times_sigmoid(simd, x, x)
}

#[inline(always)]
fn gate<S: Simd>(simd: S, rule: Rule, values: &mut [f32], gates: &[f32]) {
    for (values, gates) in values.chunks_mut(LANES).zip(gates.chunks(LANES)) {
        let gates = simd.load_some(gates);
        let factors = if rule.is_kimi_delta() { simd.splat(1.0) } else { gates };
        let gated = simd.mul(simd.load_some(values), times_sigmoid(simd, factors, gates));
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
