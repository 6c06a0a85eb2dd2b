"""Tiny encoders against the vectors that were recorded from transformers."""

import json

import numpy as np
import pytest

import exo_rs
from models import encoders
from support import tiny


@pytest.mark.parametrize("kernels", ["on", "off"])
@pytest.mark.parametrize("name", encoders.EMBEDDERS)
def test_vectors_match_transformers(tmp_path, name, kernels):
    model = exo_rs.Model.load(encoders.write(tmp_path / name, name), kernels=kernels)
    expected = encoders.recorded(name)
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    errors = np.linalg.norm(np.asarray(model.embed(encoders.TEXTS)) - expected, axis=1)
    assert errors.max() < {"on": tiny.FLOAT_KERNELS, "off": 1e-5}[kernels]


def test_nomics_own_keys_give_the_same_model(tmp_path):
    folder = encoders.write(tmp_path / "nomic", "nomic")
    expected = np.array(exo_rs.Model.load(folder).embed(encoders.TEXTS))
    config = {"model_type": "nomic_bert", "vocab_size": 260, "activation_function": "swiglu"}
    config |= {"n_embd": 64, "n_head": 4, "n_inner": 96, "n_layer": 2, "layer_norm_epsilon": 1e-5}
    config |= {"n_positions": 8192, "max_trained_positions": 2048, "rotary_scaling_factor": 2}
    config |= {"rotary_emb_base": 1000, "rotary_emb_fraction": 1.0, "rotary_emb_scale_base": None}
    config |= dict.fromkeys(["causal", "prenorm", "qkv_proj_bias", "mlp_fc1_bias"], False)
    (folder / "config.json").write_text(json.dumps(config))
    model = exo_rs.Model.load(folder)
    assert np.array_equal(model.embed(encoders.TEXTS), expected)
    assert model.context_length == 2048
    tiny.reconfigure(folder, {"rotary_emb_base": 10_000})
    assert not np.allclose(exo_rs.Model.load(folder).embed(encoders.TEXTS), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("nomic", {"moe_every_n_layers": 2}),
        ("nomic", {"prenorm": True}),
        ("nomic", {"activation_function": "gelu"}),
        ("mpnet", {"relative_attention_num_buckets": 64}),
        ("mpnet", {"max_position_embeddings": 1 << 20}),
    ],
)
def test_a_variant_that_computes_differently_is_refused(tmp_path, name, changes):
    folder = encoders.write(tmp_path / name, name)
    tiny.reconfigure(folder, changes)
    with pytest.raises(exo_rs.ExoError, match=next(iter(changes))):
        exo_rs.Model.load(folder)
