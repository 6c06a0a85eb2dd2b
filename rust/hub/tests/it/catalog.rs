use exo_hub::ErrorKind;
use exo_types::{LayerProfile, ModelCard, ModelProfile, ModelTask};
use serde_json::{Value, json};

use crate::fixtures::*;
use crate::mock_hub::MockHub;

const CARD: &str = "model_id = \"me/mine\"\nn_layers = 2\nhidden_size = 8\nsupports_tensor = false\n\
    tasks = [\"TextGeneration\"]\nbackends = [\"MlxCpu\"]\n[storage_size]\nin_bytes = 10\n";

#[test]
fn every_bundled_card_loads_and_image_models_can_be_hidden() {
    let count = names(concat!(env!("CARGO_MANIFEST_DIR"), "/../../model_cards").as_ref())
        .iter()
        .filter(|name| name.ends_with(".toml"))
        .count();
    assert_eq!(Machine::with(&[("EXO_ENABLE_IMAGE_MODELS", "true")]).hub.cards(&[]).len(), count);
    assert_eq!(Machine::offline().hub.cards(&[]).len(), count);
    assert!(
        Machine::with(&[("EXO_ENABLE_IMAGE_MODELS", "false")])
            .hub
            .cards(&[])
            .iter()
            .all(|card| !card.tasks.contains(&ModelTask::TextToImage))
    );
}

#[test]
fn every_bundled_card_is_valid_and_named_after_its_model() {
    let files = names(concat!(env!("CARGO_MANIFEST_DIR"), "/../../model_cards").as_ref());
    let cards = Machine::offline().hub.cards(&[]);
    assert!(cards.len() > 100 && cards.len() == files.len());
    for card in cards {
        card.validate().unwrap();
        assert!(files.contains(&format!("{}.toml", card.model_id.folder_name())), "{card:?}");
    }
}

#[test]
fn a_resources_folder_replaces_the_bundled_cards() {
    let machine = Machine::with(&[("EXO_RESOURCES_DIR", "resources")]);
    write(&machine.path("resources"), &files(&[("inference_model_cards/a.toml", CARD.as_bytes())]));
    let [card] = &machine.hub.cards(&[])[..] else { panic!("expected one card") };
    assert_eq!((card.model_id.as_str(), card.is_custom), ("me/mine", false));
}

#[test]
fn a_bad_custom_card_is_skipped_with_its_file_and_line() {
    let machine = Machine::offline();
    let cards = files(&[
        ("nested/windows.toml", format!("\u{feff}{}", CARD.replace('\n', "\r\n")).as_bytes()),
        ("a-syntax.toml", CARD.replace("= 8", "= = 8").as_bytes()),
        ("b-type.toml", CARD.replace("= 2", "= \"two\"").as_bytes()),
        ("c-zero.toml", CARD.replace("= 2", "= 0").as_bytes()),
        ("d-path.toml", CARD.replace("me/mine", "../mine").as_bytes()),
        ("e-unknown.toml", format!("colour = 1\n{CARD}").as_bytes()),
        ("f-runs.toml", format!("{CARD}[profile]\nlayers = [{{ count = 9999999 }}]").as_bytes()),
        ("._windows.toml", b"\0"),
    ]);
    write(&machine.path("custom_model_cards"), &cards);
    let found = machine.hub.custom_card_files();
    let expected = [
        ["a-syntax", "line 3"],
        ["b-type", "line 2"],
        ["c-zero", "n_layers"],
        ["d-path", "line 1"],
        ["e-unknown", "line 1: unknown key colour"],
        ["f-runs", "4096 at most"],
    ];
    assert_eq!(found.warnings.len(), expected.len(), "{:?}", found.warnings);
    found
        .warnings
        .iter()
        .zip(expected)
        .for_each(|(warning, words)| assert_says(Err::<(), _>(warning), &words));
    let card = machine.hub.resolve("mine", &[]).unwrap();
    assert!(card.is_custom);
    assert!(machine.hub.remove_custom_card_file(&card.model_id).unwrap());
    assert!(machine.hub.custom_card_files().cards.is_empty());
}

#[test]
fn a_card_is_read_whatever_an_editor_did_to_its_extension() {
    for name in ["MINE.TOML", "mine.Toml", "mine.toml.txt"] {
        let machine = Machine::offline();
        write(&machine.path("custom_model_cards"), &files(&[(name, CARD.as_bytes())]));
        assert_eq!(machine.hub.resolve("mine", &[]).unwrap().n_layers, 2, "{name}");
    }
}

