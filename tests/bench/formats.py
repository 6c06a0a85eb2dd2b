"""Quantises a real model into each format, and measures what exo adds to the format's own error.

    PYTHONPATH=tests python -m bench.formats FOLDER [FORMAT...]

FOLDER has a small dense model in one `model.safetensors`, such as SmolLM2-135M. Each figure is the
relative error of the logits: the format's against the original, and exo's against the format's
values in float32.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import mlx.core as mx
from tokenizers import Tokenizer

from support import quantizers, tiny

FORMATS = {
    "FP8 blocks": quantizers.fp8_blocks((128, 128)),
    "FP8 blocks, ue8m0": quantizers.fp8_blocks((128, 128), powers=True),
    "FP8 by channel": quantizers.FORMATS["fp8 channel"],
    "NVFP4": quantizers.FORMATS["nvfp4"],
    "AWQ": quantizers.awq_format(64, coarse=False),
    "GPTQ": quantizers.gptq_format(4, 128, coarse=False),
}
TEXT = (
    "The river rises in the mountains, flows north through three countries and reaches the sea at"
)


def main(source, names, root):
    original = shutil.copytree(source, root / "original", copy_function=shutil.copyfile)
    tiny.rewrite(original, lambda weights: {k: v.astype(mx.float32) for k, v in weights.items()})
    ids = Tokenizer.from_file(str(source / "tokenizer.json")).encode(TEXT).ids
    exact = tiny.logits(original, "off", ids)
    print("| Format | Its own error | MLX's operations | exo's kernels |\n|---|---|---|---|")
    for name in names:
        folder = shutil.copytree(original, root / "model")
        floats = quantizers.convert(folder, FORMATS[name])
        expected = tiny.logits(floats, "off", ids)
        errors = [tiny.relative_error(expected, exact)]
        errors += [
            tiny.relative_error(tiny.logits(folder, it, ids), expected) for it in ("off", "on")
        ]
        print("|", " | ".join([name, *(f"{error:.6f}" for error in errors)]), "|", flush=True)
        for made in (folder, floats):
            shutil.rmtree(made)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]), sys.argv[2:] or FORMATS, Path(temporary))
