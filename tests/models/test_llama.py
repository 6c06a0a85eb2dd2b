"""Llama's logits against mlx-lm's, on MLX's operations and on our kernels."""

import mlx.core as mx
import numpy as np
import pytest

import exo_rs
from support import tiny
from support.models import QUESTION
from support.tiny import FLOAT_KERNELS, ROUNDING_KERNELS

LLAMA = {
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 64,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
}
#: More than one page and one chunk of the CPU path.
IDS = tiny.tokens(300)


def logits(folder, kernels, ids=IDS):
    return tiny.logits(folder, kernels, ids)


def assert_close(found, expected, tolerance):
    """Over all logits together, and token by token."""
    assert tiny.relative_error(found, expected) < tolerance
    tiny.assert_close(found, expected, tolerance)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"tie_word_embeddings": True, "num_key_value_heads": 6},
        {"attention_bias": True, "mlp_bias": True, "rope_traditional": True},
        {"hidden_size": 50, "intermediate_size": 77, "head_dim": 22, "vocab_size": 301},
        {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 4.0}},
        {
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 8.0,
                "original_max_position_embeddings": 64,
            }
        },
        {
            "rope_scaling": {
                "rope_type": "yarn",
                "factor": 8.0,
                "original_max_position_embeddings": 256,
            }
        },
        {
            "sliding_window": 40,
            "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        },
    ],
    ids=lambda changes: "-".join(changes) or "plain",
)
def test_float32_logits_agree(tmp_path, changes):
    folder = tiny.write(tmp_path / "model", LLAMA | changes)
    expected = tiny.reference_logits(folder, IDS)
    assert np.abs(logits(folder, "off") - expected).max() < 1e-3
    assert_close(logits(folder, "on"), expected, FLOAT_KERNELS)


@pytest.mark.parametrize(
    "quantization",
    [
        *({"bits": bits, "group_size": 64} for bits in (2, 3, 4, 5, 6, 8)),
        {"bits": 4, "group_size": 32},
        {"bits": 8, "group_size": 128},
        {"bits": 4, "group_size": 32, "mode": "mxfp4"},
        {"bits": 4, "group_size": 16, "mode": "nvfp4"},
        {"bits": 8, "group_size": 32, "mode": "mxfp8"},
        {
            "bits": 4,
            "group_size": 64,
            "model.layers.0.self_attn.v_proj": {"bits": 6, "group_size": 32},
            "model.layers.1.mlp.up_proj": False,
        },
    ],
    ids=lambda quantization: "-".join(map(str, list(quantization.values())[:3])),
)
def test_quantised_logits_agree(tmp_path, quantization):
    folder = tiny.write(tmp_path / "model", LLAMA, quantization=quantization)
    ids = IDS[:24]
    expected = tiny.reference_logits(folder, ids)
    assert np.abs(logits(folder, "off", ids) - expected).max() < 1e-3
    assert_close(logits(folder, "on", ids), expected, ROUNDING_KERNELS)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("quantization", [None, {"bits": 4, "group_size": 64}])
def test_half_precision_models_agree_and_keep_their_type_on_mlx(tmp_path, dtype, quantization):
    folder = tiny.write(tmp_path / "model", LLAMA, dtype=dtype, quantization=quantization)
    ids = IDS[:24]
    expected = tiny.reference_logits(folder, ids)
    assert_close(logits(folder, "on", ids), expected, ROUNDING_KERNELS)

    found = mx.array(logits(folder, "off", ids))
    assert mx.array_equal(found.astype(getattr(mx, dtype)).astype(mx.float32), found)
    model, _ = tiny.load_model(folder)
    theirs = np.array(model(mx.array([ids]))[0].astype(mx.float32))
    assert_close(found, expected, 1.2 * tiny.relative_error(theirs, expected))


@pytest.mark.parametrize("index", [False, True])
def test_sharded_checkpoints_load(tmp_path, index):
    whole = tiny.write(tmp_path / "whole", LLAMA)
    sharded = tiny.write(tmp_path / "sharded", LLAMA, shards=3, index=index)
    assert np.array_equal(logits(sharded, "on"), logits(whole, "on"))


def test_the_real_model_agrees_on_both_paths(model_dir):
    model = exo_rs.Model.load(model_dir, kernels="on")
    ids = model.encode(model.render(QUESTION))[-12:]
    expected = tiny.reference_logits(model_dir, ids)
    assert_close(model.logits(ids), expected, ROUNDING_KERNELS)
    # MLX computes this one in bfloat16, as mlx-lm does.
    theirs = np.array(tiny.load_model(model_dir)[0](mx.array([ids]))[0].astype(mx.float32))
    ours = logits(model_dir, "off", ids)
    assert_close(ours, expected, 1.2 * tiny.relative_error(theirs, expected))


UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize("kernels", ["on", "off"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda weights: {name: weights[name] for name in weights if name != UP},
            f"has no tensor {UP}",
        ),
        (lambda weights: weights | {UP: weights[UP].T}, rf"{UP} has shape \[128, 384\]"),
        (lambda weights: weights | {UP: weights[UP].astype(mx.int32)}, f"{UP} has type I32"),
    ],
)
def test_a_broken_tensor_is_named(tmp_path, kernels, change, message):
    folder = tiny.write(tmp_path / "model", LLAMA)
    tiny.rewrite(folder, change)
    with pytest.raises(exo_rs.UnavailableError, match=message):
        exo_rs.Model.load(folder, kernels=kernels)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "abacus"}, '"abacus" is not supported; these are: .*llama'),
        ({"hidden_size": "wide"}, "hidden_size: invalid type"),
        ({"num_attention_heads": 0}, "num_attention_heads must be between"),
        ({"num_key_value_heads": 4}, "6 attention heads cannot share 4"),
        ({"intermediate_size": None}, "intermediate_size is missing"),
        ({"rope_scaling": {"type": "spiral"}}, '"spiral" is not supported'),
    ],
)
def test_a_bad_config_names_its_key(tmp_path, changes, message):
    folder = tiny.write(tmp_path / "model", LLAMA)
    tiny.reconfigure(folder, changes)
    with pytest.raises(exo_rs.UnavailableError, match=message):
        exo_rs.Model.load(folder)


@pytest.mark.parametrize("kernels", ["on", "off"])
@pytest.mark.parametrize("temperature", [0, 0.7])
def test_weights_that_are_not_numbers_fail_the_request_alone(kernels, temperature, tmp_path):
    folder = tiny.write(tmp_path / "model", LLAMA)
    name = "model.embed_tokens.weight"
    poisoned = mx.arange(tiny.VOCABULARY)[:, None] == 7
    tiny.rewrite(
        folder, lambda weights: weights | {name: mx.where(poisoned, mx.nan, weights[name])}
    )
    model = exo_rs.Model.load(folder, kernels=kernels)
    with pytest.raises(exo_rs.InternalError, match="not a number"):
        model.complete([1, 7, 2], max_tokens=4, temperature=temperature).read()
    assert len(list(model.complete([1, 2], max_tokens=1))) == 1
