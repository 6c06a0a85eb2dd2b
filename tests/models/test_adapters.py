"""LoRA adapters against mlx-lm and PEFT, on both compute paths and in both splits."""

import json
import shutil

import mlx.core as mx
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from tokenizers import Tokenizer

import exo_rs
from models import peft_adapters
from models.cases import CASES, text_of
from models.peft_adapters import ADAPTERS, BASES
from models.test_gguf import ARCHITECTURES, FLOAT16_MLX, WIDE
from models.test_linked_caches import request
from support import adapters, gguf_files, margins, quantizers, tiny
from support.disk import DiskRunners
from support.equivalence import BRIEF_PROMPTS, assert_same, logprobs, requests
from support.pictures import disc, says
from support.runners import Runners, pipeline, tensor

IDS = tiny.tokens(16)
FOUR_BITS = {"bits": 4, "group_size": 32}
HELLO = [{"role": "user", "content": "Hi"}]
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


def assert_agrees(base, adapter, ids, expected, tolerance=tiny.FLOAT_KERNELS, logits=slice(None)):
    assert np.abs(adapters.logits(base, adapter, "off", ids)[:, logits] - expected).max() < 1e-3
    tiny.assert_close(adapters.logits(base, adapter, "on", ids)[:, logits], expected, tolerance)


def assert_follows_mlx_lm(
    base, adapter, tolerance=tiny.FLOAT_KERNELS, margin=margins.FLOAT16_CACHE
):
    model = adapters.reference(base, adapter)
    ids = margins.clear_tokens_of(model, len(IDS), margin)
    expected = np.array(model(mx.array([ids]))[0])
    assert tiny.relative_error(tiny.reference_logits(base, ids), expected) > 0.15
    assert_agrees(base, adapter, ids, expected, tolerance)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return BASES["llama"].write(tmp_path_factory.mktemp("llama") / "base")


# mlx-lm cannot run its own default adapter for Kimi K3.
@pytest.mark.parametrize("name", [name for name in CASES if name != "kimi_k3"])
def test_what_mlx_lm_trains_by_default_agrees(name, tmp_path):
    base = CASES[name].write(tmp_path / "base")
    assert_follows_mlx_lm(base, adapters.write_mlx(tmp_path / "adapter", base))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {}),
        ("llama", {"kind": "dora"}),
        ("llama", {"keys": ["model.embed_tokens", "lm_head"], "size": 0.12}),
        ("tied", {"keys": ["model.embed_tokens"]}),
        ("mixtral", {}),
    ],
)
def test_over_quantised_weights(name, options, tmp_path):
    base = BASES[name].write(tmp_path / "base", quantization=FOUR_BITS)
    adapter = adapters.write_mlx(tmp_path / "adapter", base, **options)
    assert_follows_mlx_lm(base, adapter, tiny.ROUNDING_KERNELS, margins.ROUNDED_INPUTS)


@pytest.mark.parametrize("kind", ["lora", "dora"])
@pytest.mark.parametrize("name", ["fp8 ue8m0", "fp8 channel", "nvfp4", "awq", "gptq"])
def test_over_other_tools_formats(name, kind, tmp_path):
    base = tiny.write(tmp_path / "base", WIDE | {"model_type": "llama", "num_hidden_layers": 1})
    adapter = adapters.write_mlx(tmp_path / "adapter", base, kind=kind, size=0.06)
    floats = quantizers.convert(base, quantizers.FORMATS[name])
    expected = adapters.reference_logits(floats, adapter, IDS)
    assert tiny.relative_error(tiny.reference_logits(floats, IDS), expected) > 0.15
    assert_agrees(base, adapter, IDS, expected, tiny.ROUNDING_KERNELS)


@pytest.mark.parametrize("name", ["all-linear", "dora", "saved-norms", "added-tokens", "latent"])
def test_a_float32_adapter_leaves_the_activations_in_bfloat16(name, tmp_path):
    base = BASES[ADAPTERS[name][0]].write_steered(tmp_path / "base", dtype="bfloat16")
    adapter = peft_adapters.write(name, tmp_path / "adapter")
    found = adapters.logits(base, adapter, "off", IDS)
    assert np.array_equal(mx.array(found).astype(mx.bfloat16).astype(mx.float32), found)
    tiny.rewrite(base, lambda weights: {key: it.astype(mx.float32) for key, it in weights.items()})
    tiny.assert_close(found, adapters.logits(base, adapter, "off", IDS), tiny.DENSE_BFLOAT16)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_over_a_gguf_file_whose_rows_may_be_in_another_order(name, tmp_path):
    base = ARCHITECTURES[name].write(tmp_path / "base")
    adapter = adapters.write_mlx(tmp_path / "adapter", base)
    path = gguf_files.write(base, tmp_path / "base.gguf")
    if name == "granitemoehybrid":
        # Its converter takes apart a projection that is trained as one.
        with pytest.raises(exo_rs.ExoError, match=r"no place for .*shared_mlp\.input_linear"):
            exo_rs.Model.load(path, adapter=adapter)
        return
    expected = adapters.reference_logits(base, adapter, IDS)
    assert tiny.relative_error(tiny.reference_logits(base, IDS), expected) > 0.15
    assert np.abs(adapters.logits(path, adapter, "off", IDS) - expected).max() < 1e-3


