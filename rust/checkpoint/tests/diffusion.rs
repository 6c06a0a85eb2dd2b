//! Image models in both layouts, at tiny sizes and at the published ones.

#[path = "../../../tests/diffusion/folders.rs"]
mod folders;

use std::collections::BTreeMap;

use exo_checkpoint::Dtype;
use exo_checkpoint::diffusion::*;
use exo_types::generation::{ImagePrompt, ImageSize, Quality};
use folders::{Record, folder, repository, request};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

/// Each with its family and a case.
const TINY: [(&str, &str, &str); 12] = [
    ("flux-schnell", "FLUX.1 schnell", "generate"),
    ("flux-dev", "FLUX.1 dev", "generate"),
    ("flux-kontext", "FLUX.1 Kontext", "edit"),
    ("qwen-image", "Qwen-Image", "generate"),
    ("qwen-edit", "Qwen-Image-Edit", "edit"),
    ("qwen-edit-2509", "Qwen-Image-Edit Plus", "edit"),
    ("qwen-edit-2511", "Qwen-Image-Edit Plus", "edit"),
    ("z-image-turbo", "Z-Image Turbo", "generate"),
    ("z-image", "Z-Image", "generate"),
    ("klein", "FLUX.2 klein", "generate"),
    ("klein", "FLUX.2 klein", "edit"),
    ("klein-base", "FLUX.2 klein base", "generate"),
];
const SAVED: [&str; 6] = [
    "flux-schnell-4bit",
    "flux-kontext-8bit",
    "qwen-image-4bit",
    "qwen-edit-2509-8bit",
    "z-image-turbo-4bit",
    "klein-8bit",
];

fn listing(name: &str) -> Listing {
    Listing::of_folder(&folder(name)).unwrap()
}

fn described(name: &str) -> Pipeline {
    Pipeline::describe(&listing(name)).unwrap_or_else(|reason| panic!("{name}: {reason}"))
}

fn table(name: &str) -> Vec<Value> {
    let path = repository().join(format!("tests/diffusion/records/{name}.jsonl"));
    let text = std::fs::read_to_string(path).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn edit(listing: &mut Listing, file: &str, change: impl FnOnce(&mut Value)) {
    let mut config = serde_json::from_slice(&listing.texts[file]).unwrap();
    change(&mut config);
    listing.texts.insert(file.into(), config.to_string().into());
}

fn assert_near(found: &[f32], expected: &[f32]) {
    assert_eq!(found.len(), expected.len());
    let is_near = found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-6);
    assert!(is_near, "{found:?} is not {expected:?}");
}

#[test]
fn a_plan_is_what_diffusers_did() {
    for (name, family, case) in TINY {
        let (pipeline, record) = (described(name), Record::open(name, case));
        assert_eq!(pipeline.config.family.name, family);
        assert_eq!(pipeline.config.transformer.zero_cond_t, name.ends_with("2511"));
        let (prompt, _) = request(name, case);
        let sizes: Vec<_> =
            (0..prompt.images.len()).map(|index| record.size(&format!("input.{index}"))).collect();
        let plan = pipeline.config.plan(&prompt, &sizes).unwrap();
        assert_near(&plan.sigmas, &record.floats("sigmas"));
        assert_eq!(plan.cfg.is_some(), record.has("negative.ids"), "{name}");
        let width = pipeline.config.transformer.token_width;
        assert_eq!(record.shape("prediction"), [Grid::of(plan.size).tokens(), width]);
        for (index, input) in plan.inputs.iter().enumerate() {
            assert_eq!(input.cropped, record.size(&format!("input.{index}.pixels")));
            let tower = format!("input.{index}.tower_pixels");
            assert_eq!(input.tower, record.has(&tower).then(|| record.size(&tower)));
        }
    }
}

