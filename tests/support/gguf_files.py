"""Writes a tiny model's folder as GGUF, laid out as llama.cpp's converter lays it out."""

import json
import re
import zlib

import gguf
import mlx.core as mx
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import TokenType

from support import tiny

ARCHITECTURES = {
    "deepseek_v3": "deepseek2",
    "gemma3_text": "gemma3",
    "glm4_moe": "glm4moe",
    "gpt_oss": "gpt-oss",
    "granitemoehybrid": "granitehybrid",
    "kimi_k2": "deepseek2",
    "minimax_m2": "minimax-m2",
    "mixtral": "llama",
}
#: Tried in order on each of mlx-lm's names.
RENAMES = [
    (r"^(language_model\.)?(model\.)?", ""),
    (r"^layers\.", "blk."),
    (r"^embed_tokens", "token_embd"),
    (r"^norm", "output_norm"),
    (r"^lm_head", "output"),
    (r"^token_embd_per_layer", "per_layer_token_embd"),
    (r"^per_layer_model_projection", "per_layer_model_proj"),
    (r"^per_layer_projection_norm", "per_layer_proj_norm"),
    (r"^embedding_norm", "token_embd_norm"),
    (r"per_layer_input_gate", "inp_gate"),
    (r"per_layer_projection", "proj"),
    (r"post_per_layer_input_norm", "post_norm"),
    (r"layer_scalar", "layer_output_scale.weight"),
    (r"pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
    (r"router\.per_expert_scale", "ffn_down_exps.scale"),
    (r"router\.scale", "ffn_gate_inp.scale"),
    (r"(router\.proj|block_sparse_moe\.router\.layer)", "ffn_gate_inp"),
    (r"experts\.switch_glu", "mlp.switch_mlp"),
    (r"operator_norm", "attn_norm"),
    (r"\.conv\.", ".shortconv."),
    (r"feed_forward\.expert_bias", "exp_probs_b.bias"),
    (r"feed_forward", "mlp"),
    (r"mlp\.w1", "ffn_gate"),
    (r"mlp\.w2", "ffn_down"),
    (r"mlp\.(w3|gate_up_proj)", "ffn_up"),
    (r"mamba\.in_proj", "ssm_in"),
    (r"mamba\.D", "ssm_d"),
    (r"mamba", "linear_attn"),
    (r"input_layernorm", "attn_norm"),
    (r"pre_feedforward_layernorm", "ffn_norm"),
    (r"post_feedforward_layernorm", "post_ffw_norm"),
    (r"block_sparse_moe", "mlp"),
    (r"mlp\..*e_score_correction_bias", "exp_probs_b.bias"),
    (r"mlp\.(gate|router)\.", "ffn_gate_inp."),
    (r"mlp\.shared_expert_gate", "ffn_gate_inp_shexp"),
    (r"mlp\.(switch_mlp|experts)\.(\w+)_proj", r"ffn_\2_exps"),
    (r"mlp\.shared_experts?\.(\w+)_proj", r"ffn_\1_shexp"),
    (r"mlp\.(\w+)_proj", r"ffn_\1"),
    (r"self_attn\.(o|out)_proj", "attn_output"),
    (r"self_attn\.sinks", "attn_sinks.weight"),
    (r"self_attn\.embed_q", "attn_k_b"),
    (r"self_attn\.unembed_out", "attn_v_b"),
    (r"self_attn\.(\w+)_layernorm", r"attn_\1_norm"),
    (r"self_attn\.(\w+?)(_proj_with|_proj)?(_mqa)?\.", r"attn_\1\3."),
    (r"linear_attn\.in_proj_qkv", "attn_qkv"),
    (r"linear_attn\.in_proj_z", "attn_gate"),
    (r"linear_attn\.in_proj_a", "ssm_alpha"),
    (r"linear_attn\.in_proj_b", "ssm_beta"),
    (r"linear_attn\.A_log", "ssm_a"),
    (r"linear_attn\.dt_bias", "ssm_dt.bias"),
    (r"linear_attn\.(conv1d|norm|out)(_proj)?", r"ssm_\1"),
]
#: Each of an architecture's keys, and those of `config.json` that may give it.
KEYS = {
    "block_count": ["num_hidden_layers"],
    "context_length": ["max_position_embeddings"],
    "embedding_length": ["hidden_size"],
    "feed_forward_length": ["intermediate_size"],
    "attention.head_count": ["num_attention_heads"],
    "attention.head_count_kv": ["num_key_value_heads"],
    "attention.key_length": ["head_dim"],
    "attention.value_length": ["head_dim"],
    "attention.layer_norm_rms_epsilon": ["rms_norm_eps", "norm_eps"],
    "attention.q_lora_rank": ["q_lora_rank"],
    "attention.kv_lora_rank": ["kv_lora_rank"],
    "attention.sliding_window": ["sliding_window"],
    "attention.sliding_window_pattern": ["sliding_window_pattern"],
    "rope.freq_base": ["rope_theta"],
    "rope.freq_base_swa": ["rope_local_base_freq"],
    "rope.scaling.type": ["rope_type", "type"],
    "rope.scaling.factor": ["factor"],
    "rope.scaling.original_context_length": ["original_max_position_embeddings"],
    "expert_count": ["num_experts", "num_local_experts", "n_routed_experts"],
    "expert_used_count": ["num_experts_per_tok", "top_k_experts"],
    "expert_shared_count": ["n_shared_experts"],
    "expert_shared_feed_forward_length": [
        "shared_expert_intermediate_size",
        "shared_intermediate_size",
    ],
    "expert_group_count": ["n_group"],
    "expert_group_used_count": ["topk_group"],
    "expert_weights_norm": ["norm_topk_prob"],
    "expert_weights_scale": ["routed_scaling_factor"],
    "leading_dense_block_count": ["first_k_dense_replace", "num_dense_layers"],
    "full_attention_interval": ["full_attention_interval"],
    "ssm.conv_kernel": ["linear_conv_kernel_dim", "mamba_d_conv"],
    "ssm.state_size": ["linear_key_head_dim", "mamba_d_state"],
    "ssm.group_count": ["linear_num_key_heads", "mamba_n_groups"],
    "ssm.time_step_rank": ["linear_num_value_heads", "mamba_n_heads"],
    "shortconv.l_cache": ["conv_L_cache"],
    "attention.scale": ["attention_multiplier"],
    "attention.temperature_scale": ["llama_4_scaling_beta"],
    "attention.rope_pattern": ["no_rope_layers"],
    "attention.shared_kv_layers": ["num_kv_shared_layers"],
    "embedding_length_per_layer_input": ["hidden_size_per_layer_input"],
    "embedding_scale": ["embedding_multiplier"],
    "residual_scale": ["residual_multiplier"],
    "logit_scale": ["logits_scaling"],
    "final_logit_softcapping": ["final_logit_softcapping"],
}
#: What the converter may join.
FUSIONS = {
    "attn_qkv_gate": ["attn_qkv", "attn_gate"],
    "ssm_beta_alpha": ["ssm_beta", "ssm_alpha"],
    "attn_qkv": ["attn_q", "attn_k", "attn_v"],
    "ffn_gate_up_exps": ["ffn_gate_exps", "ffn_up_exps"],
}
#: Where a block has its float16 factors: that of the scales, and then any of the offsets.
FACTORS = {
    Type.Q2_K: (80, 82),
    Type.Q3_K: (108,),
    Type.Q4_K: (0, 2),
    Type.Q5_K: (0, 2),
    Type.Q6_K: (208,),
    Type.IQ4_NL: (0,),
    Type.IQ4_XS: (0,),
}


def quantized(name, values, kind):
    """The blocks of a matrix. The `gguf` package only reads the types in `FACTORS`, so theirs are
    random, with the spread of `values`."""
    if kind not in FACTORS:
        return gguf.quantize(values, kind)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    generator = np.random.default_rng(zlib.crc32(name.encode()))
    blocks = generator.integers(0, 256, (values.size // weights, size), np.uint8)

    def decoded(*factors):
        for place, factor in zip(FACTORS[kind], factors, strict=False):
            column = np.broadcast_to(factor, (len(blocks), 1)).astype(np.float16)
            blocks[:, place : place + 2] = np.ascontiguousarray(column).view(np.uint8)
        return gguf.dequantize(blocks, kind)

    # Offsets then centre each block on zero.
    ratio = 0
    if len(FACTORS[kind]) == 2:
        ratio = -decoded(1, 0).mean(1, keepdims=True) / decoded(0, 1).mean(1, keepdims=True)
    factor = values.std() / decoded(1, ratio).std(1, keepdims=True)
    decoded(factor, factor * ratio)
    return blocks.reshape(*values.shape[:-1], -1)


def _settings(folder):
    config = json.loads((folder / "config.json").read_text())
    text = config | config.get("text_config", {})
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    model_type = config["model_type"]
    return ARCHITECTURES.get(model_type, model_type.replace("_", "")), text | rope


def _gemma4_keys(config):
    slides = [kind == "sliding_attention" for kind in config["layer_types"]]
    heads, size = config["num_key_value_heads"], config["intermediate_size"]
    full_heads = config.get("num_global_key_value_heads", heads)
    wide = config["num_kv_shared_layers"] * config["use_double_wide_mlp"]
    keys = {
        "attention.sliding_window_pattern": slides,
        "attention.head_count_kv": [heads if it else full_heads for it in slides],
        "feed_forward_length": [size] * (len(slides) - wide) + [2 * size] * wide,
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        keys |= {key: config["global_head_dim"], f"{key}_swa": config["head_dim"]}
    return keys


def _model_keys(architecture, config):
    keys = {key: config[name] for key in KEYS for name in KEYS[key] if config.get(name) is not None}
    share = config.get("partial_rotary_factor", 1)
    keys["rope.dimension_count"] = config.get("rotary_dim", int(share * config["head_dim"]))
    if keys.get("rope.scaling.type") in ("default", "llama3"):
        keys = {key: keys[key] for key in keys if not key.startswith("rope.scaling")}
    if architecture == "phi3":
        stretch = config["max_position_embeddings"] / config["original_max_position_embeddings"]
        share = np.log(stretch) / np.log(config["original_max_position_embeddings"])
        keys |= {"rope.scaling.type": None, "rope.scaling.attn_factor": float(np.sqrt(1 + share))}
    if architecture == "mistral3":
        keys["rope.scaling.yarn_log_multiplier"] = config["mscale_all_dim"]
    if architecture == "gemma4":
        keys |= _gemma4_keys(config)
    if architecture in ("granitehybrid", "lfm2", "lfm2moe"):
        heads = [
            config["num_key_value_heads"] * ("attention" in it) for it in config["layer_types"]
        ]
        keys["attention.head_count_kv"] = heads
    if architecture == "granitehybrid":
        keys["ssm.inner_size"] = config["mamba_n_heads"] * config["mamba_d_head"]
        keys["rope.scaling.finetuned"] = config["position_embedding_type"] == "rope"
    if "expert_count" in keys:
        size = config.get("moe_intermediate_size", config["intermediate_size"])
        keys["expert_feed_forward_length"] = size
    if architecture in ("deepseek2", "glm4moe", "minimax-m2"):
        keys["expert_gating_func"] = 2
    if architecture == "gpt-oss":
        # As mlx-lm has it.
        keys["rope.scaling.yarn_truncate"] = True
    if architecture == "deepseek2":
        rotated, rank = config["qk_rope_head_dim"], config["kv_lora_rank"]
        keys |= {
            "rope.dimension_count": rotated,
            "rope.scaling.yarn_log_multiplier": 0.1 * config["mscale_all_dim"],
            "attention.head_count_kv": 1,
            "attention.q_lora_rank": config["q_lora_rank"] or 0,
            "attention.key_length": rank + rotated,
            "attention.value_length": rank,
            "attention.key_length_mla": config["qk_nope_head_dim"] + rotated,
            "attention.value_length_mla": config["v_head_dim"],
        }
    if architecture.startswith("qwen35"):
        keys["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
    if architecture.startswith(("qwen35", "qwen3vl")):
        pairs = keys["rope.dimension_count"] // 2
        keys["rope.dimension_sections"] = [len(range(axis, pairs, 3)) for axis in range(3)] + [0]
    return {f"{architecture}.{key}": value for key, value in keys.items()}


def tokenizer_keys(folder, pre="gpt-2", rows=tiny.VOCABULARY):
    """From a byte-level `tokenizer.json`."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | added
    tokens = sorted(ids, key=ids.get)
    kinds = [TokenType.CONTROL if token in added else TokenType.NORMAL for token in tokens]
    padding = [f"[PAD{row}]" for row in range(len(tokens), rows)]
    merges = [it if isinstance(it, str) else " ".join(it) for it in tokenizer["model"]["merges"]]
    if not merges:
        # The writer leaves out an empty list, and no test's text has these two bytes.
        merges, tokens, kinds = ["ā Ă"], [*tokens, "āĂ"], [*kinds, TokenType.NORMAL]
        padding.pop()
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokens + padding,
        "tokenizer.ggml.token_type": [int(it) for it in kinds + [TokenType.UNUSED] * len(padding)],
        "tokenizer.ggml.merges": merges,
        "tokenizer.ggml.eos_token_id": ids[settings["eos_token"]],
        "tokenizer.chat_template": settings["chat_template"],
    }


def _renamed(name, architecture):
    for pattern, replacement in RENAMES:
        name = re.sub(pattern, replacement, name, count=1)
    has_own_name = architecture.startswith(("gemma", "glm4moe", "gpt-oss", "qwen35"))
    return name.replace("post_attention_layer", "post_attention_" if has_own_name else "ffn_")


def _transposed(values, outer, inner, axis=0):
    """Swaps two axes that `axis` starts with."""
    moved = np.moveaxis(values, axis, 0)
    swapped = moved.reshape(*outer, -1, *moved.shape[1:]).swapaxes(inner, inner + 1)
    return np.moveaxis(swapped.reshape(moved.shape), 0, axis)


def _rearranged(name, values, architecture, config):
    is_like_llama = architecture.startswith(("llama", "granite", "mistral3", "smollm3"))
    if is_like_llama and re.search(r"attn_[qk]\.", name):
        return _transposed(values, (len(values) // config["head_dim"], 2), 1)
    if architecture == "gemma3" and name.endswith("norm.weight"):
        return values + 1
    if name.endswith("ffn_gate_inp_shexp.weight"):
        return values[0]
    if name.endswith(("conv1d.weight", "shortconv.conv.weight")):
        values = values[..., 0]
    if name.endswith("ssm_a"):
        values = -np.exp(values)
    if architecture == "granitehybrid" and name.endswith(("ssm_a", "ssm_d")):
        return values[:, None]
    if architecture == "granitehybrid" and "ssm_norm" in name:
        return values.reshape(config["mamba_n_groups"], -1)
    if "qwen35" not in architecture or not re.search(r"ssm_(?!norm)|attn_(qkv|gate)", name):
        return values
    groups = config["linear_num_key_heads"]
    heads = groups, config["linear_num_value_heads"] // groups
    if "ssm_out" in name:
        return _transposed(values, heads, 0, axis=1)
    start = 2 * groups * config["linear_key_head_dim"] * bool(re.search("qkv|conv1d", name))
    return np.concatenate([values[:start], _transposed(values[start:], heads, 0)])


def _llama3_divisors(config):
    periods = config["rope_theta"] ** (np.arange(0, config["head_dim"], 2) / config["head_dim"])
    turns = config["original_max_position_embeddings"] / (2 * np.pi * periods)
    return 1 / np.interp(turns, [1, 4], [1 / config["factor"], 1])


def _rope_tensors(architecture, config):
    if config.get("rope_type") == "llama3":
        return {"rope_freqs": _llama3_divisors(config)}
    if architecture == "gemma4":
        pairs = config["global_head_dim"] // 2
        return {"rope_freqs": np.where(np.arange(pairs) < pairs // 4, 1, 1e30)}
    if "long_factor" in config:
        return {f"rope_factors_{it}": config[f"{it}_factor"] for it in ("long", "short")}
    return {}


def is_matrix(name, values):
    """Whether llama.cpp would quantise this tensor, under either of its names."""
    is_spared = re.search(r"ffn_gate_inp|conv1d|\.(gate|router)\.|shared_expert_gate", name)
    is_whole = values.ndim > 1 and values.shape[-1] % 32 == 0
    return name.endswith(".weight") and is_whole and not is_spared


def round_to(folder, kind):
    """Gives the folder's matrices the values that they have in a file of this type. Returns their
    blocks, by name. `kind` may also be a function of the name."""
    blocks = {}

    def rounded(name, values):
        if not is_matrix(name, values):
            return values
        own = kind(name) if callable(kind) else kind
        blocks[name] = quantized(name, np.array(values), own), own
        return mx.array(gguf.dequantize(*blocks[name]))

    tiny.rewrite(folder, lambda weights: {name: rounded(name, weights[name]) for name in weights})
    return blocks


def _unfused(name, data, kind):
    """Granite's shared MLP."""
    layer = name.partition("shared_mlp")[0]
    parts = ["gate", "up"] if "input_linear" in name else ["down"]
    pieces = zip(parts, np.split(data, len(parts)), strict=True)
    return {f"{layer}ffn_{part}_shexp.weight": (piece, kind) for part, piece in pieces}


def _fuse(stored):
    for whole, parts in FUSIONS.items():
        for first in [name for name in stored if f".{parts[0]}." in name]:
            data, kinds = zip(
                *(stored.pop(first.replace(parts[0], it)) for it in parts), strict=True
            )
            joined = np.concatenate(data, axis=int("exps" in whole))
            stored[first.replace(parts[0], whole)] = joined, kinds[0]


def write(folder, path, kind=Type.F32, *, keys=None, tensors=None, shards=1, fuses=False):
    """Rounds the folder's model to `kind` and writes it. Returns the path of the first shard.
    `keys` and `tensors` add to the file or replace what it has, and None removes."""
    architecture, config = _settings(folder)
    blocks, stored = round_to(folder, kind), {}
    for name, values in mx.load(str(folder / "model.safetensors")).items():
        own_name, values = _renamed(name, architecture), np.array(values)
        rearranged = _rearranged(own_name, values, architecture, config)
        data, own = blocks.get(name, (values, Type.F32))
        if rearranged is not values:
            data = gguf.quantize(np.ascontiguousarray(rearranged), own)
        stored[own_name] = data, own
    for name, divisors in _rope_tensors(architecture, config).items():
        stored[f"{name}.weight"] = np.array(divisors, np.float32), Type.F32
    for name in [name for name in stored if ".shared_mlp." in name]:
        stored |= _unfused(name, *stored.pop(name))
    if fuses:
        _fuse(stored)
    keys = _model_keys(architecture, config) | tokenizer_keys(folder) | (keys or {})
    return save(
        path, keys.pop("general.architecture", architecture), keys, stored | (tensors or {}), shards
    )


def save(path, architecture, keys, tensors, shards=1):
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    most = -(-len(tensors) // shards) if shards > 1 else 0
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=most)
    adders = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
        list: writer.add_array,
    }
    for key, value in keys.items():
        if value is not None:
            adders[type(value)](key, value)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path if shards == 1 else path.with_stem(f"{path.stem}-00001-of-{shards:05}")