@pytest.mark.parametrize("kind", ["lora", "dora"])
@pytest.mark.parametrize(("model", "stored"), [("qwen3", Type.Q4_K), ("llama", Type.Q4_0)])
def test_over_a_quantised_gguf_file(kind, model, stored, tmp_path):
    base = tiny.write(tmp_path / "base", WIDE | {"model_type": model, "num_hidden_layers": 1})
    adapter = adapters.write_mlx(tmp_path / "adapter", base, kind=kind, size=0.06)
    path = gguf_files.write(base, tmp_path / "base.gguf", stored)
    expected = adapters.reference_logits(base, adapter, IDS)
    assert tiny.relative_error(tiny.reference_logits(base, IDS), expected) > 0.15
    for kernels, limit in ("on", tiny.ROUNDING_KERNELS), ("off", FLOAT16_MLX):
        tiny.assert_close(adapters.logits(path, adapter, kernels, IDS), expected, limit)


@pytest.mark.parametrize("name", ADAPTERS)
def test_what_peft_saves_agrees_over_either_layout_of_the_base(name, tmp_path):
    case = BASES[ADAPTERS[name][0]]
    base, adapter = case.write(tmp_path / "base"), peft_adapters.write(name, tmp_path / "adapter")
    ids, expected = peft_adapters.IDS, peft_adapters.recorded()[name]
    assert_agrees(base, adapter, ids, expected, logits=peft_adapters.LOGITS)
    if case.publish:
        tiny.rewrite(base, case.publish)
        assert_agrees(base, adapter, ids, expected, logits=peft_adapters.LOGITS)


def test_whole_tensors_replace_quantised_ones(tmp_path):
    base = BASES["tied"].write(tmp_path / "base", quantization=FOUR_BITS)
    plain = shutil.copytree(base, tmp_path / "plain")

    def dequantised(weights):
        for module in [name.removesuffix("scales") for name in weights if name.endswith("scales")]:
            parts = (weights.pop(module + part) for part in ("weight", "scales", "biases"))
            weights[module + "weight"] = mx.dequantize(*parts, **FOUR_BITS)
        return weights

    tiny.rewrite(plain, dequantised)
    for name in ("tied-saved-embedding", "added-tokens"):
        adapter = peft_adapters.write(name, tmp_path / name)
        expected = adapters.logits(plain, adapter, "off", IDS)
        assert_agrees(base, adapter, IDS, expected, tiny.ROUNDING_KERNELS)


def test_a_module_for_each_expert_is_as_a_stack(tmp_path):
    base = CASES["qwen3_moe"].write(tmp_path / "base")
    stacked = adapters.write_mlx(tmp_path / "stacked", base)
    separate = adapters.to_peft(tmp_path / "separate", stacked)
    expected = adapters.logits(base, stacked, "off", IDS)
    assert np.abs(adapters.logits(base, separate, "off", IDS) - expected).max() < 1e-5


