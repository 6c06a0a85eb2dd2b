use std::io::Read;
use std::rc::Rc;

use exo_kernels::{Cpu, Isa, RecurrentSequence, RecurrentState};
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
const KIMI: RecurrentShape =
    RecurrentShape { rule: Rule::KimiDelta { lower_bound: None }, heads_per_group: 1, ..DELTA };
const BOUNDED: RecurrentShape =
    RecurrentShape { rule: Rule::KimiDelta { lower_bound: Some(-1.5) }, ..KIMI };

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
    let rows = 0..inputs[0].dim(0) as usize;
    let sequences = &mut [RecurrentSequence { rows, unsettled: 0, state: &mut state }];
    let [channels, gates, dt, beta] = [0, 1, 2, 3].map(|at| &values[at][..]);
    let inputs = RecurrentInputs { channels, gates, dt, beta };
    Cpu::new(Isa::best(), 1).recur(params, inputs, sequences, &mut output);
    output
}

type Advance<'a> =
    &'a dyn Fn(RecurrentInputs<&Array>, &StateArrays, &[Tokens]) -> (Array, StateArrays);

/// Compares every row with what the CPU's kernels make of its sequence's kept tokens in one pass.
fn run_a_batch_with_drafts(
    params: &RecurrentParams,
    dtype: Dtype,
    steps: usize,
    most_rows: usize,
    tolerance: f32,
    advance: Advance,
) {
    let (shape, mut noise, mut choices) = (&params.shape, Noise::default(), Noise::default());
    let mut up_to = |most: usize| most.min(choices.between(0.0, most as f32 + 1.0, 1)[0] as usize);
    let mut state = StateArrays::concatenate(vec![StateArrays::zeros(shape).unwrap(); 3]).unwrap();
    let mut histories = vec![any_inputs(&mut noise, shape, 0, dtype).unwrap(); 3];
    for _ in 0..steps {
        let (mut sequences, mut new, mut expected) = (Vec::new(), Vec::new(), Vec::new());
        for (history, &held) in histories.iter_mut().zip(&state.num_unsettled) {
            let (replayed, rows) = (up_to(held), 1 + up_to(most_rows - 1));
            let settling = replayed + rows - up_to(32.min(replayed + rows));
            sequences.push(Tokens { replayed, rows, settling });
            let kept = history[0].dim(0) as usize - (held - replayed);
            let inputs = any_inputs(&mut noise, shape, rows, dtype).unwrap();
            for (all, input) in history.iter_mut().zip(&inputs) {
                let before = ffi::narrow(all, 0, 0..kept).unwrap();
                *all = ops::concatenate(&[&before, input], 0).unwrap();
            }
            expected.extend(on_the_cpu(params, history).split_off(kept * shape.width()));
            new.push(inputs);
        }
        let join = |at: usize| ops::concatenate(&[&new[0][at], &new[1][at], &new[2][at]], 0);
        let inputs = [0, 1, 2, 3].map(|at| join(at).unwrap());
        let output;
        (output, state) = advance(named(&inputs), &state, &sequences);
        assert_close(&output, &expected, tolerance);
    }
}

#[test]
fn the_metal_source_passes_its_check_and_agrees_with_the_cpu_kernels() {
    let _turn = start();
    for (shape, dtype, tolerance) in [
        (DELTA, Dtype::Float32, 1e-4),
        (MAMBA, Dtype::Bfloat16, 4e-3),
        (KIMI, Dtype::Bfloat16, 4e-3),
        (BOUNDED, Dtype::Float32, 1e-4),
    ] {
        let (metal, warnings) = check(&shape, dtype, &emulate("", ""));
        assert_eq!(warnings, "");
        let metal = metal.unwrap();
        let mut noise = Noise::default();
        let (params, inputs) =
            (any_params(&mut noise, &shape), any_inputs(&mut noise, &shape, 7, dtype).unwrap());
        let (arrays, state) = (ArrayParams::new(&params), StateArrays::zeros(&shape).unwrap());
        let (output, _) =
            metal.advance(&arrays, named(&inputs), &state, &[Tokens::settled(7)]).unwrap();
        assert_eq!(output.dtype(), dtype);
        assert_close(&output, &on_the_cpu(&params, &inputs), tolerance);
        run_a_batch_with_drafts(&params, dtype, 6, 3, tolerance, &|inputs, state, sequences| {
            metal.advance(&arrays, inputs, state, sequences).unwrap()
        });
    }
}

#[test]
fn the_plain_form_takes_batches_and_replays_as_the_cpu_kernels_do() {
    let _turn = start();
    // Some GPUs multiply float32 matrices with a 10-bit mantissa.
    let tolerance = if ffi::metal::is_available() { 2e-2 } else { 1e-3 };
    for (shape, most_rows) in [(DELTA, 4), (MAMBA, 4), (DELTA, 100), (BOUNDED, 4), (KIMI, 40)] {
        let params = any_params(&mut Noise::default(), &shape);
        let arrays = ArrayParams::new(&params);
        let advance: Advance =
            &|inputs, state, sequences| plain::advance(&arrays, inputs, state, sequences).unwrap();
        run_a_batch_with_drafts(&params, Dtype::Float32, 12, most_rows, tolerance, advance);
    }
}

