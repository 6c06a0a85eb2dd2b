//! Typed configs: their defaults, their refusals, and what their layers cache.

use exo_checkpoint::*;
use serde_json::{Value, json};

const HALF: CacheFormat =
    CacheFormat { storage: CacheStorage::Arrays { value_bytes: 2 }, kv_8bit: false };
const PAGED: CacheFormat = CacheFormat { storage: CacheStorage::Paged, kv_8bit: false };

/// Four layers, with the keys that any architecture requires.
fn config(model_type: &str, changes: Value) -> Value {
    let (full, sliding) = ("full_attention", "sliding_attention");
    let parts = [
        json!({
            "model_type": model_type, "num_hidden_layers": 4, "hidden_size": 512,
            "vocab_size": 100, "intermediate_size": 64, "max_position_embeddings": 514,
            "num_attention_heads": 8, "num_key_value_heads": 4, "num_attention_groups": 4,
            "head_dim": 64, "sliding_window": 100,
        }),
        json!({
            "n_routed_experts": 8, "num_local_experts": 8, "moe_num_experts": 8,
            "num_experts_per_tok": 2, "moe_top_k": 2, "moe_intermediate_size": 32,
            "share_expert_dim": 32, "routed_scaling_factor": 2.5,
        }),
        json!({
            "q_lora_rank": 48, "kv_lora_rank": 512, "qk_nope_head_dim": 48, "qk_rope_head_dim": 16,
            "v_head_dim": 32, "index_n_heads": 2, "index_head_dim": 32, "index_topk": 8,
            "compress_ratios": [0, 4, 128, 4], "compress_rope_theta": 1e5, "o_groups": 2,
            "o_lora_rank": 16, "hc_mult": 4, "hc_sinkhorn_iters": 20,
        }),
        json!({
            "linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 8,
            "linear_value_head_dim": 12, "linear_conv_kernel_dim": 4,
            "hybrid_override_pattern": "M*-E", "n_groups": 2, "mamba_num_heads": 4,
            "ssm_state_size": 8, "mamba_head_dim": 16, "conv_kernel": 4,
            "mamba_n_heads": 16, "mamba_d_state": 8, "mamba_d_conv": 4, "conv_L_cache": 3,
        }),
        json!({"layer_types": model_type.starts_with("gemma4").then_some([sliding, full, sliding, full])}),
        match model_type {
            "kimi_k3" | "kimi_linear" => json!({
                "num_experts": 8, "num_experts_per_token": 2, "attn_res_block_size": 2,
                "linear_attn_config": {
                    "kda_layers": [1, 3], "num_heads": 4, "head_dim": 32, "short_conv_kernel_size": 4,
                },
            }),
            "mimo_v2_flash" => json!({
                "hybrid_layer_pattern": [0, 1, 1, 0], "moe_layer_freq": [0, 1, 1, 1],
                "swa_num_attention_heads": 8, "swa_num_key_value_heads": 8, "swa_head_dim": 64,
                "swa_v_head_dim": 32, "swa_rope_theta": 1e4, "sliding_window_size": 100,
            }),
            "llama4" => json!({"num_experts_per_tok": 1, "attention_chunk_size": 100}),
            "minimax_m3" => json!({
                "layer_types": "minimax_m3_sparse", "index_block_size": 16, "index_topk_blocks": 4,
                "index_n_heads": 4, "index_local_blocks": 1,
            }),
            "deepseek_v41" => json!({
                "compress_ratios": [0, 2, 1, 1], "kv_source_layer_ids": [1, 2],
                "index_source_layer_ids": [1, 2, 3], "candidate_source_layer_id": 2,
                "candidate_topk_blocks": 4, "candidate_block_size": 8, "engram_layer_ids": [1],
                "engram_num_embeddings": [1000], "engram_max_ngram_size": 3, "engram_n_heads": 2,
                "engram_vocab_size": 50, "engram_head_dim": 8, "engram_pad_token_id": 2,
                "engram_compressed_vocab_size": 90,
            }),
            _ => json!({}),
        },
        changes,
    ];
    Value::Object(parts.iter().flat_map(|part| part.as_object().unwrap().clone()).collect())
}

