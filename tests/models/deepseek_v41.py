"""A tiny seeded DeepSeek V4.1, and its reference.

That is mlx-lm's model, which has no Engram. So Engram is computed here with NumPy, from the
publisher's definition, and put before mlx-lm's layers.
"""

import json
from itertools import count, islice
from unittest import mock

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models import deepseek_v41 as mlx_lm
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers

from models import deepseek_v4
from support import layouts, tiny

#: Tokens past the bytes, of which many normalise alike.
WORDS = [" The", "THE\n", "the", "É", "e\u0301", "ﬁ", "FI", "\u00a0", " \n\t", "\u2028", "İ", "ß"]
WORDS += ["a  b", "A\r\nb ", "\u0301", "\u0300", "\ue000", "ΟΣ", "οσ", "ος", "\ufffd"]
#: The first layer of the second pool.
CUT = 3

CONFIG = deepseek_v4.CONFIG | {
    "model_type": "deepseek_v41",
    "num_hidden_layers": 6,
    # Each pool is read by a layer with no indexer, and the second also by one with its own.
    "compress_ratios": [0, 2, 2, 1, 1, 1, 0],
    "kv_source_layer_ids": [1, CUT],
    "index_source_layer_ids": [1, CUT, 4],
    "candidate_source_layer_id": CUT,
    "candidate_topk_blocks": 5,
    "candidate_block_size": 3,
    "rms_norm_eps": 1e-20,
    "engram_layer_ids": [1, CUT],
    "engram_num_embeddings": [410, 580],
    "engram_max_ngram_size": 4,
    "engram_vocab_size": 59,
    "engram_n_heads": 2,
    "engram_head_dim": 32,
    "engram_pad_token_id": 33,
}
del CONFIG["num_hash_layers"]

#: From mlx-lm's names to those of the conversions that have Engram.
NAMES = [
    *(("self_attn", "attn"), (".mlp.", ".ffn."), ("experts.switch_mlp", "switch_mlp")),
    *(("input_layernorm", "attn_norm"), ("post_attention_layernorm", "ffn_norm")),
    *(("q_a_proj", "wq_a"), ("q_b_proj", "wq_b"), ("q_a_norm", "q_norm"), ("kv_proj", "wkv")),
    *(("o_a_proj", "wo_a"), ("o_b_proj", "wo_b"), ("sinks", "attn_sink"), ("k_proj", "wk")),
    *(("compressor.kv_norm", "compressor.norm"), ("compressor.gate_proj", "compressor.wgate")),
]


def without_engram(config):
    return tiny.build(config | {"engram_layer_ids": []})


def shapes(config=CONFIG):
    found = {name: it.shape for name, it in tree_flatten(without_engram(config).parameters())}
    found = layouts.renamed(found, *NAMES)
    streams, width = (config["hc_mult"], config["hidden_size"]), config["engram_head_dim"]
    hashes = (config["engram_max_ngram_size"] - 1) * config["engram_n_heads"]
    tables = zip(config["engram_layer_ids"], config["engram_num_embeddings"], strict=True)
    for layer, rows in tables:
        engram = {"embed.weight": (rows, width), "q_weight": streams, "k_weight": streams}
        engram["wkv.weight"] = ((streams[0] + 1) * streams[1], hashes * width)
        found |= {f"model.layers.{layer}.engram.{name}": it for name, it in engram.items()}
    return found


def adjust(name, values):
    """So that Engram's gates vary, and what they let through is as large as the streams."""
    return values * 6 if name.endswith(("q_weight", "k_weight", "embed.weight")) else values


def seeded(config=CONFIG):
    return {
        name: mx.array(adjust(name, tiny.random_like(name, shape)).astype("float32"))
        for name, shape in shapes(config).items()
    }


def write(folder, change=dict, config=CONFIG):
    folder.mkdir(parents=True)
    tiny.save(folder, change(seeded(config)))
    tiny.write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.add_tokens([as_bytes.pre_tokenize_str(word)[0][0] for word in WORDS])
    tokenizer.save(str(folder / "tokenizer.json"))
    classes = {"engram_compressed_vocab_size": len(set(token_classes(folder)))}
    text = config | classes | {"model_type": "deepseek_v41_text"}
    outer = {"model_type": "deepseek_v41", "eos_token_id": tiny.END, "text_config": text}
    (folder / "config.json").write_text(json.dumps(outer))
    return folder


