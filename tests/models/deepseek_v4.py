"""A tiny seeded DeepSeek V4, which mlx-lm does not implement.

The reference is transformers. It needs torch, so its logits are recorded in `deepseek_v4.npy`.
After a change to this model, record them again with a Python that has both:

    PYTHONPATH=tests python -m models.deepseek_v4 OTHER_PYTHON
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import mlx.core as mx
import numpy as np

from support import layouts, margins, tiny

RECORDED = Path(__file__).with_suffix(".npy")
#: Two runs of the longest pooling, and more than one chunk of the CPU path.
IDS = tiny.tokens(270)
#: Of each token's logits, only so many are recorded.
COLUMNS = 16

CONFIG = {
    "model_type": "deepseek_v4",
    "vocab_size": tiny.VOCABULARY,
    "eos_token_id": tiny.END,
    "hidden_size": 64,
    "num_hidden_layers": 3,
    # The list also covers a draft layer.
    "compress_ratios": [0, 4, 128, 0],
    "num_hash_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "qk_rope_head_dim": 8,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 32,
    "sliding_window": 12,
    "index_n_heads": 24,
    "index_head_dim": 16,
    "index_topk": 8,
    "hc_mult": 3,
    "hc_sinkhorn_iters": 3,
    "hc_eps": 0.01,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "n_shared_experts": 1,
    "moe_intermediate_size": 64,
    "scoring_func": "sqrtsoftplus",
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 1.2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 90.0,
    "compress_rope_theta": 500.0,
    "rope_scaling": {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 256},
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
}


def shapes():
    """By MLX's names, and for the sizes in `CONFIG`."""

    def under(prefix, tensors):
        return {f"{prefix}.{name}": shape for name, shape in tensors.items()}

    def weights(**tensors):
        return {f"{name}.weight": shape for name, shape in tensors.items()}

    def connection(logits, scales):
        return {"fn": (logits, 192), "base": (logits,), "scale": (scales,)}

    def compressor(ratio, width):
        offered = 2 * width if ratio == 4 else width
        projections = weights(wkv=(offered, 64), wgate=(offered, 64), norm=(width,))
        return under("compressor", projections | {"ape": (ratio, offered)})

    def mlp(*shape):
        return weights(gate_proj=shape, up_proj=shape, down_proj=shape)

    model = weights(embed_tokens=(tiny.VOCABULARY, 64), norm=(64,))
    for index, ratio in enumerate(CONFIG["compress_ratios"][:3]):
        attention = weights(wq_a=(32, 64), q_norm=(32,), wq_b=(128, 32), wkv=(32, 64))
        attention |= weights(kv_norm=(32,), wo_a=(2, 32, 64), wo_b=(64, 64)) | {"attn_sink": (4,)}
        attention |= compressor(ratio, 32) if ratio else {}
        if ratio == 4:
            indexer = weights(wq_b=(384, 32), weights_proj=(24, 64)) | compressor(4, 16)
            attention |= under("indexer", indexer)
        gate = {"e_score_correction_bias": (6,)} if index else {"tid2eid": (tiny.VOCABULARY, 2)}
        sparse = under("gate", gate | {"weight": (6, 64)}) | under("switch_mlp", mlp(6, 64, 64))
        layer = under("attn", attention) | under("ffn", sparse)
        layer |= under("ffn.shared_experts", mlp(64, 64)) | weights(attn_norm=(64,), ffn_norm=(64,))
        layer |= under("attn_hc", connection(15, 3)) | under("ffn_hc", connection(15, 3))
        model |= under(f"layers.{index}", layer)
    model |= under("hc_head", connection(3, 1))
    return under("model", model) | weights(lm_head=(tiny.VOCABULARY, 64))


def seeded(name, shape):
    if name.endswith("tid2eid"):
        return mx.array(tiny.random_like(name, (shape[0], 6)).argsort()[:, :2].astype("int32"))
    return mx.array(tiny.random_like(name, shape).astype("float32"))


def write(folder, change=dict):
    folder.mkdir(parents=True)
    tiny.save(folder, change({name: seeded(name, shape) for name, shape in shapes().items()}))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    tiny.write_tokenizer(folder)
    return folder


def converted(dtype, keep_codes):
    """The mix of formats that MLX's conversions have, or the same values in float32."""

    def convert(name, value):
        if "_hc." in name or "hc_head" in name or not name.endswith("weight"):
            return {name: value}
        if value.ndim == 1 or name.endswith("gate.weight"):
            return {name: value.astype(dtype).astype(dtype if keep_codes else mx.float32)}
        options = {"bits": 8, "group_size": 32}
        if "switch_mlp" in name:
            options |= {"bits": 4, "mode": "mxfp4"}
        elif "attn.w" in name or "shared_experts" in name:
            options |= {"mode": "mxfp8"}
        parts = mx.quantize(value.astype(dtype), **options)
        parts = parts if keep_codes else [mx.dequantize(*parts, **options).astype(mx.float32)]
        names = (name.removesuffix(".weight") + p for p in (".weight", ".scales", ".biases"))
        return dict(zip(names, parts, strict=False))

    return lambda weights: dict(
        part for tensor in weights.items() for part in convert(*tensor).items()
    )


def write_steered(folder, change):
    """With routers whose choices no rounding can change, and an indexer that keeps every entry."""

    def steer(weights):
        arrays = {name: np.array(value) for name, value in weights.items()}
        steered = margins.steer(arrays, CONFIG["num_experts_per_tok"])
        return change({name: mx.array(values) for name, values in steered.items()})

    write(folder, steer)
    tiny.reconfigure(folder, {"index_topk": 512})
    return folder


def publish(weights):
    def convert(name, value):
        name = re.sub(r"(attn|ffn)_hc\.", r"hc_\1_", name).removeprefix("model.")
        if name.endswith("tid2eid"):
            return name, value.astype(mx.int64)
        return name, value.flatten(0, 1) if "wo_a" in name else value

    return layouts.renamed(
        dict(convert(*tensor) for tensor in layouts.separate_experts(weights).items()),
        *(("gate_proj", "w1"), ("down_proj", "w2"), ("up_proj", "w3")),
        *(("embed_tokens", "embed"), ("lm_head", "head"), ("hc_head.", "hc_head_")),
        ("e_score_correction_bias", "bias"),
    )


TRANSFORMERS = """
import json, sys, torch, transformers
model, report = transformers.AutoModelForCausalLM.from_pretrained(
    sys.argv[1], dtype=torch.float32, output_loading_info=True, experts_implementation="eager"
)
assert not any(report.values()), report
print(model(torch.tensor([json.load(sys.stdin)])).logits[0].tolist())
"""

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        command = [sys.argv[1], "-c", TRANSFORMERS, write(Path(temporary) / "model", publish)]
        logits = json.loads(subprocess.check_output(command, input=json.dumps(IDS), text=True))
    np.save(RECORDED, np.float32(logits)[:, :COLUMNS])
