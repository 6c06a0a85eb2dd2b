"""A checkpoint that would answer wrongly is refused, and one with harmless extras is not."""

import re

import mlx.core as mx
import numpy as np
import pytest

import exo_rs
from models import deepseek_v4
from models.cases import CASES, SMALL
from support import tiny
from support.models import variant_of
from support.runners import Runners, pipeline, tensor

LLAMA = SMALL | {"model_type": "llama"}
IDS = tiny.tokens(6)
LAYER = "model.layers.1"
GEMMA = "language_model.model.layers"


def write(name, tmp_path):
    if name == "deepseek_v4":
        return deepseek_v4.write(tmp_path / "model")
    if name == "llama":
        return tiny.write(tmp_path / "model", LLAMA)
    return CASES[name].write(tmp_path / "model")


def add(folder, *names):
    tiny.rewrite(folder, lambda weights: weights | {name: mx.ones((4,)) for name in names})


def assert_refused(folder, *words):
    with pytest.raises(exo_rs.ExoError) as refusal:
        exo_rs.Model.load(folder)
    assert all(word in str(refusal.value) for word in words), refusal.value


@pytest.mark.parametrize("name", [*CASES, "deepseek_v4"])
def test_every_architecture_refuses_a_tensor_that_it_does_not_read(name, tmp_path):
    folder = write(name, tmp_path)
    names = mx.load(str(folder / "model.safetensors"))
    layer = next(found[0] for it in names if (found := re.match(r".*layers\.1\.", it)))
    add(folder, f"{layer}mystery.weight")
    assert_refused(folder, f"tensor {layer}mystery.weight would go unread")


@pytest.mark.parametrize(
    ("name", "extra", "reason"),
    [
        ("llama", f"{LAYER}.self_attn.q_proj.signs", "would go unread"),
        ("llama", f"{LAYER}.self_attn.q_norm.weight", "would go unread"),
        ("llama", f"{LAYER}.input_layernorm.bias", "would go unread"),
        ("llama", "model.embed_tokens.signs", "would go unread"),
        ("llama", "model.norm.bias", "would go unread"),
        ("llama", "lm_head.pre_quant_scale", "would go unread"),
        ("llama", "model.layers.2.mlp.up_proj.weight", "num_hidden_layers in config.json is 2"),
        ("llama", f"{LAYER}.mlp.up_proj.lora_a", "mlx_lm.fuse"),
        ("llama", f"base_model.{LAYER}.mlp.up_proj.lora_A.default.weight", "LoRA adapter"),
        ("qwen3_moe", f"{LAYER}.mlp.shared_expert.up_proj.weight", "would go unread"),
        ("gemma4-moe", f"{GEMMA}.0.per_layer_projection.weight", "would go unread"),
        ("deepseek_v4", f"{LAYER}.ffn.gate.tid2eid", "would go unread"),
    ],
)
def test_a_tensor_that_matters_is_named(name, extra, reason, tmp_path):
    folder = write(name, tmp_path)
    add(folder, extra)
    assert_refused(folder, extra, reason)


HARMLESS = {
    "llama": [
        *(f"{LAYER}.self_attn.rotary_emb.{it}" for it in ("inv_freq", "cos_cached")),
        *(f"{LAYER}.self_attn.{it}" for it in ("k_scale", "v_proj.v_scale", "q_proj.input_scale")),
        *("model.rotary_emb.inv_freq", "v_head.summary.weight", "model.image_newline"),
        *("vision_tower.encoder.layers.1.mlp.fc1.weight", "model.audio_tower.layers.0.weight"),
        *("model.speech_encoder.layers.1.fc1.weight", "model.mtp_layers.0.input_proj.weight"),
        *("model.layers.2.eh_proj.weight", "model.layers.3.mlp.up_proj.weight"),
    ],
    "qwen3": ["lm_head.weight", "lm_head.scales"],
    "qwen3_next": ["mtp.fc.weight", "mtp.layers.0.mlp.gate.weight"],
    "gemma4-shared": [
        *(f"{GEMMA}.4.self_attn.{it}.weight" for it in ("k_proj", "v_proj", "k_norm")),
        f"{GEMMA}.0.mlp.up_proj.input_max",
        "embed_audio.embedding_projection.weight",
    ],
    "gemma4-moe": [f"{GEMMA}.1.self_attn.v_proj.weight"],
    "deepseek_v3": [f"{LAYER}.self_attn.kv_b_proj.weight", "model.layers.2.enorm.weight"],
    "deepseek_v4": ["model.layers.0.ffn.gate.e_score_correction_bias", f"{LAYER}.ffn.gate.bias_vl"],
}


@pytest.mark.parametrize("name", HARMLESS)
def test_harmless_tensors_change_nothing(name, tmp_path):
    folder = write(name, tmp_path)
    expected = tiny.logits(folder, "on", IDS)
    add(folder, *HARMLESS[name])
    assert np.array_equal(tiny.logits(folder, "on", IDS), expected)


