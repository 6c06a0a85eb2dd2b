use std::sync::Arc;

use exo_kernels::{
    Activation, Arena, Cpu, ExpertChoice, Float, Mlp, Projection, Routing, ScoringFunc, Source,
};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::{assert_close, cpus, random};

const WIDTH: usize = 37;
const INTERMEDIATE: usize = 50;

/// A matrix and its bias.
type Plain = (Vec<f32>, Vec<f32>);

fn project((matrix, bias): &Plain, input: &[f64]) -> Vec<f64> {
    let dot = |row: &[f32]| row.iter().zip(input).map(|(&w, x)| f64::from(w) * x).sum::<f64>();
    matrix.chunks(input.len()).zip(bias).map(|(row, &bias)| dot(row) + f64::from(bias)).collect()
}

fn pack(cpu: &Cpu, arena: &mut Arena, (matrix, bias): &Plain) -> Projection {
    let source = Source::Dense { float: Float::F32, values: bytemuck::cast_slice(matrix) };
    let matrix = cpu.pack(arena, bias.len(), matrix.len() / bias.len(), source).unwrap();
    Projection { matrix: Arc::new(matrix), bias: Some(bias.as_slice().into()) }
}

#[test]
fn experts_add_their_weighted_results_whatever_the_batch() {
    let (rng, arena) = (&mut StdRng::seed_from_u64(1), &mut Arena::default());
    let plain: Vec<[Plain; 3]> = (0..7)
        .map(|_| {
            [INTERMEDIATE, INTERMEDIATE, WIDTH]
                .map(|rows| (random(rng, WIDTH * INTERMEDIATE), random(rng, rows)))
        })
        .collect();
    for (rows, gate) in
        [(1, Activation::SwiGlu), (400, Activation::SwiGlu), (5, Activation::ReluSquared)]
    {
        let (input, residual) = (random(rng, rows * WIDTH), random(rng, rows * WIDTH));
        let choices: Vec<_> = (0..3 * rows)
            .map(|_| ExpertChoice { expert: rng.gen_range(1..7), weight: rng.gen_range(0.0..0.1) })
            .collect();
        let mut expected: Vec<_> = residual.iter().map(|&x| f64::from(x)).collect();
        for (index, choice) in choices.iter().enumerate() {
            let ([first, second, down], row) = (&plain[choice.expert], index / 3 * WIDTH);
            let input: Vec<_> = input[row..][..WIDTH].iter().map(|&x| f64::from(x)).collect();
            let intermediate = project(first, &input).into_iter().zip(project(second, &input));
            let intermediate = intermediate.map(|(a, b)| match gate {
                Activation::SwiGlu => a * b / (1.0 + (-a).exp()),
                _ => a.max(0.0).powi(2),
            });
            for (sum, value) in
                expected[row..].iter_mut().zip(project(down, &intermediate.collect::<Vec<_>>()))
            {
                *sum += f64::from(choice.weight) * value;
            }
        }
        for cpu in cpus() {
            let mlp = |[first, second, down]: &[Plain; 3]| {
                let [first, second, down] =
                    [first, second, down].map(|plain| pack(&cpu, arena, plain));
                match gate.is_gated() {
                    true => Mlp::new(Some(first), second, down),
                    false => Mlp::new(None, first, down),
                }
            };
            let experts: Vec<_> = plain.iter().map(mlp).collect();
            let (mut all, mut alone) = (residual.clone(), residual[..WIDTH].to_vec());
            cpu.add_experts(&experts, gate, &input, &choices, &mut all);
            assert_close(&all, &expected, 2e-5, &format!("{:?} {gate:?} {rows}", cpu.isa()));
            cpu.add_experts(&experts, gate, &input[..WIDTH], &choices[..3], &mut alone);
            assert_eq!(alone, all[..WIDTH]);
        }
    }
}

#[test]
fn routing_chooses_by_corrected_score_within_the_best_groups() {
    let cpu = &cpus()[0];
    let scores = [0.9f32, 0.1, 0.6, 0.5, 0.3, 0.2];
    let logits = scores.map(|score| (score / (1.0 - score)).ln()).repeat(1000);
    let check = |routing, correction: Option<&[f32]>, experts: [usize; 2], weights: [f64; 2]| {
        for row in cpu.route(&routing, &logits, correction).chunks(2) {
            assert_eq!([row[0].expert, row[1].expert], experts);
            assert_close(&[row[0].weight, row[1].weight], &weights, 1e-6, "weights");
        }
    };
    let plain = Routing::new(6, 2, ScoringFunc::Sigmoid);
    check(plain, None, [0, 2], [0.6, 0.4]);
    let grouped = Routing { groups: 3, normalize: false, scale: 2.0, ..plain };
    check(grouped, None, [2, 3], [1.2, 1.0]);
    check(grouped, Some(&[0.0, 0.0, 0.0, 0.0, 0.0, 0.7]), [5, 4], [0.4, 0.6]);
    check(Routing::new(6, 2, ScoringFunc::Softmax), None, [0, 2], [9.0 / 10.5, 1.5 / 10.5]);

    let broken = cpu.route(&grouped, &[f32::NAN; 6], None);
    assert!(broken.iter().all(|choice| choice.expert < 6 && choice.weight.is_nan()));
}
