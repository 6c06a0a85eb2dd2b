"""Tiny seeded checkpoints, written by mlx-lm, in which every tensor changes the logits."""

import importlib
import json
import os
import zlib

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.utils import MODEL_REMAPPING, load_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import exo_rs

# On a CPU, MLX compiles by running a C++ compiler.
mx.disable_compile()
if os.environ.get("EXO_DEVICE") == "cpu":
    mx.set_default_device(mx.cpu)


def _gather_qmm(*arguments, global_scale=None, original=mx.gather_qmm, **options):
    """mlx-lm passes a `global_scale` that this version of MLX does not take."""
    assert global_scale is None
    return original(*arguments, **options)


mx.gather_qmm = _gather_qmm

#: As a share of the logits' spread. Our kernels keep keys and values in float16, round the
#: inputs of quantised products to 8 bits and, where the CPU can, those of bfloat16 ones to that.
FLOAT_KERNELS, ROUNDING_KERNELS = 0.002, 0.03
#: For MLX's operations in bfloat16, in which its CPU back end also sums quantised products.
BFLOAT16_MLX = 0.06
#: For bfloat16 weights that are not quantised, on either path. Medians reach 0.023 on MLX, and
#: 0.010 in mlx-lm when the inputs of its products are rounded as AVX-512 BF16 rounds them.
DENSE_BFLOAT16 = 0.03
#: The limits above are for the median token, and no token may pass this many times one. The worst
#: seen is 3.1 times, in recurrent layers, whose norm magnifies the rounding of a small output.
#: mlx-lm, rounded alike, is off at the same tokens. Unrelated logits have an error of about 1.4.
WORST_TOKEN = 4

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


def distribution(name, shape):
    """A tensor's mean and standard deviation. Matrices keep their input's size. Vectors are far
    from both 0 and 1, so that a bias or a norm that is dropped shows."""
    if len(shape) > 1:
        return 0, 1 / np.sqrt(shape[-1] if shape[-1] > 1 else shape[-2])
    return 1 if name.endswith(("weight", "scale", "scalar")) else 0, 0.3


def random_like(name, shape):
    mean, deviation = distribution(name, shape)
    values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape)
    return mean + deviation * values


def build(config):
    """mlx-lm's model for a config."""
    model_type = MODEL_REMAPPING.get(config["model_type"], config["model_type"])
    module = importlib.import_module(f"mlx_lm.models.{model_type}")
    return module.Model(module.ModelArgs.from_dict(config))


def write(
    folder,
    config,
    *,
    dtype="float32",
    quantization=None,
    shards=1,
    index=False,
    adjust=None,
    change=dict,
):
    """`quantization` has MLX's `bits`, `group_size` and `mode`, and overrides by layer path.
    `adjust` takes each tensor's name and seeded values, and returns those to use. `change` then
    does the same for all of them together, by name."""
    folder.mkdir(parents=True)
    config = {"vocab_size": VOCABULARY, "eos_token_id": END} | config
    model = build(config)

    def seeded(name, shape):
        values = random_like(name, shape)
        return adjust(name, values) if adjust else values

    def stored(values):
        return mx.array(values.astype("float32")).astype(getattr(mx, dtype))

    weights = {name: seeded(name, value.shape) for name, value in tree_flatten(model.parameters())}
    model.update(tree_unflatten([(name, stored(it)) for name, it in change(weights).items()]))
    if quantization:
        config["quantization"] = quantization

        def choose(path, layer):
            fits = hasattr(layer, "to_quantized") and layer.weight.shape[-1] % general[0] == 0
            # mlx-lm cannot run Kimi K3 with these quantised.
            return quantization.get(path, fits and not path.endswith("res_proj"))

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


def rewrite(folder, change):
    """Replaces a checkpoint's tensors with what `change` makes of them."""
    weights = dict(mx.load(str(folder / "model.safetensors")))
    mx.eval(weights)
    save(folder, change(weights))


def reconfigure(folder, changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def logits(folder, kernels, ids):
    return np.asarray(exo_rs.Model.load(folder, kernels=kernels).logits(ids))


def reference_logits(folder, ids):
    """mlx-lm's, with every stored float widened to float32."""
    model, _ = load_model(folder)
    model.set_dtype(mx.float32)
    return np.array(model(mx.array([ids]))[0])


def relative_error(found, expected):
    """The root mean square of the difference, as a share of the logits' own spread."""
    return float(np.sqrt(np.mean((np.asarray(found) - expected) ** 2)) / expected.std())


def token_errors(found, expected):
    """The `relative_error` of each token's logits."""
    found = np.asarray(found)
    assert found.shape == expected.shape
    return np.sqrt(np.mean((found - expected) ** 2, axis=1)) / expected.std()


def assert_close(found, expected, tolerance):
    """The median token is within `tolerance`, nine in ten within three times that, and every one
    within `WORST_TOKEN` times. A model that chooses experts or keys needs `support.margins`."""
    errors = token_errors(found, expected)
    worst = np.argmax(errors)
    assert errors[worst] < WORST_TOKEN * tolerance, f"token {worst} of {len(errors)}"
    assert np.quantile(errors, 0.9) < 3 * tolerance
    assert np.median(errors) < tolerance


def assert_both_paths_agree(folder, ids, tolerance):
    """For float32 activations: every logit within 1e-3 on MLX's operations, and `assert_close` on
    our kernels."""
    expected = reference_logits(folder, ids)
    assert np.abs(logits(folder, "off", ids) - expected).max() < 1e-3
    assert_close(logits(folder, "on", ids), expected, tolerance)


def assert_logprobs_follow_reference(folder, prompt, events, tolerance=0.01):
    """Each token that a runner drew, step by step, against the reference's one pass over all."""
    drawn = [event for event in events if event["type"] == "token"]
    ids = [event["id"] for event in drawn]
    logits = reference_logits(folder, prompt + ids[:-1])[len(prompt) - 1 :]
    expected = logits[np.arange(len(ids)), ids] - np.log(np.exp(logits).sum(axis=1))
    found = [event["logprobs"]["chosen"]["logprob"] for event in drawn]
    assert np.abs(found - expected).max() < tolerance
