use std::fs;
use std::path::Path;

use exo_checkpoint::diffusion::{Part, PromptFormat};
use exo_vision::{Pixels, Size};
use mlx_rs::{Dtype, memory};

use super::*;
use crate::diffusion::tiny::{Recorded, Tiny, backends, error, start};
use crate::mlx::ffi;

const PLAIN: [(&str, &str); 11] = [
    ("flux-schnell", "generate"),
    ("flux-dev", "generate"),
    ("flux-kontext", "edit"),
    ("qwen-image", "generate"),
    ("qwen-edit-2509", "edit"),
    ("qwen-edit-2511", "edit"),
    ("qwen-edit", "edit"),
    ("z-image-turbo", "generate"),
    ("z-image", "generate"),
    ("klein", "edit"),
    ("klein-base", "generate"),
];
const SAVED_BY_MFLUX: [(&str, &str); 6] = [
    ("flux-schnell-4bit", "generate"),
    ("flux-kontext-8bit", "edit"),
    ("qwen-image-4bit", "generate"),
    ("qwen-edit-2509-8bit", "edit"),
    ("z-image-turbo-4bit", "generate"),
    ("klein-8bit", "generate"),
];
/// One of each kind of encoder.
const KINDS: [(&str, &str); 4] = [
    ("flux-dev", "generate"),
    ("qwen-edit-2509", "edit"),
    ("z-image-turbo", "generate"),
    ("klein", "generate"),
];
/// Of the tiny vocabulary.
const IMAGE_PAD: u32 = 491;

fn prompt(tiny: &Tiny, recorded: &Recorded, prefix: &str) -> TokenizedPrompt {
    let (dropped, image_token) = match tiny.pipeline.config.family.prompt {
        PromptFormat::Instructed { dropped, pictures, .. } => {
            (dropped, pictures.map(|_| IMAGE_PAD))
        }
        _ => (0, None),
    };
    TokenizedPrompt {
        ids: recorded.ids(&format!("{prefix}ids")),
        unpadded: recorded.ids(&format!("{prefix}unpadded"))[0] as usize,
        dropped,
        pooled_ids: if recorded.has("pooled_ids") { recorded.ids("pooled_ids") } else { vec![] },
        image_token,
    }
}

fn views(tiny: &Tiny, recorded: &Recorded) -> Vec<TowerView> {
    let Ok(TextEncoderConfig::Qwen25Vl { tower: Some(tower), .. }) = tiny.pipeline.text_encoder()
    else {
        return Vec::new();
    };
    let names = (0..).map(|index| format!("input.{index}.tower_pixels"));
    let view = |name: String| {
        let size = Size { width: recorded.shape(&name)[1], height: recorded.shape(&name)[0] };
        let pixels = Pixels { size, values: recorded.bytes(&name).to_vec() };
        TowerProcessor::new(tower).view(pixels).unwrap()
    };
    names.take_while(|name| recorded.has(name)).map(view).collect()
}

/// The result, and the calls that it took.
fn finish(encoder: &TextEncoder, encoding: &mut TextEncoding) -> (Conditioning, usize) {
    (1..1000).find_map(|calls| Some((encoder.advance(encoding).unwrap()?, calls))).unwrap()
}

/// The worst error of any prompt's states or vector.
fn worst_error(tiny: &Tiny, record: &str, backend: &Backend, dtype: Dtype) -> f32 {
    let recorded = tiny.recorded(record);
    let encoder = TextEncoder::load(&tiny.pipeline, backend).unwrap();
    let mut first = prompt(tiny, &recorded, "");
    // MLX multiplies bfloat16 slowly on a CPU, and klein's first states do not depend on its last.
    let is_cut = dtype == Dtype::Bfloat16 && first.unpadded < first.ids.len();
    if is_cut {
        first.ids.truncate(first.unpadded + 16);
    }
    let mut encoding = encoder.start(&first, &views(tiny, &recorded)).unwrap();
    let mut found = vec![("", finish(&encoder, &mut encoding).0)];
    if recorded.has("negative.ids") {
        let negative = prompt(tiny, &recorded, "negative.");
        let mut encoding = encoder.start_another(&negative, &encoding).unwrap();
        found.push(("negative.", finish(&encoder, &mut encoding).0));
    }
    let mut worst = 0.0f32;
    for (prefix, found) in found {
        let mut expected = recorded.conditioning(prefix);
        if is_cut {
            expected.text = ffi::narrow(&expected.text, 0, 0..first.ids.len()).unwrap();
        }
        assert_eq!(found.pooled.is_some(), expected.pooled.is_some());
        let pooled = found.pooled.zip(expected.pooled);
        for (found, expected) in pooled.into_iter().chain([(found.text, expected.text)]) {
            assert_eq!(found.dtype(), dtype);
            worst = worst.max(error(&found, &expected));
        }
    }
    worst
}

/// `limits` are for our kernels, and for MLX's operations.
fn check(cases: &[(&str, &str)], stored: &str, limits: [f32; 2]) {
    let _turn = start();
    let mut failures = Vec::new();
    for (name, record) in cases {
        let tiny = Tiny::open_as(name, stored);
        for (backend, limit) in backends().iter().zip(limits) {
            let is_narrow = stored == "BF16" && matches!(backend, Backend::Mlx { .. });
            let dtype = if is_narrow { Dtype::Bfloat16 } else { Dtype::Float32 };
            let error = worst_error(&tiny, record, backend, dtype);
            println!("{name} in {stored} on {backend}: {error}");
            if error > limit {
                failures.push((name, backend.to_string(), error));
            }
        }
    }
    assert!(failures.is_empty(), "{failures:?}");
}

#[test]
fn every_family_matches_diffusers_in_float32() {
    check(&PLAIN, "F32", [1e-4, 1e-4]);
}

