"""Writes checkpoints in the formats of other tools, and the very same values in float32.

A quantiser takes a matrix or a stack of them. It returns its tensors by the end of their names,
each with its safetensors type, and the values that they stand for. `models/formats_reference.py`
has those tools decode the same tensors.
"""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import mlx.core as mx
import numpy as np

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
E4M3 = np.array(
    [m * 2.0**-9 if e == 0 else (8 + m) * 2.0 ** (e - 10) for e in range(16) for m in range(8)][
        :-1
    ],
    np.float32,
)


def nearest(values, levels, sign_bit):
    """The codes, and their values."""
    codes = np.searchsorted((levels[1:] + levels[:-1]) / 2, np.abs(values)).astype(np.uint8)
    return codes | np.uint8(sign_bit) * (values < 0), np.copysign(levels[codes], values)


def largest(matrix, block):
    """The largest magnitude in each block, or 1. The last of an axis may be partial."""
    found = np.abs(matrix)
    for axis, size in zip((-2, -1), block, strict=True):
        starts = np.arange(0, matrix.shape[axis], size or matrix.shape[axis])
        found = np.maximum.reduceat(found, starts, axis)
    return np.where(found > 0, found, np.float32(1))


def spread(scales, block, shape):
    """Each weight's scale."""
    rows, columns = (np.arange(n) // (size or n) for n, size in zip(shape[-2:], block, strict=True))
    return scales[..., rows, :][..., columns]


def varied(scales):
    """Far enough apart that a scale which is applied to the wrong weights shows."""
    return scales * np.random.default_rng(scales.size).uniform(1, 4, scales.shape).astype("float32")


def exponents(scales):
    return (np.log2(scales) + 127).astype(np.uint8)


def fp8(matrix, block, name="weight_scale_inv", powers=False, scale_type="F32"):
    """A side of `block` that is `None` is the matrix's whole side."""
    scales = varied(largest(matrix, block) / 448)
    scales = np.exp2(np.ceil(np.log2(scales))) if powers else scales
    each = spread(scales, block, matrix.shape)
    codes, values = nearest(matrix / each, E4M3, 0x80)
    stored = scales if scale_type == "F32" else exponents(scales)
    stored = stored.reshape(matrix.shape[:-2]) if block == (None, None) else stored
    return {"weight": ("F8_E4M3", codes), name: (scale_type, stored)}, values * each


def nibbles(codes):
    return codes[..., ::2] | codes[..., 1::2] << 4


def mxfp4(matrix):
    """As DeepSeek V4's experts."""
    scales = np.exp2(np.ceil(np.log2(largest(matrix, (1, 32)) / 6)))
    each = spread(scales, (1, 32), matrix.shape)
    codes, values = nearest(matrix / each, E2M1, 8)
    return {
        "weight": ("I8", nibbles(codes)),
        "scale": ("F8_E8M0", exponents(scales)),
    }, values * each


def nvfp4(matrix, divides=False):
    """As ModelOpt writes it, or with `divides` as compressed-tensors does."""
    overall = varied(largest(matrix, (None, None)) / (6 * 448))
    scale_codes, scales = nearest(largest(matrix, (1, 16)) / 6 / overall, E4M3, 0x80)
    each = spread(scales, (1, 16), matrix.shape) * overall
    codes, values = nearest(matrix / np.where(each > 0, each, 1), E2M1, 8)
    tensors, one = {"weight_scale": ("F8_E4M3", scale_codes)}, ("F32", np.ones(1, np.float32))
    if divides:
        tensors["weight_packed"], tensors["input_global_scale"] = ("U8", nibbles(codes)), one
        tensors["weight_global_scale"] = "F32", 1 / overall.reshape(-1)
    else:
        tensors["weight"], tensors["input_scale"] = ("U8", nibbles(codes)), one
        tensors["weight_scale_2"] = "F32", overall.reshape(matrix.shape[:-2])
    return tensors, values * each


def stream(codes, bits):
    """Packs the last axis into words, from the least significant bit."""
    each = np.unpackbits(codes.astype(np.uint8)[..., None], -1, count=bits, bitorder="little")
    packed = np.packbits(each.reshape(*codes.shape[:-1], -1), -1, bitorder="little")
    return np.ascontiguousarray(packed).view(np.uint32)


def integers(matrix, bits, group, coarse=True):
    """The codes, zero points and scales with their inputs first, and the values. `coarse` scales
    have so few bits that float16 holds their products with the zero points."""
    starts, top = np.arange(0, matrix.shape[1], group or matrix.shape[1]), 2**bits - 1
    low = np.minimum(np.minimum.reduceat(matrix, starts, 1), 0)
    high = np.maximum(np.maximum.reduceat(matrix, starts, 1), 0)
    scales = np.maximum((high - low) / top, 2.0**-13)
    if coarse:
        mantissa, exponent = np.frexp(scales)
        scales = np.ldexp(np.ceil(np.ldexp(mantissa, 11 - bits)), exponent - 11 + bits)
    scales = scales.astype(np.float16)
    zeros = np.clip(np.round(-low / scales), 0, top)
    scale, zero = (spread(it, (1, group), matrix.shape) for it in (np.float32(scales), zeros))
    codes = np.clip(np.round(matrix / scale) + zero, 0, top)
    return codes.T, zeros.T, scales.T, (codes - zero) * scale


def awq(matrix, group, **options):
    def pack(codes):
        return stream(codes.reshape(len(codes), -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]], 4)[..., 0]

    codes, zeros, scales, values = integers(matrix, 4, group, **options)
    tensors = {"qweight": ("I32", pack(codes)), "qzeros": ("I32", pack(zeros))}
    return tensors | {"scales": ("F16", scales)}, values


