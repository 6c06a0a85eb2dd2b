"""Repositories that have a real config, and weights with only the names and types of real ones."""

import json

#: The tensors of one projection, with their types.
FORMATS = {
    "floats": {"weight": "BF16"},
    "mlx": {"weight": "U32", "scales": "BF16", "biases": "BF16"},
    "int4": {"weight_packed": "I32", "weight_scale": "BF16", "weight_shape": "I64"},
    "fp8": {"weight": "F8_E4M3", "weight_scale": "F32", "input_scale": "F32"},
    "fp8 blocks": {"weight": "F8_E4M3", "weight_scale_inv": "F32"},
    "fp8 cast": {"weight": "F8_E4M3"},
    "int8": {"weight": "I8", "weight_scale": "F32"},
    "e5m2": {"weight": "F8_E5M2"},
    "mxfp4": {"weight": "I8", "scale": "F8_E8M0"},
    "nvfp4": {"weight": "U8", "weight_scale": "F8_E4M3", "weight_scale_2": "F32"},
    "awq": {"qweight": "I32", "qzeros": "I32", "scales": "F16"},
    "gptq": {"qweight": "I32", "qzeros": "I32", "scales": "F16", "g_idx": "I32"},
    "bitsandbytes": {"weight": "U8", "weight.absmax": "U8", "weight.quant_map": "F32"},
    "asymmetric": {"weight_packed": "I32", "weight_scale": "BF16", "weight_zero_point": "I32"},
    "exl3": {"trellis": "I16", "suh": "F16", "svh": "F16"},
}
WEIGHTS = "model.safetensors"
TENSOR_BYTES = 64
_BITS = {"F8_E4M3": 8, "F8_E5M2": 8, "F8_E8M0": 8, "BF16": 16}


def tensors_of(format_name, layers):
    """One projection in each layer, between an embedding and a head."""
    ends = dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight"], "BF16")
    return ends | {
        f"model.layers.{layer}.mlp.up_proj.{part}": dtype
        for layer in range(layers)
        for part, dtype in FORMATS[format_name].items()
    }


def write_index(folder, tensors):
    index = {"weight_map": dict.fromkeys(tensors, WEIGHTS)}
    (folder / f"{WEIGHTS}.index.json").write_text(json.dumps(index))


def write(folder, config_text, tensors):
    """Returns the length of the weight file's header."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(config_text)
    (folder / "tokenizer.json").write_text("{}")
    entries = {}
    for at, (name, dtype) in enumerate(tensors.items()):
        length = 8 * TENSOR_BYTES // (_BITS.get(dtype) or int(dtype[1:]))
        offsets = [at * TENSOR_BYTES, (at + 1) * TENSOR_BYTES]
        entries[name] = {"dtype": dtype, "shape": [length], "data_offsets": offsets}
    header = json.dumps(entries).encode()
    data = bytes(len(tensors) * TENSOR_BYTES)
    (folder / WEIGHTS).write_bytes(len(header).to_bytes(8, "little") + header + data)
    return 8 + len(header)
