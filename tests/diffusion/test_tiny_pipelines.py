"""That the tiny pipelines are those that were recorded, and that their records can fail a test."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from diffusion import folders
from diffusion.cases import TINY

CASES = [(name, case) for name, tiny in TINY.items() for case in tiny.cases]


def test_the_weights_are_those_that_were_recorded():
    lines = (folders.HERE / "records" / "digests.jsonl").read_text().splitlines()
    recorded = {row["pipeline"]: row["weights"] for row in map(json.loads, lines)}
    assert {name: folders.digest(name) for name in TINY} == recorded


def test_bfloat16_loses_nothing():
    arrays = load_file(folders.folder("flux-dev") / "vae" / "diffusion_pytorch_model.safetensors")
    assert not any((array.view(np.uint32) & 0xFFFF).any() for array in arrays.values())
    assert arrays["decoder.conv_norm_out.weight"].std() > 0.1
    assert arrays["decoder.conv_norm_out.bias"].std() > 0.05


@pytest.mark.parametrize(("name", "case"), CASES)
def test_a_picture_is_neither_flat_nor_saturated(name, case):
    picture = folders.recorded(name, case)["picture"]
    assert picture.std(axis=(0, 1)).min() > 15
    assert np.isin(picture, [0, 255]).mean() < 0.08


@pytest.mark.parametrize("name", [name for name, tiny in TINY.items() if tiny.base])
def test_a_relative_makes_another_picture(name):
    case = next(iter(TINY[name].cases))
    own, other = (folders.recorded(it, case)["picture"] for it in (name, TINY[name].base))
    change = np.abs(own.astype(int) - other)
    if TINY[name].bits == 8:
        assert change.any() and change.mean() < 2
    else:
        assert change.max() > 2
