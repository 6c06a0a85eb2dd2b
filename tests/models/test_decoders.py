"""Other shapes of the architectures in `cases.py`, and the keys that mlx-lm does not read."""

import mlx.core as mx
import numpy as np
import pytest

import exo_rs
from models.cases import CASES, PHI3, SMALL
from support import pictures, tiny

IDS = tiny.tokens(40)


def assert_gives(folder, expected):
    assert np.abs(tiny.logits(folder, "off", IDS) - expected).max() < 1e-3


def test_longrope_takes_the_short_factors_within_the_original_context(tmp_path):
    """mlx-lm knows only the long ones, so it is given the short ones under that name."""
    scaling, short = PHI3["rope_scaling"], {"max_position_embeddings": 64}
    as_long = {"rope_scaling": scaling | {"long_factor": scaling["short_factor"]}}
    folder = tiny.write(tmp_path / "model", PHI3 | short | as_long)
    expected = tiny.reference_logits(folder, IDS)
    tiny.reconfigure(folder, {"rope_scaling": scaling})
    assert tiny.relative_error(tiny.reference_logits(folder, IDS), expected) > 0.1
    assert_gives(folder, expected)

    tiny.reconfigure(folder, {"rope_scaling": scaling | {"short_factor": [1.0]}})
    with pytest.raises(exo_rs.ExoError, match="short_factor must list 6 numbers, not 1"):
        exo_rs.Model.load(folder)


def test_phi3_keeps_to_a_window_that_is_shorter_than_its_context(tmp_path):
    folder = tiny.write(tmp_path / "model", PHI3 | {"sliding_window": 8})
    found, unbounded = tiny.logits(folder, "off", IDS), tiny.reference_logits(folder, IDS)
    assert np.abs(found[:8] - unbounded[:8]).max() < 1e-3
    assert tiny.token_errors(found[8:], unbounded[8:]).min() > 0.01


def test_mistral_small_keeps_its_own_head_and_refuses_images(tmp_path):
    text = SMALL | {"model_type": "mistral", "vocab_size": tiny.VOCABULARY}
    del text["tie_word_embeddings"]
    wrapper = {"tie_word_embeddings": True, "vision_config": {"model_type": "pixtral"}}
    config = {"model_type": "mistral3", "text_config": dict(text)} | wrapper
    folder = tiny.write(tmp_path / "model", config)
    expected = tiny.reference_logits(folder, IDS)
    # mlx-lm has written the key into `text_config`.
    tiny.reconfigure(folder, {"text_config": text})
    tower = {"vision_tower.ln_pre.weight": mx.ones(8)}
    tiny.rewrite(folder, lambda weights: weights | tower)
    assert_gives(folder, expected)
    with pytest.raises(ValueError, match="does not support this model's vision tower"):
        exo_rs.Model.load(folder).render([pictures.says(pictures.noise(28, 28))])


def test_smollm3_counts_to_its_layers_without_positions(tmp_path):
    changes = {"num_hidden_layers": 3, "no_rope_layers": None, "no_rope_layer_interval": 3}
    folder = tiny.write(tmp_path / "model", CASES["smollm3"].config | changes)
    assert_gives(folder, tiny.reference_logits(folder, IDS))