#[test]
fn windows_of_every_shape_match_diffusers() {
    check(&[("qwen-edit-2509", "windows")], "F32", [1e-4, 1e-4]);
}

#[test]
fn what_mflux_saved_matches_diffusers() {
    check(&SAVED_BY_MFLUX, "F32", [0.05, 1e-4]);
}

#[test]
fn bfloat16_weights_stay_near() {
    check(&KINDS, "BF16", [0.03, 0.06]);
    check(&[SAVED_BY_MFLUX[1], SAVED_BY_MFLUX[4]], "BF16", [0.05, 0.06]);
}

#[test]
fn float16_weights_get_float32_activations() {
    check(&[KINDS[0], KINDS[2], SAVED_BY_MFLUX[4]], "F16", [0.05, 1e-4]);
}

/// A copy in which each `(tensor, factor)` of T5's float16 weights is scaled.
fn with_scaled_t5(dir: &Path, factors: &[(&str, f32)]) -> Pipeline {
    let source = Tiny::open_as("flux-dev", "F16").pipeline;
    for file in source.files_of_rank(&(0..1), true) {
        fs::create_dir_all(dir.join(&file).parent().unwrap()).unwrap();
        fs::copy(source.dir().join(&file), dir.join(&file)).unwrap();
    }
    let path = dir.join("text_encoder_2/model.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    for entry in exo_checkpoint::read_header(&path).unwrap() {
        for (_, factor) in factors.iter().filter(|(end, _)| entry.name.ends_with(end)) {
            let own = &mut bytes[entry.bytes.start as usize..entry.bytes.end as usize];
            for value in own.as_chunks_mut().0 {
                let scaled = half::f16::from_le_bytes(*value).to_f32() * factor;
                *value = half::f16::from_f32(scaled).to_le_bytes();
            }
        }
    }
    fs::write(&path, bytes).unwrap();
    Pipeline::open(dir).unwrap()
}

#[test]
fn t5_bears_states_beyond_float16() {
    let _turn = start();
    let dir = tempfile::tempdir().unwrap();
    // Every term of the residual grows 32,768 times, which the norms undo.
    let factors = [
        ("shared.weight", 32768.0),
        ("SelfAttention.o.weight", 32768.0),
        ("DenseReluDense.wo.weight", 32768.0),
    ];
    let pipeline = with_scaled_t5(dir.path(), &factors);
    let tiny = Tiny::open_as("flux-dev", "F16");
    let recorded = tiny.recorded("generate");
    for backend in backends() {
        let encoder = TextEncoder::load(&pipeline, &backend).unwrap();
        let mut encoding = encoder.start(&prompt(&tiny, &recorded, ""), &[]).unwrap();
        let mut largest = 0.0f32;
        let found = loop {
            if let Some(found) = encoder.advance(&mut encoding).unwrap() {
                break found;
            }
            let states = encoding.pass.iter().flat_map(|it| ffi::to_floats(&it.hidden).unwrap());
            largest = states.fold(largest, f32::max);
        };
        assert!(largest > half::f16::MAX.to_f32(), "{largest}");
        assert!(error(&found.text, &recorded.array("text")) < 1e-4, "{backend}");
    }
}

#[test]
fn a_second_prompt_skips_the_tower() {
    let _turn = start();
    let tiny = Tiny::open("qwen-edit-2509");
    let recorded = tiny.recorded("edit");
    let encoder = TextEncoder::load(&tiny.pipeline, &backends()[0]).unwrap();
    let prompt = prompt(&tiny, &recorded, "");
    let mut first = encoder.start(&prompt, &views(&tiny, &recorded)).unwrap();
    let (found, calls) = finish(&encoder, &mut first);
    let (again, fewer) = finish(&encoder, &mut encoder.start_another(&prompt, &first).unwrap());
    assert_eq!((calls, fewer), (2 * 8 + 2, 2));
    assert_eq!(error(&again.text, &found.text), 0.0);
}

#[test]
fn a_token_without_a_row_is_refused() {
    let _turn = start();
    let tiny = Tiny::open("flux-dev");
    let encoder = TextEncoder::load(&tiny.pipeline, &backends()[1]).unwrap();
    let good = prompt(&tiny, &tiny.recorded("generate"), "");
    for (prompt, cause) in [
        (TokenizedPrompt { ids: vec![5, 128], ..good.clone() }, "shared.weight has 128 rows"),
        (TokenizedPrompt { pooled_ids: vec![550], ..good }, "token_embedding.weight has 550 rows"),
    ] {
        let message = encoder.start(&prompt, &[]).err().unwrap().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn weights_and_scratch_are_what_the_costs_say() {
    let _turn = start();
    for (name, record) in KINDS.into_iter().chain([PLAIN[0], PLAIN[3]]) {
        let tiny = Tiny::open(name);
        let recorded = tiny.recorded(record);
        let (prompt, views) = (prompt(&tiny, &recorded, ""), views(&tiny, &recorded));
        let allowed = 4 * tiny.pipeline.text_encoder().unwrap().scratch_values(prompt.ids.len());
        for backend in backends() {
            let encoder = TextEncoder::load(&tiny.pipeline, &backend).unwrap();
            assert_eq!(
                encoder.weight_bytes,
                tiny.pipeline.weight_bytes(Part::TextEncoders),
                "{name}"
            );
            let before = memory::active_memory().unwrap();
            memory::reset_peak_memory().unwrap();
            finish(&encoder, &mut encoder.start(&prompt, &views).unwrap());
            let peak = memory::peak_memory().unwrap().saturating_sub(before) as u64;
            assert!(peak <= allowed, "{name} on {backend} took {peak} of {allowed}");
        }
    }
}
