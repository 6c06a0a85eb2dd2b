"""Compares perplexity with our kernels against the same weights computed in float32 by mlx-lm.

    PYTHONPATH=tests uv run python tests/bench/accuracy.py FOLDER... [--windows N]

The text is the Apache licence and then Python's own reference, with their layout removed, in
windows of 512 tokens. Rounding moves each token's loss either way, so the change comes with its
standard error, and with the KL divergence, which is what it would be on the model's own text.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.utils import dequantize_model, load_model

import exo_rs

TOKENS = 512


def product(layer, inputs):
    """MLX's own would take half an hour on an x86 CPU."""
    outputs = mx.array(np.asarray(inputs) @ np.asarray(layer.weight).T)
    return outputs + layer.bias if "bias" in layer else outputs


def logprobs(logits):
    logits = np.asarray(logits, np.float32)[:-1]
    logits = logits - logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def compare(folder, text, num_windows):
    model = exo_rs.Model.load(folder)
    reference, _ = load_model(folder)
    reference.set_dtype(mx.float32)
    reference = dequantize_model(reference)
    losses, divergences = [], []
    for ids in np.reshape(model.encode(text)[: num_windows * TOKENS], (-1, TOKENS)).tolist():
        ours, exact = logprobs(model.logits(ids)), logprobs(reference(mx.array([ids]))[0])
        losses.append([-it[range(TOKENS - 1), ids[1:]] for it in (ours, exact)])
        divergences.append((np.exp(exact) * (exact - ours)).sum(axis=1))
    model.close()
    ours, exact = np.concatenate(losses, axis=1, dtype=np.float64)
    change, error = np.expm1(np.mean(ours - exact)), np.std(ours - exact) / np.sqrt(len(ours))
    cells = [folder.name, len(ours), f"{np.exp(ours.mean()):.3f}", f"{np.exp(exact.mean()):.3f}"]
    return [*cells, f"{change:+.2%} ± {error:.2%}", f"{np.mean(divergences):.2%}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--windows", type=int, default=32)
    options = parser.parse_args()
    mx.disable_compile()
    nn.Linear.__call__ = nn.Embedding.as_linear = product
    licence = Path(__file__).parents[2].joinpath("LICENSE").read_text()
    text = " ".join(" ".join([licence, *topics.values()]).split())
    print("| Model | Tokens | exo | float32 | Change | KL divergence |\n|---" + "|--:" * 5 + "|")
    for folder in options.folders:
        print("|", " | ".join(map(str, compare(folder, text, options.windows))), "|", flush=True)


if __name__ == "__main__":
    main()
