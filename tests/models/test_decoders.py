"""Other shapes of the architectures in `cases.py`, and the keys that mlx-lm does not read."""

import json

import mlx.core as mx
import numpy as np
import pytest

import exo_rs
from models.cases import (
    CASES,
    FULL,
    GEMMA3,
    GRANITE,
    GRANITE_HYBRID,
    LFM2,
    PHI3,
    SLIDING,
    SMALL,
    less_one,
)
from support import layouts, pictures, tiny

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


def test_longrope_with_a_factor_keeps_its_scale_in_a_shortened_context(tmp_path):
    """That is what transformers computes for a short sequence, with the config as published."""
    scaling = PHI3["rope_scaling"]
    as_long = {"rope_scaling": scaling | {"long_factor": scaling["short_factor"]}}
    folder = tiny.write(tmp_path / "model", PHI3 | as_long)
    expected = tiny.reference_logits(folder, IDS)
    shortened = {"max_position_embeddings": 64, "rope_scaling": scaling | {"factor": 2048 / 64}}
    tiny.reconfigure(folder, shortened)
    assert_gives(folder, expected)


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


def test_gemma3_reads_the_newer_keys_and_fills_in_those_that_are_left_out(tmp_path):
    """The defaults are the sizes of the 4B model's heads, which its config does not state."""
    defaults = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
    defaults |= {"query_pre_attn_scalar": 256, "tie_word_embeddings": True}
    folder = tiny.write(tmp_path / "model", GEMMA3 | defaults, adjust=less_one)
    tiny.rewrite(folder, lambda weights: {k: v for k, v in weights.items() if "lm_head" not in k})
    expected = tiny.reference_logits(folder, IDS)
    kept = ["model_type", "hidden_size", "intermediate_size", "num_hidden_layers", "rms_norm_eps"]
    text = {key: GEMMA3[key] for key in [*kept, "sliding_window"]} | {
        "vocab_size": tiny.VOCABULARY,
        "layer_types": [SLIDING, FULL],
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": 90.0},
            FULL: GEMMA3["rope_scaling"] | {"rope_theta": 500.0},
        },
    }
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    assert_gives(folder, expected)
    assert exo_rs.Model.load(folder).context_length == 131_072


def test_gemma3_in_float16_bears_a_residual_stream_beyond_that_type(tmp_path):
    def adjust(name, values):
        return values * 25_000 if "post_" in name else less_one(name, values)

    folder = tiny.write(tmp_path / "model", GEMMA3, adjust=adjust, dtype="float16")
    model, _ = tiny.load_model(folder)
    model.set_dtype(mx.float32)
    model.model.norm = lambda hidden: hidden
    assert mx.abs(model.model(mx.array([IDS]))).max() > np.finfo("float16").max
    expected = tiny.reference_logits(folder, IDS)
    tiny.assert_close(tiny.logits(folder, "off", IDS), expected, tiny.DENSE_BFLOAT16)


def test_dense_granite_agrees(tmp_path):
    tiny.assert_both_paths_agree(tiny.write(tmp_path / "model", GRANITE), IDS, tiny.FLOAT_KERNELS)


def test_granite_micro_has_positions_and_no_experts_in_either_layout(tmp_path):
    changes = {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
    changes |= {"num_local_experts": 0, "num_experts_per_tok": 0, "intermediate_size": 96}
    folder = tiny.write(tmp_path / "model", GRANITE_HYBRID | changes)
    expected = tiny.reference_logits(folder, IDS)
    assert_gives(folder, expected)
    tiny.rewrite(folder, layouts.granite)
    assert_gives(folder, expected)


def test_dense_lfm2_derives_the_size_of_its_mlp_and_may_have_biases(tmp_path):
    changes = {"full_attn_idxs": [1], "num_hidden_layers": 3, "conv_bias": True, "conv_L_cache": 4}
    changes |= {"block_dim": 64, "block_ff_dim": 100, "block_multiple_of": 32}
    changes |= {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.5}
    folder = tiny.write(tmp_path / "model", LFM2 | changes)
    tiny.assert_both_paths_agree(folder, IDS, tiny.FLOAT_KERNELS)
