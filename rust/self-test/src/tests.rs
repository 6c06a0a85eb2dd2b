//! That the limits catch faults. `tests/test_self_test.py` runs the cases themselves.

use exo_models::{Backend, Device, Location};
use serde_json::{Value, json};

use crate::blueprint::Blueprint;
use crate::formats::{Float, Format};
use crate::models::Trial;

fn start(kernels: &str) -> Backend {
    Backend::with_setting(&Location::in_checkout().unwrap(), kernels, Some(1)).unwrap()
}

#[test]
fn a_device_that_computes_something_else_is_caught_in_every_type() {
    let faults = [
        ("sliding window", "sliding_window", json!(4096), "a later chunk"),
        ("attention", "rope_theta", json!(50.0), "prefill"),
        ("attention in blocks", "rope_traditional", json!(true), "prefill"),
        ("grouped routing", "routed_scaling_factor", json!(0.5), "prefill"),
        ("compressed attention", "sliding_window", json!(6), "prefill"),
        ("encoder", "num_attention_heads", json!(1), "a batch"),
        ("sliding encoder", "sliding_window", json!(4096), "a batch"),
    ];
    for backend in [start("on"), start("off")] {
        for (name, key, value, phase) in &faults {
            for float in [Float::Bfloat16, Float::Float32] {
                let trial = Trial::new(Blueprint::named(name), Format::dense(float));
                let alter = |config: &mut Value| config[key] = value.clone();
                let error = trial.run_altered(&backend, None, &alter).expect_err(name).to_string();
                assert!(error.starts_with(phase) && error.contains("is off by"), "{name}: {error}");
            }
        }
    }
}

/// CUDA's own paths, the copied weights and the masked window, on whatever device is here.
#[test]
fn what_is_done_only_for_cuda_changes_no_result() {
    start("off");
    // On a CPU, MLX would compile by running a C++ compiler.
    mlx_rs::transforms::compile::disable_compile();
    let trial = Trial::new(Blueprint::named("sliding window"), Format::dense(Float::Float32));
    trial.run(&Backend::Mlx { device: Device::Cuda }, None).unwrap();
}
