"""Times the CPU path on a mixture of experts, and beside a process that takes a core.

    PYTHONPATH=tests uv run python tests/bench/cpu.py MODELS

MODELS is the folder that speed.py takes.
"""

import json
import math
import statistics
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models import qwen3_moe

from support import tiny
from support.nodes import Cluster
from support.timing import bench, memory_bandwidth, prompt_of

ROUNDS = 5
#: Qwen3-30B-A3B's layer with fewer experts, and enough layers that no cache holds a step's weights.
EXPERTS = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 11,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "norm_topk_prob": True,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "vocab_size": tiny.VOCABULARY,
    "eos_token_id": tiny.END,
    "quantization": {"bits": 4, "group_size": 64},
}


@contextmanager
def node_with(models, threads):
    with tempfile.TemporaryDirectory() as home, closing(Cluster(Path(home), quiet=True)) as nodes:
        yield nodes.start(models=models, env={"EXO_THREADS": threads})


def rate(node, model, statistic, prompt, max_tokens, **fields):
    replies = (bench(node, model, prompt, max_tokens, **fields) for _ in range(ROUNDS))
    return statistics.median(reply[statistic] for reply in replies)


def write_experts(folder):
    """Random codes, since quantising random floats takes minutes. Returns the bytes of each."""
    model = qwen3_moe.Model(qwen3_moe.ModelArgs.from_dict(EXPERTS))
    nn.quantize(model, **EXPERTS["quantization"])
    rng, scale = np.random.default_rng(0), 1 / (4.6 * math.sqrt(EXPERTS["hidden_size"]))

    def random(name, like):
        if like.dtype == mx.uint32:
            return mx.array(rng.integers(0, 1 << 32, like.shape, np.uint32))
        value = {"scales": scale, "biases": -7.5 * scale}.get(name.rpartition(".")[2], 1)
        return mx.full(like.shape, value, mx.bfloat16)

    weights = {name: random(name, like) for name, like in tree_flatten(model.parameters())}
    folder.mkdir()
    tiny.save(folder, weights)
    tiny.write_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps(EXPERTS))
    return {name: weight.nbytes for name, weight in weights.items()}


def experts():
    with tempfile.TemporaryDirectory() as models:
        sizes = write_experts(Path(models, "local--experts"))
        chosen = EXPERTS["num_experts_per_tok"] / EXPERTS["num_experts"]
        active = sum(size * (chosen if "switch_mlp" in name else 1) for name, size in sizes.items())
        with node_with(models, 2) as node:
            # A greedy reply would repeat one token, and so read the same experts each time.
            decode = rate(node, "local/experts", "generation_tps", "Hi", 128, temperature=2)
    share = active * decode / memory_bandwidth(2)
    print(f"Experts, {sum(sizes.values()) / 1e9:.2f} GB with {active / 1e9:.2f} GB active: ")
    print(f"  {decode:.1f} tokens/s, {share:.0%} of the bandwidth limit", flush=True)


@contextmanager
def busy_processes(count):
    processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def contention():
    for model in ("local/SmolLM2-1.7B-4bit", "local/SmolLM2-135M-4bit"):
        for threads, rivals in [(2, 0), (1, 0), (2, 1)]:
            with node_with(sys.argv[1], threads) as node, busy_processes(rivals):
                decode = rate(node, model, "generation_tps", "Hi", 32)
                prefill = rate(node, model, "prompt_tps", prompt_of(128), 1)
            print(f"{model}, {threads} threads, {rivals} busy processes: ", end="")
            print(f"decode {decode:.1f}, prefill {prefill:.0f} tokens/s", flush=True)


if __name__ == "__main__":
    experts()
    contention()
