"""GGUF files against mlx-lm, which is given the weights that the `gguf` package reads in them."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import exo_rs
from models.cases import (
    CASES,
    GEMMA3,
    GRANITE,
    LFM2,
    QWEN3_5,
    QWEN3_MOE,
    SHARED_EXPERT,
    SMALL,
    Case,
    multimodal,
)
from models.test_disk_caches import PROMPT, cached
from models.test_linked_caches import request
from support import gguf_files, tiny
from support.disk import DiskRunners
from support.equivalence import BRIEF_PROMPTS, assert_same, requests
from support.runners import Runners, pipeline, tensor

IDS = tiny.tokens(24)
#: The K-quants need rows of 256.
WIDE = SMALL | {
    "model_type": "qwen3",
    "hidden_size": 256,
    "intermediate_size": 256,
    "head_dim": 64,
}
#: MLX's CPU back end sums quantised products in the activations' type.
FLOAT16_MLX = 0.01
#: On MLX's operations, what two more bits leave of the difference between 32 weights' two scales.
REGRIDDED = {Type.Q2_K: 0.2, Type.Q3_K: 0.12, Type.Q6_K: 0.015}
TYPES = ["F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "IQ4_XS", "MXFP4"]
TYPES += ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]

LLAMA = SMALL | {"model_type": "llama"}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
#: A quantised row has whole groups for each head.
DELTA = QWEN3_5 | {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
DENSE_LFM2 = {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
DENSE_LFM2 |= {"block_dim": 64, "block_ff_dim": 96}
DENSE_LFM2 |= {"block_multiple_of": 32, "block_ffn_dim_multiplier": 1.0}
UNCHANGED = ["qwen3", "qwen3_vl", "glm4_moe", "minimax_m2", "deepseek_v3", "kimi_k2", "smollm3"]
UNCHANGED += ["gemma4-moe", "gemma4-shared", "ministral3", "granitemoehybrid", "lfm2_moe"]


def changed(name, **changes):
    return replace(CASES[name], config=CASES[name].config | changes)


ARCHITECTURES = {
    "llama": Case(LLAMA | {"rope_scaling": LLAMA3, "attention_bias": True}),
    "llama-linear": Case(LLAMA | {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    "qwen2": changed("qwen2", sliding_window=None),
    "qwen3moe": changed("qwen3_moe", mlp_only_layers=[]),
    "qwen35": changed("qwen3_5", **multimodal("qwen3_5", DELTA | {"linear_num_value_heads": 6})),
    "qwen35moe": changed("qwen3_5_moe", **multimodal("qwen3_5_moe", DELTA | SHARED_EXPERT)),
    "gemma3": replace(
        CASES["gemma3"], config=GEMMA3 | {"query_pre_attn_scalar": 16, "sliding_window": 8}
    ),
    "mixtral": CASES["mixtral"],
    "gpt-oss": changed("gpt_oss", sliding_window=8),
    "qwen3vlmoe": Case(multimodal("qwen3_vl_moe", QWEN3_MOE | {"mlp_only_layers": []})),
    "granite": Case(GRANITE),
    "lfm2": replace(CASES["lfm2_moe"], config=LFM2 | DENSE_LFM2),
    "phi3": changed("phi3", sliding_window=None),
    **{name: CASES[name] for name in UNCHANGED},
}


@pytest.mark.parametrize("kind", [Type[name] for name in TYPES], ids=TYPES)
def test_each_type_gives_the_logits_of_its_weights(kind, tmp_path):
    folder = tiny.write(tmp_path / "model", WIDE | {"num_hidden_layers": 1})
    path = gguf_files.write(folder, tmp_path / "model.gguf", kind)
    expected, own = tiny.reference_logits(folder, IDS), REGRIDDED.get(kind, 0)
    on_mlx = tiny.DENSE_BFLOAT16 if kind == Type.BF16 else FLOAT16_MLX
    tiny.assert_close(tiny.logits(path, "off", IDS), expected, max(own, on_mlx))
    tiny.assert_close(tiny.logits(path, "on", IDS), expected, tiny.ROUNDING_KERNELS)


@pytest.mark.parametrize("case", ARCHITECTURES.values(), ids=ARCHITECTURES)
def test_each_architecture_agrees_in_float32_and_quantised(case, tmp_path):
    folder = case.write(tmp_path / "plain")
    path = gguf_files.write(folder, tmp_path / "plain.gguf")
    assert np.abs(tiny.logits(path, "off", IDS) - tiny.reference_logits(folder, IDS)).max() < 1e-3

    folder = case.write_steered(tmp_path / "steered")
    path = gguf_files.write(folder, tmp_path / "steered.gguf", Type.Q8_0)
    expected = tiny.reference_logits(folder, IDS)
    tiny.assert_close(tiny.logits(path, "on", IDS), expected, case.rounding)
    tiny.assert_close(tiny.logits(path, "off", IDS), expected, tiny.BFLOAT16_MLX)


def mixed(name):
    """As Q4_K_M and Unsloth's files mix types."""
    kinds = {"down_proj": Type.Q6_K, "o_proj": Type.Q5_K, "k_proj": Type.BF16, "v_proj": Type.F32}
    return kinds.get(name.split(".")[-2], Type.Q4_K)


