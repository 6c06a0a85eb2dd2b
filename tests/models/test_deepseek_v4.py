"""DeepSeek V4 against transformers' recorded logits, and against its own plain run."""

from functools import partial

import mlx.core as mx
import numpy as np
import pytest

import exo_rs
from models.deepseek_v4 import COLUMNS, IDS, RECORDED, converted, publish, write, write_steered
from support import layouts, tiny
from support.decoding import checked_reply
from support.equivalence import assert_all_agree
from support.models import folder_name
from support.runners import pipeline, tensor

both_paths = pytest.mark.parametrize("kernels", ["on", "off"])
#: The first seed on which the indexer has no near tie. A change to the model needs another.
CLEAR_IDS = tiny.tokens(len(IDS), seed=18)


def exo_names(weights):
    """As in the conversions that the catalogue lists."""
    return layouts.renamed(weights, ("attn_hc.", "hc_attn."), ("ffn_hc.", "hc_ffn."))


@pytest.mark.parametrize("layout", [dict, exo_names, publish], ids=["mlx", "exo", "publisher"])
def test_float32_logits_agree(layout, tmp_path):
    folder, expected = write(tmp_path / "model", layout), np.load(RECORDED)
    assert np.abs(tiny.logits(folder, "off", IDS)[:, :COLUMNS] - expected).max() < 1e-3
    # The recorded tokens have near ties, so the kernels are held to MLX's path on other ones.
    found, expected = (tiny.logits(folder, kernels, CLEAR_IDS) for kernels in ("on", "off"))
    assert tiny.token_errors(found, expected).max() < tiny.FLOAT_KERNELS


def test_the_indexer_has_no_near_tie_on_the_clear_tokens(tmp_path):
    """mlx-lm cannot show this model's scores, so the indexer's weights are moved about as far as
    float16 rounds its keys. They only rank, so the logits stay unless a choice changes."""
    expected = tiny.logits(write(tmp_path / "model"), "off", CLEAR_IDS)
    for seed in range(3):
        folder = write(tmp_path / f"moved{seed}", partial(move_indexer, seed))
        assert np.abs(tiny.logits(folder, "off", CLEAR_IDS) - expected).max() < 1e-3


def move_indexer(seed, weights):
    generator = np.random.default_rng(seed)
    moved = dict(weights)
    for name in (name for name in weights if "indexer" in name):
        moved[name] = weights[name] * mx.array(generator.normal(1, 3e-4, weights[name].shape))
    return moved


def test_quantised_logits_agree(tmp_path):
    ids = IDS[:30]
    expected = tiny.logits(
        write_steered(tmp_path / "floats", converted(mx.float32, False)), "off", ids
    )
    folder = write_steered(tmp_path / "codes", converted(mx.float32, True))
    assert np.abs(tiny.logits(folder, "off", ids) - expected).max() < 1e-3
    tiny.assert_close(tiny.logits(folder, "on", ids), expected, tiny.ROUNDING_KERNELS)


def test_bfloat16_agrees_and_stays_bfloat16_on_mlx(tmp_path):
    ids = IDS[:40]
    expected = tiny.logits(
        write_steered(tmp_path / "floats", converted(mx.bfloat16, False)), "off", ids
    )
    folder = write_steered(tmp_path / "codes", converted(mx.bfloat16, True))
    found = {kernels: tiny.logits(folder, kernels, ids) for kernels in ("on", "off")}
    assert np.array_equal(
        mx.array(found["off"]).astype(mx.bfloat16).astype(mx.float32), found["off"]
    )
    tiny.assert_close(found["on"], expected, tiny.ROUNDING_KERNELS)
    tiny.assert_close(found["off"], expected, tiny.BFLOAT16_MLX)


@both_paths
def test_a_reply_agrees_with_one_pass_over_it(kernels, tmp_path):
    model = exo_rs.Model.load(write(tmp_path / "model"), kernels=kernels)
    # The first reply outgrows what the indexer keeps, and the second completes a long run.
    checked_reply(model, IDS[:2], 40)
    reply, _ = checked_reply(model, IDS[100:220], 12)
    # Cutting back into that run takes its entry away.
    assert checked_reply(model, [*IDS[100:220], *reply[:5], tiny.END, 1], 4)[1] == 125


@both_paths
def test_batching_caching_and_splits_give_the_plain_answers(kernels, tmp_path):
    splits = [pipeline(0, 1, 3), tensor(1, 1)]
    assert_all_agree(write(tmp_path / "model"), kernels, tmp_path, splits, brief=True)


def test_a_node_places_and_serves_it_under_the_publishers_names(cluster, tmp_path):
    folder = write(tmp_path / "models" / folder_name("tiny/v4"), publish)
    options = {"max_tokens": 6, "temperature": 0}
    expected = "".join(p.text for p in exo_rs.Model.load(folder).complete(IDS[:9], **options))
    node = cluster.start(models=folder.parent)
    reply = node.post("/v1/completions", model="tiny/v4", prompt=IDS[:9], **options)
    assert reply["choices"][0]["text"] == expected


@both_paths
@pytest.mark.parametrize("expert", [-1, 6])
def test_a_table_that_names_no_expert_is_refused(kernels, expert, tmp_path):
    name = "model.layers.0.ffn.gate.tid2eid"
    folder = write(tmp_path / "model", lambda all: all | {name: all[name] * 0 + expert})
    with pytest.raises(exo_rs.UnavailableError, match=f"{name} names expert {expert}"):
        exo_rs.Model.load(folder, kernels=kernels)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"compress_ratios": None}, "compress_ratios is missing"),
        ({"compress_ratios": [0, 4]}, "compress_ratios has no entry for layer 2"),
        ({"compress_ratios": [0, 4, 64]}, "compressor.ape has shape"),
        ({"o_groups": 3}, "must be a multiple of o_groups"),
        ({"qk_rope_head_dim": 24}, "at least qk_rope_head_dim"),
        ({"hc_sinkhorn_iters": 10**6}, "hc_sinkhorn_iters must be at most"),
        ({"num_hash_layers": 2}, "has no tensor model.layers.1.ffn.gate.tid2eid"),
    ],
)
def test_a_bad_config_is_explained(tmp_path, changes, message):
    folder = write(tmp_path / "model")
    tiny.reconfigure(folder, changes)
    with pytest.raises(exo_rs.UnavailableError, match=message):
        exo_rs.Model.load(folder)
