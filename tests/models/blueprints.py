"""The tiny models of `exo doctor --self-test`, taken from those that the other tests use.

The product cannot ask mlx-lm for a model's tensors, so their shapes are recorded. After a change
to a model here or in `cases.py`, record them again:

    PYTHONPATH=tests python -m models.blueprints
"""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
from mlx.utils import tree_flatten

from models import deepseek_v4, deepseek_v41, encoders, towers
from models.cases import CASES, FULL, GEMMA3, SLIDING, SMALL, TOP_K, Case, less_one, scale, text_of
from support import tiny

RECORDED = Path(__file__).parents[2] / "rust/self-test/blueprints.jsonl"

#: GPUs have fused attention for real head sizes only.
HEADS_64, HEADS_128 = {"head_dim": 64}, {"head_dim": 128}
LATENT_HEADS = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
LLAMA = SMALL | HEADS_64 | {"model_type": "llama"}
ONE_LAYER, TWO_LAYERS = LLAMA | {"num_hidden_layers": 1}, LLAMA | {"num_hidden_layers": 2}
#: Over hundreds of keys, even attention would average out, and hide which keys were read.
SHARP = scale(2, "q_proj")
#: Gemma does not scale its scores, so with wide heads a rounding would decide which key wins.
GENTLE = scale(1 / 8, "q_norm")
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def keep_all(config):
    """The changes after which no token chooses among experts or keys."""
    config, changes = text_of(config), {}
    for count in (config[key] for key in EXPERT_COUNTS if config.get(key)):
        changes |= {key: count for key in TOP_K if key in config}
    if "n_group" in config:
        changes["topk_group"] = config["n_group"]
    if "index_topk_blocks" in config:
        changes["index_topk_blocks"] = 4096
    return changes | {key: 4096 for key in ("index_topk", "candidate_topk_blocks") if key in config}


def tensor(name, shape, adjust=None, kind="floats"):
    mean, deviation = tiny.distribution(name, shape)
    if adjust:
        mean, high = adjust(name, np.array([mean, mean + deviation]))
        deviation = high - mean
    return [list(shape), round(float(mean), 3), round(float(deviation), 3), kind]


def blueprint(name, config, tensors, tokens=60, processor=None):
    fields = {"name": name, "tokens": tokens, "config": config, "keep_all": keep_all(config)}
    return fields | {"processor": processor, "tensors": dict(sorted(tensors.items()))}


def from_mlx_lm(name, case, changes=None, **options):
    config = {"vocab_size": tiny.VOCABULARY} | case.config
    if "text_config" in config:
        config["text_config"] = config["text_config"] | (changes or {})
    else:
        config |= changes or {}
    model = tiny.build(config)
    matrices = {
        f"{path}.weight" for path, it in model.named_modules() if hasattr(it, "to_quantized")
    }
    tensors = {
        key: tensor(key, value.shape, case.adjust, "matrix" if key in matrices else "floats")
        for key, value in tree_flatten(model.parameters())
    }
    return blueprint(name, config, tensors, **options)


def compressed():
    tensors = {
        name: tensor(name, shape, kind="expert_ids" if name.endswith("tid2eid") else "floats")
        for name, shape in deepseek_v4.shapes().items()
    }
    # Past one run of the longest pooling.
    return blueprint("compressed attention", deepseek_v4.CONFIG, tensors, tokens=140)


def shared_pools():
    # With a class for every token, Engram needs no tokenizer.
    config = deepseek_v41.CONFIG | {"engram_compressed_vocab_size": tiny.VOCABULARY}
    shapes = deepseek_v41.shapes().items()
    tensors = {name: tensor(name, shape, deepseek_v41.adjust) for name, shape in shapes}
    return blueprint("shared pools and Engram", config, tensors)


