"""FP8, NVFP4, AWQ and GPTQ checkpoints against the same values in float32, on both paths."""

import json

import mlx.core as mx
import numpy as np
import pytest

import exo_rs
from models import deepseek_v4, formats_reference
from models.cases import CASES, SMALL
from models.draft_heads import FAMILIES
from support import layouts, margins, quantizers, shared, tiny
from support.equivalence import assert_same, requests
from support.quantizers import FORMATS, convert
from support.runners import Runners, pipeline, tensor

IDS = tiny.tokens(24)
LLAMA = SMALL | {"model_type": "llama", "hidden_size": 128, "attention_bias": True}
#: For FP8 blocks that become 8-bit integers, each weight of which moves by about 0.6%.
REQUANTISED = 0.03

both_paths = pytest.mark.parametrize("kernels", ["on", "off"])


def assert_agrees(folder, floats, is_exact=True, rounding=tiny.ROUNDING_KERNELS):
    expected, found = tiny.logits(floats, "off", IDS), tiny.logits(folder, "off", IDS)
    if is_exact:
        assert np.abs(found - expected).max() < 1e-3
    else:
        tiny.assert_close(found, expected, REQUANTISED)
    tiny.assert_close(tiny.logits(folder, "on", IDS), expected, rounding)


def published(name, tmp_path, **options):
    folder = CASES[name].write_steered(tmp_path / "model", **options)
    tiny.rewrite(folder, CASES[name].publish or dict)
    return folder


@pytest.mark.parametrize("name", formats_reference.NAMES)
def test_other_tools_decode_these_tensors_to_the_same_values(name):
    _, values = FORMATS[name].quantize(formats_reference.MATRIX)
    recorded = np.load(formats_reference.RECORDED)[name]
    np.testing.assert_allclose(values[formats_reference.KEPT], recorded, rtol=1e-6)


def test_awq_agrees_with_mlx_lm(tmp_path):
    folder = tiny.write(tmp_path / "model", LLAMA, dtype="float16")
    floats = convert(folder, FORMATS["awq"])
    expected = tiny.reference_logits(folder, IDS)
    assert np.abs(tiny.logits(floats, "off", IDS) - expected).max() < 1e-3


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_the_logits_of_its_values(name, tmp_path):
    folder = tiny.write(tmp_path / "model", LLAMA)
    assert_agrees(folder, convert(folder, FORMATS[name]), FORMATS[name].is_exact)


def test_requantising_costs_far_less_than_fp8_itself(tmp_path):
    folder = tiny.write(tmp_path / "model", LLAMA)
    original = tiny.logits(folder, "off", IDS)
    expected = tiny.logits(convert(folder, FORMATS["fp8 wide blocks"]), "off", IDS)
    added = tiny.relative_error(tiny.logits(folder, "off", IDS), expected)
    assert added < 0.3 * tiny.relative_error(expected, original)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["fp8 blocks", "fp8 channel", "nvfp4", "gptq"])
def test_activations_keep_the_models_type_on_mlx(name, dtype, tmp_path):
    folder = published("qwen3_moe", tmp_path, dtype=dtype)
    expected = tiny.logits(convert(folder, FORMATS[name]), "off", IDS)
    found = tiny.logits(folder, "off", IDS)
    assert np.array_equal(mx.array(found).astype(getattr(mx, dtype)).astype(mx.float32), found)
    tiny.assert_close(found, expected, tiny.BFLOAT16_MLX)


#: Separate and stacked experts, `kv_b_proj`, rows that are gathered, and fused projections.
LAYOUTS = ["qwen3_moe", "step3p5", "deepseek_v32", "qwen3_next", "nemotron_h", "phi3"]
LAYOUTS += ["minimax_m3", "kimi_k3", "kimi_linear"]


@pytest.mark.parametrize(
    ("case", "name"),
    [(case, name) for case in LAYOUTS for name in ("fp8 ue8m0", "nvfp4")]
    + [(case, name) for case in ("deepseek_v32", "qwen3_next") for name in ("awq", "gptq")]
    + [("deepseek_v3", name) for name in ("fp8 blocks", "fp8 channel")]
    + [("llama4", "fp8 tensor")],
)
def test_every_layout_of_tensors_takes_them(case, name, tmp_path):
    folder = published(case, tmp_path)
    if case == "deepseek_v32":
        tiny.reconfigure(folder, {"index_topk": 512})
    floats = convert(folder, FORMATS[name])
    assert_agrees(folder, floats, FORMATS[name].is_exact, CASES[case].rounding)


