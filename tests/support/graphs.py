"""What exo and mlx-lm ask of MLX while they decode, as seen by `graph_spy.cpp`. Linux only."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import mlx.core as mx
from mlx_lm.generate import generate_step
from mlx_lm.utils import load_model

import exo_rs
from support import preload, tiny

#: Which of `models.cases` stand for each kind of architecture.
KINDS = {"dense": "qwen3", "experts": "qwen3_moe", "hybrid": "qwen3_5"}
PROMPT, STEPS = tiny.tokens(8), 48


def build_spy(folder):
    return preload.build("graph_spy", folder)


def write_model(folder, case):
    """Deep enough that, as in a real model, a layer is done before its next step is queued."""
    deeper, config = {"num_hidden_layers": 16}, case.config
    if "text_config" in config:
        deeper = {"text_config": config["text_config"] | deeper}
    quantization = {"bits": 4, "group_size": 32}
    return tiny.write(folder, config | deeper, dtype="bfloat16", quantization=quantization)


def trace(spy, product, folder):
    """The spy's records of one greedy reply, from its first decode step on."""
    env = os.environ | {"LD_PRELOAD": str(spy), "PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, "-m", __name__, product, folder]
    calls = list(map(json.loads, subprocess.check_output(command, env=env).splitlines()))
    calls = [call | {"primitives": Counter(call["primitives"].split())} for call in calls]
    queued = [at for at, call in enumerate(calls) if call["call"] == "queue"]
    return calls[queued[-STEPS] :]


def steps(calls):
    return [call for call in calls if call["call"] == "queue"]


def _decode(product, folder):
    count = STEPS + 4
    if product == "exo":
        model = exo_rs.Model.load(folder, kernels="off")
        options = {"temperature": 0, "speculate": False, "logit_bias": {tiny.END: -100}}
        list(model.complete(PROMPT, max_tokens=count, **options))
    else:
        list(generate_step(mx.array(PROMPT), load_model(folder)[0], max_tokens=count))


if __name__ == "__main__":
    _decode(sys.argv[1], Path(sys.argv[2]))
