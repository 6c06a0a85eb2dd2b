"""Compares perplexity with our kernels against the same weights computed in float32.

    PYTHONPATH=tests uv run python tests/bench/accuracy.py FOLDER...

The text is the first 512 tokens of the Apache licence, with its layout removed.
"""

import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx_lm.utils import dequantize_model, load_model

import exo_rs

TOKENS = 512


def perplexity(logits, ids):
    logits = np.asarray(logits, np.float64)[:-1]
    return np.exp(np.mean(np.log(np.exp(logits).sum(axis=1)) - logits[range(len(logits)), ids[1:]]))


def main():
    text = " ".join(Path(__file__).parents[2].joinpath("LICENSE").read_text().split())
    for folder in map(Path, sys.argv[1:]):
        model = exo_rs.Model.load(folder)
        ids = model.encode(text)[:TOKENS]
        ours = perplexity(model.logits(ids), ids)
        model.close()
        reference, _ = load_model(folder)
        reference.set_dtype(mx.float32)
        exact = perplexity(dequantize_model(reference)(mx.array([ids]))[0], ids)
        print(f"{folder.name}: {ours:.4f} against {exact:.4f}, {ours / exact - 1:+.2%}")


if __name__ == "__main__":
    main()
