"""The comparisons that the other tests rely on fail when they should."""

import mlx.core as mx
import numpy as np
import pytest

from models.cases import CASES, TOP_K, text_of
from support import margins, tiny

WITH_EXPERTS = [name for name, case in CASES.items() if text_of(case.config).keys() & TOP_K]


@pytest.mark.parametrize("token", [0, 137, 269])
@pytest.mark.parametrize("fault", [0.3, np.nan])
def test_one_wrong_token_fails_the_widest_limit(token, fault):
    generator = np.random.default_rng(0)
    expected = generator.standard_normal((270, tiny.VOCABULARY))
    found = expected + 0.01 * generator.standard_normal(expected.shape)
    tiny.assert_close(found, expected, tiny.BFLOAT16_MLX)
    found[token] += fault * generator.standard_normal(tiny.VOCABULARY)
    with pytest.raises(AssertionError, match=f"token {token} of 270"):
        tiny.assert_close(found, expected, tiny.BFLOAT16_MLX)


@pytest.mark.parametrize("name", ["qwen3_moe", "glm4_moe", "deepseek_v32"])
def test_near_ties_are_seen_and_avoided(name, tmp_path):
    folder = CASES[name].write(tmp_path / "model")
    tiny.reconfigure(folder, CASES[name].served)
    model, _ = tiny.load_model(folder)
    assert margins.narrowest(model, tiny.tokens(30)).min() < 0.05
    assert margins.narrowest(model, margins.clear_tokens(folder, 30, 0.05)).min() >= 0.05


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_a_steered_router_has_a_wide_margin_after_quantisation(name, tmp_path):
    quantization = {"bits": 4, "group_size": 32}
    folder = CASES[name].write_steered(
        tmp_path / "model", dtype="bfloat16", quantization=quantization
    )
    # Groups without a chosen expert may tie, and it does not matter which of them is kept.
    tiny.reconfigure(folder, {"n_group": 1, "topk_group": 1})
    model, _ = tiny.load_model(folder)
    model.set_dtype(mx.float32)
    assert margins.narrowest(model, tiny.tokens(40)).min() > 0.4