fn parse(model_type: &str, changes: Value) -> ModelConfig {
    ModelConfig::parse(&config(model_type, changes)).unwrap()
}

fn attention(model: &ModelConfig, layer: usize) -> AttentionConfig {
    match model.layers[layer].mixer {
        Some(MixerConfig::Attention(attention)) => attention,
        other => panic!("layer {layer} has {other:?}"),
    }
}

fn windows(model: &ModelConfig) -> Vec<Option<usize>> {
    (0..4).map(|layer| attention(model, layer).sliding_window).collect()
}

fn costs(model: &ModelConfig, layer: usize, format: CacheFormat) -> CacheCosts {
    model.layers[layer].cache_costs(format, |units| units)
}

#[test]
fn every_architecture_parses() {
    for name in ARCHITECTURES {
        let model = parse(name, json!({}));
        assert_eq!((model.model_type, model.layers.len()), (*name, 4));
        assert_eq!(model.is_encoder(), is_encoder(&config(name, json!({}))), "{name}");
    }
    assert_eq!(parse("roberta", json!({})).context_length, 512);
}

#[test]
fn no_value_of_any_key_makes_a_panic() {
    let odd = [json!(null), json!(0), json!(1), json!(-1), json!(1 << 28), json!("a"), json!([])];
    for name in ARCHITECTURES {
        let sound = config(name, json!({}));
        for key in sound.as_object().unwrap().keys() {
            for value in &odd {
                let mut changed = sound.clone();
                changed[key] = value.clone();
                match ModelConfig::parse(&changed) {
                    Ok(model) => {
                        let all = 0..model.layers.len();
                        let costs = model.cache_costs(all, HALF, |units| units);
                        assert!(costs.block <= 256 && model.tensor_units() > 0, "{name} {key}");
                    }
                    Err(reason) => assert!(!reason.is_empty(), "{name} {key}"),
                }
            }
        }
    }
}

#[test]
fn a_refusal_names_the_key() {
    let cases = [
        ("llama", json!({"hidden_size": "wide"}), "hidden_size: invalid type"),
        ("llama", json!({"num_attention_heads": 0}), "num_attention_heads must be between 1"),
        ("llama", json!({"num_hidden_layers": 5000}), "num_hidden_layers must be at most"),
        ("llama", json!({"intermediate_size": null}), "intermediate_size is missing"),
        ("llama", json!({"num_key_value_heads": 3}), "8 attention heads cannot share 3"),
        ("llama", json!({"hidden_act": "tanh"}), "hidden_act \"tanh\" is not supported"),
        ("llama", json!({"rope_scaling": {"type": "linear"}}), "factor is missing"),
        ("llama", json!({"final_logit_softcapping": 0}), "final_logit_softcapping must be"),
        ("mistral", json!({"sliding_window": 0}), "sliding_window must be between 1"),
        ("gpt_oss", json!({"layer_types": ["full_attention"]}), "layer_types has no entry for"),
        ("glm4_moe", json!({"n_group": 3}), "8 experts cannot form 3 equal groups"),
        ("qwen3_moe", json!({"num_experts_per_tok": 9}), "a token cannot choose 9 of 8"),
        ("gemma4", json!({"num_kv_shared_layers": 3}), "num_kv_shared_layers leaves"),
        ("deepseek_v32", json!({"q_lora_rank": null}), "q_lora_rank is missing"),
        ("deepseek_v4", json!({"compress_ratios": null}), "compress_ratios is missing"),
        ("llama4", json!({"num_experts_per_tok": 2}), "num_experts_per_tok must be 1"),
        ("minimax_m3", json!({"index_n_heads": 2}), "sparse_num_index_heads must equal"),
        ("minimax_m3", json!({"index_local_blocks": 5}), "sparse_topk_blocks must be at least"),
        ("minimax_m3", json!({"attention_output_gate": true}), "attention_output_gate true"),
        ("nemotron_h", json!({"conv_kernel": 1}), "conv_kernel must be at least 2"),
        ("step3p5", json!({"moe_layers_enum": "1,two"}), "moe_layers_enum: invalid digit"),
    ];
    for (name, changes, start) in cases {
        let reason = ModelConfig::parse(&config(name, changes)).unwrap_err();
        assert!(reason.starts_with(start), "{name}: {reason}");
    }
}