def token_classes(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    steps = [normalizers.NFKC(), normalizers.NFD(), normalizers.StripAccents()]
    steps += [normalizers.Lowercase(), normalizers.Replace(Regex("[ \t\r\n]+"), " ")]
    fold = normalizers.Sequence(steps).normalize_str

    def key(token):
        text = tokenizer.decode([token], skip_special_tokens=False)
        if "\ufffd" in text:
            return tokenizer.id_to_token(token)
        if fold(text) == " ":
            return " "
        return normalizers.Strip().normalize_str(fold(text)).replace("\ue000", " ") or text

    keys = [key(token) for token in range(tokenizer.get_vocab_size())]
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    return np.array([numbers[key] for key in keys])


def table_rows(config, classes, ids):
    """For each layer with Engram, `[tokens, hashes]`."""
    size, heads = config["engram_max_ngram_size"], config["engram_n_heads"]
    padded = classes[[config["engram_pad_token_id"]] * (size - 1) + ids]
    latest_first = np.lib.stride_tricks.sliding_window_view(padded, size)[:, ::-1]
    primes = (n for n in count(config["engram_vocab_size"]) if all(n % d for d in range(2, n)))
    bound, rows = (2**63 - 1) // config["engram_compressed_vocab_size"] // 2, {}
    for layer in config["engram_layer_ids"]:
        multipliers = 2 * np.random.default_rng(10007 * layer).integers(bound, size=size) + 1
        hashes = np.bitwise_xor.accumulate(latest_first * multipliers, axis=1)[:, 1:]
        moduli = np.array(list(islice(primes, (size - 1) * heads)))
        rows[layer] = hashes.repeat(heads, axis=1) % moduli + moduli.cumsum() - moduli
    return rows


def engram(weights, rows, streams):
    """`streams` is `[tokens, hc_mult, hidden_size]`."""

    def normed(values):
        return values / np.sqrt(np.mean(values**2, axis=-1, keepdims=True))

    tokens, _, width = streams.shape
    projected = weights["embed.weight"][rows].reshape(tokens, -1) @ weights["wkv.weight"].T
    keys, value = np.split(projected.reshape(tokens, -1, width), [-1], axis=1)
    products = normed(streams) * weights["q_weight"] * normed(keys) * weights["k_weight"]
    match = products.sum(axis=-1, keepdims=True) / np.sqrt(width)
    root = np.copysign(np.sqrt(np.maximum(np.abs(match), 1e-6)), match)
    return streams + value / (1 + np.exp(-root))


def reference_logits(folder, weights, ids):
    """For the config and tokenizer in `folder`, and float32 `weights` as `seeded` names them.
    Like exo, it does not round keys to FP8 and FP4."""
    config = json.loads((folder / "config.json").read_text())["text_config"]
    model = without_engram(config | {"model_type": "deepseek_v41"})
    # mlx-lm's own renaming checks that these are the publisher's names.
    model.load_weights(list(model.sanitize(deepseek_v4.publish(weights)).items()))
    rows, plain = table_rows(config, token_classes(folder), ids), mlx_lm.DecoderLayer.__call__

    def with_engram(layer, streams, *arguments, **options):
        if layer.layer_idx in rows:
            prefix = f"model.layers.{layer.layer_idx}.engram."
            own = {k.removeprefix(prefix): np.array(v) for k, v in weights.items() if prefix in k}
            changed = engram(own, rows[layer.layer_idx], np.array(streams[0]))
            streams = mx.array(changed[None].astype("float32"))
        return plain(layer, streams, *arguments, **options)

    def unrounded(values, *_, **__):
        return values

    with (
        mock.patch.object(mlx_lm.DecoderLayer, "__call__", with_engram),
        mock.patch.multiple(mlx_lm, _fake_quant_fp8=unrounded, _fake_quant_fp4=unrounded),
    ):
        return np.array(model(mx.array([ids]))[0])
