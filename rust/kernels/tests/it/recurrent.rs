use std::ops::Range;

use exo_kernels::{
    Cpu, RecurrentInputs, RecurrentParams, RecurrentSequence, RecurrentShape, RecurrentState, Rule,
};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::{assert_close, cpus, random};

/// More than two blocks.
const ROWS: usize = 70;

struct Case {
    layer: RecurrentParams,
    inputs: RecurrentInputs<Vec<f32>>,
}

fn cases() -> Vec<Case> {
    let rng = &mut StdRng::seed_from_u64(1);
    let mut spread = |count, by: f32| random(rng, count).iter().map(|x| x * by).collect::<Vec<_>>();
    let mut cases = Vec::new();
    for rule in [
        Rule::GatedDelta,
        Rule::Mamba { dt_min: 0.1, dt_max: 2.0 },
        Rule::KimiDelta { lower_bound: None },
        Rule::KimiDelta { lower_bound: Some(-5.0) },
    ] {
        for [groups, heads_per_group, key_head_dim, value_head_dim, conv_kernel] in
            [[1, 1, 2, 3, 1], [3, 3, 7, 37, 2], [2, 2, 128, 128, 4], [2, 3, 20, 80, 5]]
        {
            let epsilon = 1e-3;
            let shape = RecurrentShape {
                rule,
                groups,
                heads_per_group: if rule.is_kimi_delta() { 1 } else { heads_per_group },
                key_head_dim,
                value_head_dim,
                conv_kernel,
                epsilon,
            };
            let layer = RecurrentParams {
                shape,
                conv_weight: spread(conv_kernel * shape.channels(), 1.0),
                conv_bias: spread(shape.channels(), 1.0),
                a: spread(shape.decays(), 4.0).iter().map(|x| -x.exp()).collect(),
                dt_bias: spread(shape.decays(), 1.0),
                d: spread(shape.heads(), 1.0),
                norm: spread(shape.width(), 1.0),
            };
            let inputs = RecurrentInputs {
                channels: spread(ROWS * shape.channels(), 1.0),
                gates: spread(ROWS * shape.width(), 3.0),
                dt: spread(ROWS * shape.decays(), 4.0),
                beta: spread(ROWS * shape.heads(), 4.0),
            };
            cases.push(Case { layer, inputs });
        }
    }
    cases
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn silu(x: f64) -> f64 {
    x * sigmoid(x)
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

impl Case {
    fn run(&self, cpu: &Cpu, sequences: &mut [(Range<usize>, &mut RecurrentState)]) -> Vec<f32> {
        let mut settled = Vec::new();
        for (rows, state) in sequences {
            settled.push(RecurrentSequence { rows: rows.clone(), unsettled: 0, state });
        }
        self.recur(cpu, &mut settled)
    }

    /// The whole output, of which only the sequences' rows are numbers.
    fn recur(&self, cpu: &Cpu, sequences: &mut [RecurrentSequence]) -> Vec<f32> {
        let RecurrentInputs { channels, gates, dt, beta } = &self.inputs;
        let inputs = RecurrentInputs::<&[f32]> { channels, gates, dt, beta };
        let mut output = vec![f32::NAN; gates.len()];
        cpu.recur(&self.layer, inputs, sequences, &mut output);
        output
    }

    fn convolved(&self, row: usize, channel: usize) -> f64 {
        let RecurrentParams { shape, conv_weight, conv_bias, .. } = &self.layer;
        let terms = (0..shape.conv_kernel.min(row + 1)).map(|age| {
            f64::from(conv_weight[(shape.conv_kernel - 1 - age) * shape.channels() + channel])
                * f64::from(self.inputs.channels[(row - age) * shape.channels() + channel])
        });
        silu(terms.sum::<f64>() + f64::from(conv_bias[channel]))
    }

    fn reference(&self) -> Vec<f64> {
        let Self { layer, inputs } = self;
        let shape @ RecurrentShape { key_head_dim, value_head_dim, heads_per_group, .. } =
            layer.shape;
        let delta = shape.rule.is_delta();
        let mut ssm_state = vec![vec![0.0; key_head_dim]; shape.width()];
        let mut output = Vec::new();
        for row in 0..ROWS {
            let conv_out: Vec<_> =
                (0..shape.channels()).map(|at| self.convolved(row, at)).collect();
            let activation = if shape.rule.is_kimi_delta() { sigmoid } else { silu };
            let gate = |at: usize| activation(inputs.gates[row * shape.width() + at].into());
            let mut read = Vec::new();
            for (at, entries) in ssm_state.iter_mut().enumerate() {
                let head = at / value_head_dim;
                let group = &conv_out[head / heads_per_group * shape.group_channels()..];
                let vector = |start: usize, length: f64| -> Vec<f64> {
                    let raw = &group[start..start + key_head_dim];
                    let factor = if delta { length / (dot(raw, raw) + 1e-6).sqrt() } else { 1.0 };
                    raw.iter().map(|x| x * factor).collect()
                };
                let (query, key) =
                    (vector(0, (key_head_dim as f64).powf(-0.5)), vector(key_head_dim, 1.0));
                let value = group[2 * key_head_dim + at % shape.group_width()];
                let logit = |at: usize| {
                    f64::from(inputs.dt[row * shape.decays() + at]) + f64::from(layer.dt_bias[at])
                };
                let dt = |at: usize| {
                    let dt = logit(at).exp().ln_1p();
                    if delta { dt } else { dt.clamp(0.1, 2.0) }
                };
                for (key, entry) in entries.iter_mut().enumerate() {
                    let at = head * shape.decays_per_head() + key % shape.decays_per_head();
                    let a = f64::from(layer.a[at]);
                    *entry *= f64::exp(match shape.rule {
                        Rule::KimiDelta { lower_bound: Some(_) } => -5.0 * sigmoid(-a * logit(at)),
                        _ => dt(at) * a,
                    });
                }
                let written = if delta {
                    let beta = sigmoid(inputs.beta[row * shape.heads() + head].into());
                    (value - dot(entries, &key)) * beta
                } else {
                    value * dt(head)
                };
                entries.iter_mut().zip(&key).for_each(|(x, key)| *x += key * written);
                let sum = dot(entries, &query) + f64::from(layer.d[head]) * value;
                read.push(if delta { sum } else { sum * gate(at) });
            }
            let span = if delta { value_head_dim } else { heads_per_group * value_head_dim };
            output.extend(read.iter().enumerate().map(|(at, x)| {
                let peers = &read[at / span * span..][..span];
                let normal = x / (dot(peers, peers) / span as f64 + 1e-3).sqrt();
                normal * f64::from(layer.norm[at]) * if delta { gate(at) } else { 1.0 }
            }));
        }
        output
    }
}

#[test]
fn each_rule_matches_its_formula() {
    for case in cases() {
        let expected = case.reference();
        for cpu in cpus() {
            let found = case.run(&cpu, &mut [(0..ROWS, &mut RecurrentState::default())]);
            assert_close(
                &found,
                &expected,
                5e-5,
                &format!("{:?} {:?}", cpu.isa(), case.layer.shape),
            );
        }
    }
}

#[test]
fn chunks_batches_threads_and_clones_leave_every_bit_alone() {
    for (case, cpu) in cases().iter().zip(cpus().iter().cycle()) {
        let of = |output: &[f32], rows: &Range<usize>| {
            output[rows.start * case.layer.shape.width()..rows.end * case.layer.shape.width()]
                .to_vec()
        };
        let alone = |rows: Range<usize>| {
            case.run(&Cpu::new(cpu.isa(), 1), &mut [(rows, &mut RecurrentState::default())])
        };
        let (whole, other) = (alone(0..60), alone(60..ROWS));
        let mut state = RecurrentState::default();
        for rows in [0..1, 1..3, 3..4, 4..41, 41..60] {
            let (mut clone, mut fresh) = (state.clone(), RecurrentState::default());
            let ahead = case.run(cpu, &mut [(rows.start..60, &mut clone)]);
            assert_eq!(of(&ahead, &(rows.start..60)), of(&whole, &(rows.start..60)));
            let batch = case.run(cpu, &mut [(rows.clone(), &mut state), (60..ROWS, &mut fresh)]);
            assert_eq!(of(&batch, &rows), of(&whole, &rows));
            assert_eq!(of(&batch, &(60..ROWS)), of(&other, &(60..ROWS)));
        }
    }
}

#[test]
fn tokens_that_are_taken_back_leave_every_bit_alone() {
    let rng = &mut StdRng::seed_from_u64(2);
    for (case, cpu) in cases().iter().zip(cpus().iter().cycle()) {
        let shape = &case.layer.shape;
        let mut plain = RecurrentState::default();
        let whole = case.run(cpu, &mut [(0..ROWS, &mut plain)]);
        let state = &mut RecurrentState::default();
        while state.unsettled().end < ROWS {
            let position = state.unsettled().end;
            let rows = position..ROWS.min(position + rng.gen_range(1..12));
            let values = rows.start * shape.width()..rows.end * shape.width();
            let unsettled = rng.gen_range(0..40);
            let found = case.recur(cpu, &mut [RecurrentSequence { rows, unsettled, state }]);
            assert_eq!(found[values.clone()], whole[values]);

            // Other rows follow, and are taken back with some of the right ones.
            let unsettled = state.unsettled().len() + 5;
            case.recur(cpu, &mut [RecurrentSequence { rows: 7..12, unsettled, state }]);
            state.keep_unsettled(unsettled.saturating_sub(5 + rng.gen_range(0..3)));
        }
        case.run(cpu, &mut [(0..0, state)]);
        assert_eq!(state.unsettled(), ROWS..ROWS);
        for group in 0..shape.groups {
            assert_eq!(state.read(shape, group), plain.read(shape, group));
        }
    }
}