def test_pefts_older_order_of_an_experts_factors(tmp_path):
    """It took every stack for `[experts, inputs, outputs]`, so that A had the outputs."""
    base, name = BASES["mixtral"].write(tmp_path / "base"), "renamed-experts"
    adapter = peft_adapters.write(name, tmp_path / "adapter")
    tensors = {
        key: np.array(it) for key, it in mx.load(str(adapter / adapters.PEFT_WEIGHTS)).items()
    }
    count = BASES["mixtral"].config["num_local_experts"]
    for a in [key for key in tensors if "experts" in key and "lora_A" in key]:
        b = a.replace("lora_A", "lora_B")
        down, up = tensors[a], tensors[b]
        tensors[a] = up.reshape(len(up), -1, count).T.reshape(len(down), -1)
        tensors[b] = down.reshape(count, -1, down.shape[1]).T.reshape(-1, len(down))
    adapters.save(adapter, json.loads((adapter / adapters.CONFIG).read_text()), tensors)
    expected = peft_adapters.recorded()[name]
    assert_agrees(base, adapter, peft_adapters.IDS, expected, logits=peft_adapters.LOGITS)


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("dora", "on"),
        ("dora", "off"),
        ("tied-saved-embedding", "on"),
        ("recurrent", "on"),
        ("latent", "on"),
        ("latent", "off"),
    ],
)
def test_splits_and_batches_give_the_plain_answers(name, kernels, tmp_path):
    case = BASES[ADAPTERS[name][0]]
    base = case.write(tmp_path / "base", shards=3, index=True)
    tiny.reconfigure(base, case.served)
    adapter = peft_adapters.write(name, tmp_path / "adapter")
    layers, asked = text_of(case.config)["num_hidden_layers"], requests(BRIEF_PROMPTS, max_tokens=6)
    options = {"env": {"EXO_CPU_KERNELS": kernels}, "adapter_dir": str(adapter)}
    with Runners(base, pipeline(0, layers), tmp_path, **options) as runners:
        plain = [runners.run(one)[0] for one in asked]
    logits = adapters.logits(base, adapter, kernels, BRIEF_PROMPTS[0])[-1]
    best = logits.max() - np.log(np.exp(logits).sum())
    assert logprobs(plain[0])[0] == pytest.approx(best, abs=5e-3)
    for split in (pipeline(0, case.cut, layers), tensor(1, 1)):
        with Runners(base, split, tmp_path, **options) as runners:
            assert_same(runners.run(*asked), plain)


def test_the_disk_cache_keeps_an_adapter_apart_from_its_base_and_from_another(tmp_path):
    base, prompt = BASES["llama"].write(tmp_path / "base"), tiny.tokens(1100)
    first, second = (peft_adapters.write("all-linear", tmp_path / name) for name in "ab")
    adapters.reconfigure(second, {"lora_alpha": 1})
    cached = []
    for adapter in (first, None, second, first):
        options = {"adapter_dir": adapter and str(adapter)}
        with DiskRunners(base, pipeline(0, 2), [tmp_path / "disk"], **options) as runners:
            cached.append(runners.run(request(prompt))[0][-1]["usage"]["cached_tokens"])
            runners.wait_until_saved(len(prompt) - 1)
    assert cached == [0, 0, 0, len(prompt) - 1]


def test_the_base_as_a_draft_model_changes_no_answer(llama, tmp_path):
    adapter = peft_adapters.write("all-linear", tmp_path)

    def answer(**options):
        reply = exo_rs.Model.load(llama, **options).complete(IDS, temperature=0, max_tokens=24)
        return "".join(part.text for part in reply)

    assert answer(adapter=adapter, draft=llama) == answer(adapter=adapter) != answer()


def test_an_adapters_tokenizer_and_template_win(tmp_path):
    base = BASES["tied"].write(tmp_path / "base")
    adapter = peft_adapters.write("added-tokens", tmp_path / "adapter")
    adapters.reconfigure(adapter, {"base_model_name_or_path": str(base)})
    (adapter / "tokenizer_config.json").write_text('{"eos_token": "<end>"}')
    assert exo_rs.Model.load(adapter).render(HELLO) == exo_rs.Model.load(base).render(HELLO)
    tokenizer = Tokenizer.from_file(str(base / "tokenizer.json"))
    tokenizer.add_special_tokens([f"<new{number}>" for number in range(258, 291)])
    tokenizer.save(str(adapter / "tokenizer.json"))
    (adapter / "chat_template.jinja").write_text("{{ messages[0].content }}<new290>")
    model = exo_rs.Model.load(adapter)
    assert model.render(HELLO) == "Hi<new290>" and model.encode("<new290>") == [290]
    assert list(model.complete([290], max_tokens=1, ignore_eos=True))


def test_an_adapted_tower_leaves_the_model_its_text_only(tmp_path):
    base = CASES["qwen3_vl"].write(tmp_path / "base")
    adapter = adapters.to_peft(tmp_path / "peft", adapters.write_mlx(tmp_path / "mlx", base))
    expected = adapters.logits(base, adapter, "on", IDS)
    tower = "base_model.model.model.visual.blocks.0.attn.proj.lora_A.weight"
    tensors = dict(mx.load(str(adapter / adapters.PEFT_WEIGHTS))) | {tower: np.ones((3, 8))}
    adapters.save(adapter, json.loads((adapter / adapters.CONFIG).read_text()), tensors)
    model = exo_rs.Model.load(base, adapter=adapter, kernels="on")
    assert np.array_equal(model.logits(IDS), expected)
    with pytest.raises(exo_rs.InvalidRequestError, match="adapter changes the vision tower"):
        list(model.chat([says("What is this?", disc("red"))]))


