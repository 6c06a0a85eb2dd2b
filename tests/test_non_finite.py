"""Weights that are not numbers give an error, and only to the requests that meet them."""

import mlx.core as mx
import pytest

import exo_rs
from models.test_embedding_models import change_tensors
from models.test_llama import LLAMA
from support import tiny
from support.models import variant_of
from support.runners import Runners, pipeline, tensor, token_ids

both_paths = pytest.mark.parametrize("kernels", ["on", "off"])
#: No prompt holds this token by chance.
BAD = tiny.END + 5
FOUR_BITS = {"bits": 4, "group_size": 64}


def with_value(weights, name, value, row):
    tensor = weights[name]
    tensor[(row, 0)[: tensor.ndim]] = value
    return weights | {name: tensor}


def spoil(folder, name, value, row=0):
    tiny.rewrite(folder, lambda weights: with_value(weights, name, value, row))
    return folder


def request(tokens, temperature):
    sampling = {"temperature": temperature, "seed": 1, "logit_bias": {str(BAD): -100}}
    common = {"max_tokens": 8, "bench": True, "speculate": False}
    return {"prompt": {"tokens": tokens}, "sampling": sampling} | common


@both_paths
@pytest.mark.parametrize(
    ("split", "value"),
    [(pipeline(0, 3), mx.nan), (pipeline(0, 1, 3), mx.inf), (tensor(2, 1), mx.nan)],
    ids=["whole", "pipeline", "tensor"],
)
def test_only_the_bad_sequence_of_a_batch_fails(kernels, split, value, tmp_path):
    folder = spoil(tiny.write(tmp_path / "model", LLAMA), "model.embed_tokens.weight", value, BAD)
    opening = tiny.tokens(40)
    bad_tokens = [*opening, BAD, *tiny.tokens(300, 1)]
    with Runners(folder, split, tmp_path, env={"EXO_CPU_KERNELS": kernels}) as runners:
        for temperature in (0, 0.7):
            good = [request(tokens, temperature) for tokens in ([*opening, 3], tiny.tokens(9, 2))]
            alone = runners.run(*(each | {"use_prefix_cache": False} for each in good))
            failed, *others = runners.run(request(bad_tokens, temperature), *good)
            assert token_ids(failed) == [] and "not a number" in failed[-1]["message"]
            assert list(map(token_ids, others)) == list(map(token_ids, alone))
            assert all(len(token_ids(events)) == 8 for events in others)

        runners.run(request(bad_tokens, 0))
        (after,) = runners.run(request([*opening, 4], 0))
        assert after[-1]["usage"]["cached_tokens"] == 0


@both_paths
@pytest.mark.parametrize("value", [mx.nan, mx.inf])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("model.layers.1.self_attn.k_proj.weight", {}),
        ("model.layers.1.self_attn.v_proj.weight", {"dtype": "float16"}),
        ("model.layers.2.mlp.down_proj.weight", {"dtype": "bfloat16"}),
        ("model.layers.0.mlp.up_proj.scales", {"quantization": FOUR_BITS}),
        ("model.layers.0.self_attn.q_proj.scales", {"quantization": FOUR_BITS}),
        ("model.norm.weight", {"quantization": FOUR_BITS, "dtype": "bfloat16"}),
    ],
)
def test_one_bad_weight_anywhere_is_an_error(kernels, value, name, options, tmp_path):
    folder = spoil(tiny.write(tmp_path / "model", LLAMA, **options), name, value)
    for kv_bits, temperature in [(16, 0), (8, 0.7)]:
        model = exo_rs.Model.load(folder, kernels=kernels, kv_bits=kv_bits)
        with pytest.raises(exo_rs.InternalError, match="not a number"):
            model.complete(tiny.tokens(9), max_tokens=4, temperature=temperature).read()


@both_paths
@pytest.mark.parametrize("value", [mx.nan, mx.inf])
def test_only_the_bad_input_of_an_embedding_model_fails(minilm_dir, kernels, value, tmp_path):
    folder = variant_of(minilm_dir, tmp_path, "me/copy")
    name, bad = "embeddings.word_embeddings.weight", 2000
    change_tensors(folder, lambda weights: with_value(weights, name, value, bad))
    inputs = [[101, 3000, 102], [101, bad, 102], [101, 3000, 102]]
    with Runners(folder, pipeline(0, 6), tmp_path, env={"EXO_CPU_KERNELS": kernels}) as runners:
        first, failed, last = runners.run(
            *({"prompt": {"embed": {"inputs": [it]}}} for it in inputs)
        )
    assert "not a number" in failed[-1]["message"]
    assert first[-1]["type"] == last[-1]["type"] == "finished"