def encoder():
    width, inner = 128, 96
    config = {"model_type": "bert", "vocab_size": tiny.VOCABULARY, "max_position_embeddings": 64}
    config |= {"hidden_size": width, "intermediate_size": inner}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    tables = {"word": tiny.VOCABULARY, "position": 64, "token_type": 2}
    shapes = {f"embeddings.{it}_embeddings.weight": (rows, width) for it, rows in tables.items()}
    layer = {f"attention.self.{it}": (width, width) for it in ("query", "key", "value")}
    layer |= {"attention.output.dense": (width, width), "attention.output.LayerNorm": (width,)}
    layer |= {"intermediate.dense": (inner, width), "output.dense": (width, inner)}
    layer |= {"output.LayerNorm": (width,)}
    parts = {f"encoder.layer.0.{name}": shape for name, shape in layer.items()}
    for name, shape in (parts | {"embeddings.LayerNorm": (width,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    tensors = {name: tensor(name, shape, scale(2, "query.w")) for name, shape in shapes.items()}
    return blueprint("encoder", config, tensors)


def biased_encoder():
    config = encoders.SIZES | {"model_type": "mpnet", "num_attention_heads": 1}
    shapes = encoders.MPNET | {"encoder.relative_attention_bias.weight": (32, 1)}
    return blueprint("biased encoder", config, {it: tensor(it, shapes[it]) for it in shapes})


def sliding_encoder():
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 256}
    changes = heads | {"query_pre_attn_scalar": 256, "use_bidirectional_attention": True}
    return from_mlx_lm("sliding encoder", Case(GEMMA3, adjust=less_one), changes)


def tower(name, family):
    shapes = towers.recorded(family)["shapes"]
    tensors = {key: tensor(key, shape, towers.adjust) for key, shape in shapes.items()}
    config = towers.FAMILIES[family].config | {"tie_word_embeddings": False}
    return blueprint(name, config, tensors, processor=towers.FAMILIES[family].processor)


def blueprints():
    biases = {"attention_bias": True, "mlp_bias": True}
    # From 256 keys on, CUDA decodes with cuDNN.
    sliding = {"sliding_window": 256, "layer_types": [SLIDING, FULL], "num_attention_heads": 2}
    # No GPU fuses this head size, and the scores of the second chunk pass one block's.
    in_blocks = {"head_dim": 16, "num_attention_heads": 8}
    # Every size of group divides these.
    wide = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128}
    small_blocks = {"index_block_size": 6, "index_topk_blocks": 3}
    gemma_heads = {"head_dim": 256, "global_head_dim": 512, "num_attention_heads": 2}
    return [
        from_mlx_lm("attention", Case(LLAMA | biases)),
        from_mlx_lm("QK norm", CASES["qwen3"], HEADS_128),
        from_mlx_lm("sliding window", Case(TWO_LAYERS | sliding, adjust=SHARP), tokens=540),
        from_mlx_lm("attention in blocks", Case(ONE_LAYER | in_blocks, adjust=SHARP), tokens=660),
        from_mlx_lm("chunked attention", CASES["llama4"], HEADS_64 | {"num_local_experts": 1}),
        from_mlx_lm("experts", CASES["qwen3_moe"], HEADS_64 | wide | {"num_experts": 4}),
        from_mlx_lm("grouped routing", CASES["glm4_moe"], HEADS_64),
        from_mlx_lm("whole QK norm", CASES["minimax_m2"], HEADS_64),
        from_mlx_lm("attention sinks", CASES["gpt_oss"], HEADS_64),
        from_mlx_lm("gated attention", CASES["step3p5"], HEADS_64),
        from_mlx_lm("wide heads", replace(CASES["gemma4-moe"], adjust=GENTLE), gemma_heads),
        from_mlx_lm("shared KV", CASES["gemma4-shared"]),
        from_mlx_lm("gated delta", CASES["qwen3_next"], HEADS_64),
        from_mlx_lm("Mamba-2", CASES["nemotron_h"], HEADS_64),
        from_mlx_lm("Kimi delta", CASES["kimi_k3"], LATENT_HEADS),
        from_mlx_lm("short convolution", CASES["lfm2_moe"], {"hidden_size": 128, "head_dim": 32}),
        from_mlx_lm("latent attention", CASES["deepseek_v3"], LATENT_HEADS),
        from_mlx_lm("sparse attention", CASES["deepseek_v32"], CASES["deepseek_v32"].served),
        from_mlx_lm("block-sparse attention", CASES["minimax_m3"], HEADS_64 | small_blocks),
        compressed(),
        shared_pools(),
        encoder(),
        biased_encoder(),
        sliding_encoder(),
        tower("SigLIP tower", "idefics3"),
        tower("Qwen tower", "qwen3_vl"),
        tower("Gemma tower", "gemma4_large"),
        tower("MoonViT tower", "kimi_k25"),
    ]


def text():
    return "".join(json.dumps(it, separators=(",", ":")) + "\n" for it in blueprints())


if __name__ == "__main__":
    RECORDED.write_text(text())
