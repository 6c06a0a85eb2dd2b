"""Rewrites MLX's tensors, given by name, into the names and layouts that publishers use."""

import re

import mlx.core as mx


def renamed(weights, *pairs):
    def rename(name):
        for old, new in pairs:
            name = name.replace(old, new)
        return name

    return {rename(name): value for name, value in weights.items()}


def multimodal_names(weights):
    pairs = ("language_model.model.", "model.language_model."), ("language_model.lm_", "lm_")
    return renamed(weights, *pairs)


def separate_experts(weights):
    """A tensor for each expert."""
    separate = {name: value for name, value in weights.items() if ".switch_mlp." not in name}
    for name in weights.keys() - separate.keys():
        for number, value in enumerate(weights[name]):
            separate[name.replace("switch_mlp", f"experts.{number}")] = value
    return separate


def fused_experts(weights):
    """One tensor for all experts' gate rows and up rows, and one for their down projections."""
    fused = {}
    for name, value in weights.items():
        found = re.fullmatch(r"(.+)\.(?:switch_mlp|experts\.switch_glu)\.(\w+)\.weight", name)
        if not found:
            fused[name] = value
        elif found[2] == "down_proj":
            fused[f"{found[1]}.experts.down_proj"] = value
        elif found[2] == "gate_proj":
            up = weights[name.replace("gate_proj", "up_proj")]
            fused[f"{found[1]}.experts.gate_up_proj"] = mx.concatenate([value, up], axis=1)
    return fused


def transposed_experts(weights):
    """As `fused_experts`, with each matrix's inputs before its outputs."""
    fused = fused_experts(weights)
    return {name: v.swapaxes(1, 2) if ".experts." in name else v for name, v in fused.items()}


def minimax(weights):
    pairs = ("gate_proj", "w1"), ("down_proj", "w2"), ("up_proj", "w3")
    return renamed(separate_experts(weights), *pairs)


def llama4(weights):
    return transposed_experts(renamed(weights, (".experts.", ".switch_mlp.")))


def minimax_m3(weights):
    """Only the routed experts have numbered names."""
    routed = {name: value for name, value in weights.items() if ".switch_mlp." in name}
    return {name: weights[name] for name in weights.keys() - routed.keys()} | minimax(routed)


def step3p5(weights):
    shifted = {name: value - 1 if "norm" in name else value for name, value in weights.items()}
    pairs = ("mlp.switch_mlp.", "moe."), ("mlp.gate.", "moe."), ("mlp.share_", "share_")
    return renamed(shifted, *pairs)


def gpt_oss_blocks(weights):
    """mxfp4 experts as bytes in blocks, with gate rows and up rows in turn."""
    published = {name: value for name, value in weights.items() if ".experts." not in name}
    for name in weights.keys() - published.keys():
        prefix, projection, part = name.rsplit(".", 2)
        value = weights[name]
        if projection == "up_proj":
            continue
        if projection == "gate_proj":
            both = mx.stack([value, weights[f"{prefix}.up_proj.{part}"]], axis=2)
            projection, value = "gate_up_proj", both.flatten(1, 2)
        if part == "weight":
            part, value = "blocks", value.view(mx.uint8).reshape(*value.shape[:2], -1, 16)
        published[f"{prefix}.{projection}_{part}"] = value
    return published


def compressed_tensors(weights):
    """Affine 4-bit matrices whose biases are -8 times their scales, as `pack-quantized`."""
    packed = dict(weights)
    for base in (name.removesuffix(".scales") for name in weights if name.endswith(".scales")):
        codes, scales, biases = (packed.pop(f"{base}.{p}") for p in ("weight", "scales", "biases"))
        assert mx.array_equal(biases, -8 * scales)
        packed[f"{base}.weight_packed"] = codes.view(mx.int32)
        packed[f"{base}.weight_scale"] = scales
        packed[f"{base}.weight_shape"] = mx.array([codes.shape[0], 8 * codes.shape[1]])
    return packed


def transposed_convolutions(weights):
    return {name: v.swapaxes(1, 2) if "conv1d.weight" in name else v for name, v in weights.items()}


def gated_delta(weights):
    """Every norm's weight is less one, apart from the gated one's."""

    def shift(name, value):
        return value - 1 if "norm" in name and "linear_attn" not in name else value

    return transposed_convolutions({name: shift(name, value) for name, value in weights.items()})


def nemotron_h(weights):
    weights = renamed(separate_experts(weights), ("fc1.", "up_proj."), ("fc2.", "down_proj."))
    return transposed_convolutions(weights)


def granite(weights):
    """Gate rows and up rows in one matrix, and a dense MLP under the shared one's name."""
    fused = {}
    for name, value in weights.items():
        if "gate_proj" in name:
            value = mx.concatenate([value, weights[name.replace("gate_proj", "up_proj")]], axis=-2)
        if "up_proj" not in name:
            fused[name] = value
    pairs = ("gate_proj", "input_linear"), ("down_proj", "output_linear")
    places = (".switch_mlp.", "."), (".mlp.", ".shared_mlp.")
    return transposed_convolutions(renamed(fused, *pairs, *places))


def lfm2_moe(weights):
    weights = minimax(weights)
    return {name: v.swapaxes(1, 2) if "conv.weight" in name else v for name, v in weights.items()}


def joined_latents(weights):
    """One matrix from the latent, with each head's key rows and then its value rows."""
    joined = dict(weights)
    for name in (name for name in weights if name.endswith("embed_q.weight")):
        keys, values = joined.pop(name), joined.pop(name.replace("embed_q", "unembed_out"))
        both = mx.concatenate([keys.swapaxes(1, 2), values], axis=1)
        joined[name.replace("embed_q", "kv_b_proj")] = both.flatten(0, 1)
    return joined


def deepseek(weights):
    return joined_latents(separate_experts(weights))


def kimi(weights):
    """Queries, keys and values apart, and experts under `block_sparse_moe`."""
    apart = {}
    for name, value in weights.items():
        if ".qkv_" in name:
            apart |= {
                name.replace(".qkv_", f".{letter}_"): third
                for letter, third in zip("qkv", mx.split(value, 3), strict=True)
            }
        elif name.endswith("A_log") and value.ndim == 1:
            apart[name] = mx.pad(value, (0, 128 - value.size))
        else:
            apart[name] = value
    weights = separate_experts(joined_latents(apart))
    routed = {name: weights.pop(name) for name in list(weights) if ".experts." in name}
    sparse = {name.split("experts.")[0] for name in routed}
    weights = renamed(
        weights | minimax(routed),
        ("_conv.conv.", "_conv1d."),
        ("mlp.e_score", "mlp.gate.e_score"),
        *((mlp, mlp.replace(".mlp.", ".block_sparse_moe.")) for mlp in sparse),
    )
    return transposed_convolutions(weights)