def test_mixed_types_keep_activations_in_float16_on_mlx(tmp_path):
    folder = tiny.write(tmp_path / "model", WIDE)
    found = tiny.logits(gguf_files.write(folder, tmp_path / "model.gguf", mixed), "off", IDS)
    assert np.array_equal(mx.array(found).astype(mx.float16).astype(mx.float32), found)
    tiny.assert_close(found, tiny.reference_logits(folder, IDS), REGRIDDED[Type.Q6_K])


def test_k_quants_of_experts_are_exact_on_the_kernels(tmp_path):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "num_hidden_layers": 1}
    folder = changed("qwen3_moe", mlp_only_layers=[], **sizes).write_steered(tmp_path / "model")
    kinds = {"gate_proj": Type.Q2_K, "up_proj": Type.IQ4_XS, "down_proj": Type.Q3_K}
    path = gguf_files.write(
        folder, tmp_path / "model.gguf", lambda name: kinds.get(name.split(".")[-2], Type.F32)
    )
    expected = tiny.reference_logits(folder, IDS)
    tiny.assert_close(tiny.logits(path, "on", IDS), expected, tiny.ROUNDING_KERNELS)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        # As in GLM-4.7-Flash.
        ("kimi_k2", {"deepseek2.expert_gating_func": None}),
        # As in DeepSeek-R1-0528-Qwen3-8B.
        ("ministral3", {"mistral3.rope.scaling.yarn_attn_factor": 0.878}),
        # As in Granite 4.0 Micro.
        ("granite", {"granite.attention.head_count_kv": [2, 2], "granite.ssm.group_count": 1}),
    ],
)
def test_keys_that_real_files_have_or_lack_change_nothing(name, keys, tmp_path):
    folder = ARCHITECTURES[name].write(tmp_path / "model")
    path = gguf_files.write(folder, tmp_path / "model.gguf", keys=keys)
    assert np.abs(tiny.logits(path, "off", IDS) - tiny.reference_logits(folder, IDS)).max() < 1e-3


@pytest.mark.parametrize("name", ["qwen2", "qwen35", "qwen35moe", "mixtral"])
def test_projections_that_the_converter_joined_give_the_same_logits(name, tmp_path):
    found = []
    for fuses in (False, True):
        folder = ARCHITECTURES[name].write(tmp_path / str(fuses))
        path = gguf_files.write(folder, tmp_path / f"{fuses}.gguf", Type.Q8_0, fuses=fuses)
        found.append(tiny.logits(path, "on", IDS))
    assert np.array_equal(*found)


def test_a_prefix_on_disk_is_found_for_the_same_file_only(tmp_path):
    folder = tiny.write(tmp_path / "model", WIDE)
    path = gguf_files.write(folder, tmp_path / "models/a.gguf", mixed, shards=2)
    other = gguf_files.write(folder, tmp_path / "models/b.gguf", Type.Q8_0)
    disk, replies = tmp_path / "disk", []
    for model in (path, path, other):
        with DiskRunners(model, pipeline(0, 2), [disk]) as runners:
            replies.append(runners.run(request(PROMPT))[0])
            runners.wait_until_saved(len(PROMPT) - 1)
    assert list(map(cached, replies)) == [0, len(PROMPT) - 1, 0]
    assert_same(replies[1:2], replies[:1])


def test_shards_load_by_any_of_them_or_by_their_folder(tmp_path):
    folder = tiny.write(tmp_path / "model", LLAMA)
    expected = tiny.logits(gguf_files.write(folder, tmp_path / "blob"), "on", IDS)
    first = gguf_files.write(folder, tmp_path / "shards/m.gguf", shards=3)
    last = first.with_name("m-00003-of-00003.gguf")
    first.with_name("mmproj-F16.gguf").write_bytes(b"GGUF")
    for path in (first, last, first.parent):
        assert np.array_equal(tiny.logits(path, "on", IDS), expected)
    last.rename(tmp_path / "renamed.gguf")
    with pytest.raises(exo_rs.ExoError, match=f"{last.name} is missing"):
        exo_rs.Model.load(first)
    with pytest.raises(exo_rs.ExoError, match="shard 3 of 3"):
        exo_rs.Model.load(tmp_path / "renamed.gguf")