@pytest.mark.parametrize("layout", [layouts.fused_experts, layouts.transposed_experts])
@pytest.mark.parametrize(
    "own",
    [quantizers.fp8_blocks((32, 32), powers=True), FORMATS["fp8 tensor"], FORMATS["fp8 blocks"]],
    ids=["ue8m0", "tensor", "blocks"],
)
def test_experts_in_one_parameter_take_fp8(own, layout, tmp_path):
    folder = CASES["qwen3_moe"].write_steered(tmp_path / "model")
    tiny.rewrite(folder, layout)
    assert_agrees(folder, convert(folder, own), own.is_exact)


def test_llama4_has_a_module_for_each_expert_once_compressed_tensors_has_quantised_it(tmp_path):
    folder = CASES["llama4"].write_steered(tmp_path / "model")
    pair = ".experts.", ".switch_mlp."
    tiny.rewrite(folder, lambda it: layouts.separate_experts(layouts.renamed(it, pair)))
    assert_agrees(folder, convert(folder, FORMATS["fp8 channel"]))


@pytest.mark.parametrize("name", ["fp8 channel", "nvfp4"])
def test_an_embedding_and_its_tied_head_take_them(name, tmp_path):
    folder = tiny.write(tmp_path / "model", LLAMA | {"tie_word_embeddings": True})
    assert_agrees(folder, convert(folder, lambda _: FORMATS[name]))


@pytest.mark.parametrize("name", ["fp8 blocks", "nvfp4"])
def test_rows_that_mlx_cannot_quantise_become_floats(name, tmp_path):
    folder = tiny.write(tmp_path / "model", LLAMA | {"intermediate_size": 80})
    assert_agrees(folder, convert(folder, lambda it: FORMATS[name] if "down" in it else None))


@pytest.mark.parametrize("experts", ["mxfp4", "nvfp4"])
def test_deepseek_v4_loads_as_it_is_published(experts, tmp_path):
    def format_of(name):
        if quantizers.is_projection(name) and "compressor" not in name:
            return FORMATS[experts if ".experts." in name else "fp8 e8m0"]
        return None

    folder = deepseek_v4.write_steered(tmp_path / "model", deepseek_v4.publish)
    assert_agrees(folder, convert(folder, format_of))


def test_one_expert_whose_scales_are_no_powers_of_two_is_not_rounded_to_them(tmp_path):
    def format_of(name):
        odd = FORMATS["fp8 wide blocks" if ".experts.3." in name else "fp8 ue8m0"]
        return odd if ".experts." in name else None

    folder = tiny.write(
        tmp_path / "model",
        CASES["qwen3_moe"].config | {"hidden_size": 128},
        change=lambda weights: margins.steer(weights, 3),
    )
    tiny.rewrite(folder, layouts.separate_experts)
    assert_agrees(folder, convert(folder, format_of), is_exact=False)


def test_mimos_blocks_run_on_from_a_heads_keys_into_its_values(tmp_path):
    """Its heads of 192 and 128 in blocks of 128 are 48 and 32 in blocks of 32 here."""
    folder, blocks = (
        published("mimo_v2_flash", tmp_path),
        quantizers.fp8_blocks((32, 32), powers=True),
    )
    prefix = "model.layers.0.self_attn."
    weights = dict(mx.load(str(folder / "model.safetensors")))
    heads = [np.array(weights[f"{prefix}{it}_proj.weight"]).reshape(2, -1, 64) for it in "kv"]
    parts, values = blocks.quantize(np.concatenate(heads, axis=1))

    def divided(array, at):
        return zip(
            "kv", (it.reshape(-1, it.shape[-1]) for it in np.split(array, [at], 1)), strict=True
        )

    joined = {
        f"{prefix}{it}_proj.{part}": (dtype, half)
        for (part, (dtype, array)), at in zip(parts.items(), (48, 2), strict=True)
        for it, half in divided(array, at)
    }
    floats = convert(folder, blocks, lambda tensors: tensors | joined)
    decoded = {f"{prefix}{it}_proj.weight": mx.array(half) for it, half in divided(values, 48)}
    tiny.rewrite(floats, lambda weights: weights | decoded)
    assert_agrees(folder, floats)


def test_a_draft_head_takes_them(tmp_path):
    family = FAMILIES["deepseek_v3"]
    folder, _ = family.write_published(tmp_path, *family.steered())
    floats = convert(folder, FORMATS["fp8 ue8m0"])
    found, expected = (
        np.array(exo_rs.Model.load(it, kernels="off").draft_logits(IDS[:20], IDS[20:23]))
        for it in (folder, floats)
    )
    assert np.abs(found - expected).max() < 1e-3