#[test]
fn sigmas_are_diffusers_for_every_family() {
    for row in table("sigmas") {
        let config = described(row["pipeline"].as_str().unwrap()).config;
        assert_eq!(config.scheduler, config.family.scheduler);
        let (steps, tokens) = (row["steps"].as_u64().unwrap(), row["tokens"].as_u64().unwrap());
        let expected: Vec<f32> = serde_json::from_value(row["sigmas"].clone()).unwrap();
        assert_near(&config.scheduler.sigmas(steps as u32, tokens as usize), &expected);
        assert_eq!(config.scheduler.sigmas(1, 4096), [1.0, 0.0]);
    }
}

#[test]
fn an_edit_without_a_size_has_diffusers_sizes() {
    let (qwen, klein) = (described("qwen-edit-2509").config, described("klein").config);
    let prompt = ImagePrompt { images: vec!["data:,".into()], ..ImagePrompt::new("x") };
    for row in table("edit_sizes") {
        let size = |key: &str| {
            let [width, height] = serde_json::from_value(row[key].clone()).unwrap();
            ImageSize { width, height }
        };
        let plan = qwen.plan(&prompt, &[size("input")]).unwrap();
        assert_eq!((plan.size, plan.inputs[0].tower), (size("fitted"), Some(size("tower"))));
        let plan = klein.plan(&prompt, &[size("input")]).unwrap();
        assert_eq!(plan.inputs[0].resized, size("shrunk"));
        assert_eq!(plan.size, Grid::of(size("shrunk")).size());
    }
}

#[test]
fn a_request_gets_the_familys_defaults_or_its_refusal() {
    let plain = || ImagePrompt::new("x");
    let plan = |name, prompt: ImagePrompt| described(name).config.plan(&prompt, &[]).unwrap();
    let qwen = plan("qwen-image", plain());
    assert_eq!((qwen.size, qwen.steps, qwen.sync_steps), (ImageSize::DEFAULT, 25, 7));
    assert_eq!(qwen.cfg, Some(Cfg { scale: 3.5, rescales: true, negative_prompt: " ".into() }));
    assert_eq!(plan("qwen-image", ImagePrompt { guidance: Some(1.0), ..plain() }).cfg, None);
    assert_eq!(plan("z-image", plain()).cfg.unwrap().scale, 5.0);
    assert_eq!(plan("flux-dev", plain()).embedded_guidance, Some(4.0));
    assert_eq!(plan("flux-schnell", ImagePrompt { quality: Quality::High, ..plain() }).steps, 4);

    let (square, small) = (ImageSize::new(64, 64), ImageSize::new(63, 64));
    let negative = ImagePrompt { negative_prompt: Some("y".into()), ..plain() };
    let unguided = ImagePrompt { guidance: Some(1.0), ..negative.clone() };
    let cases = [
        ("qwen-image", unguided, vec![], "has no effect at a guidance of 1"),
        ("flux-kontext", plain(), vec![], "does not make images from text alone"),
        ("flux-dev", plain(), vec![square], "does not edit"),
        ("flux-kontext", plain(), vec![square; 2], "at most 1"),
        ("flux-kontext", plain(), vec![ImageSize::new(1700, 100)], "16 times"),
        ("klein", plain(), vec![square, small], "image 1 is 63x64"),
        ("klein", ImagePrompt { guidance: Some(4.0), ..plain() }, vec![], "no guidance"),
        ("flux-dev", negative, vec![], "no negative prompt"),
    ];
    for (name, prompt, sizes, cause) in cases {
        let prompt = ImagePrompt { images: vec!["data:,".into(); sizes.len()], ..prompt };
        let error = described(name).config.plan(&prompt, &sizes).unwrap_err();
        assert!(error.message.contains(cause), "{error}");
    }
}

/// Of floats, in diffusers' order of axes.
fn shapes(pipeline: &Pipeline, component: Component) -> BTreeMap<String, Vec<usize>> {
    let checkpoint = pipeline.checkpoint(component);
    let is_table = |name: &str| name.ends_with(".scales") || name.ends_with(".biases");
    let tensors = checkpoint.tensors().filter(|(name, _)| !is_table(name));
    let shapes = tensors.map(|(name, info)| {
        let mut shape = info.shape.clone();
        if info.dtype == Dtype::U32 {
            shape[1] =
                64 * checkpoint.tensor(&name.replace(".weight", ".scales")).unwrap().shape[1];
        } else if shape.len() > 3 && pipeline.layout(component) == Layout::Mflux {
            shape[1..].rotate_right(1);
        }
        (name.to_owned(), shape)
    });
    shapes.collect()
}