@pytest.mark.parametrize("kernels", ["on", "off"])
def test_splits_inside_blocks_give_the_plain_answers(kernels, tmp_path):
    folder = tiny.write(tmp_path / "model", WIDE)
    path = gguf_files.write(folder, tmp_path / "model.gguf", mixed, shards=2)
    prompt, env = BRIEF_PROMPTS[3], {"EXO_CPU_KERNELS": kernels}
    asked = requests(BRIEF_PROMPTS, max_tokens=6)[0] | {"prompt": {"tokens": prompt}}
    replies = []
    for split in (pipeline(0, 2), pipeline(0, 1, 2), tensor(1, 1)):
        with Runners(path, split, tmp_path, env=env) as runners:
            replies.append(runners.run(asked))
        # Halves are rounded before they are summed, so ranks may differ by more than in float32.
        tiny.assert_logprobs_follow_reference(folder, prompt, replies[-1][0], tolerance=0.1)
    assert_same(replies[1], replies[0])


ROW = np.ones(64, np.float32), Type.F32
REFUSALS = {
    "architecture mamba is not supported": {"keys": {"general.architecture": "mamba"}},
    "general.type is adapter": {"keys": {"general.type": "adapter"}},
    "embedding or reranking model": {"keys": {"llama.pooling_type": 3}},
    "llama.block_count is missing": {"keys": {"llama.block_count": None}},
    "llama.embedding_length must be a count": {"keys": {"llama.embedding_length": "64"}},
    "llama.rope.dimension_count is 8": {"keys": {"llama.rope.dimension_count": 8}},
    "type longrope is not supported": {"keys": {"llama.rope.scaling.type": "longrope"}},
    "a count for each layer": {"keys": {"llama.attention.head_count_kv": [2]}},
    "do not fit its other settings": {"tensors": {"rope_factors_long.weight": ROW}},
    "does not divide into attn_q": {"tensors": {"blk.0.attn_qkv.bias": ROW}},
    "is past its 1 layers": {"keys": {"llama.block_count": 1}},
    "pre-tokenizer, viking": {"keys": {"tokenizer.ggml.pre": "viking"}},
    "does not join two of its tokens": {"keys": {"tokenizer.ggml.merges": ["a b"]}},
    "an entry for each token": {"keys": {"tokenizer.ggml.token_type": [1]}},
    "blk.0.attn_q.scale is not supported": {"tensors": {"blk.0.attn_q.scale": ROW}},
    "another RoPE scaling": {
        "tensors": {"rope_freqs.weight": (np.arange(8, 0, -1, dtype=np.float32), Type.F32)}
    },
    "no tensor model.layers.1.mlp.up_proj": {"tensors": {"blk.1.ffn_up.weight": None}},
    "output.weight has type IQ2_XXS": {
        "tensors": {"output.weight": (np.zeros((2, 66), np.uint8), Type.IQ2_XXS)}
    },
    "output.weight is damaged": {
        "tensors": {"output.weight": (np.full((tiny.VOCABULARY, 68), 255, np.uint8), Type.Q8_0)}
    },
}


def test_a_file_that_cannot_run_is_refused_with_the_cause(tmp_path):
    folder = tiny.write(tmp_path / "model", LLAMA)
    for number, (cause, changes) in enumerate(REFUSALS.items()):
        with pytest.raises(exo_rs.ExoError, match=cause):
            exo_rs.Model.load(gguf_files.write(folder, tmp_path / f"{number}.gguf", **changes))
    path = gguf_files.write(folder, tmp_path / "cut.gguf")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(exo_rs.ExoError, match=r"cut\.gguf is broken: it is truncated"):
        exo_rs.Model.load(path)


def test_the_layer_of_a_draft_head_is_passed_over(tmp_path):
    folder = ARCHITECTURES["qwen35"].write(tmp_path / "model")
    keys = {"qwen35.block_count": 3, "qwen35.nextn_predict_layers": 1}
    tensors = {"blk.2.nextn.enorm.weight": ROW}
    path = gguf_files.write(folder, tmp_path / "model.gguf", keys=keys, tensors=tensors)
    assert np.abs(tiny.logits(path, "off", IDS) - tiny.reference_logits(folder, IDS)).max() < 1e-3
