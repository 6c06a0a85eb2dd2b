use exo_checkpoint::diffusion::Part;
use mlx_rs::{memory, random};

use super::*;
use crate::diffusion::tiny::{CASES, Recorded, Tiny, backends, error, start};

/// One of each kind of VAE, with its encoder.
const EDITORS: [&str; 3] = ["flux-kontext", "qwen-edit", "klein"];

fn load(tiny: &Tiny, backend: &Backend, band_values: usize) -> Vae {
    Vae { band_values, ..Vae::load(&tiny.pipeline, backend).unwrap() }
}

/// The result, and how many pieces it took.
fn finish<T>(mut advance: impl FnMut() -> Result<Option<T>>) -> (T, usize) {
    (1..).find_map(|pieces| Some((advance().unwrap()?, pieces))).unwrap()
}

fn decode(vae: &Vae, latents: &Array, grid: Grid) -> (Pixels, usize) {
    let mut decoding = vae.start_decoding(latents, grid).unwrap();
    finish(|| vae.advance_decoding(&mut decoding))
}

fn encode(vae: &Vae, pixels: &Pixels) -> Array {
    let mut encoding = vae.start_encoding(pixels).unwrap();
    finish(|| vae.advance_encoding(&mut encoding)).0
}

fn pixels(recorded: &Recorded, name: &str) -> Pixels {
    let size = Size { width: recorded.shape(name)[1], height: recorded.shape(name)[0] };
    Pixels { size, values: recorded.bytes(name).to_vec() }
}

/// How far a VAE is from a record, at worst.
#[derive(Debug)]
struct Distance {
    /// Of 255.
    levels: u8,
    /// The share of the picture's bytes that differ.
    differing: f32,
    latents: f32,
    pieces: usize,
}

fn distance(vae: &Vae, recorded: &Recorded) -> Distance {
    let (latents, geometry) =
        (recorded.latents(recorded.shape("latents")[0] - 1), recorded.geometry(""));
    let ((found, pieces), expected) =
        (decode(vae, &latents, geometry.grid), pixels(recorded, "picture"));
    assert_eq!((found.size, found.values.len()), (expected.size, expected.values.len()));
    let levels = || found.values.iter().zip(&expected.values).map(|(a, b)| a.abs_diff(*b));
    let of_input = |index: usize| {
        let found = encode(vae, &pixels(recorded, &format!("input.{index}.pixels")));
        error(&found, &recorded.array(&format!("input.{index}.latents")))
    };
    Distance {
        levels: levels().max().unwrap(),
        differing: levels().filter(|&it| it > 0).count() as f32 / found.values.len() as f32,
        latents: (0..geometry.input_grids.len()).map(of_input).fold(0.0, f32::max),
        pieces,
    }
}

#[track_caller]
fn assert_exact(distance: &Distance, case: &str) {
    // Only a value that lies halfway between two levels may round the other way. The latents of
    // PyTorch's float32 group norm are themselves 7e-5 from those of float64.
    let Distance { levels, differing, latents, .. } = *distance;
    assert!(levels <= 1 && differing < 0.001 && latents < 1e-4, "{case}: {distance:?}");
}

#[test]
fn every_pipeline_agrees_with_diffusers_in_bands() {
    let _turn = start();
    for (name, case) in CASES {
        let tiny = Tiny::open(name);
        // MLX is slow on a CPU. The others have the same VAEs as these and the next test's.
        let on_mlx = ["flux-schnell-4bit", "qwen-image-4bit", "klein-8bit"].contains(&name);
        for backend in &backends()[..1 + usize::from(on_mlx)] {
            // Bands of a few rows, whose edges differ from layer to layer.
            let vae = load(&tiny, backend, 45_000);
            assert_eq!(vae.weight_bytes(), tiny.pipeline.weight_bytes(Part::Vae), "{name}");
            assert_exact(&distance(&vae, &tiny.recorded(case)), &format!("{name} on {backend}"));
        }
    }
}

#[test]
fn the_thinnest_bands_and_whole_maps_agree_with_diffusers() {
    let _turn = start();
    let [kernels, mlx] = &backends();
    for name in EDITORS {
        let tiny = Tiny::open(name);
        let mut like_a_gpu = load(&tiny, mlx, 1);
        for network in like_a_gpu.encoder.iter_mut().chain([&mut like_a_gpu.decoder]) {
            network.looks_ahead = true;
        }
        let whole = load(&tiny, kernels, VaeConfig::BAND_VALUES);
        let cases = [(like_a_gpu, 600..700), (load(&tiny, kernels, 1), 600..700), (whole, 30..40)];
        for (index, (vae, pieces)) in cases.into_iter().enumerate() {
            let found = distance(&vae, &tiny.recorded("edit"));
            assert_exact(&found, &format!("{name}, case {index}"));
            assert!(pieces.contains(&found.pieces), "{name}: {found:?}");
        }
    }
}

