"""Times one block of each image transformer, at its real width, against diffusers on PyTorch.

    cargo build --release --workspace --example image_block
    PYTHONPATH=tests python tests/bench/images_block.py PYTHON_WITH_DIFFUSERS [CASE...]

Both read the same random bfloat16 weights, and take turns. The picture is 1024x1024. Memory is the
process's peak, with the block's weights.
"""

import argparse
import json
import math
import os
import statistics
import struct
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from diffusion import folders
from support.timing import peak_megabytes

HERE = Path(__file__).parent
GRID_SIDE = 64
#: The pipeline, the block's index and name, and the text's tokens.
CASES = {
    "flux-joint": ("flux-dev", 1, "transformer_blocks.1", 512),
    "flux-single": ("flux-dev", 19, "single_transformer_blocks.0", 512),
    "qwen": ("qwen-image", 1, "transformer_blocks.1", 128),
    "klein-joint": ("klein", 1, "transformer_blocks.1", 512),
    "klein-single": ("klein", 5, "single_transformer_blocks.0", 512),
    "z-image": ("z-image-turbo", 2, "layers.0", 128),
}


def fill(transformer, block):
    """Writes random weights into one block's holes in the sparse files."""
    random = np.random.default_rng(0)
    for path in transformer.glob("*.safetensors"):
        with path.open("r+b") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            for name, tensor in json.loads(file.read(length)).items():
                if not name.startswith(f"{block}."):
                    continue
                assert tensor["dtype"] == "BF16", name
                shape = tensor["shape"]
                values = random.random(shape, np.float32) - 0.5
                if len(shape) == 2:
                    values *= math.sqrt(12 / shape[1])
                elif name.endswith("weight"):
                    values += 1
                file.seek(8 + length + tensor["data_offsets"][0])
                file.write((values.view("<u4") >> 16).astype("<u2").tobytes())


def sample(process):
    print(file=process.stdin, flush=True)
    return float(process.stdout.readline())


def compare(options, case):
    name, index, block, text_tokens = CASES[case]
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        folder = folders.write(f"published-{name}", Path(scratch, name))
        fill(folder / "transformer", block)
        common = [folder, options.threads, text_tokens, GRID_SIDE]
        commands = [
            [options.example, *common, index],
            [options.python, HERE / "peers" / "run_diffusers_block.py", *common, block],
        ]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        processes = []
        for command in commands:
            processes.append(
                stack.enter_context(subprocess.Popen(list(map(str, command)), **pipes))
            )
            # It loads and warms up before the other starts.
            sample(processes[-1])
        rounds = [[sample(it) for it in processes] for _ in range(options.rounds)]
        memory = [peak_megabytes(it.pid) for it in processes]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    print(f"{case}: exo {ours:.2f} s, {memory[0]:.0f} MB; ", end="")
    print(f"diffusers {theirs:.2f} s, {memory[1]:.0f} MB; {theirs / ours:.2f}x", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("python", help="one that has PyTorch and diffusers")
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--example", default=HERE / "../../target/release/examples/image_block")
    options = parser.parse_args()
    for case in options.cases:
        compare(options, case)
