//! Image models, in diffusers' layout and in mflux's.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::atomic::AtomicU64;

use exo_checkpoint::diffusion::{Listing, Pipeline};
use exo_hub::{Need, Pulled};
use exo_types::ModelTask;

use crate::fixtures::*;
use crate::mock_hub::MockHub;
use crate::peers::connect;
use crate::pipelines::folder;

const DIFFUSERS: &str = "flux-dev";
const MFLUX: &str = "qwen-image-4bit";
const VAE: &str = "vae/diffusion_pytorch_model.safetensors";

/// Without the manifest.
fn read(dir: &Path) -> Files {
    let names = Listing::of_names_in(dir).files.into_iter().filter(|it| dir.join(it).is_file());
    names.map(|name| (name.clone(), std::fs::read(dir.join(name)).unwrap())).collect()
}

fn tiny(name: &str) -> Files {
    read(&folder(name))
}

#[track_caller]
fn assert_same(dir: &Path, files: &Files) {
    let found = read(dir);
    assert_eq!(Vec::from_iter(found.keys()), Vec::from_iter(files.keys()));
    assert!(found == *files, "a file differs");
}

/// The files that were fetched whole.
fn fetched_weights(hub: &MockHub, files: &Files) -> BTreeSet<String> {
    let weights = files.keys().filter(|name| name.ends_with(".safetensors"));
    weights.filter(|name| hub.ranges(name).contains(&String::new())).cloned().collect()
}

fn edited(mut files: Files, name: &str, from: &str, to: &str) -> Files {
    let text = String::from_utf8(files[name].clone()).unwrap();
    assert!(text.contains(from));
    files.insert(name.into(), text.replace(from, to).into());
    files
}

#[tokio::test]
async fn a_repository_needs_no_card_and_only_its_components_are_fetched() {
    for (name, blocks, uses_cfg) in [(DIFFUSERS, 5, false), (MFLUX, 4, true)] {
        let mut repository = tiny(name);
        let spare = safetensors(&[("weight", 4)], 0);
        repository.extend(files(&[
            ("flux1-dev.safetensors", &spare),
            ("vae/diffusion_pytorch_model.fp16.safetensors", &spare),
            ("safety_checker/model.safetensors", &spare),
            ("transformer/diffusion_pytorch_model.bin", b"pickle"),
            ("tokenizer/tokenization.py", b"pass"),
            ("flux1-dev-Q4_0.gguf", b"GGUF"),
        ]));
        let hub = MockHub::start(&repository).await;
        if uses_cfg {
            hub.state().unserved = Some(|target| target.contains("recursive=true"));
        }
        let machine = Machine::online(&hub.url);
        let card = machine.hub.card(MODEL, &[]).await.unwrap();
        assert_eq!(card.tasks, [ModelTask::TextToImage]);
        assert_eq!((card.n_layers, card.uses_cfg), (blocks, uses_cfg));
        assert_eq!(fetched_weights(&hub, &repository), BTreeSet::new());

        assert_same(&machine.download().await.unwrap(), &tiny(name));
        assert!(machine.hub.is_downloaded(&model()));
        assert_eq!(machine.hub.local_cards(&[]), [card]);
        machine.hub.folders().delete(&model()).unwrap();
        assert!(!machine.dir().exists());
    }
}

#[tokio::test]
async fn a_pipeline_that_cannot_run_is_refused_before_its_weights() {
    let without = |prefix: &str| {
        let mut files = tiny(DIFFUSERS);
        files.retain(|name, _| !name.starts_with(prefix));
        files
    };
    let other = edited(tiny(DIFFUSERS), "model_index.json", "FluxPipeline", "SanaPipeline");
    let cases = [
        (other, "\"SanaPipeline\" is not supported"),
        (without("vae/diffusion"), "vae/ has no safetensors"),
        (without("tokenizer_2/"), "tokenizer_2/ needs"),
        (without("transformer/diffusion_pytorch_model-00002"), "model-00002"),
    ];
    for (repository, cause) in cases {
        let hub = MockHub::start(&repository).await;
        let machine = Machine::online(&hub.url);
        assert_says(machine.hub.card(MODEL, &[]).await, &[MODEL, cause]);
        assert_says(machine.download().await, &[MODEL, cause]);
        assert_eq!(fetched_weights(&hub, &repository), BTreeSet::new());
        assert!(!machine.dir().exists());
    }
}

