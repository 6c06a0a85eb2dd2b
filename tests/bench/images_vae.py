"""Times the three kinds of VAE at their published widths, against diffusers on PyTorch.

    PYTHONPATH=tests python tests/bench/images_vae.py PYTHON_WITH_TORCH [--side 512] [--check]

The weights are random, in bfloat16. Both sides decode the same latents and then encode their own
picture, in turns, and the best round counts. `--check` also compares both pictures with diffusers'
in float32.
"""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from diffusion import folders, seeded

#: A pipeline with each kind, which edits and so loads the encoder, and the width of its tokens.
KINDS = {"flux": ("flux-kontext", 64), "qwen": ("qwen-edit-2509", 64), "flux2": ("klein", 128)}
EXAMPLE = ["cargo", "run", "-q", "--release", "-p", "exo-models", "--example", "vae_speed", "--"]
PEER = Path(__file__).parent / "peers" / "run_diffusers_vae.py"
MIB = 1 << 20


def write_pipeline(name, scratch):
    """A sparse folder of the published size, in which only the VAE has values."""
    folder = folders.write(f"published-{name}", scratch / name)
    with open(folder / "vae" / "diffusion_pytorch_model.safetensors", "r+b") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
        for tensor, entry in header.items():
            if entry.get("dtype") == "BF16":
                values = seeded.values("vae", tensor, tuple(entry["shape"]))
                file.seek(start + entry["data_offsets"][0])
                file.write((values.view("<u4") >> 16).astype("<u2").tobytes())
    return folder


def report_of(*command):
    return json.loads(subprocess.check_output(list(map(str, command))).splitlines()[-1])


def compare(options, kind, scratch):
    name, width = KINDS[kind]
    latents, pictures = scratch / "latents", [scratch / it for it in ("exo", "peer", "exact")]
    shape = ((options.side // 16) ** 2, width)
    np.random.default_rng(0).standard_normal(shape, np.float32).tofile(latents)
    case = [write_pipeline(name, scratch), options.threads, options.side, latents]
    example = [options.example] if options.example else EXAMPLE
    ours, theirs = [], []
    for _ in range(options.rounds):
        ours.append(report_of(*example, *case, pictures[0]))
        theirs.append(report_of(options.pytorch, PEER, *case, pictures[1]))

    print(f"{kind}, {options.side} pixels square: {ours[0]['backend']}; {theirs[0]['type']}")
    for work in ("decode", "encode"):
        own = min((report[work] for report in ours), key=lambda it: it["seconds"])
        peer = min(report[work] for report in theirs)
        print(
            f"  {work}: exo {own['seconds']:.2f} s, diffusers {peer:.2f} s,"
            f" {peer / own['seconds']:.2f}x; exo's arrays {own['bytes'] / MIB:.0f} MiB,"
            f" its longest piece {own['piece']:.2f} s"
        )
    print(
        f"  exo's bound is {ours[0]['scratch_values'] / MIB:.0f} Mi values;"
        f" diffusers' process took {theirs[0]['process_bytes'] / MIB:.0f} MiB"
    )
    if options.check:
        report_of(options.pytorch, PEER, *case, pictures[2], "float32")
        own, peer, exact = (np.fromfile(it, np.uint8).astype(int) for it in pictures)
        own, peer = (np.abs(it - exact).max() for it in (own, peer))
        print(f"  levels from float32, at worst: exo {own}, diffusers {peer}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pytorch", help="a Python that has PyTorch and diffusers")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--side", type=int, default=512)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--example", help="a build of vae_speed, to run in place of cargo's")
    options = parser.parse_args()
    for kind in options.kinds:
        with tempfile.TemporaryDirectory() as scratch:
            compare(options, kind, Path(scratch))


if __name__ == "__main__":
    main()
