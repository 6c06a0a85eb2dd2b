//! Generated adapter headers. `PROPTEST_CASES` makes a run longer.

use exo_checkpoint::{Adapter, Dtype, HeaderEntry, ModelConfig};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use serde_json::json;

/// With whether a matrix of 4 by 4 fits it.
const MODULES: [(&str, bool); 7] = [
    ("model.layers.0.self_attn.q_proj", true),
    ("model.layers.1.self_attn.q_proj", false),
    ("model.layers.0.mlp.experts", false),
    ("model.layers.0.mlp.experts.1.up_proj", false),
    ("model.layers.0.mlp.switch_mlp.up_proj", false),
    ("model.embed_tokens", false),
    ("", false),
];

fn entry(name: String, shape: Vec<usize>) -> HeaderEntry {
    let bytes = 0..4 * shape.iter().product::<usize>() as u64;
    HeaderEntry { name, dtype: Dtype::F32, shape, bytes }
}

fn model() -> ModelConfig {
    let config = json!({
        "model_type": "qwen3_moe", "num_hidden_layers": 1, "hidden_size": 4, "vocab_size": 9,
        "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 4, "intermediate_size": 5,
        "moe_intermediate_size": 5, "num_experts": 2, "num_experts_per_tok": 1,
    });
    ModelConfig::parse(&config).unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::with_cases(2000)
    })]

    #[test]
    fn fuzz_only_factors_of_the_right_shapes_fit(
        (module, is_square) in select(&MODULES[..]),
        is_peft: bool,
        a in prop::collection::vec(select(&[0, 2, 4, 4][..]), 0..4),
        b in prop::collection::vec(select(&[0, 2, 4, 4][..]), 0..4),
    ) {
        let (config, ends, right) = if is_peft {
            let config = json!({"peft_type": "LORA", "r": 4});
            (config, ["lora_A.weight", "lora_B.weight"], a == [4, 4] && b == [4, 4])
        } else {
            let right = matches!((&a[..], &b[..]), (&[4, rank @ (1..)], &[other, 4]) if rank == other);
            (json!({"lora_parameters": {"scale": 1}}), ["lora_a", "lora_b"], right)
        };
        let tensors = ends.into_iter().zip([a, b]);
        let tensors = tensors.map(|(end, shape)| entry(format!("{module}.{end}"), shape)).collect();
        let base = [
            entry("model.embed_tokens.weight".into(), vec![9, 4]),
            entry(format!("{}.weight", MODULES[0].0), vec![4, 4]),
        ];
        let verdict = Adapter::new(&config, tensors).and_then(|it| it.check_base(&model(), &base));
        prop_assert_eq!(verdict.is_ok(), is_square && right, "{:?}", verdict);
    }
}