#[tokio::test]
async fn a_later_rank_fetches_only_what_it_reads_from_the_hub_or_a_copied_folder() {
    let weights = |files: BTreeSet<String>| {
        Vec::from_iter(files.into_iter().filter(|name| name.ends_with(".safetensors")))
    };
    for name in [DIFFUSERS, MFLUX] {
        let whole = Pipeline::open(folder(name)).unwrap();
        let total = whole.config.transformer.num_blocks();
        let hub = MockHub::start(&tiny(name)).await;
        let holder = Machine::offline();
        write(&holder.dir(), &tiny(name));
        for (blocks, from_hub) in [(total - 1..total, true), (1..3, false), (0..total, false)] {
            let machine = if from_hub { Machine::online(&hub.url) } else { Machine::offline() };
            if !from_hub {
                connect([&holder, &machine], 0);
            }
            let need = Need::Blocks { blocks: blocks.clone(), leads: false };
            let dir = machine.hub.download(&model(), &need).await.unwrap();
            let found = read(&dir).into_keys().collect();
            assert_eq!(weights(found), weights(whole.files_of_rank(&blocks, false)), "{blocks:?}");
            assert_eq!(Pipeline::open(&dir).unwrap().config.transformer.num_blocks(), total);
            assert_eq!(machine.hub.present(&model(), &need).await, Some(dir));

            assert!(!machine.hub.is_downloaded(&model()));
            assert_eq!(machine.hub.local_cards(&[])[0].n_layers, total);
            let first = Need::Blocks { blocks, leads: true };
            assert_eq!(machine.hub.present(&model(), &first).await, None);
            assert_same(&machine.download().await.unwrap(), &tiny(name));
        }
    }
}

#[test]
fn indexes_and_headers_agree_on_every_ranks_files() {
    for name in ["flux-kontext-8bit", "qwen-image", "z-image-turbo", "klein"] {
        let (dir, pipeline) = (folder(name), Pipeline::open(folder(name)).unwrap());
        let listing = Listing::of_names_in(&dir);
        let (all, total) =
            (listing.weight_files().unwrap(), pipeline.config.transformer.num_blocks());
        for blocks in (0..total).flat_map(|start| (start + 1..=total).map(move |end| start..end)) {
            for leads in [false, true] {
                let needed = &all - &listing.unneeded_files(&blocks, leads);
                assert_eq!(needed, &all & &pipeline.files_of_rank(&blocks, leads), "{name}");
            }
        }
    }
}

#[tokio::test]
async fn a_pull_repairs_files_in_subfolders() {
    let original = tiny(DIFFUSERS);
    let hub = MockHub::start(&original).await;
    for is_download in [true, false] {
        let machine = Machine::online(&hub.url);
        if is_download {
            machine.download().await.unwrap();
        } else {
            write(&machine.dir(), &original);
        }
        let pull = async || {
            let card = machine.hub.card_to_pull(MODEL, &[]).await?;
            machine.hub.pull(&card.model_id, &Need::All, &AtomicU64::default()).await
        };
        assert_eq!(pull().await, Ok(Pulled::Unchanged));
        for name in [VAE, "transformer/config.json", "tokenizer_2/tokenizer.json"] {
            write(&machine.dir(), &files(&[(name, &original[name][..40])]));
            assert!(!machine.hub.is_downloaded(&model()), "{name}");
            assert_eq!(pull().await, Ok(Pulled::Fetched), "{name}");
            assert!(read(&machine.dir())[name] == original[name], "{name}");
            assert!(machine.hub.is_downloaded(&model()), "{name}");
        }
    }
}

#[test]
fn a_folder_is_found_in_any_layout_and_its_faults_are_named() {
    let machine = Machine::offline();
    let places =
        ["models/plain", "models/studio/nested", ".cache/huggingface/hub/models--a--b/snapshots/1"];
    places.iter().for_each(|place| write(&machine.path(place), &tiny(MFLUX)));
    let other = edited(tiny(DIFFUSERS), "model_index.json", "FluxPipeline", "SanaPipeline");
    write(&machine.path(".cache/huggingface/hub/models--a--sana/snapshots/1"), &other);
    write(&machine.dir(), &other);
    let listed = machine.hub.local_cards(&[]).into_iter().map(|card| card.model_id);
    let listed = listed.map(|model| (model.to_string(), machine.hub.is_downloaded(&model)));
    let expected = [("a/b", true), (MODEL, false), ("plain", true), ("studio/nested", true)];
    assert_eq!(Vec::from_iter(listed), expected.map(|(id, is_whole)| (id.to_owned(), is_whole)));
    assert!(machine.hub.passed_over()[&machine.dir()].contains("SanaPipeline"));

    write(&machine.dir(), &tiny(DIFFUSERS));
    assert_eq!(machine.hub.fault(&model()), None);
    std::fs::remove_file(machine.dir().join(VAE)).unwrap();
    assert_says(machine.hub.resolve(MODEL, &[]), &["vae/ has no safetensors"]);
    let stamp = machine.hub.stamp();
    write(&machine.dir(), &files(&[(VAE, &tiny(DIFFUSERS)[VAE])]));
    assert_ne!(machine.hub.stamp(), stamp);
    assert_eq!(machine.hub.resolve(MODEL, &[]).unwrap().n_layers, 5);
}
