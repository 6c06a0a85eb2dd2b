"""What exo and mlx-lm ask of MLX while they decode, as seen by `graph_spy.cpp`. Linux only."""

import json
import os
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

from mlx_lm.generate import BatchGenerator
from mlx_lm.sample_utils import make_logits_processors
from mlx_lm.utils import load_model

import exo_rs
from support import preload, tiny

#: Which of `models.cases` stand for each kind of architecture.
KINDS = {
    "dense": "qwen3",
    "experts": "qwen3_moe",
    "hybrid": "qwen3_5",
    "mamba": "nemotron_h",
    "latent": "deepseek_v3",
}
PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.5}
#: Steps that pass before any is counted, while the last stream joins the batch.
SETTLING = 12
SEPARATOR = b"next load\n"


class Load(NamedTuple):
    """Greedy replies to prompts of several lengths, of which `steps` steps are counted."""

    folder: Path
    streams: int = 1
    penalties: bool = False
    steps: int = 8
    #: Only exo takes 8.
    kv_bits: int = 16
    first_prompt: int = 3


@dataclass
class Step:
    """From the queueing of one step's logits to that of the next."""

    primitives: Counter
    #: Writes to a cache, and how many of them copied it.
    updates: int
    copies: int
    waits: int
    #: Whether a wait was for this step's own result, or for anything not yet queued.
    stalls: bool
    host_seconds: float


def build_spy(folder):
    return preload.build("graph_spy", folder)


def write_model(folder, case, layers=16):
    """By default deep enough that, as in a real model, a layer is done before its next step is
    queued."""
    config = case.config
    deeper = {"num_hidden_layers": layers}
    if pattern := config.get("hybrid_override_pattern"):
        deeper["hybrid_override_pattern"] = (pattern * layers)[:layers]
    if "text_config" in config:
        deeper = {"text_config": config["text_config"] | deeper}
    quantization = {"bits": 4, "group_size": 32}
    return tiny.write(folder, config | deeper, dtype="bfloat16", quantization=quantization)


def trace(spy, product, loads):
    """For each load, its last steps in which every stream decodes. One process runs them all."""
    paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    env = os.environ | {"LD_PRELOAD": str(spy), "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    command = [sys.executable, "-m", __name__, product, json.dumps(loads, default=str)]
    outputs = subprocess.check_output(command, env=env).split(SEPARATOR)[1:]
    return {load: _steps(load, output) for load, output in zip(loads, outputs, strict=True)}


def _steps(load, output):
    calls = list(map(json.loads, output.splitlines()))
    starts = [at for at, call in enumerate(calls) if call["call"] == "queue" and call["rows"]]
    steps = []
    for start, end in pairwise(starts):
        if calls[start]["rows"] != load.streams or calls[end]["rows"] != load.streams:
            continue
        own = calls[start:end]
        waits = [call for call in own if call["call"] == "wait"]
        step = Step(
            primitives=Counter(name for call in own for name in call["primitives"].split()),
            updates=sum(call["updates"] for call in own),
            copies=sum(call["copies"] for call in own),
            waits=len(waits),
            stalls=any(call["primitives"] or call["output"] == own[0]["output"] for call in waits),
            host_seconds=calls[end]["host_seconds"] - calls[start]["host_seconds"],
        )
        steps.append(step)
    assert len(steps) >= load.steps, f"{load} had only {len(steps)} steps with all its streams"
    return steps[-load.steps :]


def _prompts(load):
    lengths = [load.first_prompt, *(3 + stream % 4 for stream in range(1, load.streams))]
    return [tiny.tokens(length, seed) for seed, length in enumerate(lengths)]


def _decode_with_exo(load):
    model = exo_rs.Model.load(
        load.folder, kernels="off", kv_bits=load.kv_bits, max_concurrent_requests=load.streams
    )
    options = {"temperature": 0, "speculate": False, "ignore_eos": True, "use_prefix_cache": False}
    options |= PENALTIES if load.penalties else {}
    replies = [model.complete(prompt, max_tokens=200, **options) for prompt in _prompts(load)]
    for reply in replies:
        list(islice(reply, SETTLING + load.steps))
    model.close()


def _decode_with_mlx_lm(load):
    processors = make_logits_processors(**PENALTIES) if load.penalties else None
    model, _ = load_model(load.folder)
    generator = BatchGenerator(
        model, max_tokens=200, logits_processors=processors, prefill_batch_size=load.streams
    )
    generator.insert(_prompts(load))
    for _ in range(load.steps + 2):
        generator.next_generated()
    generator.close()


if __name__ == "__main__":
    decode = {"exo": _decode_with_exo, "mlx-lm": _decode_with_mlx_lm}[sys.argv[1]]
    for folder, *rest in json.loads(sys.argv[2]):
        os.write(sys.stdout.fileno(), SEPARATOR)
        decode(Load(Path(folder), *rest))