#[test]
fn short_names_resolve_only_when_unambiguous() {
    let hub = Machine::offline().hub;
    for (name, id) in [
        ("smollm2-135m", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("smollm2:1.7b", "HuggingFaceTB/SmolLM2-1.7B-Instruct"),
        ("huggingfacetb/smollm2-360m-instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"),
        ("smollm2-135m:latest", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("hf.co/HuggingFaceTB/SmolLM2-135M-Instruct:latest", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        (
            "https://huggingface.co/HuggingFaceTB/SmolLM2-360M-Instruct/",
            "HuggingFaceTB/SmolLM2-360M-Instruct",
        ),
        ("llama-3.2-1b", "mlx-community/Llama-3.2-1B-Instruct-4bit"),
        ("llama-3.2-3b-8bit", "mlx-community/Llama-3.2-3B-Instruct-8bit"),
    ] {
        assert_eq!(hub.resolve(name, &[]).unwrap().model_id.as_str(), id);
    }
    assert_says(hub.resolve("smollm2", &[]), &["could mean", "135M", "1.7B"]);
    assert_says(
        hub.resolve("smolm2-135m", &[]),
        &["Did you mean HuggingFaceTB/SmolLM2-135M-Instruct?"],
    );
    assert!(!hub.resolve("gpt-4o-mini", &[]).unwrap_err().to_string().contains("Did you mean"));
    assert_eq!(
        hub.resolve("someone/SmolLM2-135M-Instruct", &[]).unwrap_err().kind(),
        ErrorKind::NotFound
    );
    for path in ["", "..", "../x", "/srv/model", "a/b/c", "example.com/a/b", "~/model", "a\\b"] {
        assert_eq!(hub.resolve(path, &[]).unwrap_err().kind(), ErrorKind::Invalid, "{path}");
    }
}

fn assert_describes_sharded(card: &ModelCard) {
    let bytes = 2 * LAYER_SIZE as u64;
    assert_eq!((card.n_layers, card.hidden_size, card.context_length), (LAYERS, 64, 512));
    assert_eq!(card.storage_size.in_bytes, 4 * bytes + 4128);
    assert!(card.is_custom && card.supports_tensor && !card.trust_remote_code);
    let layer = LayerProfile {
        bytes,
        active_bytes: bytes,
        kv_bytes_per_token: 2 * 2 * 16 * 2,
        ..LayerProfile::default()
    };
    let (layers, cuts) = (vec![layer; LAYERS], None);
    let expected = ModelProfile {
        layers,
        embedding_bytes: 2000,
        head_bytes: 2128,
        tied_bytes: 0,
        cuts,
        context_length: 512,
        tensor_units: 2,
        vocab_size: 16,
        ..ModelProfile::default()
    };
    assert_eq!(card.profile.as_deref(), Some(&expected));
}

#[test]
fn a_local_folder_gives_a_card_offline() {
    let (machine, mut files) = (Machine::offline(), sharded(0));
    files.remove(INDEX);
    write(&machine.dir(), &files);
    assert_describes_sharded(&machine.hub.resolve(MODEL, &[]).unwrap());
    assert_eq!(machine.hub.local_cards(&[]).len(), 1);

    let broken = Machine::offline();
    files.get_mut(&shard(2)).unwrap().truncate(1000);
    write(&broken.dir(), &files);
    assert_says(broken.hub.resolve(MODEL, &[]), &[&shard(2), "truncated"]);
}

#[tokio::test]
async fn the_hub_gives_a_card_from_headers_alone() {
    for ignore_range in [false, true] {
        let hub = MockHub::start(&sharded(0)).await;
        hub.state().ignore_range = ignore_range;
        let machine = Machine::online(&hub.url);
        assert_describes_sharded(&machine.hub.card(MODEL, &[]).await.unwrap());
        assert_eq!(machine.hub.profile(&model()).await.unwrap().layers.len(), LAYERS);
        let header_end = sharded(0)[&shard(2)].len() - 2 * LAYER_SIZE - 1;
        assert_eq!(
            hub.ranges(&shard(2)),
            ["bytes=0-7".to_owned(), format!("bytes=8-{header_end}")]
        );
        assert!(!machine.dir().exists());
        assert_says(
            machine.hub.card("acme/SmolLM2-135M-Instrcut", &[]).await,
            &["not found", "Did you mean"],
        );
    }
}

fn card_of(changes: Value, tensors: &[(&str, usize)]) -> ModelCard {
    let (machine, mut config) = (Machine::offline(), config());
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    write(&machine.dir(), &single_file(&config, tensors));
    machine.hub.resolve(MODEL, &[]).unwrap()
}

fn profile_of(changes: Value, tensors: &[(&str, usize)]) -> ModelProfile {
    ModelProfile::clone(&card_of(changes, tensors).profile.unwrap())
}

const EMBEDDING: [(&str, usize); 1] = [("model.embed_tokens.weight", 50)];

fn of_layers<T>(profile: &ModelProfile, field: fn(&LayerProfile) -> T) -> Vec<T> {
    profile.layers.iter().map(field).collect()
}

#[test]
fn profiles_know_ties_and_experts() {
    let tied = profile_of(json!({}), &EMBEDDING);
    assert_eq!((tied.embedding_bytes, tied.head_bytes, tied.tied_bytes), (100, 100, 100));

    let tensors = [
        ("model.layers.0.mlp.switch_mlp.up.weight", 400),
        ("model.layers.0.mlp.shared_experts.up.weight", 10),
    ];
    let experts = json!({
        "model_type": "glm4_moe", "n_routed_experts": 8, "num_experts_per_tok": 2,
        "moe_intermediate_size": 8, "first_k_dense_replace": 0,
    });
    let moe = profile_of(experts, &tensors);
    assert_eq!((moe.layers[0].bytes, moe.layers[0].active_bytes), (820, 220));
}

#[test]
fn a_latent_cache_is_replicated_whatever_the_count_of_kv_heads() {
    let latent = json!({
        "model_type": "deepseek_v3", "kv_lora_rank": 512, "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128, "v_head_dim": 128,
    });
    let profile = profile_of(latent, &EMBEDDING);
    let cache =
        LayerProfile { kv_bytes_per_token: 1152, is_cache_replicated: true, ..Default::default() };
    assert_eq!((profile.layers, profile.tensor_units), (vec![cache; 4], 4));
}

#[test]
fn a_compressed_cache_counts_its_window_beside_its_pool() {
    let compressed = json!({
        "model_type": "deepseek_v4", "compress_ratios": [0, 128, 128, 0], "head_dim": 512,
        "qk_rope_head_dim": 64, "q_lora_rank": 8, "o_groups": 2, "o_lora_rank": 8,
        "sliding_window": 128, "compress_rope_theta": 1e5, "hc_mult": 4, "hc_sinkhorn_iters": 2,
        "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8,
        "routed_scaling_factor": 1.5,
    });
    let profile = profile_of(compressed, &EMBEDDING);
    assert_eq!(of_layers(&profile, |it| it.kv_bytes_per_token), [1024, 8, 8, 1024]);
    assert_eq!(of_layers(&profile, |it| it.window), [Some(2688); 4]);
    assert_eq!(of_layers(&profile, |it| it.windowed_bytes_per_token), [0, 3 * 1024, 3 * 1024, 0]);
    assert_eq!(profile.layers[1].fixed_cache_bytes, 256 * 1024);
    assert_eq!(of_layers(&profile, |it| it.is_cache_replicated), [true; 4]);
    assert_eq!(profile.tensor_units, 2);
}

#[test]
fn recurrent_layers_have_a_fixed_state() {
    let hybrid = json!({
        "model_type": "qwen3_next", "full_attention_interval": 2, "linear_num_key_heads": 2,
        "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 16,
        "linear_conv_kernel_dim": 4,
    });
    let profile = profile_of(hybrid, &EMBEDDING);
    assert_eq!(of_layers(&profile, |it| it.kv_bytes_per_token), [0, 128, 0, 128]);
    let state = (3 * (2 * 2 * 8 + 4 * 16) + 4 * 16 * 8) * 4 + 32 * (2 * 2 * 8 + 4 * 16 + 2 * 4) * 2;
    assert_eq!(of_layers(&profile, |it| it.fixed_cache_bytes), [state, 0, state, 0]);
    assert_eq!(of_layers(&profile, |it| it.is_cache_replicated), [false; 4]);
}

#[test]
fn index_keys_are_counted_on_every_tensor_rank() {
    let minimax = json!({
        "model_type": "minimax_m3", "num_local_experts": 4, "num_experts_per_tok": 2,
        "sparse_attention_config": {
            "sparse_attention_freq": [0, 1, 1, 1], "sparse_num_index_heads": 2,
            "sparse_index_dim": 8, "sparse_block_size": 128, "sparse_topk_blocks": 16,
        },
    });
    let profile = profile_of(minimax, &EMBEDDING);
    assert_eq!(of_layers(&profile, |it| it.kv_bytes_per_token), [128, 144, 144, 144]);
    assert_eq!(of_layers(&profile, |it| it.replicated_bytes_per_token), [0, 16, 16, 16]);
}

#[test]
fn mamba_with_one_group_of_heads_has_weights_that_tensor_ranks_do_not_divide() {
    let tensors = [
        ("model.layers.0.mamba.in_proj.weight", 400),
        ("model.layers.0.mamba.conv1d.weight", 10),
        ("model.layers.0.mamba.out_proj.weight", 200),
        ("model.layers.0.shared_mlp.input_linear.weight", 100),
    ];
    for (groups, replicated) in [(1, 820), (2, 0)] {
        let granite = json!({
            "model_type": "granitemoehybrid", "mamba_n_heads": 8, "mamba_n_groups": groups,
            "mamba_d_state": 8, "mamba_d_conv": 4,
        });
        let layer = profile_of(granite, &tensors).layers[0];
        assert_eq!((layer.bytes, layer.replicated_bytes), (1420, replicated));
    }
}

#[test]
fn a_shared_cache_is_counted_once_and_limits_the_cuts() {
    let types = ["full_attention", "sliding_attention", "full_attention", "sliding_attention"];
    let gemma = json!({
        "model_type": "gemma4", "layer_types": types, "sliding_window": 9, "head_dim": 16,
        "global_head_dim": 32, "num_kv_shared_layers": 1,
    });
    let profile = profile_of(gemma, &EMBEDDING);
    assert_eq!(of_layers(&profile, |it| it.kv_bytes_per_token), [256, 128, 256, 0]);
    // The window, the rewind, a prefill chunk and a block.
    assert_eq!(of_layers(&profile, |it| it.window), [None, Some(9 + 2560), None, None]);
    assert_eq!(profile.cuts, Some(vec![1]));
}

#[test]
fn a_config_that_cannot_run_still_gives_a_card_with_its_weights() {
    let unknown = json!({"model_type": "abacus", "num_hidden_layers": null, "n_layer": 3});
    let tensors = [("model.layers.1.mlp.weight", 10)];
    let profile = profile_of(unknown, &tensors);
    assert_eq!((of_layers(&profile, |it| it.bytes), profile.tensor_units), (vec![0, 20, 0], 0));
    let faulty = profile_of(json!({"hidden_act": "tanh"}), &tensors);
    assert_eq!(of_layers(&faulty, |it| it.active_bytes), [0, 20, 0, 0]);
}

#[tokio::test]
async fn search_falls_back_to_the_whole_hub_and_keeps_the_query_as_text() {
    let hub = MockHub::start(&Files::new()).await;
    let machine = Machine::online(&hub.url);
    let results = machine.hub.search("a&author=b", 5).await.unwrap();
    let expected = json!([{"id": MODEL, "author": "acme", "downloads": 7, "likes": 0, "last_modified": "today", "tags": []}]);
    assert_eq!(json!(results), expected);
    let targets: Vec<String> = hub.state().seen.iter().map(|seen| seen.target.clone()).collect();
    assert!(
        targets.len() == 2 && targets.iter().all(|target| target.contains("search=a%26author%3Db"))
    );
    assert_says(machine.hub.search("", 0).await, &["limit"]);
}

#[test]
fn a_card_has_vision_only_with_a_tower_that_is_there_and_can_run() {
    let sees = |outer: &str, token_key: &str, tensors: &[_]| {
        let wrapper = json!({"model_type": outer, "text_config": config(), "vision_config": {}, token_key: 7});
        let card = card_of(wrapper, tensors);
        assert_eq!(card.vision.is_some(), card.capabilities.iter().any(|it| it == "vision"));
        card.vision.is_some()
    };
    let with_tower = [EMBEDDING[0], ("vision_tower.patch_embed.weight", 10)];
    assert!(sees("idefics3", "image_token_id", &with_tower));
    assert!(sees("kimi_k25", "media_placeholder_token_id", &with_tower));
    assert!(!sees("idefics3", "image_token_id", &EMBEDDING));
    for text_only in ["smolvlm", "gemma4_unified", "step3p7", "lfm2_vl"] {
        assert!(!sees(text_only, "image_token_id", &with_tower), "{text_only}");
    }
}

#[test]
fn the_first_rank_holds_the_vision_tower_and_nobody_the_audio_one() {
    let first_rank = |tensors: &[_]| profile_of(json!({}), tensors).embedding_bytes;
    let text = ("model.embed_tokens.weight", 100);
    let tower = [("model.vision_model.encoder.layers.0.weight", 300), ("connector.weight", 100)];
    let all = [text, tower[0], tower[1], ("audio_tower.layers.0.weight", 700)];
    assert_eq!(first_rank(&all), 5 * first_rank(&[text]));
}