#[test]
fn what_mflux_saves_reads_as_its_original() {
    for name in SAVED.iter().flat_map(|name| [name.to_string(), format!("published-{name}")]) {
        let (saved, original) = (described(&name), described(name.rsplit_once('-').unwrap().0));
        assert_eq!(saved.config, original.config, "{name}");
        assert_eq!(saved.vae().unwrap(), original.vae().unwrap(), "{name}");
        let text_encoder = |pipeline: &Pipeline| {
            let mut config = pipeline.text_encoder().unwrap().clone();
            if let TextEncoderConfig::Qwen25Vl { decoder, .. }
            | TextEncoderConfig::Qwen3 { decoder, .. } = &mut config
            {
                // Neither changes a text encoder's states.
                (decoder.context_length, decoder.tie_word_embeddings) = (0, None);
            }
            config
        };
        assert_eq!(text_encoder(&saved), text_encoder(&original), "{name}");
        for component in original.components() {
            assert_eq!(saved.layout(component), Layout::Mflux);
            assert_eq!(shapes(&saved, component), shapes(&original, component), "{name}");
        }
    }
}

#[test]
fn the_name_tells_apart_what_mflux_saves_alike() {
    let config = |fixture, name: &str| {
        Pipeline::describe(&Listing { name: name.into(), ..listing(fixture) }).map(|it| it.config)
    };
    let family = |fixture, name| config(fixture, name).map(|config| config.family.name);
    assert_eq!(family("flux-kontext-8bit", "exolabs/FLUX.1-Krea-dev-8bit"), Ok("FLUX.1 dev"));
    assert_eq!(family("flux-schnell-4bit", "mine"), Ok("FLUX.1 schnell"));
    assert_eq!(family("z-image-turbo-4bit", "a--Z-Image-6B-MLX-Q8"), Ok("Z-Image"));
    assert_eq!(family("klein-8bit", "FLUX.2-klein-base-4B"), Ok("FLUX.2 klein base"));
    assert!(family("z-image-turbo-4bit", "mine").unwrap_err().contains("\"turbo\" or \"base\""));
    assert!(family("klein-8bit", "FLUX.2-klein-9b-kv").unwrap_err().contains("KV"));
    assert!(config("qwen-edit-2509-8bit", "Qwen-Image-Edit-2511").unwrap().transformer.zero_cond_t);
}

#[test]
fn the_sizes_of_schnell_in_four_bits_are_those_reported() {
    let pipeline = described("published-flux-schnell-4bit");
    let profile = pipeline.profile();
    let blocks: Vec<_> = profile.layers.iter().map(|layer| layer.bytes).collect();
    assert_eq!(blocks, [[191_288_320; 19].as_slice(), &[79_694_336; 38]].concat());
    assert_eq!(profile.embedding_bytes + profile.head_bytes, 30_351_488);
    let text =
        [Component::TextEncoder, Component::TextEncoder2].map(|it| pipeline.stored_bytes(it));
    assert_eq!(text[0] + text[1], 2_748_510_704);
    assert_eq!(pipeline.stored_bytes(Component::Vae), 164_624_710);
    let image = profile.image.unwrap();
    // Less 23 copies of T5's position table, and the VAE's encoder.
    assert_eq!(image.text_encoder_bytes, 2_748_510_704 - 23 * 1152);
    assert!(image.vae_bytes < 100_000_000);
    assert_eq!(image.kept_kv_bytes, (4096 + 256) * 2 * 3072 * 2);
}

