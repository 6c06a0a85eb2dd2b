//! Every kernel against a plain reference, on every instruction set that this machine has.

mod attention;
mod bidirectional;
mod conv;
mod elementwise;
mod experts;
mod gathered;
mod latent;
mod matmul;
mod pool;
mod recurrent;
mod soft_cap;
mod tiles;

use exo_kernels::{Cpu, Isa};
use rand::Rng;
use rand::rngs::StdRng;

fn cpus() -> Vec<Cpu> {
    Isa::available().map(|isa| Cpu::new(isa, 3)).collect()
}

/// For products: those of [`cpus`], and the fastest with a model of AMX.
fn cpus_and_tiles(threads: usize) -> Vec<Cpu> {
    let real = Isa::available().map(|isa| Cpu::new(isa, threads));
    real.chain([tiles::with_model(Isa::best(), threads)]).collect()
}

fn random(rng: &mut StdRng, count: usize) -> Vec<f32> {
    (0..count).map(|_| rng.gen_range(-1.0..1.0)).collect()
}

#[track_caller]
fn assert_close(found: &[f32], expected: &[f64], tolerance: f64, case: &str) {
    assert_eq!(found.len(), expected.len(), "{case}");
    for (index, (&found, &expected)) in found.iter().zip(expected).enumerate() {
        let error = (f64::from(found) - expected).abs();
        assert!(
            error <= tolerance * expected.abs().max(1.0),
            "{case}: [{index}] is {found}, not {expected}"
        );
    }
}

#[test]
fn an_unknown_instruction_set_is_refused_with_the_known_ones() {
    assert_eq!("PORTABLE".parse::<Isa>().unwrap(), Isa::Portable);
    let message = "mmx".parse::<Isa>().unwrap_err().to_string();
    assert!(message.contains("mmx") && message.contains("portable"), "{message}");
}
