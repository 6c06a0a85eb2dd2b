use exo_kernels::Activation;
use rand::SeedableRng;
use rand::rngs::StdRng;

use crate::{assert_close, cpus, random};

#[test]
fn rms_norm_matches_the_formula() {
    let rng = &mut StdRng::seed_from_u64(1);
    for (rows, width) in [(1, 1), (3, 15), (2, 16), (5, 577), (40, 1000)] {
        let (input, weight) = (random(rng, rows * width), random(rng, width));
        let mut expected = Vec::new();
        for row in input.chunks(width) {
            let mean = row.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>() / width as f64;
            expected.extend(
                row.iter().zip(&weight).map(|(&x, &w)| f64::from(x * w) / (mean + 1e-5).sqrt()),
            );
        }
        for cpu in cpus() {
            let mut output = vec![f32::NAN; input.len()];
            cpu.rms_norm(&input, &weight, 1e-5, &mut output);
            assert_close(&output, &expected, 1e-6, &format!("{:?} {rows}x{width}", cpu.isa()));
        }
    }
}

#[test]
fn layer_norm_matches_the_formula() {
    let rng = &mut StdRng::seed_from_u64(3);
    for (rows, width) in [(1, 1), (3, 15), (2, 16), (5, 577), (40, 1000)] {
        let input: Vec<_> = random(rng, rows * width).iter().map(|x| x + 1.0).collect();
        let (weight, bias) = (random(rng, width), random(rng, width));
        let mut expected = Vec::new();
        for row in input.chunks(width) {
            let mean = row.iter().map(|&x| f64::from(x)).sum::<f64>() / width as f64;
            let centred = || row.iter().map(|&x| f64::from(x) - mean);
            let spread = (centred().map(|x| x * x).sum::<f64>() / width as f64 + 1e-5).sqrt();
            let affine = centred().zip(&weight).zip(&bias);
            expected.extend(affine.map(|((x, &w), &b)| x / spread * f64::from(w) + f64::from(b)));
        }
        for cpu in cpus() {
            let mut output = vec![f32::NAN; input.len()];
            cpu.layer_norm(&input, [&weight, &bias], 1e-5, &mut output);
            assert_close(&output, &expected, 2e-6, &format!("{:?} {rows}x{width}", cpu.isa()));
        }
    }
}

/// The normal distribution's share below `x`, by the midpoint rule.
fn normal_below(x: f64) -> f64 {
    let step = x.clamp(-9.0, 9.0) / 400.0;
    let area: f64 = (0..400).map(|at| (-((f64::from(at) + 0.5) * step).powi(2) / 2.0).exp()).sum();
    // Less the rule's leading error, which depends on the slope at the end.
    let error = step * step / 24.0 * 400.0 * step * (-(400.0 * step).powi(2) / 2.0).exp();
    0.5 + (area * step - error) / std::f64::consts::TAU.sqrt()
}

#[test]
fn gates_match_their_formulas_from_tiny_to_huge_inputs() {
    let rng = &mut StdRng::seed_from_u64(2);
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    let combine = |kind, x: f64, up: f64| match kind {
        Activation::SwiGlu => x * sigmoid(x) * up,
        Activation::GeGlu | Activation::GeluTanh => {
            let argument = (2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3));
            x / 2.0 * (1.0 + argument.tanh()) * if kind == Activation::GeGlu { up } else { 1.0 }
        }
        Activation::Gelu => x * normal_below(x),
        Activation::SigmoidGate => sigmoid(x) * up,
        Activation::ReluSquared => x.max(0.0).powi(2),
        Activation::CappedSwiGlu { .. } => (x * sigmoid(x)).min(0.5) * up.clamp(-0.5, 0.5),
        Activation::ClampedSwiGlu { .. } => x.min(0.5) * sigmoid(x.min(0.5)) * up.clamp(-0.5, 0.5),
        Activation::ShiftedSwiGlu { .. } => {
            x.min(0.5) * sigmoid(1.75 * x.min(0.5)) * (up.clamp(-0.5, 0.5) + 1.0)
        }
        Activation::SiTu { up_cap, .. } => {
            1.5 * (x / 1.5).tanh() * sigmoid(x) * up_cap.map_or(up, |_| 0.5 * (up / 0.5).tanh())
        }
    };
    let kinds = [
        Activation::SwiGlu,
        Activation::GeGlu,
        Activation::SigmoidGate,
        Activation::ReluSquared,
        Activation::Gelu,
        Activation::GeluTanh,
        Activation::CappedSwiGlu { limit: 0.5 },
        Activation::ClampedSwiGlu { limit: 0.5 },
        Activation::ShiftedSwiGlu { alpha: 1.75, limit: 0.5 },
        Activation::SiTu { gate_cap: 1.5, up_cap: Some(0.5) },
        Activation::SiTu { gate_cap: 1.5, up_cap: None },
    ];
    for (count, spread) in [(1, 1.0), (17, 1e-3), (20_001, 8.0), (99, 1e4)] {
        let gate: Vec<_> = random(rng, count).iter().map(|x| x * spread).collect();
        let up = random(rng, count);
        for kind in kinds {
            let expected: Vec<_> =
                gate.iter().zip(&up).map(|(&g, &u)| combine(kind, g.into(), u.into())).collect();
            for cpu in cpus() {
                let mut output = gate.clone();
                cpu.activate(kind, &mut output, &up);
                assert_close(
                    &output,
                    &expected,
                    2e-6,
                    &format!("{:?} {kind:?} {count}", cpu.isa()),
                );
            }
        }
    }
}

#[test]
fn a_gated_sum_matches_the_formula() {
    let rng = &mut StdRng::seed_from_u64(5);
    for (rows, width) in [(1, 1), (3, 15), (40, 1000)] {
        let [residual, gate, update] = [rows, 1, rows].map(|rows| random(rng, rows * width));
        let sum = |at: usize| f64::from(residual[at]) + f64::from(gate[at % width] * update[at]);
        let expected: Vec<_> = (0..rows * width).map(sum).collect();
        for cpu in cpus() {
            let mut output = vec![f32::NAN; expected.len()];
            cpu.add_gated(&residual, &gate, &update, &mut output);
            assert_close(&output, &expected, 1e-6, &format!("{:?} {rows}x{width}", cpu.isa()));
        }
    }
}
