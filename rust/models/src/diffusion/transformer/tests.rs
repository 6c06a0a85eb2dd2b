use exo_checkpoint::diffusion::Part;
use mlx_rs::{memory, ops};

use super::*;
use crate::Device;
use crate::diffusion::Grid;
use crate::diffusion::tiny::{Tiny, backends, error, start};

/// Each tiny pipeline's cases, with the guidance that they embed.
const CASES: [(&str, &str, Option<f32>); 18] = [
    ("flux-schnell", "generate", None),
    ("flux-dev", "generate", Some(3.0)),
    ("flux-kontext", "edit", Some(3.0)),
    ("qwen-image", "generate", None),
    ("qwen-edit", "edit", None),
    ("qwen-edit-2509", "edit", None),
    ("qwen-edit-2511", "edit", None),
    ("z-image-turbo", "generate", None),
    ("z-image", "generate", None),
    ("klein", "generate", None),
    ("klein", "edit", None),
    ("klein-base", "generate", None),
    ("flux-schnell-4bit", "generate", None),
    ("flux-kontext-8bit", "edit", Some(3.0)),
    ("qwen-image-4bit", "generate", None),
    ("qwen-edit-2509-8bit", "edit", None),
    ("z-image-turbo-4bit", "generate", None),
    ("klein-8bit", "generate", None),
];

/// Of the largest value, in float32.
const EXACT: f32 = 1e-4;
/// Where activations are rounded to bfloat16, or to bytes for our kernels' quantised products.
const ROUNDED: f32 = 0.05;

/// One prompt at one step.
#[derive(Clone)]
struct Pass {
    geometry: Geometry,
    latents: Array,
    input_latents: Vec<Array>,
    conditioning: Conditioning,
    sigma: f32,
    guidance: Option<f32>,
}

/// A case's prompts at step 1, each with diffusers' velocity.
fn recorded(name: &str, case: &str, dtype: &str) -> (Tiny, Vec<(Pass, Array)>) {
    let tiny = Tiny::open_as(name, dtype);
    let record = tiny.recorded(case);
    let pass = |prefix: &str| {
        let geometry = record.geometry(prefix);
        let input = |index| record.array(&format!("input.{index}.latents"));
        let pass = Pass {
            input_latents: (0..geometry.input_grids.len()).map(input).collect(),
            geometry,
            latents: record.latents(1),
            conditioning: record.conditioning(prefix),
            sigma: record.floats("sigmas")[1],
            guidance: CASES.iter().find(|it| it.0 == name).unwrap().2,
        };
        (pass, record.array(&format!("{prefix}prediction")))
    };
    let prefixes = ["", "negative."].into_iter().filter(|it| record.has(&format!("{it}text")));
    let passes = prefixes.map(pass).collect();
    (tiny, passes)
}

/// Stages that start at block 0 and at each of `cuts`.
fn load(tiny: &Tiny, backend: &Backend, cuts: &[usize]) -> Vec<Transformer> {
    let edges = [&[0], cuts, &[tiny.pipeline.config.transformer.num_blocks()]].concat();
    let stage = |edges: &[usize]| Transformer::load(&tiny.pipeline, edges[0]..edges[1], backend);
    edges.windows(2).map(|edges| stage(edges).unwrap()).collect()
}

/// As another rank gets it.
fn sent(array: &Array) -> Array {
    let bytes = ffi::with_bytes(array, <[u8]>::to_vec).unwrap();
    let fill = |buffer: &mut [u8]| {
        buffer.copy_from_slice(&bytes);
        Ok(())
    };
    ffi::array_from(&ffi::matrix_shape(array), array.dtype(), fill).unwrap()
}

impl Pass {
    fn embed(&self, stage: &Transformer, patch: &Patch) -> Result<States> {
        let latents = match patch {
            Patch::Whole => self.latents.clone(),
            Patch::Tokens(tokens) => ffi::narrow(&self.latents, 0, tokens.clone())?,
        };
        let Self { input_latents, conditioning, sigma, guidance, .. } = self;
        let (latents, sigma, guidance) = (&latents, *sigma, *guidance);
        let inputs = StepInputs { latents, input_latents, conditioning, sigma, guidance };
        stage.embed(inputs, &stage.positions(&self.geometry)?, patch)
    }