#[test]
fn a_rank_reads_the_model_from_its_own_files() {
    for name in ["flux-dev", "qwen-image", "published-flux-dev"].into_iter().chain(SAVED) {
        let (whole, all) = (described(name), listing(name));
        let count = whole.config.transformer.num_blocks();
        for blocks in [0..1, 1..2, count - 1..count] {
            let leads = blocks.start == 0;
            let mut own = Listing { files: whole.files_of_rank(&blocks, leads), ..all.clone() };
            let is_whole = own.files.is_superset(&all.weight_files().unwrap());
            // The input layers may lie in every shard.
            assert!(leads || !is_whole, "{name} {blocks:?}");
            let dir = tempfile::tempdir().unwrap();
            let dir = dir.path().join(name);
            for file in &own.files {
                std::fs::create_dir_all(dir.join(file).parent().unwrap()).unwrap();
                std::os::unix::fs::symlink(folder(name).join(file), dir.join(file)).unwrap();
            }
            assert!(is_pipeline_folder(&dir));
            let rank = Pipeline::open(&dir).unwrap();
            // Only the input layers tell these, and need them.
            let TransformerConfig { text_width, pooled_width, .. } = whole.config.transformer;
            let seen =
                TransformerConfig { text_width, pooled_width, ..rank.config.transformer.clone() };
            assert_eq!(
                (rank.config.family, &seen),
                (whole.config.family, &whole.config.transformer)
            );
            let parts = [Part::TextEncoders, Part::Vae, Part::Input, Part::Output];
            for part in parts.into_iter().chain(blocks.clone().map(Part::Block)) {
                if whole.holds(part, &blocks, leads) {
                    assert_eq!(
                        rank.weight_bytes(part),
                        whole.weight_bytes(part),
                        "{name} {part:?}"
                    );
                }
            }
            if leads {
                assert_eq!(rank.text_encoder().unwrap(), whole.text_encoder().unwrap());
            } else {
                assert_eq!(rank.weight_bytes(Part::TextEncoders), 0);
            }
            own.headers.retain(|file, _| own.files.contains(file));
            assert_eq!(Pipeline::describe(&own).is_ok(), is_whole, "{name} {blocks:?}");
        }
    }
}

#[test]
fn copies_of_the_weights_are_not_wanted() {
    let mut listing = listing("flux-dev");
    let wanted = listing.weight_files().unwrap();
    let copies = [
        "flux1-dev.safetensors",
        "vae/diffusion_pytorch_model.fp16.safetensors",
        "text_encoder/model.fp16.safetensors",
        "transformer/diffusion_pytorch_model.fp16-00001-of-00002.safetensors",
    ];
    listing.files.extend(copies.map(String::from));
    assert_eq!(listing.weight_files().unwrap(), wanted);
    assert!(is_pipeline(["config.json", "transformer/0.safetensors"]));
    assert!(!is_pipeline(["config.json", "model.safetensors", "transformer/config.json"]));
}

#[test]
fn a_config_that_would_change_the_pictures_is_refused() {
    let (transformer, vae) = ("transformer/config.json", "vae/config.json");
    let (scheduler, text) = ("scheduler/scheduler_config.json", "text_encoder/config.json");
    let cases = [
        ("flux-dev", "model_index.json", "_class_name", json!("FluxFillPipeline"), "Fill"),
        ("flux-dev", "model_index.json", "controlnet", json!(["diffusers", "X"]), "controlnet"),
        ("flux-dev", transformer, "in_channels", json!(384), "in_channels 384"),
        ("flux-dev", transformer, "axes_dims_rope", json!([16, 56, 56]), "add up to 64"),
        ("flux-dev", transformer, "num_layers", json!(3), "under transformer_blocks.2"),
        ("flux-dev", transformer, "num_layers", json!(1), "no use for tensor transformer_blocks.1"),
        ("flux-dev", transformer, "joint_attention_dim", json!(32), "text states of width 32"),
        ("flux-dev", scheduler, "use_karras_sigmas", json!(true), "use_karras_sigmas"),
        ("flux-dev", scheduler, "_class_name", json!("UniPCMultistepScheduler"), "UniPC"),
        ("flux-dev", vae, "act_fn", json!("relu"), "act_fn"),
        ("flux-dev", vae, "block_out_channels", json!([32, 64]), "4 entries"),
        ("flux-dev", text, "hidden_act", json!("gelu"), "hidden_act"),
        ("flux-dev", "text_encoder_2/config.json", "feed_forward_proj", json!("relu"), "relu"),
        ("qwen-image", transformer, "use_layer3d_rope", json!(true), "use_layer3d_rope"),
        ("qwen-image", vae, "attn_scales", json!([0.5]), "attn_scales"),
        ("qwen-edit", "processor/preprocessor_config.json", "resample", json!(2), "resample"),
        ("z-image", transformer, "siglip_feat_dim", json!(1152), "siglip_feat_dim"),
        ("klein", transformer, "guidance_embeds", json!(true), "guidance_embeds"),
        ("klein", text, "model_type", json!("mistral3"), "mistral3"),
    ];
    for (name, file, key, value, cause) in cases {
        let mut listing = listing(name);
        edit(&mut listing, file, |config| config[key] = value);
        let reason = Pipeline::describe(&listing).unwrap_err();
        assert!(reason.contains(cause), "{key}: {reason}");
    }
}