const NARROW: [(&str, &str); 3] =
    [("flux-kontext-8bit", "BF16"), ("qwen-edit", "BF16"), ("klein", "F16")];

#[test]
fn weights_of_16_bits_keep_our_kernels_within_a_level() {
    let _turn = start();
    for (name, dtype) in NARROW {
        let tiny = Tiny::open_as(name, dtype);
        let found = distance(&load(&tiny, &backends()[0], 200_000), &tiny.recorded("edit"));
        assert!(found.levels <= 1 && found.latents < 4e-3, "{name}: {found:?}");
    }
}

#[test]
fn weights_of_16_bits_run_in_bfloat16_on_mlx() {
    let _turn = start();
    for (name, dtype) in NARROW {
        let tiny = Tiny::open_as(name, dtype);
        let vae = load(&tiny, &backends()[1], 200_000);
        let latents = Array::ones::<f32>(&[1, ffi::dim(vae.packing.width())]).unwrap();
        let VaeDecoding(mut run) =
            vae.start_decoding(&latents, Grid { rows: 1, columns: 1 }).unwrap();
        let (map, _) = finish(|| vae.decoder.advance(&mut run));
        assert!(map.bands().all(|band| band.dtype() == Dtype::Bfloat16), "{name}");
        if dtype == "BF16" {
            let found = distance(&vae, &tiny.recorded("edit"));
            assert!(found.levels <= 6 && found.latents < 4e-2, "{name}: {found:?}");
        }
    }
}

#[test]
fn memory_stays_within_what_the_config_says() {
    let _turn = start();
    let (grid, band_values) = (Grid { rows: 16, columns: 6 }, 1 << 15);
    let key = random::key(1).unwrap();
    let latents = random::normal::<f32>(&[96, 64], None, None, &key).unwrap();
    let [kernels, mlx] = &backends();
    for (name, backend) in [("flux-kontext", kernels), ("qwen-edit", kernels), ("qwen-edit", mlx)] {
        let tiny = Tiny::open(name);
        let maps = tiny.pipeline.vae().unwrap().map_values(grid.size());
        let bound = maps + VaeConfig::WORKING_BANDS * band_values as u64;
        let vae = load(&tiny, backend, band_values);
        memory::reset_peak_memory().unwrap();
        let before = memory::active_memory().unwrap();
        encode(&vae, &decode(&vae, &latents, grid).0);
        let peak = ((memory::peak_memory().unwrap() - before) / size_of::<f32>()) as u64;
        assert!((maps..=bound).contains(&peak), "{name} on {backend}: {peak} of {bound}");
    }
}

#[test]
fn the_published_vaes_have_the_bounds_that_the_docs_give() {
    for (name, per_pixel) in [("flux-kontext-8bit", 256), ("qwen-image", 192), ("klein", 256)] {
        let pipeline = Tiny::open(&format!("published-{name}")).pipeline;
        for side in [1024, 2048] {
            let size = ImageSize::new(side, side);
            let scratch = pipeline.vae().unwrap().scratch_values(size);
            assert_eq!(scratch, per_pixel * size.pixels() + (128 << 20), "{name}");
        }
    }
}

#[test]
fn what_cannot_become_a_picture_is_refused_with_its_cause() {
    let _turn = start();
    let [generator, editor] = ["flux-schnell", "flux-kontext"]
        .map(|name| Vae::load(&Tiny::open(name).pipeline, &backends()[0]).unwrap());
    let picture = |width, height| Pixels { size: Size { width, height }, values: vec![0; 16 * 48] };
    let grid = Grid { rows: 1, columns: 1 };
    let latents = |value: f32| Array::from_slice(&[value; 64], &[1, 64]);
    let mut overflowing = editor.start_decoding(&latents(f32::MAX), grid).unwrap();
    let errors = [
        (generator.start_encoding(&picture(16, 16)).err(), "does not edit"),
        (editor.start_encoding(&picture(32, 8)).err(), "not 32x8"),
        (editor.start_encoding(&picture(32, 16)).err(), "in 768 bytes"),
        (editor.start_decoding(&latents(0.0), Grid { rows: 2, columns: 1 }).err(), "shape [2, 64]"),
        (
            editor.start_decoding(&latents(f32::NAN), grid).err(),
            "given latents that are not finite",
        ),
        (
            (0..)
                .find_map(|_| editor.advance_decoding(&mut overflowing).transpose())
                .unwrap()
                .err(),
            "gave values that are not finite",
        ),
    ];
    for (error, cause) in errors {
        let message = error.expect(cause).to_string();
        assert!(message.contains(cause), "{message}");
    }
}
