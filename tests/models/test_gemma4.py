"""What Gemma's small models add: caches that layers share, and inputs that ranks pass on."""

from dataclasses import replace

import pytest

import exo_rs
from models.cases import CASES, FULL, SLIDING, multimodal
from support import tiny
from support.runners import Runners, pipeline

SHARED = CASES["gemma4-shared"]
CHANGES = {"head_dim": 32, "layer_types": [SLIDING, FULL, SLIDING, FULL, SLIDING]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its last layer reads the cache of its third."""
    text = SHARED.config["text_config"] | CHANGES | {"num_kv_shared_layers": 1}
    case = replace(SHARED, config=multimodal("gemma4", text))
    return case.write(tmp_path_factory.mktemp("gemma") / "model")


@pytest.mark.parametrize("env", [{}, {"EXO_PIPELINE_OVER_MLX": 1}], ids=["zenoh", "mlx"])
def test_a_middle_rank_passes_the_later_inputs_on(folder, env, tmp_path):
    # Long enough for the sliding caches to forget their first page.
    prompt = tiny.tokens(380)
    request = {"prompt": {"tokens": prompt}, "max_tokens": 8, "bench": True, "top_logprobs": 0}
    with Runners(folder, pipeline(0, 1, 2, 5), tmp_path, env=env) as runners:
        (events,) = runners.run(request | {"sampling": {"seed": 1}})
    tiny.assert_logprobs_follow_reference(folder, prompt, events)


def test_a_cut_between_a_cache_and_its_reader_is_refused(folder, tmp_path):
    with pytest.raises(RuntimeError):
        Runners(folder, pipeline(0, 3, 5), tmp_path)
    assert any("layer 4 reads the cache of" in log.read_text() for log in tmp_path.iterdir())


@pytest.mark.parametrize("kernels", ["on", "off"])
def test_an_8_bit_cache_is_shared_too(folder, kernels):
    ids = tiny.tokens(40)
    compact = exo_rs.Model.load(folder, kernels=kernels, kv_bits=8).logits(ids)
    wide = tiny.logits(folder, kernels, ids)
    assert 0 < tiny.relative_error(compact, wide) < 0.03
    tiny.assert_close(compact, wide, 0.03)
