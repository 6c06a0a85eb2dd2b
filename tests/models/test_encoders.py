"""Tiny encoders against the vectors that were recorded from transformers."""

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


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mpnet", {"relative_attention_num_buckets": 64}),
        ("mpnet", {"max_position_embeddings": 1 << 20}),
    ],
)
def test_a_variant_that_computes_differently_is_refused(tmp_path, name, changes):
    folder = encoders.write(tmp_path / name, name)
    tiny.reconfigure(folder, changes)
    with pytest.raises(exo_rs.ExoError, match=next(iter(changes))):
        exo_rs.Model.load(folder)