#[test]
fn kernels_that_differ_are_dropped_with_a_warning() {
    let _turn = start();
    for (old, new, symptom) in [
        ("(given - kv_mem)", "given", "the output has"),
        ("&& tap > 0", "&& tap > 1", "the conv_state has NaN"),
        ("(first_held + earlier)", "earlier", "the output has"),
        ("token == settling &&", "token == tokens &&", "the ssm_state has"),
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
    for shape in [DELTA, MAMBA, BOUNDED] {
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
    let all = [Tokens::settled(150)];
    let (output, _) = plain::advance(&arrays, named(&inputs), &state, &all).unwrap();
    // Some GPUs multiply float32 matrices with a 10-bit mantissa.
    let tolerance = if ffi::metal::is_available() { 2e-2 } else { 1e-3 };
    assert_close(&output, &on_the_cpu(&params, &inputs), tolerance);
}

fn memory_in_use() -> usize {
    // A stream lets go of one task's buffers before it finishes the next.
    ffi::evaluate([&Array::from_f32(1.0).exp().unwrap()]).unwrap();
    memory::active_memory().unwrap()
}

#[test]
fn a_plain_state_holds_nothing_of_the_step_that_made_it() {
    let _turn = start();
    let mut noise = Noise::default();
    let params = ArrayParams::new(&any_params(&mut noise, &DELTA));
    let (before, mut state) = (memory_in_use(), StateArrays::zeros(&DELTA).unwrap());
    for (rows, settling) in [(200, 200), (200, 198)] {
        let inputs = any_inputs(&mut noise, &DELTA, rows, Dtype::Float32).unwrap();
        let output;
        let tokens = Tokens { replayed: 0, rows, settling };
        (output, state) = plain::advance(&params, named(&inputs), &state, &[tokens]).unwrap();
        ffi::evaluate([&output]).unwrap();
        drop((inputs, output));
        let needed = state.conv_state.nbytes() + state.ssm_state.nbytes();
        assert!(memory_in_use().saturating_sub(before) < 2 * needed);
    }
}

/// Of 16 sequences, with each one's number in its states. The odd ones have an unsettled token.
fn numbered_states(stacks: &Stacks) -> Vec<StackedState> {
    let rows = |numbers: Vec<usize>, width: usize| {
        let values: Vec<_> = numbers.iter().flat_map(|&it| vec![it as f32; width]).collect();
        Array::from_slice(&values, &ffi::dims([numbers.len(), width]))
    };
    let [conv, ssm, unsettled] = StateArrays::widths(&DELTA);
    stacks.add(StateArrays {
        conv_state: rows((0..16).collect(), conv),
        ssm_state: rows((0..16).collect(), ssm),
        unsettled: Some(rows((1..16).step_by(2).collect(), unsettled)),
        num_unsettled: (0..16).map(|number| number % 2).collect(),
    })
}

fn numbers(array: &Array) -> Vec<f32> {
    ffi::to_floats(&ffi::narrow(array, 1, 0..1).unwrap()).unwrap()
}

#[test]
fn a_batch_that_stays_the_same_is_not_copied() {
    let _turn = start();
    let states = numbered_states(&Stacks::default());
    let before = memory_in_use();
    let gathered = StackedState::gather(&states).unwrap();
    ffi::evaluate([&gathered.conv_state, &gathered.ssm_state]).unwrap();
    assert!(memory_in_use().saturating_sub(before) < gathered.ssm_state.nbytes() / 16);
}

#[test]
fn states_that_outlive_their_batch_keep_only_their_own_memory() {
    let _turn = start();
    let (before, stacks) = (memory_in_use(), Stacks::default());
    let states = numbered_states(&stacks);
    let each = (memory_in_use() - before) / 16;
    let mut left = [9, 4, 3].map(|number| states[number].clone()).to_vec();
    drop(states);
    for (all, odd) in [(&[9.0, 4.0, 3.0][..], &[9.0, 3.0][..]), (&[9.0], &[9.0])] {
        left.truncate(all.len());
        ffi::evaluate([&stacks.compact(Array::from_f32(0.0)).unwrap()]).unwrap();
        assert!(memory_in_use().saturating_sub(before) < (all.len() + 1) * each);
        let gathered = StackedState::gather(&left).unwrap();
        assert_eq!(numbers(&gathered.conv_state), all);
        assert_eq!(numbers(&gathered.ssm_state), all);
        assert_eq!(numbers(&gathered.unsettled.unwrap()), odd);
    }
}