#[test]
fn deepseek_v41_flash_is_cut_at_its_pools_and_its_hashes_fill_its_tables() {
    let rows = [384_006_168, 384_016_682];
    let ratios = [&[0; 2][..], &[2; 18], &[1; 20], &[0; 3]].concat();
    let published = json!({
        "num_hidden_layers": 40, "head_dim": 512, "index_head_dim": 128, "index_topk": 512,
        "compress_ratios": ratios, "kv_source_layer_ids": [2, 8, 14, 20],
        "index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36], "candidate_source_layer_id": 20,
        "candidate_topk_blocks": 2048, "engram_layer_ids": [1, 14], "engram_num_embeddings": rows,
        "engram_max_ngram_size": 4, "engram_vocab_size": 16_000_000, "engram_n_heads": 8,
    });
    let model = parse("deepseek_v41", published);
    assert_eq!(model.cuts(), [1, 2, 8, 14, 20]);
    // Three pools have an entry and a key for every two tokens, and one for each.
    assert_eq!(model.cache_costs(0..40, HALF, |units| units).bytes_per_token, 3 * 640 + 1280);
    let hashed = model.layers.iter().filter_map(|layer| match layer.mixer {
        Some(MixerConfig::Compressed(it)) => Some(it.engram?.moduli().iter().sum::<usize>()),
        _ => None,
    });
    assert_eq!(hashed.collect::<Vec<_>>(), rows);
}

#[test]
fn a_size_that_no_layer_uses_is_not_checked() {
    assert_eq!(windows(&parse("llama", json!({"sliding_window": -1}))), [None; 4]);
    assert!(parse("qwen3_moe", json!({"intermediate_size": 0})).moe(0).is_some());
    let dense = json!({"num_experts": 0, "moe_intermediate_size": 0});
    assert!(parse("qwen3", dense).moe(0).is_none());
}

#[test]
fn a_list_of_layers_stands_for_their_number() {
    let changes = json!({
        "hybrid_override_pattern": null, "layers_block_type": ["mamba", "moe", "attention"],
        "moe_latent_size": 128,
    });
    let mut ultra = config("nemotron_h", changes);
    let read = |config: &Value| ModelConfig::parse(&parse_config(config.to_string().as_bytes())?);
    assert_eq!(read(&ultra).unwrap_err(), "layers_block_type must list 4 layers, not 3");
    ultra.as_object_mut().unwrap().remove("num_hidden_layers");
    let model = read(&ultra).unwrap();
    assert_eq!(model.layers.len(), 3);
    assert_eq!(model.moe(1).unwrap().layout, MoeLayout::Latent { size: 128, bias: false });
}

#[test]
fn only_a_wrapped_model_may_leave_its_sizes_out() {
    let read = |config: Value| ModelConfig::parse(&parse_config(config.to_string().as_bytes())?);
    let wrapped = |text: Value| read(json!({"model_type": "llava", "text_config": text})).unwrap();
    let llava = wrapped(json!({"model_type": "llama", "vocab_size": 32_064}));
    assert_eq!((llava.layers.len(), llava.hidden_size, llava.vocab_size), (32, 4096, 32_064));
    assert_eq!(attention(&llava, 0).num_kv_heads, 32);

    let pixtral = wrapped(json!({
        "model_type": "mistral", "hidden_size": 5120, "head_dim": 128, "sliding_window": null,
    }));
    let AttentionConfig { num_heads, num_kv_heads, sliding_window, .. } = attention(&pixtral, 0);
    assert_eq!((num_heads, num_kv_heads, sliding_window), (32, 8, None));
    assert_eq!(windows(&wrapped(json!({"model_type": "mistral"}))), [Some(4096); 4]);
    assert!(read(json!({"model_type": "llama"})).unwrap_err().ends_with("is missing"));
}

