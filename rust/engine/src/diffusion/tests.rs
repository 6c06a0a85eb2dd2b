#[path = "../../../../tests/diffusion/folders.rs"]
mod folders;

use std::collections::VecDeque;
use std::time::Instant;

use exo_checkpoint::diffusion::{Cfg, Grid, Pipeline, Plan};
use exo_models::{Backend, Location, Shard};
use exo_types::generation::{ErrorKind, ImagePrompt, ImageSize};
use exo_types::runner::EngineSettings;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use self::folders::{CASES, Record};
use super::layout::Layout;
use super::memory::Memory;
use super::preprocessor::extent_of;
use super::rank::Rank;
use super::sampler::{NotFinite, Sampler};
use crate::executor::diffusion::{Arrays, Stage, noise};
use crate::executor::{Allocator, DraftModel, LoadSpec};
use crate::progress::ProgressMeter;
use crate::protocol::diffusion::{Cargo, Pass, PictureSpec, Room, Trip};

/// Of the largest value.
const EXACT: f32 = 1e-3;
/// Our kernels round the inputs of a quantised matrix to bytes.
const ROUNDED: f32 = 2e-2;

/// The latents at the start and after each step, from diffusers' own conditions.
fn denoise(name: &str, case: &str, backend: &Backend) -> Vec<Vec<f32>> {
    let (folder, record) = (folders::folder(name), Record::open(name, case));
    let pipeline = Pipeline::open(&folder).unwrap();
    let spec = LoadSpec {
        folder: &folder,
        backend,
        shard: Shard::default(),
        settings: &EngineSettings::default(),
        draft_model: DraftModel::None,
        node_budget: None,
        on_progress: &|_, _| (),
    };
    let (stage, room, _) = Stage::load(&spec, &pipeline, 0).unwrap();
    let meter = ProgressMeter::default();
    let mut rank = Rank::new(stage, room.blocks, None, Allocator::of(&spec), meter).unwrap();

    let (prompt, seed) = folders::request(name, case);
    let inputs: Vec<_> = (0..prompt.images.len()).map(|index| format!("input.{index}")).collect();
    let sizes: Vec<_> = inputs.iter().map(|input| record.size(input)).collect();
    let plan = pipeline.config.plan(&prompt, &sizes).unwrap();
    let prefixes = &["", "negative."][..=usize::from(plan.cfg.is_some())];
    let text_tokens = prefixes.iter().map(|it| record.shape(&format!("{it}text"))[0]).collect();
    let (extent, embedded_guidance) = (extent_of(&plan, text_tokens), plan.embedded_guidance);
    rank.open(&PictureSpec { extent, embedded_guidance, spare_bytes: vec![0] }).unwrap();
    for (index, prefix) in prefixes.iter().enumerate() {
        let mut names = vec![format!("{prefix}text"), format!("{prefix}pooled")];
        names.retain(|name| record.has(name));
        names.extend(inputs.iter().map(|input| format!("{input}.latents")));
        let values: Vec<_> = names.iter().map(|name| record.floats(name)).collect();
        let widths = names.iter().map(|name| *record.shape(name).last().unwrap());
        let conditions = Arrays::from_floats(values.iter().map(Vec::as_slice).zip(widths));
        rank.stage.condition(index, conditions).unwrap();
    }

    let width = pipeline.config.transformer.token_width;
    let mut history = vec![noise(seed, Grid::of(plan.size).tokens(), width).unwrap()];
    let mut sampler = Sampler::new(&plan, history[0].clone(), 1);
    let mut passes = VecDeque::from(sampler.first_passes());
    while let Some(pass) = passes.pop_front() {
        let latents = Arrays::from_floats([sampler.latents_of(&pass)]);
        let trip = Trip { picture: 0, pass, cargo: Cargo::Latents, timings: Vec::new() };
        rank.push(trip, latents, Instant::now());
        let (trip, velocity) = std::iter::repeat(()).find_map(|()| rank.step().unwrap()).unwrap();
        let advance = sampler.on_velocity(&trip.pass, velocity.to_floats().unwrap()).unwrap();
        passes.extend(advance.passes);
        history.extend(advance.ended_step.map(|_| sampler.latents().to_vec()));
    }
    history
}

#[test]
fn the_latents_are_diffusers_at_every_step() {
    let largest = |values: &mut dyn Iterator<Item = f32>| values.map(f32::abs).fold(0.0, f32::max);
    for kernels in ["on", "off"] {
        let location = Location::in_checkout().unwrap();
        let backend = Backend::with_setting(&location, kernels, Some(1)).unwrap();
        for (name, case) in CASES {
            let tolerance = if kernels == "on" && name.ends_with("bit") { ROUNDED } else { EXACT };
            let found = denoise(name, case, &backend);
            let expected = Record::open(name, case).floats("latents");
            assert_eq!(found.concat().len(), expected.len(), "{name}");
            for (step, (found, expected)) in
                found.iter().zip(expected.chunks(found[0].len())).enumerate()
            {
                let error = largest(&mut found.iter().zip(expected).map(|(a, b)| a - b))
                    / largest(&mut expected.iter().copied());
                assert!(error < tolerance, "{name} {case} on {backend}, step {step}: {error}");
            }
        }
    }
}