    fn run(
        &self,
        stages: &[Transformer],
        patch: &Patch,
        mut kept: Option<&mut KeptKv>,
    ) -> Result<Array> {
        let mut states = self.embed(&stages[0], patch)?;
        for stage in stages {
            let positions = stage.positions(&self.geometry)?;
            for index in stage.blocks() {
                states = stage.block(index, states, &positions, patch, kept.as_deref_mut())?;
            }
            let shapes: Vec<_> = states.arrays.iter().map(ffi::matrix_shape).collect();
            assert_eq!(shapes, stage.state_shapes(&positions, patch)?);
            ffi::evaluate(&states.arrays)?;
            states.arrays = states.arrays.iter().map(sent).collect();
        }
        stages[stages.len() - 1].project(states)
    }

    /// Nothing has widened the states, though the inputs are float32.
    fn check_types(&self, stage: &Transformer, expected: Dtype) {
        assert_eq!(stage.dtype(), expected);
        let positions = stage.positions(&self.geometry).unwrap();
        let embedded = self.embed(stage, &Patch::Whole).unwrap();
        let ends = [0, stage.blocks().end - 1].map(|index| {
            stage.block(index, embedded.clone(), &positions, &Patch::Whole, None).unwrap()
        });
        let mut arrays = ends.iter().chain([&embedded]).flat_map(|states| &states.arrays);
        assert!(arrays.all(|array| array.dtype() == expected));
    }

    fn whole(&self, stages: &[Transformer]) -> Array {
        self.run(stages, &Patch::Whole, None).unwrap()
    }

    /// The velocity from patches that start at token 0 and at each of `cuts`.
    fn in_patches(&self, stages: &[Transformer], cuts: &[usize], kept: &mut KeptKv) -> Array {
        let edges = [&[0], cuts, &[self.geometry.grid.tokens()]].concat();
        let run =
            |it: &[usize]| self.run(stages, &Patch::Tokens(it[0]..it[1]), Some(kept)).unwrap();
        ops::concatenate(&edges.windows(2).map(run).collect::<Vec<_>>(), 0).unwrap()
    }

    fn keep(&self, stages: &[Transformer]) -> KeptKv {
        let mut kept = KeptKv::default();
        self.run(stages, &Patch::Whole, Some(&mut kept)).unwrap();
        kept
    }

    /// With other latents, on this grid and on those of any inputs.
    fn redrawn(&self, grid: Grid, input_grids: &[Grid]) -> Self {
        let noise = |grid: &Grid| {
            let key = mlx_rs::random::key(grid.rows as u64).unwrap();
            let shape = [ffi::dim(grid.tokens()), self.latents.dim(1)];
            mlx_rs::random::normal::<f32>(&shape, None, None, &key).unwrap()
        };
        Self {
            geometry: Geometry { grid, input_grids: input_grids.to_vec(), ..self.geometry },
            latents: noise(&grid),
            input_latents: input_grids.iter().map(noise).collect(),
            ..self.clone()
        }
    }
}

/// Whole, and with a stage for each block.
fn check_predictions(dtype: &str) {
    for (name, case, _) in CASES {
        let (tiny, passes) = recorded(name, case, dtype);
        let count = tiny.pipeline.config.transformer.num_blocks();
        let parts = [Part::Input, Part::Output].into_iter().chain((0..count).map(Part::Block));
        let bytes: u64 = parts.map(|part| tiny.pipeline.weight_bytes(part)).sum();
        for backend in backends() {
            let (is_mlx, is_quantised) =
                (matches!(backend, Backend::Mlx { .. }), name.ends_with("bit"));
            let whole = load(&tiny, &backend, &[]);
            let stages = load(&tiny, &backend, &(1..count).collect::<Vec<_>>());
            for stages in [&whole, &stages] {
                assert_eq!(stages.iter().map(Transformer::weight_bytes).sum::<u64>(), bytes);
            }
            let is_bfloat16 = is_mlx && dtype == "BF16";
            let expected = if is_bfloat16 { Dtype::Bfloat16 } else { Dtype::Float32 };
            passes[0].0.check_types(&whole[0], expected);
            // On a CPU, unlike a GPU, MLX sums such a product in bfloat16, which is slow and coarse.
            if is_bfloat16 && is_quantised {
                continue;
            }
            let is_exact = dtype == "F32" && (is_mlx || !is_quantised);
            let tolerance = if is_exact { EXACT } else { ROUNDED };
            // MLX is slow on a CPU, so it runs one prompt, and stages only for one of each family.
            let passes = if is_mlx { &passes[..1] } else { &passes[..] };
            let in_stages = !is_mlx
                || is_bfloat16
                    && ["flux-schnell", "qwen-image", "z-image", "klein-base"].contains(&name);
            for (pass, expected) in passes {
                let found = pass.whole(&whole);
                let distance = error(&found, expected);
                assert!(distance < tolerance, "{name} {backend}: {distance}");
                if in_stages {
                    assert_eq!(error(&pass.whole(&stages), &found), 0.0, "{name} {backend}");
                }
            }
        }
    }
}