def gptq(matrix, bits, group, version, **options):
    codes, zeros, scales, values = integers(matrix, bits, group, **options)
    zeros = stream((zeros - 1) % 8 if version == 1 and bits == 3 else zeros, bits)
    if version == 1 and bits != 3:
        zeros = zeros - np.uint32((2**32 - 1) // (2**bits - 1))
    order = np.arange(len(codes), dtype=np.int32) // (group or len(codes))
    tensors = {"qweight": ("I32", stream(codes.T, bits).T), "qzeros": ("I32", zeros)}
    return tensors | {"scales": ("F16", scales), "g_idx": ("I32", order)}, values


@dataclass
class Format:
    quantize: Callable
    #: The `quantization_config`.
    keys: dict = field(default_factory=dict)
    #: Whether a matrix of this shape can have the format.
    takes: Callable = lambda shape: True
    #: Whether exo keeps every value as it is.
    is_exact: bool = True


def fp8_blocks(block, **options):
    keys = {"quant_method": "fp8", "weight_block_size": block}
    return Format(partial(fp8, block=block, **options), keys, is_exact="powers" in options)


def packable(bits):
    return lambda shape: len(shape) == 2 and shape[0] * bits % 32 == shape[1] % 32 == 0


def awq_format(group, **options):
    keys = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm"}
    return Format(partial(awq, group=group, **options), keys, packable(4))


def gptq_format(bits, group, version=1, **options):
    keys = {"quant_method": "gptq", "bits": bits, "group_size": group or -1, "desc_act": not group}
    keys["checkpoint_format"] = "gptq" if version == 1 else "gptq_v2"
    quantize = partial(gptq, bits=bits, group=group, version=version, **options)
    return Format(quantize, keys, packable(bits))


def in_sixteens(shape):
    return shape[-1] % 16 == 0


#: The blocks are small, so that a tiny matrix has several and a partial one.
FORMATS = {
    "fp8 blocks": fp8_blocks((24, 32)),
    "fp8 wide blocks": fp8_blocks((24, 64)),
    "fp8 ue8m0": fp8_blocks((24, 64), powers=True),
    "fp8 e8m0": fp8_blocks((24, 32), powers=True, name="scale", scale_type="F8_E8M0"),
    "fp8 tensor": Format(partial(fp8, block=(None, None), name="weight_scale")),
    "fp8 channel": Format(partial(fp8, block=(1, None), name="weight_scale")),
    "mxfp8": Format(partial(fp8, block=(1, 32), powers=True, scale_type="U8")),
    "mxfp4": Format(mxfp4, takes=lambda shape: shape[-1] % 32 == 0),
    "nvfp4": Format(nvfp4, {"quant_method": "modelopt"}, in_sixteens),
    "nvfp4 divided": Format(partial(nvfp4, divides=True), takes=in_sixteens),
    "awq": awq_format(32),
    "gptq": gptq_format(4, 64),
    "gptq v2": gptq_format(4, 32, version=2),
    "gptq 2": gptq_format(2, 32),
    "gptq 3": gptq_format(3, 32),
    "gptq 8": gptq_format(8, None),
}
#: Routers, convolutions and tables, which publishers leave in floats.
KEPT = ("gate.weight", "router", "conv", "embed.", "embed_tokens", "embeddings", "gate_inp")
FUSED = ("experts.gate_up_proj", "experts.down_proj")


def is_projection(name):
    return name.endswith((".weight", *FUSED)) and not any(part in name for part in KEPT)


def save(folder, tensors):
    """`tensors` has a type and an array for each name."""
    header, data = {}, bytearray()
    for name, (dtype, array) in tensors.items():
        start = len(data)
        data += np.asarray(array).tobytes()
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)


def stored(array):
    """An MLX array, as `save` takes it."""
    if array.dtype == mx.bfloat16:
        return "BF16", np.array(array.view(mx.uint16))
    array = np.array(array)
    return f"{array.dtype.kind.upper()}{8 * array.itemsize}", array


def convert(folder, format_of, change=dict):
    """Quantises the checkpoint in `folder`, and returns a folder with the same values in float32.
    `format_of` is a `Format`, or gives one or `None` for each name. `change` has the last word."""
    weights = dict(mx.load(str(folder / "model.safetensors")))
    config = json.loads((folder / "config.json").read_text())
    floats = shutil.copytree(folder, folder.with_name(f"{folder.name}-floats"))
    tensors, decoded, keys = {}, {}, {}
    for name, array in weights.items():
        is_float = mx.issubdtype(array.dtype, mx.floating)
        decoded[name] = stored(array.astype(mx.float32) if is_float else array)
        if isinstance(format_of, Format):
            own = format_of if is_projection(name) else None
        else:
            own = format_of(name)
        if own is None or array.ndim < 2 or not own.takes(array.shape):
            tensors[name] = stored(array)
            continue
        parts, values = own.quantize(decoded[name][1])
        decoded[name], keys = ("F32", np.float32(values)), keys | own.keys
        for part, tensor in parts.items():
            if name.endswith(FUSED):
                ends = {"weight": "", "weight_scale_inv": "_scale_inv"}
                tensors[name + ends.get(part, f"_{part}")] = tensor
            else:
                tensors[name.removesuffix("weight") + part] = tensor
    assert len(tensors) > len(weights), "nothing was quantised"
    save(folder, change(tensors))
    save(floats, decoded)
    (folder / "config.json").write_text(json.dumps({"quantization_config": keys} | config))
    return floats