/// Each step takes 1 from the sigma.
fn plan(rows: u32, steps: u32, sync_steps: u32, has_cfg: bool) -> Plan {
    Plan {
        size: ImageSize::new(48, 16 * rows),
        steps,
        sigmas: (0..=steps).rev().map(|sigma| sigma as f32).collect(),
        sync_steps,
        preview_steps: Vec::new(),
        embedded_guidance: None,
        cfg: has_cfg.then(|| Cfg { scale: 3.0, rescales: false, negative_prompt: String::new() }),
        inputs: Vec::new(),
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    /// The guided velocity is -1, so every latent counts its own steps.
    #[test]
    fn every_token_takes_each_step_once_however_the_prompts_interleave(
        rows in 4..12u32,
        steps in 1..6u32,
        sync_steps in 1..6u32,
        num_patches in 1..6usize,
        has_cfg: bool,
        turns in prop::collection::vec(0..2usize, 1..20),
    ) {
        let plan = plan(rows, steps, sync_steps.min(steps), has_cfg);
        let mut sampler = Sampler::new(&plan, vec![0.0; 6 * rows as usize], num_patches);
        let (mut in_flight, mut due) = (Vec::<Pass>::new(), sampler.first_passes());
        let (mut ended, mut has_overlapped, mut has_kept) = (Vec::new(), false, [false; 2]);
        for &prompt in turns.iter().cycle() {
            for pass in due {
                let latents = sampler.latents_of(&pass).0;
                prop_assert!(latents.iter().all(|&latent| latent == pass.step as f32));
                let is_patch = num_patches > 1 && pass.step >= sync_steps;
                prop_assert_eq!(pass.tokens.is_some(), is_patch);
                prop_assert!(!is_patch || (pass.keeps && has_kept[pass.prompt]));
                has_kept[pass.prompt] = pass.keeps;
                has_overlapped |= in_flight.iter().any(|earlier| earlier.step < pass.step);
                in_flight.push(pass);
            }
            if in_flight.is_empty() {
                break;
            }
            let oldest = in_flight.iter().position(|pass| pass.prompt == prompt);
            let pass = in_flight.remove(oldest.unwrap_or(0));
            let value = if has_cfg { [1.0, 2.0][pass.prompt] } else { -1.0 };
            let velocity = vec![value; sampler.latents_of(&pass).0.len()];
            let advance = sampler.on_velocity(&pass, velocity).unwrap();
            if let Some(step) = advance.ended_step {
                prop_assert!(sampler.latents().iter().all(|&it| it == (step + 1) as f32));
                ended.push(step);
            }
            due = advance.passes;
        }
        prop_assert_eq!(ended, Vec::from_iter(0..steps));
        prop_assert_eq!(has_kept[0], num_patches > 1 && sync_steps < steps);
        prop_assert_eq!(has_overlapped, num_patches > 1 && sync_steps + 1 < steps);
    }
}

#[test]
fn a_velocity_of_zero_is_not_rescaled_and_one_that_is_no_number_is_refused() {
    let mut plan = plan(4, 1, 1, true);
    plan.cfg.as_mut().unwrap().rescales = true;
    for (value, expected) in [(0.0, Ok(())), (f32::NAN, Err(NotFinite))] {
        let mut sampler = Sampler::new(&plan, vec![1.0; 12], 1);
        let passes = sampler.first_passes();
        sampler.on_velocity(&passes[0], vec![0.0; 12]).unwrap();
        assert_eq!(sampler.on_velocity(&passes[1], vec![value; 12]).map(drop), expected);
    }
}

#[test]
fn less_memory_first_costs_the_patches_and_too_many_tokens_are_never_sent() {
    let pipeline = Pipeline::open(folders::folder("published-qwen-image")).unwrap();
    let room = |blocks| Room { blocks, budget: 1 << 50, weight_bytes: 1 << 30, value_bytes: 4 };
    let layout = Layout { world_size: 2, has_halves: false };
    assert!(Memory::new(&pipeline, layout, vec![room(0..20), room(21..60)]).is_err());
    let mut memory = Memory::new(&pipeline, layout, vec![room(0..20), room(20..60)]).unwrap();
    let plan = pipeline.config.plan(&ImagePrompt::new("a fox"), &[]).unwrap();
    let too_long = memory.grant(&plan, &extent_of(&plan, vec![90_000, 5]));
    assert_eq!(too_long.err().unwrap().kind, ErrorKind::InvalidRequest);

    let extent = extent_of(&plan, vec![20, 5]);
    let patched = (1 << 50) - memory.grant(&plan, &extent).unwrap().spare_bytes[1];
    // Two prompts, 40 blocks, and the keys and values of 4,096 tokens.
    let exact = patched - 2 * 40 * 2 * 4096 * 3072 * 4;
    for (budget, expected) in
        [(patched, Some(true)), (patched - 1, Some(false)), (exact, Some(false)), (exact - 1, None)]
    {
        memory.set_budget(1, budget);
        assert_eq!(memory.grant(&plan, &extent).ok().map(|grant| grant.is_patched), expected);
    }
}