#[test]
fn predictions_in_float32_are_diffusers_whole_and_in_stages() {
    let _turn = start();
    check_predictions("F32");
}

#[test]
fn predictions_in_bfloat16_are_near_diffusers_whole_and_in_stages() {
    let _turn = start();
    check_predictions("BF16");
}

#[test]
fn float16_weights_do_not_overflow() {
    let _turn = start();
    let (tiny, mut passes) = recorded("flux-dev", "generate", "F16");
    let (pass, expected) = &mut passes[0];
    let stages = backends().map(|backend| load(&tiny, &backend, &[]));
    assert!(stages.iter().all(|stages| error(&pass.whole(stages), expected) < 0.01));
    pass.conditioning.text = pass.conditioning.text.multiply(Array::from_f32(1e6)).unwrap();
    assert!(error(&pass.whole(&stages[1]), &pass.whole(&stages[0])) < 0.01);
}

/// On a CPU, MLX gives what a GPU would fuse to the C++ compiler.
#[test]
fn the_graphs_that_a_gpu_fuses_give_the_same() {
    let _turn = start();
    let (tiny, passes) = recorded("qwen-image", "generate", "BF16");
    let stages = load(&tiny, &Backend::Mlx { device: Device::Metal }, &[]);
    let (pass, expected) = &passes[0];
    assert!(error(&pass.whole(&stages), expected) < ROUNDED);
}

#[test]
fn a_gpu_holds_an_unquantised_transformer_in_bfloat16() {
    let _turn = start();
    let gpu = Backend::Mlx { device: Device::Metal };
    let bytes = ["BF16", "F32", "F16"].map(|stored| {
        let (tiny, passes) = recorded("qwen-image", "generate", stored);
        let (stages, (pass, expected)) = (load(&tiny, &gpu, &[]), &passes[0]);
        pass.check_types(&stages[0], Dtype::Bfloat16);
        assert!(error(&pass.whole(&stages), expected) < ROUNDED);
        stages[0].weight_bytes()
    });
    // Biases and norms count as they are stored.
    assert!(bytes.iter().all(|&it| (bytes[0]..bytes[0] * 102 / 100).contains(&it)), "{bytes:?}");
}

/// Patches take many passes, so MLX runs only the family whose text is short.
fn backends_for_patches(name: &str) -> impl Iterator<Item = Backend> {
    backends().into_iter().take(if name.starts_with("qwen") { 2 } else { 1 })
}

#[test]
fn patches_whose_kept_keys_are_current_give_the_whole_pictures_velocity() {
    let _turn = start();
    for (name, case) in [
        ("flux-kontext", "edit"),
        ("qwen-edit-2511", "edit"),
        ("z-image", "generate"),
        ("klein", "edit"),
    ] {
        let (tiny, passes) = recorded(name, case, "F32");
        for backend in backends_for_patches(name) {
            let stages = load(&tiny, &backend, &[1]);
            let kept: Vec<_> = passes.iter().map(|(pass, _)| pass.keep(&stages)).collect();
            for ((pass, expected), mut kept) in passes.iter().zip(kept) {
                let bytes = kept.bytes();
                let error = error(&pass.in_patches(&stages, &[1, 20], &mut kept), expected);
                assert!(error < EXACT, "{name} {backend}: {error}");
                assert_eq!(kept.bytes(), bytes);
                let config = &tiny.pipeline.config.transformer;
                let values = config.kept_kv_values(pass.geometry.tokens());
                assert!(bytes <= 4 * values * config.num_blocks() as u64);
            }
        }
    }
}

