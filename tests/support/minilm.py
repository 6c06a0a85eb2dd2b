"""What sentence-transformers makes of some texts with all-MiniLM-L6-v2, for each kind of pooling.

The vectors are recorded so that the tests need no torch. To record them again, run this file with
a Python that has sentence-transformers.
"""

from pathlib import Path

import numpy as np

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [
    "The lighthouse keeper climbed the stairs at dusk.",
    "A man went up a tower in the evening.",
    "Quarterly revenue fell by 3.5% (see table 2).",
    "  Ünïcödé, 中文, emoji 🙂 and\ta [MASK] token\n",
    "",
    # Past the model's 256 tokens, at which sentence-transformers cuts it.
    " ".join(f"Item {number} weighs {number * 7 % 13} kilograms." for number in range(90)),
]
POOLINGS = ["mean", "cls", "max", "lasttoken", "weightedmean"]
RECORDING = Path(__file__).with_suffix(".npy")


def expected(pooling="mean"):
    return np.load(RECORDING)[POOLINGS.index(pooling)].astype("float32")


def cosines(found, reference):
    found, reference = np.asarray(found), np.asarray(reference)
    lengths = np.linalg.norm(found, axis=-1) * np.linalg.norm(reference, axis=-1)
    return (found * reference).sum(axis=-1) / lengths


if __name__ == "__main__":
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(MODEL, device="cpu")
    vectors = []
    for pooling in POOLINGS:
        model[1] = type(model[1])(384, pooling_mode=pooling)
        vectors.append(model.encode(TEXTS))
    np.save(RECORDING, np.array(vectors, dtype="float16"))
