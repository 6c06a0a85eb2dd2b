"""Llama 4's chunks and MiniMax M3's blocks, with real heads and their publishers' keys."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

import exo_rs
from models.cases import CASES, LLAMA4, MINIMAX_M3, less_one, multimodal
from support import margins, pictures, tiny
from support.equivalence import assert_all_agree
from support.runners import Runners, pipeline, tensor

both_paths = pytest.mark.parametrize("kernels", ["on", "off"])

SCOUT = LLAMA4 | {
    "head_dim": 128,
    "num_attention_heads": 5,
    "num_key_value_heads": 1,
    "attention_chunk_size": 128,
    "floor_scale": 128,
    "attn_temperature_tuning": 4,
    "interleave_moe_layer_step": 1,
    "rope_theta": 5e5,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 16.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 1.0,
        "original_max_position_embeddings": 128,
    },
}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}


def published_m3(**sparse):
    sparse = {
        "use_sparse_attention": True,
        "sparse_attention_freq": [0, 1],
        "sparse_disable_index_value": [0, 1],
        "sparse_num_index_heads": 2,
        "sparse_index_dim": 128,
        "sparse_block_size": 128,
        "sparse_topk_blocks": 2,
        "sparse_init_block": 0,
        "sparse_local_block": 1,
        "sparse_score_type": "max",
    } | sparse
    text = {key: it for key, it in MINIMAX_M3.items() if "index" not in key and "types" not in key}
    text |= {"head_dim": 128, "rotary_dim": 64, "hidden_act": "swigluoai", "moe_layer_freq": [0, 1]}
    text |= {"sparse_attention_config": sparse, "vocab_size": tiny.VOCABULARY}
    return {"model_type": "minimax_m3_vl", "text_config": text}


def assert_agrees(folder, count):
    ids = margins.clear_tokens(folder, count, margins.FLOAT16_CACHE)
    tiny.assert_both_paths_agree(folder, ids, tiny.FLOAT_KERNELS)
    return ids


@pytest.mark.parametrize(
    ("text", "count"),
    [
        (SCOUT, 270),
        (LLAMA4 | {"use_qk_norm": False, "attn_temperature_tuning": False}, 40),
        (LLAMA4 | {"rope_scaling": YARN}, 40),
    ],
    ids=["scout", "plain", "yarn"],
)
def test_llama4_agrees_past_its_chunks(text, count, tmp_path):
    assert_agrees(tiny.write(tmp_path / "model", multimodal("llama4", text)), count)


@pytest.mark.parametrize(
    ("size", "top_k", "local", "count"), [(128, 2, 1, 400), (5, 4, 2, 70), (8, 1, 1, 30)]
)
def test_minimax_m3_is_dense_until_it_has_blocks_to_leave_out(size, top_k, local, count, tmp_path):
    sparse = {"sparse_block_size": size, "sparse_topk_blocks": top_k, "sparse_local_block": local}
    folder = tiny.write(tmp_path / "model", published_m3(**sparse), adjust=less_one)
    ids = assert_agrees(folder, count)
    found = tiny.logits(folder, "on", ids)
    tiny.reconfigure(folder, published_m3(**sparse | {"sparse_topk_blocks": 100}))
    errors = tiny.token_errors(found, tiny.logits(folder, "on", ids))
    assert errors[: size * top_k].max() == 0 and errors[size * top_k :].min() > 0.01


@both_paths
def test_ranks_that_share_a_kv_head_choose_the_same_blocks(kernels, tmp_path):
    text = MINIMAX_M3 | {"num_key_value_heads": 1, "index_n_heads": 1}
    folder = tiny.write(tmp_path / "model", multimodal("minimax_m3_vl", text), adjust=less_one)
    assert_all_agree(folder, kernels, tmp_path, [tensor(1, 1)], brief=True)


@both_paths
@pytest.mark.parametrize("name", ["llama4", "minimax_m3"])
def test_an_8_bit_cache_is_read_by_chunk_and_by_block(name, kernels, tmp_path):
    """The routers are steered and the indexer is in the first layer, so rounding tips nothing."""
    case = CASES[name]
    text = case.config["text_config"] | {"head_dim": 64, "layer_types": None}
    if name == "minimax_m3":
        text["layer_types"] = ["minimax_m3_sparse", "full_attention"]
    folder = replace(case, config=case.config | {"text_config": text}).write_steered(tmp_path / "m")
    prompts = [tiny.tokens(count, seed=count) for count in (55, 70)]
    sampling = {"sampling": {"temperature": 0}, "top_logprobs": 0, "max_tokens": 6, "bench": True}
    whole, env = pipeline(0, text["num_hidden_layers"]), {"EXO_CPU_KERNELS": kernels}
    with Runners(folder, whole, tmp_path, env=env, compact_kv=True) as runners:
        replies = runners.run(*({"prompt": {"tokens": prompt}} | sampling for prompt in prompts))
    for prompt, events in zip(prompts, replies, strict=True):
        tiny.assert_logprobs_follow_reference(folder, prompt, events, tolerance=0.05)


def with_shared_expert_stacked(weights):
    """The shared expert after the routed ones, and the gate's rows and up rows in one tensor."""
    stacked = {name: value for name, value in weights.items() if "shared_experts" not in name}
    for name in [name for name in stacked if "switch_mlp" in name]:
        shared = weights[name.replace("switch_mlp", "shared_experts")]
        stacked[name] = mx.concatenate([stacked[name], shared[None]])
    for name in [name for name in stacked if "switch_mlp.gate_proj" in name]:
        both = [stacked.pop(name), stacked.pop(name.replace("gate_proj", "up_proj"))]
        stacked[name.replace("gate_proj", "gate_up_proj")] = mx.concatenate(both, axis=1)
    return {name.replace(".mlp.", ".block_sparse_moe."): it for name, it in stacked.items()}


@both_paths
def test_a_shared_expert_may_be_stacked_with_the_routed_ones(kernels, tmp_path):
    quantization, ids = {"bits": 4, "group_size": 32}, tiny.tokens(8)
    folder = CASES["minimax_m3"].write(tmp_path / "model", quantization=quantization)
    expected = tiny.logits(folder, kernels, ids)
    tiny.rewrite(folder, with_shared_expert_stacked)
    assert np.array_equal(tiny.logits(folder, kernels, ids), expected)


@pytest.mark.parametrize(
    ("name", "tower"),
    [
        ("llama4", ["vision_model.model.layers.0.mlp.fc1", "multi_modal_projector.linear_1"]),
        ("minimax_m3", ["vision_tower.vision_model.pre_layrnorm", "patch_merge_mlp.linear_1"]),
    ],
)
def test_the_towers_are_left_unread_and_images_refused(name, tower, tmp_path):
    folder = CASES[name].write(tmp_path / "model")
    tiny.reconfigure(folder, {"vision_config": {"hidden_size": 8}})
    tiny.rewrite(folder, lambda weights: weights | {f"{it}.weight": mx.ones(8) for it in tower})
    with pytest.raises(ValueError, match="does not support this model's vision tower"):
        exo_rs.Model.load(folder).render([pictures.says(pictures.noise(28, 28))])
