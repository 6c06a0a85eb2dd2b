"""Embedding models in GGUF files, against the safetensors that they are made from."""

import json
import re

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import load_file

import exo_rs
from models import encoders
from models.cases import CASES
from models.encoders import HEADS, INNER, LAYERS, POSITIONS, TEXTS, WIDTH
from support import gguf_files, tiny
from support.minilm import cosines

RENAMES = [
    (r"^(encoder\.)?layers?\.", "blk."),
    (r"embeddings\.word_embeddings|embed_tokens", "token_embd"),
    (r"embeddings\.position_embeddings", "position_embd"),
    (r"embeddings\.token_type_embeddings", "token_types"),
    (r"embeddings\.LayerNorm|emb_ln", "token_embd_norm"),
    (r"attention\.self\.(.)\w+", r"attn_\1"),
    (r"attention\.output\.dense|attn\.out_proj", "attn_output"),
    (r"attention\.output\.LayerNorm|norm1", "attn_output_norm"),
    (r"output\.LayerNorm|norm2", "layer_output_norm"),
    (r"attn\.Wqkv", "attn_qkv"),
    (r"intermediate\.dense|mlp\.fc11", "ffn_up"),
    (r"mlp\.fc12", "ffn_gate"),
    (r"output\.dense|mlp\.fc2", "ffn_down"),
    (r"post_attention_layernorm", "post_attention_norm"),
    *gguf_files.RENAMES,
]
KEYS = {
    "block_count": LAYERS,
    "context_length": POSITIONS,
    "embedding_length": WIDTH,
    "feed_forward_length": INNER,
    "attention.head_count": HEADS,
    "attention.causal": False,
    "attention.layer_norm_epsilon": 1e-5,
    "pooling_type": 1,
}
GEMMA_KEYS = {
    "attention.layer_norm_rms_epsilon": 1e-6,
    "attention.head_count_kv": 1,
    "attention.key_length": 32,
    "attention.sliding_window": 24,
    "attention.sliding_window_pattern": 2,
    "rope.freq_base": 1e6,
}
DENSE = {"dense_2": (96, WIDTH), "dense_3": (48, 96)}


def convert(folder, architecture, keys, types=2, more=None):
    tensors = more or {}
    for name, values in load_file(folder / "model.safetensors").items():
        for pattern, replacement in RENAMES:
            name = re.sub(pattern, replacement, name, count=1)
        tensors[name] = values + ("gemma" in architecture and name.endswith("norm.weight"))
        if "attn_q_norm" in name:
            # A file's queries are scaled by the size of a head, and the tiny model's by 256.
            tensors[name] *= (32 / 256) ** 0.5
    ids = encoders.tokenizer().get_vocab()
    # A list of merges cannot be empty, so the unused <unk> makes way for a token that no text has.
    tokens = ["āĂ" if token == "<unk>" else token for token in sorted(ids, key=ids.get)]
    tokenizer = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "merges": ["ā Ă"]}
    tokenizer |= {"bos_token_id": 0, "eos_token_id": 2, "token_type_count": types}
    tokenizer |= {"add_bos_token": True, "add_eos_token": True}
    keys = {f"{architecture}.{key}": value for key, value in (KEYS | keys).items()}
    keys |= {f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()}
    tensors = {name: (values, Type.F32) for name, values in tensors.items()}
    return gguf_files.save(folder.parent / "gguf/model.gguf", architecture, keys, tensors)


def assert_embeds(path, expected):
    for kernels in ("on", "off"):
        assert (
            cosines(exo_rs.Model.load(path, kernels=kernels).embed(TEXTS), expected).min() > 0.99999
        )


@pytest.mark.parametrize(("number", "pooling"), [(1, "mean"), (2, "cls")])
def test_bert_pools_as_its_file_says(number, pooling, tmp_path):
    folder = encoders.write(tmp_path / "model", "xlm-roberta")
    tiny.reconfigure(folder, {"model_type": "bert"})
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode": pooling}))
    path = convert(folder, "bert", {"pooling_type": number}, types=1)
    assert_embeds(path, np.array(exo_rs.Model.load(folder, kernels="off").embed(TEXTS)))


def test_nomic_is_listed_and_served_as_an_embedding_model(cluster, hub, tmp_path):
    folder = encoders.write(tmp_path / "model", "nomic")
    path = convert(folder, "nomic-bert", {"rope.freq_base": 1000.0})
    assert_embeds(path, encoders.recorded("nomic"))
    hub.models["me/nomic-GGUF"] = path.parent
    node = cluster.start(hub=hub.url)
    node.post("/models/add", model_id="me/nomic-GGUF")
    assert node.post("/api/show", model="me/nomic-GGUF")["capabilities"] == ["embedding"]
    node.place("me/nomic-GGUF")
    data = node.post("/v1/embeddings", model="me/nomic-GGUF", input=TEXTS)["data"]
    assert cosines([it["embedding"] for it in data], encoders.recorded("nomic")).min() > 0.99999


def test_embedding_gemma_needs_and_applies_its_dense_modules(tmp_path):
    folder = encoders.write(tmp_path / "model", "embeddinggemma")
    with pytest.raises(exo_rs.ExoError, match="lacks EmbeddingGemma's Dense modules"):
        exo_rs.Model.load(convert(folder, "gemma-embedding", GEMMA_KEYS))
    dense = {f"{name}.weight": encoders.seeded(name, shape) for name, shape in DENSE.items()}
    first, second = dense.values()
    keys = GEMMA_KEYS | {f"{name}_feat_out": shape[0] for name, shape in DENSE.items()}
    path = convert(folder, "gemma-embedding", keys, more=dense)
    assert_embeds(path, encoders.recorded("embeddinggemma") @ first.T @ second.T)


def test_qwen3_embeds_by_its_last_token_and_does_not_rerank(tmp_path):
    folder = CASES["qwen3"].write(tmp_path / "model")
    path = gguf_files.write(folder, tmp_path / "model.gguf", keys={"qwen3.pooling_type": 3})
    (folder / "modules.json").write_text("[]")
    assert_embeds(path, np.array(exo_rs.Model.load(folder, kernels="off").embed(TEXTS)))
    with pytest.raises(exo_rs.ExoError, match="only runs as safetensors"):
        exo_rs.Model.load(gguf_files.write(folder, path, keys={"qwen3.pooling_type": 4}))
