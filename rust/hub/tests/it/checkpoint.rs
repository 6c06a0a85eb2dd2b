use exo_checkpoint::{
    Checkpoint, Dtype, Role, architecture, header_length, parse_config, parse_header, parse_json,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;
use tempfile::TempDir;

use crate::fixtures::*;

fn folder(files: &Files) -> TempDir {
    let dir = TempDir::new().unwrap();
    write(dir.path(), files);
    dir
}

#[test]
fn byte_ranges_are_absolute() {
    let file = safetensors(&[("a", 3), ("b", 2)], 0);
    let dir = folder(&files(&[("model.safetensors", &file)]));
    let checkpoint = Checkpoint::open(&dir).unwrap();
    let b = checkpoint.tensor("b").unwrap();
    assert_eq!((b.dtype, &b.shape[..]), (Dtype::BF16, &[2][..]));
    assert_eq!(file[b.bytes.start as usize..b.bytes.end as usize], [6, 7, 8, 9]);
    assert_says(checkpoint.tensor("c"), &["no tensor c"]);
}

#[test]
fn shards_are_found_with_a_good_index_a_stale_one_or_none() {
    let stale =
        json!({"weight_map": {"lm_head.weight": "model-00009-of-00009.safetensors"}}).to_string();
    for index in [Some(sharded(0)[INDEX].clone()), Some(stale.into()), None] {
        let mut model = sharded(0);
        model.remove(INDEX);
        model.extend(index.map(|index| (INDEX.to_owned(), index)));
        for stray in
            ["._model.safetensors", "adapter_model.safetensors", "consolidated.safetensors"]
        {
            model.insert(stray.into(), b"junk".into());
        }
        let checkpoint = Checkpoint::open(folder(&model)).unwrap();
        assert_eq!(checkpoint.names().count(), 7);
        assert!(checkpoint.tensor("lm_head.weight").unwrap().path.ends_with(shard(6)));
    }
}

#[test]
fn only_a_tower_may_be_absent_from_the_subfolder_that_the_index_names() {
    let mut model = sharded(0);
    let mut index = parse_json(&model[INDEX]).unwrap();
    index["weight_map"]["vision_tower.weight"] = "optiq/optiq_vision.safetensors".into();
    model.insert(INDEX.into(), index.to_string().into());
    assert_eq!(Checkpoint::open(folder(&model)).unwrap().names().count(), 7);

    let tower = safetensors(&[("vision_tower.weight", 4)], 0);
    model.insert("optiq/optiq_vision.safetensors".into(), tower);
    assert!(Checkpoint::open(folder(&model)).unwrap().tensor("vision_tower.weight").is_ok());

    index["weight_map"]["model.layers.9.weight"] = "more/a.safetensors".into();
    model.insert(INDEX.into(), index.to_string().into());
    let checkpoint = Checkpoint::open(folder(&model)).unwrap();
    assert_says(checkpoint.tensor("model.layers.9.weight"), &["more/a.safetensors"]);

    for path in ["a/../../b.safetensors", "/b.safetensors", "a//b.safetensors"] {
        index["weight_map"]["vision_tower.weight"] = path.into();
        model.insert(INDEX.into(), index.to_string().into());
        assert_says(Checkpoint::open(folder(&model)), &[INDEX, path]);
    }
}

#[test]
fn an_absent_shard_matters_only_for_its_own_tensors() {
    let mut model = sharded(0);
    model.remove(&shard(6));
    for indexed in [true, false] {
        model.retain(|name, _| indexed || name != INDEX);
        let checkpoint = Checkpoint::open(folder(&model)).unwrap();
        assert!(checkpoint.tensor("model.layers.0.mlp.weight").is_ok());
        assert_eq!(checkpoint.contains("lm_head.weight"), indexed);
        assert_says(checkpoint.tensor("lm_head.weight"), &["lm_head.weight", &shard(6)]);
    }
}

#[test]
fn broken_files_are_named_with_the_reason() {
    let whole = safetensors(&[("w", 100)], 0);
    let tensor = |dtype, length: u64, end: u64| json!({"dtype": dtype, "shape": [length], "data_offsets": [0, end]});
    let cases: [(Vec<u8>, &str); 9] = [
        (Vec::new(), "only 0 bytes"),
        (b"version https://git-lfs.github.com/spec/v1\n".into(), "git-lfs pointer"),
        (b"<!DOCTYPE html>".into(), "not a safetensors file"),
        (whole[..20].into(), "truncated"),
        (whole[..whole.len() - 1].into(), "truncated: tensor w"),
        (with_header(&json!({"w": tensor("F32", 2, 4)}), &[0; 8]), "tensor w: offsets"),
        (with_header(&json!({"w": tensor("F32", 1 << 62, 0)}), &[]), "tensor w: offsets"),
        (with_header(&json!({"w": tensor("Q4", 1, 1)}), &[0]), "tensor w: unknown variant `Q4`"),
        (
            with_header(&json!({"v": tensor("U8", 2, 2), "w": tensor("U8", 2, 2)}), &[0; 4]),
            "v and w overlap",
        ),
    ];
    for (file, reason) in cases {
        assert_says(
            Checkpoint::open(folder(&files(&[("model.safetensors", &file)]))),
            &["model.safetensors", reason],
        );
    }
    assert_says(Checkpoint::open(folder(&files(&[("model.bin", b"")]))), &["no safetensors"]);
    assert_says(Checkpoint::open(folder(&files(&[("a.gguf", b"")]))), &["a.gguf", "it is empty"]);
    let twice = files(&[("a.safetensors", &whole), ("b.safetensors", &whole)]);
    assert_says(Checkpoint::open(folder(&twice)), &["b.safetensors", "tensor w is also in"]);
    let outside = json!({"weight_map": {"w": "../other.safetensors"}}).to_string();
    assert_says(
        Checkpoint::open(folder(&files(&[(INDEX, outside.as_bytes())]))),
        &[INDEX, "../other"],
    );
}

#[test]
fn configs_are_read_as_python_writes_them() {
    let text = "\u{feff}{\"model_type\": \"outer\", \"a\": NaN, \"limit\": [0.0, Infinity, -Infinity], \
        \"note\": \"\\\"NaN\", \"size\": 1, \"text_config\": {\"model_type\": \"inner\", \"size\": null}}";
    let config = parse_config(text.as_bytes()).unwrap();
    assert_eq!(config["limit"], json!([0.0, f64::MAX, f64::MIN]));
    assert_eq!(
        [&config["a"], &config["note"], &config["size"]],
        [&json!(null), &json!("\"NaN"), &json!(1)]
    );
    assert_eq!([&config["model_type"], &config["outer_model_type"]], ["inner", "outer"]);
    assert_says(parse_config(b"{\n\"a\": }"), &["line 2"]);
    assert_says(parse_config(b"[]"), &["not a JSON object"]);
}

#[test]
fn tensors_are_told_apart_by_name() {
    for (name, role) in [
        ("language_model.model.layers.12.self_attn.norm.weight", Role::Layer(12)),
        ("backbone.embeddings.weight", Role::Embedding),
        ("backbone.norm_f.weight", Role::FinalNorm),
        ("lm_head.scales", Role::Head),
        ("vision_tower.encoder.layers.3.mlp.weight", Role::Vision),
        ("model.embed_tokens_per_layer.weight", Role::Unknown),
    ] {
        assert_eq!(Role::of(name), role, "{name}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_damaged_header_never_points_outside_its_file(at in 0..170usize, byte in b' '..b'~', cut in 0..8usize) {
        let mut file = safetensors(&[("first", 20), ("second", 30)], 0);
        file[at] = byte;
        let size = (file.len() - cut) as u64;
        let parsed = header_length(&file[..8], size).and_then(|length| parse_header(&file[8..8 + length as usize], size));
        for entry in parsed.unwrap_or_default() {
            prop_assert!(entry.bytes.end <= size);
            prop_assert_eq!(entry.bytes.count(), entry.shape.iter().product::<usize>() * entry.dtype.size());
        }
    }

    #[test]
    fn strings_survive_the_replacement_of_non_finite_numbers(text in r#"(NaN|Infinity|\\|"|é| ){0,12}"#) {
        let json = format!("[{}, NaN]", json!(text));
        prop_assert_eq!(parse_json(json.as_bytes()).unwrap(), json!([text, null]));
    }
}

#[test]
fn the_type_minimax_is_m2_only_with_its_class() {
    let of = |class| architecture(&json!({"model_type": "minimax", "architectures": [class]}));
    assert_eq!(of("MiniMaxM2ForCausalLM"), Ok("minimax_m2"));
    assert!(of("MiniMaxForCausalLM").is_err());
}
