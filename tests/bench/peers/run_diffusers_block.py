"""Runs one block of an image transformer on diffusers for each line of input, and prints seconds.

python run_diffusers_block.py FOLDER THREADS TEXT_TOKENS GRID_SIDE BLOCK_NAME
"""

import json
import sys
import time
from pathlib import Path

import diffusers
import torch
from safetensors import safe_open

folder, threads, text_tokens, side, name = sys.argv[1:]
folder, text_tokens, tokens = Path(folder, "transformer"), int(text_tokens), int(side) ** 2
torch.set_num_threads(int(threads))
torch.set_grad_enabled(False)


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def cost(dtype):
    matrix = torch.randn(1536, 1536, dtype=dtype)
    return min(seconds(lambda: torch.nn.functional.linear(matrix, matrix)) for _ in range(8))


def load(config, dtype):
    with torch.device("meta"):
        block = getattr(diffusers, config["_class_name"]).from_config(config).get_submodule(name)
    weights = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for key in filter(lambda key: key.startswith(f"{name}."), file.keys()):
                weights[key.removeprefix(f"{name}.")] = file.get_tensor(key).to(dtype, copy=True)
    block.load_state_dict(weights, assign=True)
    return block.eval()


def arguments(config, dtype):
    """As the model calls its block."""
    width = config.get("dim") or config["num_attention_heads"] * config["attention_head_dim"]

    def noise(*shape):
        return torch.randn(1, *shape, dtype=dtype)

    angles = torch.randn(text_tokens + tokens, 64)
    turns = torch.polar(torch.ones_like(angles), angles)
    tables = tuple(it.repeat_interleave(2, dim=1) for it in (turns.real, turns.imag))
    kind = config["_class_name"]
    if kind.startswith("ZImage"):
        return noise(text_tokens + tokens, width), None, turns[None], noise(256)
    if kind.startswith("Flux2") and name.startswith("single"):
        return noise(text_tokens + tokens, width), None, noise(3 * width), tables
    streams = noise(tokens, width), noise(text_tokens, width)
    if kind.startswith("Flux2"):
        return *streams, noise(6 * width), noise(6 * width), tables
    if kind.startswith("Qwen"):
        return *streams, None, noise(width), (turns[text_tokens:], turns[:text_tokens])
    return *streams, noise(width), tables


config = json.loads((folder / "config.json").read_text())
# Without instructions for bfloat16, float32 is far quicker.
dtype = min([torch.float32, torch.bfloat16], key=cost)
block, inputs = load(config, dtype), arguments(config, dtype)
print(f"diffusers computes in {dtype}", file=sys.stderr)
for _ in sys.stdin:
    print(seconds(lambda: block(*inputs)), flush=True)
