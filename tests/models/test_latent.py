"""Latent attention and its indexer, beyond what `test_architectures.py` checks of every model."""

import mlx.core as mx
import numpy as np
import pytest

import exo_rs
from models.cases import CASES
from support import layouts, margins, tiny
from support.decoding import checked_reply

V3, V32 = CASES["deepseek_v3"], CASES["deepseek_v32"]


@pytest.mark.parametrize("kernels", ["on", "off"])
@pytest.mark.parametrize("case", [V3, V32], ids=["dense", "indexed"])
def test_a_reply_agrees_with_one_pass_over_it(case, kernels, tmp_path):
    folder = case.write(tmp_path / "model")
    tiny.reconfigure(folder, case.served)
    model = exo_rs.Model.load(folder, kernels=kernels)
    # The reply outgrows what the indexer keeps, and the next prompt cuts the cache back.
    prompt = tiny.tokens(17)
    reply, _ = checked_reply(model, prompt, 30)
    assert checked_reply(model, [*prompt, *reply[:20], tiny.END, 1], 3)[1] == 37


def with_indexer(name, folder, **options):
    """One layer, without experts, whose indexer leaves out most tokens."""
    config = CASES[name].config | {"num_hidden_layers": 1, "index_topk": 8}
    return tiny.write(folder, config, **options)


every_indexer = pytest.mark.parametrize("name", ["deepseek_v32", "glm_moe_dsa"])


@every_indexer
def test_the_indexer_chooses_the_references_tokens(name, tmp_path):
    folder = with_indexer(name, tmp_path / "model")
    ids = margins.clear_tokens(folder, 140, margins.FLOAT16_CACHE)
    tiny.assert_both_paths_agree(folder, ids, tiny.FLOAT_KERNELS)


@every_indexer
def test_a_quantised_indexer_chooses_the_references_tokens(name, tmp_path):
    folder = with_indexer(name, tmp_path / "model", quantization={"bits": 8, "group_size": 32})
    ids = margins.clear_tokens(folder, 40, margins.ROUNDED_INPUTS)
    tiny.assert_both_paths_agree(folder, ids, tiny.ROUNDING_KERNELS)


@every_indexer
def test_a_bfloat16_indexer_chooses_the_references_tokens(name, tmp_path):
    folder = with_indexer(name, tmp_path / "model", dtype="bfloat16")
    ids = margins.clear_tokens(folder, 24, margins.ROUNDED_INPUTS)
    expected = tiny.reference_logits(folder, ids)
    for kernels in ("on", "off"):
        tiny.assert_close(tiny.logits(folder, kernels, ids), expected, tiny.DENSE_BFLOAT16)


def test_more_heads_than_one_block_of_keys_agree(tmp_path):
    config = V3.config | {"num_attention_heads": 35, "num_hidden_layers": 1}
    folder = tiny.write(tmp_path / "model", config, quantization={"bits": 8, "group_size": 32})
    tiny.assert_both_paths_agree(folder, tiny.tokens(12), tiny.ROUNDING_KERNELS)


@pytest.mark.parametrize("mode", ["affine", "mxfp4"])
def test_a_quantised_joined_matrix_is_not_rounded_again(mode, tmp_path):
    """Older conversions have `kv_b_proj`, whose key rows mlx-lm transposes and quantises anew."""
    options = {"bits": 4, "group_size": 32, "mode": mode}

    def converted(name, keep_codes):
        def change(weights):
            weights = layouts.joined_latents(weights)
            for base in [name[: -len("weight")] for name in weights if "kv_b_proj" in name]:
                parts = mx.quantize(weights[f"{base}weight"], **options)
                if not keep_codes:
                    parts = [mx.dequantize(*parts, **options, dtype=mx.float32)]
                names = (base + part for part in ("weight", "scales", "biases"))
                weights |= dict(zip(names, parts, strict=False))
            return weights

        folder = V3.write_steered(tmp_path / name)
        tiny.rewrite(folder, change)
        return folder

    # The last rows meet the latents themselves.
    ids, folder = tiny.tokens(260), converted("codes", keep_codes=True)
    expected = tiny.reference_logits(converted("floats", keep_codes=False), ids)
    assert np.abs(tiny.logits(folder, "off", ids) - expected).max() < 1e-3
    tiny.assert_close(tiny.logits(folder, "on", ids), expected, tiny.ROUNDING_KERNELS)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("deepseek_v3", {"kv_lora_rank": None}, "kv_lora_rank is missing"),
        ("deepseek_v3", {"qk_rope_head_dim": 7}, "7 dimensions cannot be rotated"),
        ("deepseek_v3", {"v_head_dim": 8}, "unembed_out.weight has shape"),
        ("deepseek_v32", {"index_head_dim": 4}, "index_head_dim must be at least"),
        ("deepseek_v32", {"index_topk": 0}, "index_topk must be between"),
        ("deepseek_v32", {"q_lora_rank": None}, "q_lora_rank is missing"),
        ("glm_moe_dsa", {"indexer_types": ["shared", "full"]}, "first layer has no earlier one"),
        ("glm_moe_dsa", {"indexer_types": ["full", "half"]}, '"half" is not supported'),
        ("glm_moe_dsa", {"index_topk_pattern": "F"}, "has no entry for layer 1"),
    ],
)
def test_a_bad_config_is_explained(tmp_path, name, changes, message):
    folder = CASES[name].write(tmp_path / "model")
    tiny.reconfigure(folder, changes)
    with pytest.raises(exo_rs.UnavailableError, match=message):
        exo_rs.Model.load(folder)