/// A block's kept keys are current once every patch has passed it after the block before's were.
#[test]
fn patches_replace_old_keys() {
    let _turn = start();
    for name in ["qwen-image", "z-image-turbo"] {
        let (tiny, passes) = recorded(name, "generate", "F32");
        let (pass, expected) = &passes[0];
        for backend in backends_for_patches(name) {
            let stages = load(&tiny, &backend, &[]);
            let earlier = Pass { sigma: 1.0, ..pass.redrawn(pass.geometry.grid, &[]) };
            let mut kept = earlier.keep(&stages);
            let sweep = |_| error(&pass.in_patches(&stages, &[15], &mut kept), expected);
            let errors: Vec<_> = (0..=stages[0].blocks().len()).map(sweep).collect();
            assert!(errors[0] > 0.05 && errors[errors.len() - 1] < EXACT, "{name}: {errors:?}");
        }
    }
}

/// Our kernels take its rows in several pieces, and MLX its scores.
#[test]
fn a_large_picture_is_the_same_on_both_paths_and_in_patches() {
    let _turn = start();
    let (tiny, passes) = recorded("flux-kontext", "edit", "F32");
    let pass = passes[0].0.redrawn(Grid { rows: 23, columns: 25 }, &[Grid { rows: 3, columns: 5 }]);
    let [kernels, mlx] = backends().map(|backend| load(&tiny, &backend, &[]));
    let expected = pass.whole(&mlx);
    assert!(error(&pass.whole(&kernels), &expected) < EXACT);
    let in_patches = pass.in_patches(&kernels, &[225, 550], &mut pass.keep(&kernels));
    assert!(error(&in_patches, &expected) < EXACT);
}

#[test]
fn a_block_stays_within_its_scratch_cost() {
    let _turn = start();
    for (name, index) in [("flux-schnell", 0), ("klein", 2), ("z-image-turbo", 0)] {
        let (tiny, passes) = recorded(name, "generate", "F32");
        let pass = passes[0].0.redrawn(Grid { rows: 32, columns: 32 }, &[]);
        let cost = 4 * tiny.pipeline.config.transformer.scratch_values(pass.geometry.tokens());
        for backend in backends() {
            let stage = load(&tiny, &backend, &[]).remove(0);
            let positions = stage.positions(&pass.geometry).unwrap();
            let before = memory::active_memory().unwrap();
            let states = pass.embed(&stage, &Patch::Whole).unwrap();
            ffi::evaluate(&states.arrays).unwrap();
            memory::reset_peak_memory().unwrap();
            let states = stage.block(index, states, &positions, &Patch::Whole, None).unwrap();
            ffi::evaluate(&states.arrays).unwrap();
            let used = (memory::peak_memory().unwrap() - before) as u64;
            assert!(used <= cost, "{name} {index} {backend}: {used} of {cost}");
        }
    }
}

#[test]
fn what_does_not_fit_is_refused_with_the_reason() {
    let _turn = start();
    let (tiny, passes) = recorded("flux-kontext", "edit", "F32");
    let (pass, backend) = (&passes[0].0, &backends()[0]);
    let stages = load(&tiny, backend, &[2]);
    let refuses = |result: Result<()>, reason: &str| {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(reason), "{message}");
    };
    let whole = |pass: Pass| pass.run(&stages, &Patch::Whole, None).map(drop);
    refuses(Transformer::load(&tiny.pipeline, 3..6, backend).map(drop), "has 5 blocks");
    refuses(pass.embed(&stages[1], &Patch::Whole).map(drop), "not hold the input layers");
    refuses(pass.run(&stages[..1], &Patch::Whole, None).map(drop), "not hold the output layer");
    refuses(whole(Pass { guidance: None, ..pass.clone() }), "no guidance");
    refuses(whole(Pass { input_latents: Vec::new(), ..pass.clone() }), "0 inputs came, not 1");
    let latents = pass.conditioning.text.clone();
    refuses(whole(Pass { latents, ..pass.clone() }), "latents of shape [512, 64]");

    let (patch, positions) = (Patch::Tokens(0..8), stages[0].positions(&pass.geometry).unwrap());
    let block = |index, patch: &Patch| {
        let states = pass.embed(&stages[0], &Patch::Whole)?;
        stages[0].block(index, states, &positions, patch, None).map(drop)
    };
    refuses(block(2, &Patch::Whole), "not hold block 2");
    refuses(block(0, &patch), "4 states came, not 3");
    refuses(block(0, &Patch::Tokens(40..49)), "48 tokens have no patch 40..49");
    let of_another = pass.redrawn(Grid { rows: 8, columns: 6 }, &pass.geometry.input_grids);
    for mut kept in [None, Some(KeptKv::default()), Some(of_another.keep(&stages))] {
        refuses(pass.run(&stages, &patch, kept.as_mut()).map(drop), "before its whole picture");
    }
}
