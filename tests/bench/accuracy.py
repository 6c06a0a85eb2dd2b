"""Compares perplexity with our kernels against the same weights computed in float32 by mlx-lm.

    PYTHONPATH=tests uv run python tests/bench/accuracy.py FOLDER...

The text is the Apache licence with its layout removed, in four windows of 512 tokens. One window
is too few: its ratio has a standard error of up to 1%.
"""

import sys
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.utils import dequantize_model, load_model

import exo_rs

WINDOWS, TOKENS = 4, 512


def product(layer, inputs):
    """MLX's own would take half an hour on an x86 CPU."""
    outputs = mx.array(np.asarray(inputs) @ np.asarray(layer.weight).T)
    return outputs + layer.bias if "bias" in layer else outputs


def losses(logits, ids):
    logits = np.asarray(logits, np.float64)[:-1]
    return np.log(np.exp(logits).sum(axis=1)) - logits[range(len(logits)), ids[1:]]


def main():
    mx.disable_compile()
    nn.Linear.__call__ = nn.Embedding.as_linear = product
    text = " ".join(Path(__file__).parents[2].joinpath("LICENSE").read_text().split())
    for folder in map(Path, sys.argv[1:]):
        model = exo_rs.Model.load(folder)
        windows = np.reshape(model.encode(text)[: WINDOWS * TOKENS], (WINDOWS, TOKENS)).tolist()
        ours = np.exp(np.mean([losses(model.logits(ids), ids) for ids in windows]))
        model.close()
        reference, _ = load_model(folder)
        reference.set_dtype(mx.float32)
        reference = dequantize_model(reference)
        exact = np.exp(np.mean([losses(reference(mx.array([ids]))[0], ids) for ids in windows]))
        print(f"{folder.name}: {ours:.4f} against {exact:.4f}, {ours / exact - 1:+.2%}", flush=True)


if __name__ == "__main__":
    main()
