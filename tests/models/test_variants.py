"""Models that differ from one in `cases.py` only in their names, keys, files or cache."""

import json
from dataclasses import replace

import mlx.core as mx
import pytest

import exo_rs
from models import towers
from models.cases import CASES, GEMMA4, QWEN3_MOE, SCALED_KEYS, multimodal, text_of
from models.test_towers import TOLERANCES, error_of
from support import layouts, margins, tiny
from support.equivalence import assert_all_agree
from support.runners import pipeline, tensor

both_paths = pytest.mark.parametrize("kernels", ["on", "off"])
IDS = tiny.tokens(40)
LIMITS = {"on": tiny.FLOAT_KERNELS, "off": 1e-4}


def with_unused(weights, *names):
    return weights | {name: mx.ones((4, 4)) for name in names}


@both_paths
def test_gemma4_unified_takes_text(kernels, tmp_path):
    text = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    config = multimodal("gemma4_unified", text | {"use_bidirectional_attention": "vision"})
    folder = tiny.write(tmp_path / "model", config, adjust=SCALED_KEYS)
    expected = tiny.reference_logits(folder, IDS)
    # transformers has no such key for this model, and mlx-lm needs it.
    del text_of(config)["hidden_size_per_layer_input"]
    tiny.reconfigure(folder, config | {"vision_config": {}, "audio_config": {}})
    others = (
        "model.vision_embedder.patch_dense.weight",
        "model.embed_vision.embedding_projection.weight",
        "model.embed_audio.embedding_projection.weight",
    )
    tiny.rewrite(folder, lambda weights: with_unused(layouts.multimodal_names(weights), *others))
    tiny.assert_close(tiny.logits(folder, kernels, IDS), expected, LIMITS[kernels])
    assert_all_agree(folder, kernels, tmp_path, [pipeline(0, 1, 2), tensor(1, 1)], brief=True)


def qwen3_vl_moe(folder, size, **options):
    """Returns the folder in the publisher's layout, with clear tokens and mlx-lm's logits."""
    rope = {"rope_type": "default", "mrope_section": [4, 2, 2]}
    text = QWEN3_MOE | {"moe_intermediate_size": size, "rope_scaling": rope}
    tiny.write(folder, multimodal("qwen3_vl_moe", text), **options)
    ids = margins.clear_tokens(folder, 12, margins.ROUNDED_INPUTS)
    expected = tiny.reference_logits(folder, ids)
    tiny.rewrite(folder, lambda it: layouts.multimodal_names(layouts.transposed_experts(it)))
    return folder, ids, expected


@pytest.mark.parametrize(
    ("size", "dtype"),
    [(32, "float32"), (64, "float32"), (40, "bfloat16")],
    ids=["square-gate-up", "square-down", "bfloat16"],
)
def test_qwen3_vls_transposed_experts_agree(size, dtype, tmp_path):
    folder, ids, expected = qwen3_vl_moe(tmp_path / "model", size, dtype=dtype)
    for kernels, limit in LIMITS.items():
        limit = limit if dtype == "float32" else tiny.DENSE_BFLOAT16
        tiny.assert_close(tiny.logits(folder, kernels, ids), expected, limit)


@both_paths
def test_tensor_ranks_divide_transposed_experts(kernels, tmp_path):
    folder, _, _ = qwen3_vl_moe(tmp_path / "model", 40)
    assert_all_agree(folder, kernels, tmp_path, [tensor(1, 1)], brief=True)


def test_a_tower_is_read_from_the_subfolder_that_the_index_names(tmp_path):
    folder, sidecar = towers.write(tmp_path / "model", "qwen3_5"), "optiq/optiq_vision.safetensors"
    (folder / "optiq").mkdir()
    places = {}

    def move_tower(weights):
        tower = {name: weights.pop(name) for name in list(weights) if ".visual." in name}
        mx.save_safetensors(str(folder / sidecar), tower)
        places.update(dict.fromkeys(weights, "model.safetensors") | dict.fromkeys(tower, sidecar))
        return weights

    tiny.rewrite(folder, move_tower)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert error_of(folder, "qwen3_5", "on") < TOLERANCES["on"]


def converted_step(weights):
    return {f"language_model.{name}": value for name, value in weights.items()}


def published_step(weights):
    """With the first of its layers for multi-token prediction."""
    return with_unused(layouts.step3p5(weights), "model.layers.3.eh_proj.weight")


@pytest.mark.parametrize(
    ("kernels", "layout"), [("on", published_step), ("off", converted_step)], ids=["on", "off"]
)
def test_step3p7_takes_text_as_step3p5_does(kernels, layout, tmp_path):
    folder = CASES["step3p5"].write(tmp_path / "model")
    ids = margins.clear_tokens(folder, len(IDS), margins.FLOAT16_CACHE)
    expected = tiny.reference_logits(folder, ids)
    text = json.loads((folder / "config.json").read_text())
    config = {"model_type": "step3p7", "text_config": text, "vision_config": {"width": 4}}
    (folder / "config.json").write_text(json.dumps(config))
    tower = "vision_model.transformer.resblocks.0.ln_1.weight", "vit_large_projector.weight"
    tiny.rewrite(folder, lambda weights: with_unused(layout(weights), *tower))
    for path, limit in LIMITS.items():
        tiny.assert_close(tiny.logits(folder, path, ids), expected, limit)
    assert_all_agree(folder, kernels, tmp_path, [pipeline(0, 1, 3), tensor(1, 1)], brief=True)


@both_paths
def test_values_narrower_than_keys_are_cached_in_8_bits(kernels, tmp_path):
    case = CASES["mimo_v2_flash"]
    widths = {"head_dim": 64, "swa_head_dim": 64, "partial_rotary_factor": 0.25}
    folder = replace(case, config=case.config | widths).write_steered(tmp_path / "model")
    compact = exo_rs.Model.load(folder, kernels=kernels, kv_bits=8).logits(IDS)
    wide = tiny.logits(folder, kernels, IDS)
    assert tiny.relative_error(compact, wide) > 0
    tiny.assert_close(compact, wide, tiny.ROUNDING_KERNELS)