@both_paths
@pytest.mark.parametrize(
    ("case", "name"),
    [("qwen3_moe", name) for name in ("nvfp4", "awq", "gptq 8")]
    + [("deepseek_v3", "fp8 blocks"), ("deepseek_v3", "fp8 ue8m0")],
)
def test_splits_give_the_plain_answers_though_they_cut_blocks(case, name, kernels, tmp_path):
    folder = published(case, tmp_path)
    convert(folder, FORMATS[name])
    layers, replies = CASES[case].config["num_hidden_layers"], []
    asked = requests([IDS[:9]] * 4, max_tokens=4)[0]
    for split in (pipeline(0, 1, layers), tensor(1, 1)):
        with Runners(folder, split, tmp_path, env={"EXO_CPU_KERNELS": kernels}) as runners:
            replies.append(runners.run(asked))
    if kernels == "off" and FORMATS[name].is_exact:
        assert_same(*replies)
    # Elsewhere a cut changes the groups that inputs or weights are rounded in.
    floats = folder.with_name("model-floats")
    for (events,) in replies:
        tolerance = 0.01 if kernels == "off" and FORMATS[name].is_exact else 0.15
        tiny.assert_logprobs_follow_reference(floats, IDS[:9], events, tolerance)


SHRUNK = {
    **{"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2, "vocab_size": 288},
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "moe_intermediate_size": 256},
    **{"num_experts": 8, "n_routed_experts": 8, "num_local_experts": 8, "num_experts_per_tok": 2},
    **{"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "q_lora_rank": 128},
    "eos_token_id": tiny.END,
}


@shared.needs_configs
@pytest.mark.parametrize(
    ("model", "case", "own"),
    [
        ("deepseek-ai--DeepSeek-V3", "deepseek_v3", quantizers.fp8_blocks((128, 128))),
        ("Qwen--Qwen3-30B-A3B-FP8", "qwen3_moe", quantizers.fp8_blocks((128, 128))),
        ("nvidia--MiniMax-M2.7-NVFP4", "minimax_m2", FORMATS["nvfp4"]),
    ],
    ids=["DeepSeek", "Qwen", "MiniMax"],
)
def test_a_published_config_runs_with_its_own_heads_and_blocks(model, case, own, tmp_path):
    (path,) = shared.REAL_CONFIGS.glob(f"*/{model}_config.json")
    config = json.loads(path.read_text())
    config |= {key: value for key, value in SHRUNK.items() if key in config}
    folder = tiny.write(tmp_path / "model", config, change=lambda it: margins.steer(it, 2))
    tiny.rewrite(folder, CASES[case].publish)
    assert_agrees(folder, convert(folder, own), own.is_exact, CASES[case].rounding)


UP = "model.layers.1.mlp.up_proj"


def first_is(value):
    def damage(array):
        array = np.array(array, order="C")
        array.flat[0] = value
        return array

    return damage


@pytest.mark.parametrize(
    ("name", "part", "damage", "message"),
    [
        ("fp8 blocks", "weight", first_is(0xFF), "not a number"),
        ("fp8 tensor", "weight", first_is(0x7F), "not a number"),
        ("fp8 blocks", "weight_scale_inv", first_is(np.nan), "no valid scale"),
        ("fp8 blocks", "weight_scale_inv", lambda it: it[1:], r"\[3, 4\], .* implies \[4, 4\]"),
        ("fp8 channel", "weight_scale", first_is(np.inf), "no valid scale"),
        ("mxfp4", "scale", first_is(255), "no valid scale"),
        ("nvfp4", "weight_scale", first_is(0x7F), "no valid scale"),
        ("nvfp4", "weight_scale", first_is(0x81), "no valid scale"),
        ("nvfp4", "weight_scale_2", first_is(np.nan), "no valid scale"),
        ("nvfp4 divided", "weight_global_scale", first_is(0), "it is zero"),
        ("awq", "scales", first_is(np.inf), "no valid scale"),
        ("awq", "qzeros", lambda it: it[:, 1:], "has shape"),
        ("gptq", "g_idx", first_is(-5), "column 0 in group -5, not 0"),
        ("gptq", "g_idx", lambda it: it[::-1], "act-order"),
    ],
)
def test_a_damaged_tensor_is_named(name, part, damage, message, tmp_path):
    def change(tensors):
        dtype, array = tensors[f"{UP}.{part}"]
        return tensors | {f"{UP}.{part}": (dtype, damage(array))}

    folder = tiny.write(tmp_path / "model", LLAMA)
    convert(folder, FORMATS[name], change)
    for kernels in ("on", "off"):
        with pytest.raises(exo_rs.ExoError, match=f"{UP}.{part} .*{message}"):
            exo_rs.Model.load(folder, kernels=kernels)
