use std::io::Read;
use std::rc::Rc;

use exo_kernels::{Cpu, Isa, RecurrentState};
use mlx_rs::{Array, Dtype, memory, ops};

use super::metal::{any_inputs, any_params, named};
use super::*;
use crate::mlx::ffi;
use crate::mlx::shaders::emulator::{emulate, start};
use crate::mlx::shaders::{CheckedKernels, Compile, Noise};
use crate::ops::spec::{RecurrentInputs, RecurrentParams, RecurrentShape, Rule};

/// No size is a multiple of a SIMD group, and the teams do not fill their last one.
const DELTA: RecurrentShape = RecurrentShape {
    rule: Rule::GatedDelta,
    groups: 3,
    heads_per_group: 2,
    key_head_dim: 40,
    value_head_dim: 35,
    conv_kernel: 4,
    epsilon: 1e-5,
};
const MAMBA: RecurrentShape = RecurrentShape {
    rule: Rule::Mamba { dt_min: 0.3, dt_max: 1.5 },
    key_head_dim: 6,
    conv_kernel: 3,
    ..DELTA
};

/// The kernels as a model gets them, and what was logged meanwhile.
fn check(
    shape: &RecurrentShape,
    dtype: Dtype,
    compile: Compile,
) -> (Option<Rc<MetalRecurrence>>, String) {
    let (mut reader, writer) = std::io::pipe().unwrap();
    let log = std::sync::Mutex::new(writer);
    let subscriber = tracing_subscriber::fmt().with_writer(log).finish();
    let metal = tracing::subscriber::with_default(subscriber, || {
        let check = || MetalRecurrence::checked(shape, dtype, compile);
        CheckedKernels::default().get("these", (), check)
    });
    let mut warnings = String::new();
    reader.read_to_string(&mut warnings).unwrap();
    (metal, warnings)
}

#[track_caller]
fn assert_close(found: &Array, expected: &[f32], tolerance: f32) {
    for (found, expected) in ffi::to_floats(found).unwrap().iter().zip(expected) {
        let limit = tolerance * expected.abs().max(1.0);
        assert!((found - expected).abs() <= limit, "{found} is not {expected}");
    }
    assert_eq!(found.size(), expected.len());
}

fn on_the_cpu(params: &RecurrentParams, inputs: &[Array]) -> Vec<f32> {
    let values: Vec<_> = inputs.iter().map(|input| ffi::to_floats(input).unwrap()).collect();
    let (mut state, mut output) = (RecurrentState::default(), vec![0.0; values[1].len()]);
    let sequences = &mut [(0..inputs[0].dim(0) as usize, &mut state)];
    let [channels, gates, dt, beta] = [0, 1, 2, 3].map(|at| &values[at][..]);
    let inputs = RecurrentInputs { channels, gates, dt, beta };
    Cpu::new(Isa::best(), 1).recur(params, inputs, sequences, &mut output);
    output
}

#[test]
fn the_metal_source_passes_its_check_and_agrees_with_the_cpu_kernels() {
    let _turn = start();
    for (shape, dtype, tolerance) in [(DELTA, Dtype::Float32, 1e-4), (MAMBA, Dtype::Bfloat16, 4e-3)]
    {
        let (metal, warnings) = check(&shape, dtype, &emulate("", ""));
        assert_eq!(warnings, "");
        let mut noise = Noise::default();
        let (params, inputs) =
            (any_params(&mut noise, &shape), any_inputs(&mut noise, &shape, 7, dtype).unwrap());
        let (arrays, state) = (ArrayParams::new(&params), StateArrays::zeros(&shape).unwrap());
        let (output, _) = metal.unwrap().advance(&arrays, named(&inputs), &state).unwrap();
        assert_eq!(output.dtype(), dtype);
        assert_close(&output, &on_the_cpu(&params, &inputs), tolerance);
    }
}

#[test]
fn kernels_that_differ_are_dropped_with_a_warning() {
    let _turn = start();
    for (old, new, symptom) in [
        ("(given - kv_mem)", "given", "the output has"),
        ("&& tap > 0", "&& tap > 1", "the conv_state has NaN"),
    ] {
        let (metal, warnings) = check(&DELTA, Dtype::Bfloat16, &emulate(old, new));
        assert!(metal.is_none());
        assert!(warnings.contains("WARN"), "{warnings}");
        assert!(warnings.contains("the Metal kernels for these"), "{warnings}");
        assert!(warnings.contains(symptom), "{warnings}");
    }
}

#[test]
fn the_real_kernels_are_kept_on_metal_and_dropped_with_a_warning_elsewhere() {
    let _turn = start();
    for shape in [DELTA, MAMBA] {
        let (metal, warnings) = check(&shape, Dtype::Bfloat16, &ffi::metal::compile);
        assert_eq!(metal.is_some(), ffi::metal::is_available(), "{warnings}");
        assert_eq!(metal.is_none(), warnings.contains("No Metal back-end"), "{warnings}");
    }
}

#[test]
fn the_plain_form_stays_precise_over_one_token_repeated_with_little_decay() {
    let _turn = start();
    let mut noise = Noise::default();
    let params =
        RecurrentParams { a: vec![-1e-4; DELTA.heads()], ..any_params(&mut noise, &DELTA) };
    let mut inputs = any_inputs(&mut noise, &DELTA, 1, Dtype::Float32).unwrap();
    inputs[3] = inputs[3].add(Array::from_f32(8.0)).unwrap();
    let repeat = |row| ops::concatenate(&[row; 150], 0).unwrap();
    let inputs: Vec<_> = inputs.iter().map(repeat).collect();
    let (arrays, state) = (ArrayParams::new(&params), StateArrays::zeros(&DELTA).unwrap());
    let (output, _) = plain::advance(&arrays, named(&inputs), &state).unwrap();
    // Some GPUs multiply float32 matrices with a 10-bit mantissa.
    let tolerance = if ffi::metal::is_available() { 2e-2 } else { 1e-3 };
    assert_close(&output, &on_the_cpu(&params, &inputs), tolerance);
}

#[test]
fn a_plain_state_holds_nothing_of_the_step_that_made_it() {
    let _turn = start();
    let mut noise = Noise::default();
    let params = ArrayParams::new(&any_params(&mut noise, &DELTA));
    let held = || {
        // A stream lets go of one task's buffers before it finishes the next.
        ffi::evaluate([&Array::from_f32(1.0).exp().unwrap()]).unwrap();
        memory::active_memory().unwrap()
    };
    let (before, mut state) = (held(), StateArrays::zeros(&DELTA).unwrap());
    for rows in [1, 200] {
        let inputs = any_inputs(&mut noise, &DELTA, rows, Dtype::Float32).unwrap();
        let output;
        (output, state) = plain::advance(&params, named(&inputs), &state).unwrap();
        ffi::evaluate([&output]).unwrap();
    }
    let needed = state.conv_state.nbytes() + state.ssm_state.nbytes();
    assert!(held().saturating_sub(before) < 2 * needed);
}
