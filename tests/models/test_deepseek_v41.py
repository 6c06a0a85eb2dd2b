"""DeepSeek V4.1 against mlx-lm with Engram added, and against its own plain run."""

import json

import mlx.core as mx
import numpy as np
import pytest

import exo_rs
from models.deepseek_v4 import converted, publish
from models.deepseek_v41 import CONFIG, CUT, WORDS, reference_logits, seeded, write
from support import layouts, margins, quantizers, tiny
from support.decoding import checked_reply
from support.equivalence import assert_all_agree
from support.models import folder_name
from support.pictures import disc, says
from support.runners import Runners, pipeline, tensor

both_paths = pytest.mark.parametrize("kernels", ["on", "off"])
#: Every word, and more than one chunk of the CPU path.
IDS = [*range(tiny.END, tiny.END + 2 + len(WORDS)), *tiny.tokens(250)]
KEEPS_ALL = {"index_topk": 64, "candidate_topk_blocks": 64}
TABLE = f"model.layers.{CUT}.engram.embed"


def mlx_vlm_names(weights):
    pairs = ("model.", "language_model."), ("lm_head", "language_model.head")
    return layouts.renamed(weights, *pairs)


def reconfigure(folder, changes):
    text = json.loads((folder / "config.json").read_text())["text_config"]
    tiny.reconfigure(folder, {"text_config": text | changes})


def assert_both_paths_agree(folder, weights, ids):
    expected = reference_logits(folder, weights, ids)
    for kernels in ("off", "on"):
        assert np.abs(tiny.logits(folder, kernels, ids) - expected).max() < 1e-3, kernels


@pytest.mark.parametrize("layout", [mlx_vlm_names, publish], ids=["mlx-vlm", "publisher"])
def test_float32_logits_agree(layout, tmp_path):
    assert_both_paths_agree(write(tmp_path / "model", layout), seeded(), IDS)


def test_real_head_sizes_and_window_agree(tmp_path):
    config = CONFIG | {"head_dim": 512, "qk_rope_head_dim": 64, "num_attention_heads": 2}
    config |= {"index_n_heads": 32, "index_head_dim": 128, "engram_head_dim": 256}
    config |= {"sliding_window": 128, "candidate_block_size": 8, "index_topk": 16}
    config |= {"hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6}
    config |= {"rope_theta": 10000, "compress_rope_theta": 160000}
    config["rope_scaling"] = {"factor": 16, "original_max_position_embeddings": 65536}
    config["rope_scaling"] |= {"rope_type": "yarn", "beta_fast": 32, "beta_slow": 1}
    assert_both_paths_agree(write(tmp_path / "model", config=config), seeded(config), IDS[:140])


def steered(weights):
    """With routers whose choices no rounding can change."""
    arrays = {name: np.array(value) for name, value in weights.items()}
    arrays = margins.steer(arrays, CONFIG["num_experts_per_tok"])
    for name in (name for name in arrays if name.endswith("engram.wkv.weight")):
        arrays[name][-CONFIG["hidden_size"] :][: margins.MARKERS] = 0
    return {name: mx.array(values) for name, values in arrays.items()}


def quantised(dtype, keep_codes):
    """Engram's two norms have two axes, and yet are never quantised."""

    def convert(weights):
        weights = steered(weights)
        norms = {name: it for name, it in weights.items() if name.endswith("_weight")}
        others = {name: it for name, it in weights.items() if name not in norms}
        return converted(dtype, keep_codes)(others) | norms

    return convert


def test_the_publishers_fp8_and_fp4_give_the_logits_of_their_values(tmp_path):
    def format_of(name):
        if quantizers.is_projection(name) and "compressor" not in name:
            return quantizers.FORMATS["mxfp4" if ".experts." in name else "fp8 e8m0"]
        return None

    folder = write(tmp_path / "model", lambda it: publish(steered(it)), CONFIG | KEEPS_ALL)
    expected = tiny.logits(quantizers.convert(folder, format_of), "off", IDS[:40])
    assert np.abs(tiny.logits(folder, "off", IDS[:40]) - expected).max() < 1e-3
    tiny.assert_close(tiny.logits(folder, "on", IDS[:40]), expected, tiny.ROUNDING_KERNELS)


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
def test_quantised_logits_agree_and_keep_their_type_on_mlx(dtype, tmp_path):
    folder, ids = write(tmp_path / "model", quantised(dtype, True), CONFIG | KEEPS_ALL), IDS[:40]
    expected = reference_logits(folder, quantised(dtype, False)(seeded()), ids)
    tiny.assert_close(tiny.logits(folder, "on", ids), expected, tiny.ROUNDING_KERNELS)
    found = tiny.logits(folder, "off", ids)
    if dtype == mx.float32:
        assert np.abs(found - expected).max() < 1e-3
    else:
        assert np.array_equal(mx.array(found).astype(dtype).astype(mx.float32), found)
        tiny.assert_close(found, expected, tiny.BFLOAT16_MLX)


def retype(folder, types):
    """MLX writes no FP8, so its bytes are relabelled."""
    path = folder / "model.safetensors"
    stored = path.read_bytes()
    end = 8 + int.from_bytes(stored[:8], "little")
    header = json.loads(stored[8:end])
    for name, dtype in types.items():
        header[name]["dtype"] = dtype
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + stored[end:])


