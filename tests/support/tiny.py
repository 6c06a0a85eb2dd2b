"""Tiny seeded checkpoints, written by mlx-lm, in which every tensor changes the logits."""

import importlib
import json
import zlib

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.utils import load_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

# On a CPU, MLX compiles by running a C++ compiler.
mx.disable_compile()

VOCABULARY = 288
END = 256
TEMPLATE = (
    "{% for message in messages %}<start>{{ message.role }}\n{{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(0, END, count).tolist()


def write_tokenizer(folder):
    """One token for each byte, and two special ones."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: at for at, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>", "<start>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "<end>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def random_like(name, shape):
    """Matrices keep their input's size. Vectors are far from both 0 and 1, so that a bias or
    a norm that is dropped shows."""
    values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape)
    if len(shape) > 1:
        inputs = shape[-1] if shape[-1] > 1 else shape[-2]
        return values / np.sqrt(inputs)
    return 0.3 * values + (1 if name.endswith("weight") else 0)


def write(folder, config, *, dtype="float32", quantization=None, shards=1, index=False):
    """`quantization` has MLX's `bits`, `group_size` and `mode`, and overrides by layer path."""
    folder.mkdir(parents=True)
    config = {"vocab_size": VOCABULARY, "eos_token_id": END} | config
    module = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
    model = module.Model(module.ModelArgs.from_dict(config))
    seeded = [
        (
            name,
            mx.array(random_like(name, value.shape).astype("float32")).astype(getattr(mx, dtype)),
        )
        for name, value in tree_flatten(model.parameters())
    ]
    model.update(tree_unflatten(seeded))
    if quantization:
        config["quantization"] = quantization

        def choose(path, layer):
            fits = hasattr(layer, "to_quantized") and layer.weight.shape[-1] % general[0] == 0
            return quantization.get(path, fits)

        general = quantization["group_size"], quantization["bits"]
        nn.quantize(
            model, *general, mode=quantization.get("mode", "affine"), class_predicate=choose
        )
    save(folder, dict(tree_flatten(model.parameters())), shards, index)
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    return folder


def save(folder, weights, shards=1, index=False):
    names = [f"model-{at + 1:05}-of-{shards:05}.safetensors" for at in range(shards)]
    names = ["model.safetensors"] if shards == 1 else names
    places = {name: names[at * shards // len(weights)] for at, name in enumerate(weights)}
    for file in names:
        part = {name: weights[name] for name in weights if places[name] == file}
        mx.save_safetensors(str(folder / file), part, metadata={"format": "mlx"})
    if index:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def reference_logits(folder, ids):
    """mlx-lm's, with every stored float widened to float32."""
    model, _ = load_model(folder)
    model.set_dtype(mx.float32)
    return np.array(model(mx.array([ids]))[0])


def relative_error(found, expected):
    """The root mean square of the difference, as a share of the logits' own spread."""
    return float(np.sqrt(np.mean((np.asarray(found) - expected) ** 2)) / expected.std())


def assert_logprobs_follow_reference(folder, prompt, events, tolerance=0.01):
    """Each token that a runner drew, step by step, against the reference's one pass over all."""
    drawn = [event for event in events if event["type"] == "token"]
    ids = [event["id"] for event in drawn]
    logits = reference_logits(folder, prompt + ids[:-1])[len(prompt) - 1 :]
    expected = logits[np.arange(len(ids)), ids] - np.log(np.exp(logits).sum(axis=1))
    found = [event["logprobs"]["chosen"]["logprob"] for event in drawn]
    assert np.abs(found - expected).max() < tolerance
