//! The rules that refuse a checkpoint by its config and its tensors' names.

use exo_checkpoint::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

fn parse(changes: Value) -> Result<ModelConfig, String> {
    let mut config = json!({
        "model_type": "llama", "num_hidden_layers": 2, "hidden_size": 64, "vocab_size": 10,
        "intermediate_size": 8, "num_attention_heads": 4, "tie_word_embeddings": false,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    ModelConfig::parse(&config)
}

fn llama() -> ModelConfig {
    parse(json!({})).unwrap()
}

const SOUND: [&str; 4] = [
    "model.embed_tokens.weight",
    "model.layers.0.mlp.up_proj.weight",
    "model.layers.1.mlp.up_proj.weight",
    "lm_head.weight",
];

/// All the checks of names, on a sound model with more tensors.
fn check(more: &[&str]) -> Result<(), String> {
    let (model, names) = (llama(), [&SOUND[..], more].concat());
    check_nothing_strays(&model, &names)?;
    check_nothing_lacks(&model, true, &names)?;
    check_formats(&model, &names.iter().map(|name| (*name, None)).collect())
}

#[test]
fn what_lies_outside_the_language_model_may_have_any_format_or_length() {
    let extras: [&[&str]; 5] = [
        &["vision_tower.layers.0.q_proj.qweight", "audio_tower.layers.0.q_proj.lora_A.weight"],
        &["mtp.layers.0.mlp.up_proj.weight_scale_inv"],
        &["model.layers.2.eh_proj.weight", "model.layers.2.mlp.up_proj.weight_scale_inv"],
        &["a.layers.0.x.qweight", "a.layers.1.x.qweight", "a.layers.2.x.qweight"],
        &["lm_head.weight_scale", "v_head.summary.weight", "model.rotary_emb.inv_freq"],
    ];
    for names in extras {
        assert_eq!(check(names), Ok(()), "{names:?}");
    }
}

#[test]
fn a_missing_part_is_named() {
    for (at, part) in ["the embedding", "layer 0 of the 2", "layer 1", "lm_head"].iter().enumerate()
    {
        let mut names = SOUND.to_vec();
        names.remove(at);
        let reason = check_nothing_lacks(&llama(), true, &names).unwrap_err();
        assert!(reason.contains(part), "{reason}");
    }
    assert_eq!(check_nothing_lacks(&llama(), false, &SOUND[..3]), Ok(()));
    let tied = parse(json!({"tie_word_embeddings": null})).unwrap();
    assert_eq!(check_nothing_lacks(&tied, true, &SOUND[..3]), Ok(()));
}

#[test]
fn a_borrowed_key_counts_unless_the_class_is_the_types_own() {
    let scaled = |mut changes: Value| {
        changes["scale_emb"] = 12.into();
        parse(changes).is_ok()
    };
    let own = ["LlamaForCausalLM"];
    assert!(scaled(json!({"architectures": own})));
    assert!(!scaled(json!({"architectures": ["MiniCPMForCausalLM"]})));
    assert!(!scaled(json!({"architectures": own, "model_file": "mine.py"})));
    assert!(!scaled(json!({"architectures": own, "auto_map": {"AutoModelForCausalLM": "a.B"}})));
}

#[test]
fn a_key_that_asks_for_what_is_computed_passes() {
    let folded = json!({"config_groups": {"R1": {"apply": [{"location": "weight_input"}]}}});
    let neutral = json!({
        "embedding_multiplier": 1, "attention_multiplier": 0.25, "query_pre_attn_scalar": 16,
        "scale_depth": 2f64.sqrt(), "attn_logit_softcapping": 0.0, "rope_interleaved": false,
        "no_rope_layers": [1, 1, 0], "partial_rotary_factor": 1.0, "is_causal": true,
        "clip_qkv": null, "per_layer_config": {"1": {"head_dim": 16, "intermediate_size": 8}},
        "rope_theta": 5e5, "rope_parameters": {"full_attention": {"rope_theta": 5e5}},
        "quantization_config": {"transform_config": folded}, "a_key_of_tomorrow": 7,
    });
    assert_eq!(parse(neutral).map(drop), Ok(()));
}

fn json_value() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        any::<bool>().prop_map(Value::from),
        (-2.0..3.0f64).prop_map(Value::from),
        "é{0,80}|yarn|input".prop_map(Value::from),
    ];
    leaf.prop_recursive(3, 12, 3, |inner| {
        let key = "[0-2]|head_dim|rope_theta|rope_type|é{70}";
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            prop::collection::vec((key, inner), 0..3).prop_map(Value::from_iter),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn fuzz_a_refused_key_is_named(
        key in "is_causal|no_rope_layers|per_layer_config|scale_depth|attention_multiplier",
        value in json_value(),
    ) {
        if let Err(reason) = parse(json!({&key: value})) {
            prop_assert!(reason.starts_with(&key) && reason.chars().count() < 200, "{}", reason);
        }
    }

    #[test]
    fn fuzz_a_refused_tensor_is_named(
        name in r"((model|layers|[0-3]|01|é|up_proj|lora_A|weight|qweight|mtp|)\.){0,6}(weight|signs|)",
    ) {
        if let Some(LayerTensor { list, layer, rest }) = LayerTensor::of(&name) {
            prop_assert_eq!(&format!("{list}.{layer}.{rest}"), &name);
        }
        if let Err(reason) = check(&[&name]) {
            prop_assert!(reason.contains(&name), "{}", reason);
        }
    }
}