def test_a_table_in_the_publishers_fp8_agrees(tmp_path):
    weights = seeded()
    codes, scales = mx.quantize(weights[f"{TABLE}.weight"], mode="mxfp8")
    stored = {f"{TABLE}.weight": codes.view(mx.uint8), f"{TABLE}.scale": scales}
    folder = write(tmp_path / "model", lambda weights: weights | stored)
    retype(folder, {f"{TABLE}.weight": "F8_E4M3", f"{TABLE}.scale": "F8_E8M0"})
    weights[f"{TABLE}.weight"] = mx.dequantize(codes, scales, mode="mxfp8").astype(mx.float32)
    assert_both_paths_agree(folder, weights, IDS[:30])


@both_paths
def test_a_reply_agrees_with_one_pass_over_it(kernels, tmp_path):
    model = exo_rs.Model.load(write(tmp_path / "model"), kernels=kernels)
    # It outgrows what the indexers keep, and then the candidates.
    reply, _ = checked_reply(model, IDS[:1], 30)
    # Cutting back into a run takes its entry away, and brings earlier n-grams back.
    assert checked_reply(model, [*IDS[:1], *reply[:22], tiny.END, 1], 4)[1] == 23


@both_paths
def test_batching_caching_and_splits_give_the_plain_answers(kernels, tmp_path):
    splits = [pipeline(0, CUT, 6), tensor(1, 1)]
    assert_all_agree(write(tmp_path / "model"), kernels, tmp_path, splits, brief=True)


def test_a_pipeline_is_not_cut_between_a_pool_and_its_readers(tmp_path):
    with pytest.raises(RuntimeError):
        Runners(write(tmp_path / "model"), pipeline(0, 4, 6), tmp_path)
    logs = [path.read_text() for path in tmp_path.iterdir() if path.is_file()]
    assert any("read layer 3's pool must be on its rank" in log for log in logs)


def test_a_node_serves_it_and_refuses_images(cluster, tmp_path):
    tower = {"vision.patch_embed.proj.weight": mx.ones((4, 4)), "image_start": mx.ones((64,))}
    folder = write(tmp_path / "models" / folder_name("tiny/v41"), lambda it: publish(it) | tower)
    tiny.reconfigure(folder, {"vision_config": {"patch_size": 14}, "image_token_id": 280})
    (folder / "tokenizer_config.json").write_text("{}")
    options = {"max_tokens": 6, "temperature": 0}
    expected = "".join(p.text for p in exo_rs.Model.load(folder).complete(IDS[30:39], **options))
    node = cluster.start(models=folder.parent)
    reply = node.post("/v1/completions", model="tiny/v41", prompt=IDS[30:39], **options)
    assert reply["choices"][0]["text"] == expected

    asked = {"model": "tiny/v41", "messages": [says(disc("red"), "What is it?")]}
    refusal = node.http.post("/v1/chat/completions", json=asked)
    assert refusal.status_code == 400 and "takes only text" in refusal.text


def test_placement_counts_no_memory_for_the_tables(cluster, tmp_path):
    for rows in (410, 50_000):
        config = CONFIG | {"engram_num_embeddings": [rows, 580]}
        write(tmp_path / "models" / folder_name(f"tiny/{rows}"), config=config)
    node = cluster.start(models=tmp_path / "models")
    small, large = (
        node.get("/instance/previews", model_id=name)["previews"][0]["memory_delta_by_node"]
        for name in ("tiny/410", "tiny/50000")
    )
    assert small and small == large


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kv_source_layer_ids": [3]}, "layer 1 must follow one of kv_source_layer_ids"),
        ({"kv_source_layer_ids": [1]}, "layer 3 must follow one of kv_source_layer_ids"),
        ({"index_source_layer_ids": [1, 4]}, "must be in index_source_layer_ids too"),
        ({"index_source_layer_ids": [1, 3]}, r"layers\.4\.attn\.indexer.* would go unread"),
        ({"candidate_source_layer_id": 1}, "on the pool that layer 3 reads"),
        ({"candidate_topk_blocks": 3}, "must hold at least index_topk entries"),
        ({"gate_temp": 2.0}, "gate_temp 2.0 is not supported"),
        ({"engram_layer_ids": []}, r"layers\.1\.engram\..* would go unread"),
        ({"engram_layer_ids": [1]}, "must have the same length"),
        ({"engram_vocab_size": 60}, "gives layer 1 \\d+ rows, and its hashes need"),
        ({"engram_compressed_vocab_size": 200}, "so it is not this model's"),
        ({"engram_pad_token_id": 288}, "must be less than vocab_size"),
    ],
)
def test_a_bad_config_is_explained(tmp_path, changes, message):
    folder = write(tmp_path / "model")
    reconfigure(folder, changes)
    with pytest.raises(exo_rs.UnavailableError, match=message):
        exo_rs.Model.load(folder)
