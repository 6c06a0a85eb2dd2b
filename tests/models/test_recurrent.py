"""Gated delta and Mamba-2 layers, beyond what `test_architectures.py` checks of every model."""

import pytest

import exo_rs
from models.cases import CASES, NEMOTRON_H, slow_decay
from support import tiny
from support.decoding import checked_reply


@pytest.mark.parametrize("kernels", ["on", "off"])
@pytest.mark.parametrize("name", ["qwen3_next", "nemotron_h"])
def test_a_conversation_resumes_from_snapshots_only(name, kernels, tmp_path):
    model = exo_rs.Model.load(CASES[name].write(tmp_path / "model"), kernels=kernels)
    system = [*tiny.tokens(30, seed=1), tiny.END]
    history = [*system, *tiny.tokens(40, seed=2), tiny.END]
    prompt = [*history, *tiny.tokens(5, seed=3)]
    reply, cached = checked_reply(model, prompt, 8)
    assert cached == 0
    # After the reply, after the last message, and after the first when the second is edited.
    for start, expected in [
        (prompt + reply, len(prompt + reply) - 1),
        (prompt[:-2], len(history)),
        (history[:-9], len(system)),
    ]:
        assert checked_reply(model, [*start, *tiny.tokens(6, seed=4)], 3)[1] == expected


def test_mamba_with_biases_bounded_steps_and_odd_sizes_agrees(tmp_path):
    config = NEMOTRON_H | {
        "hybrid_override_pattern": None,
        "layers_block_type": ["mamba", "mlp", "attention", "mamba"],
        "time_step_limit": [0.4, 1.1],
        "mamba_num_heads": 9,
        "n_groups": 3,
        "mamba_head_dim": 19,
        "ssm_state_size": 7,
        "conv_kernel": 2,
        "use_conv_bias": False,
        **dict.fromkeys(["attention_bias", "mamba_proj_bias", "mlp_bias", "use_bias"], True),
    }
    folder = tiny.write(tmp_path / "model", config, adjust=slow_decay)
    tiny.assert_both_paths_agree(folder, tiny.tokens(70), tiny.FLOAT_KERNELS)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen3_next", {"linear_num_value_heads": 3}, r"value_heads \(3\) must be a multiple"),
        ("qwen3_next", {"linear_conv_kernel_dim": 1}, "linear_conv_kernel_dim must be at least 2"),
        ("qwen3_next", {"linear_conv_kernel_dim": 3}, "conv1d.weight has shape"),
        ("qwen3_next", {"layer_types": ["conv", "conv"]}, '"conv" is not supported'),
        ("nemotron_h", {"hybrid_override_pattern": "M-"}, "must list 4 layers, not 2"),
        ("nemotron_h", {"hybrid_override_pattern": "M-?E"}, "layer 2 is of an unknown kind"),
        ("nemotron_h", {"time_step_limit": [2, 1]}, "time_step_limit must be in ascending"),
        ("nemotron_h", {"moe_latent_size": 32}, "no tensor .*fc2_latent_proj"),
        (
            "nemotron_h",
            dict.fromkeys(["mamba_num_heads", "mamba_head_dim", "n_groups"], 1 << 28),
            "n_groups must be at most",
        ),
    ],
)
def test_a_bad_config_is_explained(tmp_path, name, changes, message):
    folder = CASES[name].write(tmp_path / "model")
    tiny.reconfigure(folder, changes)
    with pytest.raises(exo_rs.UnavailableError, match=message):
        exo_rs.Model.load(folder)