@pytest.mark.parametrize("split", [pipeline(0, 1, 2), tensor(1, 1)], ids=["pipeline", "tensor"])
def test_a_split_is_refused_by_the_ranks_that_hold_the_layer(split, tmp_path):
    folder = write("llama", tmp_path)
    add(folder, f"{LAYER}.mystery.weight")
    with pytest.raises(RuntimeError):
        Runners(folder, split, tmp_path)
    logs = [path.read_text() for path in tmp_path.iterdir() if path.is_file()]
    assert any(f"{LAYER}.mystery.weight would go unread" in log for log in logs)


def wrap(folder, outer):
    text = LLAMA | {"vocab_size": tiny.VOCABULARY}
    tiny.reconfigure(folder, {"model_type": outer, "text_config": text})


def test_a_known_wrapper_runs_as_its_language_model_and_another_is_refused(tmp_path):
    folder = write("llama", tmp_path)
    expected = tiny.logits(folder, "on", IDS)
    tiny.rewrite(folder, lambda it: {f"language_model.{name}": it[name] for name in it})
    for outer in ("llava", "smolvlm", "voxtral", "llama"):
        wrap(folder, outer)
        assert np.array_equal(tiny.logits(folder, "on", IDS), expected)
    wrap(folder, "abacus_vl")
    assert_refused(folder, 'model_type "abacus_vl" is not supported', "text_config is a llama")


def test_bonsais_rotated_weights_are_refused_under_either_type(tmp_path):

    path = "language_model.model.layers.1.self_attn.q_proj"
    folder = write("qwen3_5", tmp_path)
    add(folder, f"{path}.signs")
    assert_refused(folder, f"{path}.signs would go unread")
    tiny.reconfigure(folder, {"model_type": "prism_hadamard_qwen35"})
    assert_refused(folder, '"prism_hadamard_qwen35" is not supported')


YARN = {"rope_type": "yarn", "factor": 4.0}
ROTATION = {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("llama", "residual_multiplier", 0.22),
        ("llama", "attn_logit_softcapping", 50.0),
        ("llama", "no_rope_layers", [1, 0]),
        ("llama", "partial_rotary_factor", 0.75),
        ("llama", "per_layer_config", {"1": {"rms_norm_eps": 0.1}}),
        ("llama", "rope_parameters", {"full_attention": {"rope_theta": 1e6}}),
        ("qwen2", "is_causal", False),
        ("qwen2", "rope_traditional", True),
        ("qwen3", "use_bidirectional_attention", True),
        ("gpt_oss", "swiglu_alpha", 1.0),
        ("qwen3_next", "attn_output_gate", False),
        ("step3p5", "use_rope_layers", [True, False, True]),
        ("deepseek_v32", "mlp_layer_types", ["dense", "dense"]),
        ("deepseek_v4", "norm_topk_prob", False),
        ("deepseek_v4", "rope_parameters", {"compress": YARN | {"rope_theta": 90.0}}),
    ],
)
def test_a_key_that_is_not_honoured_is_named(name, key, value, tmp_path):
    folder = write(name, tmp_path)
    tiny.reconfigure(folder, {key: value})
    assert_refused(folder, f"config.json: {key}", "not supported")


def test_compressed_tensors_that_rotate_activations_are_refused(tmp_path):
    folder = write("llama", tmp_path)
    tiny.reconfigure(folder, {"quantization_config": {"transform_config": ROTATION}})
    assert_refused(folder, "transform_config")


@pytest.mark.parametrize(
    "file", ["adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors"]
)
def test_an_adapter_beside_the_weights_is_refused_until_it_is_moved(file, tmp_path):
    folder = write("llama", tmp_path)
    expected = tiny.logits(folder, "on", IDS)
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    (folder / file).write_bytes(b"weights")
    assert_refused(folder, file, "mlx_lm.fuse", "without that file")
    (folder / "adapters").mkdir()
    (folder / file).rename(folder / "adapters" / file)
    assert np.array_equal(tiny.logits(folder, "on", IDS), expected)


def test_a_reward_model_does_not_chat(tmp_path):
    folder = write("qwen3", tmp_path)
    tiny.reconfigure(folder, {"architectures": ["Qwen2ForProcessRewardModel"]})
    assert_refused(folder, "Qwen2ForProcessRewardModel, which scores replies")
    # Skywork's have this class, and a tied head.
    tiny.reconfigure(folder, {"architectures": ["Qwen3ForSequenceClassification"], "num_labels": 1})
    assert_refused(folder, "classifier (Qwen3ForSequenceClassification)", "only as a reranker")


def test_a_tagger_embeds_only_if_sentence_transformers_made_it_an_embedder(minilm_dir, tmp_path):
    folder = variant_of(minilm_dir, tmp_path, "me/tagger")
    tiny.reconfigure(folder, {"architectures": ["BertForTokenClassification"]})
    assert exo_rs.Model.load(folder).embed(["Hi"]).shape == (1, 384)
    (folder / "modules.json").unlink()
    (folder / "1_Pooling").rename(tmp_path / "aside")
    assert_refused(folder, "BertForTokenClassification, which labels tokens")