#[test]
fn missing_files_and_foreign_tensors_are_named() {
    let refusal = |change: &dyn Fn(&mut Listing)| {
        let mut listing = listing("flux-dev");
        change(&mut listing);
        Pipeline::describe(&listing).unwrap_err()
    };
    for (gone, cause) in [
        ("vae/diffusion", "vae/ has no safetensors"),
        ("vae/config.json", "vae/config.json is missing"),
        ("tokenizer/merges.txt", "tokenizer/ needs"),
        ("transformer/diffusion_pytorch_model-00002", "-00002-of-"),
    ] {
        let reason = refusal(&|listing| {
            listing.files.retain(|file| !file.starts_with(gone));
            listing.texts.retain(|file, _| !file.starts_with(gone));
            listing.headers.retain(|file, _| !file.starts_with(gone));
        });
        assert!(reason.contains(cause), "{reason}");
    }
    for (name, dtype, cause) in [
        ("x_embedder.lora_A.weight", Dtype::BF16, "LoRA"),
        ("x_embedder.weight.absmax", Dtype::U8, "bitsandbytes"),
        ("norm_out.other.weight", Dtype::F8E4M3, "FP8"),
        ("encoder_hid_proj.weight", Dtype::BF16, "no use for tensor encoder_hid_proj"),
        ("transformer_blocks.0.ip.weight", Dtype::BF16, "no tensor transformer_blocks.1.ip.weight"),
    ] {
        let reason = refusal(&|listing| {
            let mut headers = listing.headers.iter_mut();
            let (_, header) = headers.find(|(file, _)| file.starts_with("transformer/")).unwrap();
            header.push(exo_checkpoint::HeaderEntry {
                name: name.into(),
                dtype,
                ..header[0].clone()
            });
        });
        assert!(reason.contains(cause), "{reason}");
    }
}

fn odd_value() -> impl Strategy<Value = Value> {
    let values =
        json!([0, 1, -1, 7, 1 << 28, u64::MAX, 1e300, 0.5, true, "x", [], [0], [1, 1, 1], {}]);
    select(values.as_array().unwrap().clone())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), ..ProptestConfig::default() })]

    #[test]
    fn fuzz_a_changed_config_is_refused_or_usable(
        name in select(&["flux-dev", "qwen-edit", "z-image", "klein"][..]),
        file: Index,
        key: Index,
        value in odd_value(),
    ) {
        let mut listing = listing(name);
        let file = file.get(&Vec::from_iter(listing.config_files())).clone();
        edit(&mut listing, &file, |config| {
            let members = config.as_object_mut().unwrap();
            let place = key.index(members.len());
            *members.values_mut().nth(place).unwrap() = value;
        });
        if let Ok(pipeline) = Pipeline::describe(&listing) {
            let sigmas = pipeline.config.scheduler.sigmas(4, 4096);
            prop_assert!(sigmas.is_sorted_by(|a, b| a > b), "{sigmas:?}");
            prop_assert_eq!(pipeline.profile().layers.len(), pipeline.config.transformer.num_blocks());
        }
    }
}