def pair(module, shape=(64, 64), rank=8):
    return {
        f"{module}.lora_A.weight": (rank, shape[1]),
        f"{module}.lora_B.weight": (shape[0], rank),
    }


@pytest.mark.parametrize(
    ("changes", "shapes", "reason"),
    [
        ({"peft_type": "IA3"}, {}, 'peft_type "IA3"'),
        ({"task_type": "SEQ_CLS"}, {}, 'task_type "SEQ_CLS"'),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "init_lora_weights"),
        ({"lora_bias": True}, {}, "lora_bias"),
        ({"layer_replication": [[0, 2]]}, {}, "layer_replication"),
        ({"trainable_token_indices": [0]}, {}, "trainable_token_indices"),
        ({"alora_invocation_tokens": [1]}, {}, "alora_invocation_tokens"),
        ({"use_qalora": True}, {}, "use_qalora"),
        ({"arrow_config": {"top_k": 3}}, {}, "arrow_config"),
        ({"alpha_pattern": {"(": 1}}, {}, "alpha_pattern"),
        ({"r": 4}, {}, "has rank 8, where r and rank_pattern give 4"),
        ({"use_dora": True}, {}, "DoRA"),
        ({}, {f"{QUERY}.lora_B.weight": (64, 7)}, "cannot have the shapes"),
        ({}, {f"{QUERY}.lora_E": (8, 1)}, "q_proj.lora_E"),
        ({}, {f"{QUERY}x.lora_A.weight": (8, 64)}, "lacks one of its two"),
        ({}, pair(QUERY, (64, 32)), "shape [64, 32]"),
        (
            {},
            pair(QUERY.replace("q_proj", "qkv_proj")),
            "no place for model.layers.0.self_attn.qkv",
        ),
        ({}, pair(QUERY.replace(".0.", ".2.")), "no place for model.layers.2"),
        ({}, pair(QUERY.replace("self_attn.q", "mlp.experts.0.up")), "no place"),
        ({}, {"base_model.model.score.weight": (1, 64)}, "score.weight"),
        ({}, {f"{QUERY}.weight": (64, 64)}, "modules_to_save"),
        ({}, {"base_model.model.model.embed_tokens.weight": (290, 64)}, "no head"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(llama, changes, shapes, reason, tmp_path):
    tensors = {name: np.ones(shape) for name, shape in (pair(QUERY) | shapes).items()}
    adapter = adapters.save(tmp_path, {"peft_type": "LORA"} | changes, tensors)
    with pytest.raises(exo_rs.ExoError) as caught:
        exo_rs.Model.load(llama, adapter=adapter)
    assert reason in str(caught.value)


def test_an_update_that_no_layer_would_read_is_refused(tmp_path):
    base = BASES["llama"].write(tmp_path / "base")
    tiny.rewrite(base, lambda weights: weights | {"pooler.weight": mx.ones((64, 64))})
    tensors = {name: np.ones(shape) for name, shape in pair("base_model.model.pooler").items()}
    adapter = adapters.save(tmp_path / "adapter", {"peft_type": "LORA"}, tensors)
    with pytest.raises(exo_rs.ExoError, match=r"pooler\.lora_A\.weight would go unread"):
        exo_rs.Model.load(base, adapter=adapter)


def test_weights_with_an_adapter_beside_them_run_only_if_they_hold_it(tmp_path):
    folder = BASES["llama"].write(tmp_path / "model")
    apart = adapters.write_mlx(tmp_path / "adapter", folder)
    expected = adapters.reference_logits(folder, apart, IDS)
    shutil.copytree(apart, folder, dirs_exist_ok=True)
    with pytest.raises(exo_rs.ExoError, match="0 of 14 matrices hold the update"):
        exo_rs.Model.load(folder)
    assert np.abs(adapters.logits(folder, folder, "off", IDS) - expected).max() < 1e-3

    factors = mx.load(str(apart / adapters.MLX_WEIGHTS))

    def merged(weights):
        for module in (name.removesuffix("lora_a") for name in factors if name.endswith("lora_a")):
            update = factors[module + "lora_a"] @ factors[module + "lora_b"]
            weights[module + "weight"] += adapters.SCALE * update.T
        return weights

    tiny.rewrite(folder, merged)
    assert np.abs(tiny.logits(folder, "off", IDS) - expected).max() < 1e-3
