"""The tiny pipelines' weights, which follow from their names. All are exact in bfloat16."""

import math
import re
import zlib

import numpy as np

#: How much a matrix scales its input, by a pattern in its name. Any other keeps the scale.
GAINS = {
    # T5 does not scale its scores.
    r"SelfAttention\.q\.": 0.25,
    # Only attention brings the prompt and an edit's inputs to the picture.
    r"attn\.to_v\.": 4.0,
    r"attn\.add_v_proj\.": 2.5,
    # Keeps the pixels off black and white.
    r"^decoder\.conv_out": 0.6,
    r"^encoder\.conv_out": 2.0,
}
TABLES = r"embed_tokens|_embedding\.|^shared|relative_attention_bias|pad_token"


def values(component, name, shape):
    """Float32, in diffusers' layout."""
    # numpy keeps this generator's stream the same in every release.
    random = np.random.RandomState(zlib.crc32(f"{component}/{name}".encode()))
    if name.endswith(("gamma", "running_var")) or (name.endswith("weight") and len(shape) == 1):
        # Sharper attention lets a few words among much padding change the picture.
        middle = 176 if re.search(r"norm_(added_)?[qk]\.", name) else 128
        return np.float32(random.randint(middle - 48, middle + 49, shape) / 128)
    if len(shape) < 2:
        deviation = 0.1
    elif re.search(TABLES, name):
        deviation = 1.0
    else:
        # A causal video kernel meets a lone frame with its last slice only.
        inputs = math.prod(shape[1:]) // (shape[2] if component == "vae" and len(shape) == 5 else 1)
        gain = next((gain for pattern, gain in GAINS.items() if re.search(pattern, name)), 1.0)
        deviation = gain / math.sqrt(inputs)
    fraction, exponent = math.frexp(deviation * math.sqrt(3))
    most = int(fraction * 128)
    return np.asarray(random.randint(-most, most + 1, shape) * 2.0 ** (exponent - 7), np.float32)


def quantized(matrix, bits):
    """The codes, scales and biases that mflux would save, the last two widened to float32."""
    import mlx.core as mx

    with mx.stream(mx.cpu):
        codes, *tables = mx.quantize(mx.array(matrix).astype(mx.bfloat16), 64, bits)
        return np.array(codes), *(np.array(table.astype(mx.float32)) for table in tables)


def as_mflux_saves(component, tensors, source_shapes):
    """The values of a component's `tensors`, by name."""
    saved = {}
    for name, dtype, shape, source in tensors:
        if source == "-":
            # mflux's own, such as `inv_freq`, which nothing else reads.
            saved[name] = np.zeros(shape, np.float32)
        elif not name.endswith((".scales", ".biases")):
            array = values(component, source, source_shapes[source])
            if dtype == "U32":
                names = (name.removesuffix("weight") + end for end in ("scales", "biases"))
                parts = quantized(array, 32 * shape[1] // array.shape[1])
                saved |= zip((name, *names), parts, strict=True)
            else:
                saved[name] = np.moveaxis(array, 1, -1) if len(shape) > 3 else array.reshape(shape)
    return saved


def dequantized(codes, scales, biases):
    bits = 32 * codes.shape[1] // (64 * scales.shape[1])
    levels = codes[..., None] >> np.arange(0, 32, bits, dtype=np.uint32) & (2**bits - 1)
    groups = levels.reshape(*scales.shape, 64).astype(np.float32)
    return (groups * scales[..., None] + biases[..., None]).reshape(len(codes), -1)
