"""A key that a config leaves out has the value that transformers gives it."""

import json
from dataclasses import replace

import numpy as np
import pytest
from transformers import CONFIG_MAPPING

from models.cases import CASES, text_of
from support import tiny

ROUTING = ["routed_scaling_factor", "n_shared_experts"]
GROUPS = ["n_group", "topk_group", "first_k_dense_replace"]
SPARSE_AT_LAST = {"n_routed_experts": 16, "num_hidden_layers": 4}
#: The keys to leave out, and the changes that let them have an effect.
LEFT_OUT = {
    "deepseek_v3": (ROUTING + GROUPS, SPARSE_AT_LAST),
    "deepseek_v32": (ROUTING + GROUPS, SPARSE_AT_LAST),
    "glm_moe_dsa": (ROUTING + GROUPS, SPARSE_AT_LAST),
    "glm4_moe": (ROUTING + GROUPS, {}),
    "glm4_moe_lite": (ROUTING, {}),
    "gpt_oss": (["rope_theta", "rope_scaling", "sliding_window"], {}),
    "mimo_v2_flash": (["rope_theta", "partial_rotary_factor", "attention_value_scale"], {}),
    "minimax_m2": (["rope_theta"], {}),
    "mistral4": (["rope_theta", "rope_parameters"], {}),
    "mixtral": (["rope_theta", "rms_norm_eps"], {}),
    "nemotron_h": (ROUTING, {}),
    "phi3": (["original_max_position_embeddings"], {"max_position_embeddings": 8192}),
    "qwen3_vl": (["rope_theta"], {}),
    "smollm3": (["rope_theta", "rms_norm_eps"], {}),
}


def default_of(model_type, key):
    config = CONFIG_MAPPING[model_type]()
    rope = getattr(config, "rope_parameters", None) or {}
    rope = rope.get("full_attention", rope)
    if key in ("rope_scaling", "rope_parameters"):
        return dict(rope)
    return rope[key] if key in ("rope_theta", "partial_rotary_factor") else getattr(config, key)


@pytest.mark.parametrize("name", LEFT_OUT)
def test_leaving_a_key_out_is_the_same_as_stating_transformers_default(name, tmp_path):
    (keys, changes), config = LEFT_OUT[name], json.loads(json.dumps(CASES[name].config))
    text = text_of(config)
    text |= changes | {key: default_of(text["model_type"], key) for key in keys}
    folder = replace(CASES[name], config=config).write(tmp_path / "model")
    # Past gpt-oss's window.
    ids = tiny.tokens(140)
    stated = tiny.logits(folder, "on", ids)

    written = json.loads((folder / "config.json").read_text())
    for key in keys:
        del text_of(written)[key]
    (folder / "config.json").write_text(json.dumps(written))
    assert np.array_equal(tiny.logits(folder, "on", ids), stated)
