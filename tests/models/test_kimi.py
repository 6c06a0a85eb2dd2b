"""Kimi K3 and Kimi Linear, beyond what `test_architectures.py` checks of every model."""

import mlx.core as mx
import numpy as np
import pytest

import exo_rs
from models.cases import CASES, KDA, KIMI_K3, KIMI_LINEAR, slow_key_decay
from support import layouts, margins, tiny
from support.equivalence import assert_all_agree
from support.runners import pipeline, tensor

#: K3's own sizes of heads and latents, and its caps.
REAL_HEADS = {
    "linear_attn_config": KIMI_K3["linear_attn_config"] | {"head_dim": 128},
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "activation_situ_beta": 4.0,
    "activation_situ_linear_beta": 25.0,
}


def write(folder, changes, **options):
    config = {"model_type": "kimi_k3", "text_config": KIMI_K3 | changes}
    return tiny.write(folder, config, adjust=slow_key_decay, **options)


@pytest.mark.parametrize(
    "changes",
    [
        REAL_HEADS,
        {"attn_res_block_size": 1, "num_shared_experts": 0, "activation_situ_linear_beta": None},
        {"attn_res_block_size": None, "latent_moe_use_norm": False, "moe_renormalize": False},
    ],
    ids=["real heads", "a block for each layer", "plain residuals"],
)
def test_variants_of_k3_agree(changes, tmp_path):
    folder = write(tmp_path / "model", changes)
    ids = margins.clear_tokens(folder, 70, margins.FLOAT16_CACHE)
    tiny.assert_both_paths_agree(folder, ids, tiny.FLOAT_KERNELS)


def test_the_publishers_mxfp4_experts_give_the_logits_of_mlxs(tmp_path):
    def packed(weights):
        weights = layouts.kimi(weights)
        for base in [name.removesuffix(".scales") for name in weights if name.endswith(".scales")]:
            weights[f"{base}.weight_packed"] = weights.pop(f"{base}.weight").view(mx.uint8)
            weights[f"{base}.weight_scale"] = weights.pop(f"{base}.scales")
        return weights

    def quantised(weights):
        for name in [name for name in weights if ".switch_mlp." in name]:
            weights[name], scales = mx.quantize(weights[name], mode="mxfp4")
            weights[name.replace(".weight", ".scales")] = scales
        return weights

    folder, ids = CASES["kimi_k3"].write_steered(tmp_path / "model"), tiny.tokens(20)
    tiny.rewrite(folder, lambda weights: packed(quantised(weights)))
    stored = {"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"}
    tiny.reconfigure(folder, {"text_config": KIMI_K3 | {"quantization_config": stored}})
    tiny.assert_both_paths_agree(folder, ids, CASES["kimi_k3"].rounding)


def test_the_residuals_other_names_give_the_same_logits(tmp_path):
    folder, ids = write(tmp_path / "model", {}), tiny.tokens(8)
    expected = tiny.logits(folder, "off", ids)
    pairs = [(f"_res_{part}.weight", f"_res.{part}_weight") for part in ("proj", "norm")]
    tiny.rewrite(folder, lambda weights: layouts.renamed(weights, *pairs))
    assert np.array_equal(tiny.logits(folder, "off", ids), expected)


def test_a_residuals_projection_may_be_quantised(tmp_path):
    folder, ids = write(tmp_path / "model", {}), tiny.tokens(8)
    stem = "language_model.model.layers.1.mlp_res_proj"
    parts = mx.quantize(mx.load(str(folder / "model.safetensors"))[f"{stem}.weight"])
    mx.eval(parts)
    tiny.rewrite(folder, lambda weights: weights | {f"{stem}.weight": mx.dequantize(*parts)})
    expected = tiny.reference_logits(folder, ids)
    names = [f"{stem}.{part}" for part in ("weight", "scales", "biases")]
    tiny.rewrite(folder, lambda weights: weights | dict(zip(names, parts, strict=True)))
    assert np.abs(tiny.logits(folder, "off", ids) - expected).max() < 1e-3


@pytest.mark.parametrize("kernels", ["on", "off"])
def test_a_pipeline_may_be_cut_inside_a_block_and_at_its_end(kernels, tmp_path):
    folder = write(tmp_path / "model", {"num_hidden_layers": 4, "num_shared_experts": 0})
    assert_all_agree(folder, kernels, tmp_path, [pipeline(0, 2, 3, 4), tensor(1, 1)], brief=True)


def test_kimi_linear_names_its_context_in_its_own_way(tmp_path):
    config = {key: it for key, it in KIMI_LINEAR.items() if key != "max_position_embeddings"}
    folder = tiny.write(tmp_path / "model", config | {"model_max_length": 9000})
    assert exo_rs.Model.load(folder).context_length == 9000


def test_k3_refuses_an_image_and_says_why(tmp_path):
    folder = write(tmp_path / "model", {})
    tiny.reconfigure(folder, {"vision_config": {"patch_size": 14}})
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    with pytest.raises(exo_rs.ExoError, match="does not support this model's vision tower"):
        list(exo_rs.Model.load(folder).chat([{"role": "user", "content": [image]}]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mla_use_nope": False}, "mla_use_nope false is not supported"),
        ({"hidden_act": "gelu"}, 'hidden_act "gelu" is not supported'),
        ({"activation_situ_beta": -1}, "activation_situ_beta must be positive"),
        ({"moe_router_activation_func": "softmax"}, '"softmax" is not supported'),
        ({"linear_attn_config": None}, "linear_attn_config is missing"),
        ({"linear_attn_config": KDA | {"head_dim": 0}}, "linear_attn_config.head_dim must be"),
        ({"linear_attn_config": KDA | {"gate_lower_bound": 5}}, "must be negative"),
        ({"attn_res_block_size": None}, "res_norm.weight would go unread"),
        ({"latent_moe_use_norm": False}, "routed_expert_norm.weight would go unread"),
    ],
)
def test_a_bad_config_is_explained(tmp_path, changes, message):
    folder = write(tmp_path / "model", {})
    tiny.reconfigure(folder, {"text_config": KIMI_K3 | changes})
    with pytest.raises(exo_rs.ExoError, match=message):
        exo_rs.Model.load(folder)
