"""Every architecture against mlx-lm and against its own plain run, on both compute paths."""

import mlx.core as mx
import numpy as np
import pytest

import exo_rs
from models.cases import CASES, SLIDING, SMALL, text_of
from support import margins, tiny
from support.equivalence import assert_all_agree
from support.models import folder_name
from support.runners import pipeline, tensor

#: More than one page, and one chunk of the CPU path.
IDS = tiny.tokens(270)
FOUR_BITS = {"bits": 4, "group_size": 32}

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@every_case
def test_float32_logits_agree(case, tmp_path):
    folder = case.write(tmp_path / "model")
    ids = margins.clear_tokens(folder, len(IDS), margins.FLOAT16_CACHE)
    tiny.assert_both_paths_agree(folder, ids, tiny.FLOAT_KERNELS)


@every_case
def test_quantised_logits_agree(case, tmp_path):
    folder = case.write_steered(tmp_path / "model", quantization=FOUR_BITS)
    tiny.assert_both_paths_agree(folder, IDS[:40], case.rounding)


@every_case
@pytest.mark.parametrize("quantization", [None, FOUR_BITS], ids=["dense", "quantised"])
def test_bfloat16_agrees_and_stays_bfloat16_on_mlx(case, quantization, tmp_path):
    folder = case.write_steered(tmp_path / "model", dtype="bfloat16", quantization=quantization)
    ids = IDS[:24]
    expected = tiny.reference_logits(folder, ids)
    on, off = (case.rounding, tiny.BFLOAT16_MLX) if quantization else [tiny.DENSE_BFLOAT16] * 2
    tiny.assert_close(tiny.logits(folder, "on", ids), expected, on)
    found = tiny.logits(folder, "off", ids)
    assert np.array_equal(mx.array(found).astype(mx.bfloat16).astype(mx.float32), found)
    tiny.assert_close(found, expected, off)


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].publish])
def test_the_publishers_layout_gives_the_same_logits(name, tmp_path):
    case, ids = CASES[name], IDS[:8]
    folder = case.write(tmp_path / "model")
    expected = {kernels: tiny.logits(folder, kernels, ids) for kernels in ("on", "off")}
    tiny.rewrite(folder, case.publish)
    for kernels, logits in expected.items():
        # Adding one to a norm's weight again rounds it, and float16 keys may amplify that.
        assert np.abs(tiny.logits(folder, kernels, ids) - logits).max() < 1e-3


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "mistral"},
        {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 0},
    ],
    ids=["mistral", "qwen2"],
)
def test_a_window_that_mlx_lm_ignores_acts_as_llamas_does(config, tmp_path):
    folder = tiny.write(tmp_path / "model", SMALL | config | {"sliding_window": 8})
    found, unbounded = tiny.logits(folder, "on", IDS[:20]), tiny.reference_logits(folder, IDS[:20])
    assert tiny.token_errors(found[:8], unbounded[:8]).max() < tiny.FLOAT_KERNELS
    assert tiny.relative_error(found[8:], unbounded[8:]) > 0.1
    tiny.reconfigure(folder, {"model_type": "llama", "layer_types": [SLIDING, SLIDING]})
    assert np.array_equal(found, tiny.logits(folder, "on", IDS[:20]))


def test_gpt_oss_blends_yarn_between_unrounded_bounds(tmp_path):
    """Its config sets `truncate` to false. mlx-lm ignores that, so it is given the periods."""
    folder, ids = CASES["gpt_oss"].write(tmp_path / "model"), IDS[:40]
    scaling = CASES["gpt_oss"].config["rope_scaling"]
    tiny.reconfigure(folder, {"rope_scaling": scaling | {"truncate": False}})
    periods = 500.0 ** (np.arange(8) / 8)
    turns = scaling["original_max_position_embeddings"] / (2 * np.pi * periods)
    kept = np.clip(np.log(turns) / np.log(32), 0, 1)
    model, _ = tiny.load_model(folder)
    for layer in model.layers:
        layer.self_attn.rope._freqs = mx.array(periods / (kept + (1 - kept) / scaling["factor"]))
    expected = np.array(model(mx.array([ids]))[0])
    assert np.abs(tiny.reference_logits(folder, ids) - expected).max() > 0.01
    assert np.abs(tiny.logits(folder, "off", ids) - expected).max() < 1e-3


def test_a_node_places_and_serves_each_from_its_files_alone(cluster, tmp_path):
    root, options = tmp_path / "models", {"max_tokens": 6, "temperature": 0}
    folders = {name: CASES[name].write(root / folder_name(f"tiny/{name}")) for name in CASES}
    node = cluster.start(models=root)
    for name, folder in folders.items():
        expected = "".join(p.text for p in exo_rs.Model.load(folder).complete(IDS[:9], **options))
        reply = node.post("/v1/completions", model=f"tiny/{name}", prompt=IDS[:9], **options)
        assert reply["choices"][0]["text"] == expected, name


@every_case
@pytest.mark.parametrize("kernels", ["on", "off"])
def test_batching_caching_and_splits_give_the_plain_answers(case, kernels, tmp_path):
    layers = text_of(case.config)["num_hidden_layers"]
    splits = [pipeline(0, case.cut, layers), tensor(1, 1)]
    folder = case.write(tmp_path / "model")
    tiny.reconfigure(folder, case.served)
    assert_all_agree(folder, kernels, tmp_path, splits, brief=True)
