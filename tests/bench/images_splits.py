"""Times an image model on two one-thread ranks against one, and measures what patches change.

    PYTHONPATH=tests uv run python tests/bench/images_splits.py [cfg] [patches] [error]

The timed model is the tiny Qwen-Image with a wider transformer of random weights. A picture's time
covers encoding and decoding, which rank 0 does alone. `error` uses the tiny pipelines as they are.
"""

import argparse
import contextlib
import io
import json
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import mlx.core as mx
import numpy as np

from diffusion import folders, seeded
from diffusion.pictures import num_blocks, pictures, request
from support.runners import Runners, halves, pipeline

NAME, HEAD_WIDTH = "qwen-image", 128

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("cases", nargs="*", default=["cfg", "patches", "error"])
parser.add_argument("--width", type=int, default=1024)
parser.add_argument("--size", default="384x384")
parser.add_argument("--passes", type=int, default=20, help="of the whole picture, in each case")
parser.add_argument("--rounds", type=int, default=1)
arguments = parser.parse_args()


def write_wide_model(target):
    folder = folders.write(NAME, target / NAME, "BF16")
    config = json.loads((folder / "transformer" / "config.json").read_text())
    shutil.rmtree(folder / "transformer")
    (folder / "transformer").mkdir()
    sizes = {3072 * times: arguments.width * times for times in (1, 2, 4, 6)}
    sizes[3584] = config["joint_attention_dim"]
    wanted = {it.name for it in folders.tensors(NAME, "transformer")}
    arrays = {}
    for it in folders.tensors(f"published-{NAME}", "transformer"):
        if it.name in wanted:
            values = seeded.values("transformer", it.name, [sizes.get(n, n) for n in it.shape])
            arrays[it.name] = mx.array(values).astype(mx.bfloat16)
    mx.save_safetensors(str(folder / "transformer" / "diffusion_pytorch_model.safetensors"), arrays)
    config["num_attention_heads"] = arguments.width // HEAD_WIDTH
    (folder / "transformer" / "config.json").write_text(json.dumps(config))
    return folder


@contextlib.contextmanager
def quiet_runners(folder, splits, logs):
    runners = Runners(folder, splits, logs)
    try:
        yield runners
    finally:
        with contextlib.redirect_stdout(io.StringIO()):
            runners.close()


def seconds(runners, fields):
    """Of the denoising, and of the whole picture."""
    body = request(NAME, prompt="A red fox", size=arguments.size, **fields)
    runners.send({"generate": {"id": next(runners.ids), "request": {"model": "any"} | body}})
    began, stages = time.perf_counter(), {}
    while (event := runners.receive()["event"]["event"])["type"] != "finished":
        assert event["type"] != "failed", event
        stages.setdefault(event.get("stage"), time.perf_counter())
    return stages["decoding"] - stages["denoising"], time.perf_counter() - began


def compare(label, folder, splits, fields):
    with (
        quiet_runners(folder, pipeline(0, 4), folder.parent) as one,
        quiet_runners(folder, splits, folder.parent) as two,
    ):
        rounds = [(seconds(one, fields), seconds(two, fields)) for _ in range(arguments.rounds)]
    for part, name in enumerate(["denoising", "whole picture"]):
        alone, split = (statistics.median(it[side][part] for it in rounds) for side in (0, 1))
        print(f"{label}, {name}: {alone:.1f} s on one, {split:.1f} s on two, {alone / split:.2f}x")


def errors(logs):
    print("20 steps of 128x128. Levels of 255 from the exact picture: mean (worst)")
    for name in "flux-dev", "qwen-image", "z-image-turbo", "klein":
        for stages in 2, 4:
            cuts = [stage * num_blocks(name) // stages for stage in range(stages + 1)]
            fields = {"size": "128x128", "num_inference_steps": 20}
            requests = [request(name, num_sync_steps=it, **fields) for it in (20, 1, 4, 10)]
            with quiet_runners(folders.folder(name), pipeline(*cuts), logs) as runners:
                replies = runners.run(*requests, request(name, seed=8, **fields))
            exact, *others = (pictures(events) for events in replies)
            labels = "1 synchronous", "4", "10", "another seed"
            gaps = zip(labels, (np.abs(it - exact) for it in others), strict=True)
            cells = [f"{label}: {gap.mean():.1f} ({gap.max()})" for label, gap in gaps]
            print(f"{name}, {stages} stages. {'; '.join(cells)}")


with tempfile.TemporaryDirectory() as scratch:
    if {"cfg", "patches"} & set(arguments.cases):
        wide = write_wide_model(Path(scratch))
    if "cfg" in arguments.cases:
        compare("CFG", wide, halves(0, 4), {"num_inference_steps": arguments.passes // 2})
    if "patches" in arguments.cases:
        patched = {"num_inference_steps": arguments.passes, "num_sync_steps": 2}
        patched |= {"guidance": 1, "negative_prompt": None}
        compare("patches", wide, pipeline(0, 2, 4), patched)
    if "error" in arguments.cases:
        errors(Path(scratch))
