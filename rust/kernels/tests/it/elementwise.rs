use exo_kernels::Gate;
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
fn gates_match_their_formulas_from_tiny_to_huge_inputs() {
    let rng = &mut StdRng::seed_from_u64(2);
    let activate = |kind, x: f64| match kind {
        Gate::Silu => x / (1.0 + (-x).exp()),
        Gate::Gelu => {
            x / 2.0
                * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh())
        }
    };
    for (count, spread) in [(1, 1.0), (17, 1e-3), (20_001, 8.0), (99, 1e4)] {
        let gate: Vec<_> = random(rng, count).iter().map(|x| x * spread).collect();
        let up = random(rng, count);
        for kind in [Gate::Silu, Gate::Gelu] {
            let expected: Vec<_> = gate
                .iter()
                .zip(&up)
                .map(|(&g, &u)| activate(kind, g.into()) * f64::from(u))
                .collect();
            for cpu in cpus() {
                let mut output = gate.clone();
                cpu.gate(kind, &mut output, &up);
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