#[test]
fn each_architecture_has_its_own_rule_for_windows() {
    let window = Some(100);
    assert_eq!(windows(&parse("mistral", json!({}))), [window; 4]);
    assert_eq!(windows(&parse("gpt_oss", json!({}))), [window, None, window, None]);
    assert_eq!(windows(&parse("qwen2", json!({"max_window_layers": 3}))), [None; 4]);
    let sliding = json!({"use_sliding_window": true, "max_window_layers": 3});
    assert_eq!(windows(&parse("qwen2", sliding)), [None, None, None, window]);
}

#[test]
fn rope_parameters_win_over_the_older_keys() {
    let rope = |changes| attention(&parse("glm4_moe", changes), 0).rope.unwrap();
    let older = rope(json!({"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2}}));
    assert_eq!((older.dims, older.theta), (32, 5e5));
    assert_eq!(older.scaling, RopeScaling::Linear { factor: 2.0 });
    let parameters = json!({"rope_theta": 1e6, "partial_rotary_factor": 0.25});
    let newer = rope(json!({"rope_theta": 5e5, "rope_parameters": parameters}));
    assert_eq!((newer.dims, newer.theta, newer.scaling), (16, 1e6, RopeScaling::None));
}

#[test]
fn attention_caches_a_key_and_a_value_for_each_of_a_ranks_kv_heads() {
    let llama = parse("llama", json!({}));
    let values = 4 * 2 * 64;
    let whole = CacheCosts { bytes_per_token: 2 * values, block: 256, ..Default::default() };
    assert_eq!(costs(&llama, 0, HALF), whole);
    assert_eq!(costs(&llama, 0, PAGED), CacheCosts { block: 64, ..whole });
    assert_eq!(llama.cache_costs(1..4, HALF, |_| 1).bytes_per_token, 3 * 2 * values / 4);
    for format in [HALF, PAGED] {
        let format = CacheFormat { kv_8bit: true, ..format };
        assert_eq!(costs(&llama, 0, format).bytes_per_token, values * 9 / 8);
        let narrow = parse("llama", json!({"head_dim": 16}));
        assert_eq!(costs(&narrow, 0, format).bytes_per_token, 4 * 2 * 16 * 2);
    }
    let sliding = CacheCosts {
        windowed_bytes_per_token: 2 * values,
        window: 100 + 256 + 2048 + 256,
        block: 256,
        rewind: Some(256),
        max_unsettled: Some(256),
        ..Default::default()
    };
    assert_eq!(costs(&parse("mistral", json!({})), 0, HALF), sliding);
}

#[test]
fn a_latent_cache_is_whole_on_every_rank() {
    for (name, values) in [("deepseek_v3", 512 + 16), ("deepseek_v32", 512 + 16 + 32)] {
        let model = parse(name, json!({}));
        assert_eq!(model.layers[0].cache_split(), CacheSplit::Replicated);
        assert_eq!(model.cache_costs(0..1, HALF, |_| 1).bytes_per_token, 2 * values);
    }
}

#[test]
fn a_compressed_cache_has_a_window_and_a_pool() {
    let model = parse("deepseek_v4", json!({}));
    let figures = |layer, format| {
        let it = costs(&model, layer, format);
        (it.bytes_per_token, it.windowed_bytes_per_token, it.window, it.fixed_bytes)
    };
    assert_eq!(figures(0, HALF), (0, 128, 100 + 2560, 0));
    assert_eq!(figures(1, HALF), (192 / 4, 128 + 4 * 192, 100 + 2560, 256 * 192));
    assert_eq!(figures(2, PAGED), (256 / 128, 3 * 256, 128 + 320, 64 * 256));
}

#[test]
fn a_recurrent_state_is_divided_by_group_and_padded_by_the_kernels() {
    let model = parse("qwen3_next", json!({}));
    let conv_state = 3 * (2 * 8 + 3 * 12);
    let unsettled = 32 * (2 * 8 + 3 * 12 + 2 * 3);
    let state = |format| model.layers[0].cache_costs(format, |groups| groups / 2);
    assert_eq!(state(HALF).fixed_bytes, 4 * (conv_state + 3 * 12 * 8) + 2 * unsettled);
    assert_eq!(state(PAGED).fixed_bytes, 4 * (conv_state + 4 * 16 * 8 + unsettled));
    assert_eq!((state(HALF).bytes_per_token, state(HALF).rewind), (0, Some(0)));
    assert_eq!(state(HALF).max_unsettled, Some(32));
}

#[test]
fn no_cut_parts_a_cache_from_its_readers() {
    let shared = |count| parse("gemma4", json!({"num_kv_shared_layers": count}));
    assert_eq!(shared(0).cuts(), [1, 2, 3]);
    assert_eq!(shared(1).cuts(), [1]);
    assert!(shared(2).cuts().is_empty());
    assert_eq!(attention(&shared(2), 2).kv_source_layer, Some(0));
    assert_eq!(costs(&shared(2), 2, HALF), CacheCosts::default());
}

#[test]
fn layers_that_share_an_indexer_stay_with_it_and_cache_no_key_for_it() {
    let words = ["full", "full", "shared", "shared", "full", "shared"];
    let spellings = [
        json!({"indexer_types": words, "index_topk_pattern": "FFFFFF", "index_topk_freq": 2}),
        json!({"index_topk_pattern": "FFSSFS", "index_topk_freq": 2}),
        json!({"index_topk_pattern": words}),
        json!({"index_topk_freq": 3}),
    ];
    for mut changes in spellings {
        changes["num_hidden_layers"] = 6.into();
        let model = parse("glm_moe_dsa", changes);
        assert_eq!(model.cuts(), [1, 4]);
        let values = |layer| costs(&model, layer, HALF).bytes_per_token / 2;
        assert_eq!([values(1), values(2)], [512 + 16 + 32, 512 + 16]);
        assert_eq!(model.draft_layer.unwrap().mixer, model.layers[0].mixer);
    }
    let glm_5_2 =
        json!({"num_hidden_layers": 14, "index_topk_freq": 4, "index_skip_topk_offset": 3});
    assert_eq!(parse("glm_moe_dsa", glm_5_2).cuts(), [1, 2, 6, 10]);
}

#[test]
fn the_least_divisible_layer_limits_a_tensor_split() {
    let fewer_global = json!({"attention_k_eq_v": true, "num_global_key_value_heads": 2});
    let cases = [
        ("llama", json!({}), 4),
        ("llama", json!({"num_key_value_heads": 1}), 8),
        ("gemma4", fewer_global, 2),
        ("deepseek_v3", json!({}), 8),
        ("deepseek_v4", json!({}), 2),
        ("nemotron_h", json!({}), 2),
        ("granitemoehybrid", json!({}), 16),
        ("granitemoehybrid", json!({"mamba_n_groups": 2}), 2),
    ];
    for (name, changes, units) in cases {
        assert_eq!(parse(name, changes).tensor_units(), units, "{name}");
    }
}

#[test]
fn a_tower_takes_either_spelling_and_checks_its_shape() {
    let kimi =
        KimiVisionConfig::parse(&json!({"vt_hidden_size": 64, "hidden_size": 7, "depth": 3}));
    let vit = kimi.unwrap().vit;
    assert_eq!((vit.hidden_size, vit.num_layers, vit.head_dim()), (64, 3, 4));
    let uneven = Idefics3VisionConfig::parse(&json!({"hidden_size": 10})).unwrap_err();
    assert_eq!(uneven, "16 heads cannot share a width of 10");
    let no_sections = QwenVisionConfig::parse(&json!({}), &config("qwen3_vl", json!({})));
    assert_eq!(no_sections.unwrap_err(), "mrope_section is missing");
}

#[test]
fn yarn_extends_the_context_and_never_shortens_it() {
    let context = |stated: usize, scaling: Value| {
        let changes = json!({"max_position_embeddings": stated, "rope_scaling": scaling});
        parse("qwen3", changes).context_length
    };
    let yarn = json!({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768});
    assert_eq!(context(32768, yarn.clone()), 131_072);
    assert_eq!(context(40960, yarn.clone()), 131_072);
    assert_eq!(context(262_144, yarn), 262_144);
    assert_eq!(context(32768, json!({"rope_type": "yarn", "factor": 4})), 131_072);
    assert_eq!(context(32768, json!({"rope_type": "llama3", "factor": 32})), 32768);
}
