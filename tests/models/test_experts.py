"""Experts in every format, split unevenly, and broken."""

import mlx.core as mx
import numpy as np
import pytest

import exo_rs
from models.cases import CASES, QWEN3_MOE
from support import layouts, margins, tiny
from support.equivalence import requests
from support.runners import Runners, tensor

#: Enough for MLX's path to sort the rows by expert; the splits' single tokens are not sorted.
IDS = tiny.tokens(24)
MXFP4 = {"bits": 4, "group_size": 32, "mode": "mxfp4"}
EXPERTS = "model.layers.1.mlp"


def assert_both_paths_agree(folder):
    ids = margins.clear_tokens(folder, len(IDS), margins.ROUNDED_INPUTS)
    tiny.assert_both_paths_agree(folder, ids, tiny.ROUNDING_KERNELS)


def assert_split_follows_reference(folder, reference, logs):
    request = requests()[3] | {"max_tokens": 6}
    with Runners(folder, tensor(1, 2), logs, env={"EXO_CPU_KERNELS": "off"}) as runners:
        (events,) = runners.run(request | {"sampling": {"temperature": 0}})
    tiny.assert_logprobs_follow_reference(reference, request["prompt"]["tokens"], events, 1e-3)


@pytest.mark.parametrize(
    "quantization",
    [
        *({"bits": bits, "group_size": 64} for bits in (2, 3, 5, 6, 8)),
        {"bits": 4, "group_size": 128},
        MXFP4,
        {"bits": 4, "group_size": 16, "mode": "nvfp4"},
        {"bits": 8, "group_size": 32, "mode": "mxfp8"},
        MXFP4
        | {
            f"{EXPERTS}.gate": {"bits": 8, "group_size": 64},
            f"{EXPERTS}.switch_mlp.down_proj": {"bits": 6, "group_size": 32},
            f"{EXPERTS}.switch_mlp.up_proj": False,
        },
    ],
    ids=lambda quantization: "-".join(map(str, quantization.values()))[:24],
)
def test_quantised_experts_agree(tmp_path, quantization):
    config = QWEN3_MOE | {"hidden_size": 128, "moe_intermediate_size": 128, "norm_topk_prob": False}
    folder = tiny.write(tmp_path / "model", config, quantization=quantization)
    assert_both_paths_agree(folder)


def test_compressed_tensors_equal_their_affine_form(tmp_path):
    def symmetric(weights):
        scales = {name: value for name, value in weights.items() if name.endswith(".scales")}
        return weights | {name[:-6] + "biases": -8 * value for name, value in scales.items()}

    affine, packed = (
        tiny.write(tmp_path / name, QWEN3_MOE, quantization={"bits": 4, "group_size": 32})
        for name in ("affine", "packed")
    )
    tiny.rewrite(affine, symmetric)
    tiny.rewrite(
        packed, lambda all: layouts.compressed_tensors(layouts.separate_experts(symmetric(all)))
    )
    assert_both_paths_agree(affine)
    for kernels in ("on", "off"):
        assert np.array_equal(tiny.logits(packed, kernels, IDS), tiny.logits(affine, kernels, IDS))
    assert_split_follows_reference(packed, affine, tmp_path)


def test_gpt_oss_loads_as_published(tmp_path):
    folder = CASES["gpt_oss"].write_steered(tmp_path / "model", quantization=MXFP4)
    tiny.rewrite(folder, layouts.gpt_oss_blocks)
    tiny.assert_both_paths_agree(folder, IDS, tiny.ROUNDING_KERNELS)
    assert_split_follows_reference(folder, folder, tmp_path)


def test_ranks_that_copy_a_key_head_normalise_it_alike(tmp_path):
    config = CASES["minimax_m2"].config | {"num_key_value_heads": 1, "num_attention_heads": 3}
    folder = tiny.write(tmp_path / "model", config)
    assert_split_follows_reference(folder, folder, tmp_path)


THIRD = f"{EXPERTS}.experts.3.up_proj"


@pytest.mark.parametrize("kernels", ["on", "off"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": None}, f"has no tensor {THIRD}.weight"),
        ({"weight": mx.zeros((64, 32))}, rf"{THIRD}.weight has shape \[64, 32\]"),
        ({"weight": mx.zeros((64, 64), mx.float16)}, f"{THIRD}.weight is not stored as"),
        ({"weight_scale_inv": mx.ones((1, 1))}, "weight_scale_inv belongs to .* not supported"),
        ({"weight_zero_point": mx.ones((8, 2))}, "weight_zero_point belongs to"),
    ],
)
def test_a_broken_expert_is_named(tmp_path, kernels, changes, message):
    def change(weights):
        weights = layouts.separate_experts(weights)
        weights |= {f"{THIRD}.{name}": value for name, value in changes.items()}
        return {name: value for name, value in weights.items() if value is not None}

    folder = tiny.write(tmp_path / "model", QWEN3_MOE)
    tiny.rewrite(folder, change)
    with pytest.raises(exo_rs.UnavailableError, match=message):
        exo_rs.Model.load(folder, kernels=kernels)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen3_moe", {"num_experts_per_tok": 7}, "cannot choose 7 of 6 experts"),
        ("glm4_moe", {"n_group": 5}, "12 experts cannot form 5 equal groups"),
        ("glm4_moe", {"scoring_func": "softmax"}, 'scoring_func "softmax" is not supported'),
        ("glm4_moe", {"partial_rotary_factor": 2}, "partial_rotary_factor must be"),
        ("gpt_oss", {"layer_types": ["full_attention"]}, "layer_types has no entry for layer 1"),
        ("step3p5", {"moe_layers_enum": "1,two"}, "moe_layers_enum: invalid digit"),
    ],
)
def test_a_bad_config_is_explained(tmp_path, name, changes, message):
    folder = CASES[name].write(tmp_path / "model")
    tiny.reconfigure(folder, changes)
    with pytest.raises(exo_rs.UnavailableError, match=message):
        exo_rs.Model.load(folder)
