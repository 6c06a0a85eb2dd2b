"""A tiny seeded GLM-5.2, whose layers share indexers as mlx-lm's cannot.

The reference is transformers. It needs torch, so its logits are recorded in `shared_indexers.npz`,
with their tokens. After a change to this model, record them again with a Python that has both:

    PYTHONPATH=tests python -m models.shared_indexers OTHER_PYTHON
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from models.cases import CASES
from models.deepseek_v4 import TRANSFORMERS
from support import layouts, margins, tiny

RECORDED = Path(__file__).with_suffix(".npz")
#: Three blocks of rows on MLX's operations, of which the first keeps all of its tokens.
LENGTH, TOP_K = 140, 70
#: Of the logits, only these first ones are recorded.
COLUMNS = 32
TYPES = ["full", "shared", "shared", "full", "shared"]
CONFIG = CASES["glm_moe_dsa"].config | {
    "num_hidden_layers": len(TYPES),
    "first_k_dense_replace": len(TYPES) - 1,
    "num_key_value_heads": 4,
    "indexer_types": TYPES,
    "index_topk": TOP_K,
}


def publish(weights):
    """mlx-lm gives every layer an indexer."""
    unused = [f"layers.{at}.self_attn.indexer." for at, kind in enumerate(TYPES) if kind != "full"]
    used = {name: weights[name] for name in weights if not any(it in name for it in unused)}
    return layouts.deepseek(used)


def write(folder, **changes):
    tiny.rewrite(tiny.write(folder, CONFIG | changes), publish)
    return folder


def clear_tokens(folder):
    """As `margins.clear_tokens`, once mlx-lm's layers pass their choices on."""
    model, config = tiny.load_model(tiny.write(folder, CONFIG))
    choices = []

    def remembering(indexer):
        def choose(*arguments, **options):
            choices[:] = [indexer(*arguments, **options)]
            return choices[0]

        return choose

    for layer, kind in zip(model.layers, TYPES, strict=True):
        own = remembering(layer.self_attn.indexer)
        layer.self_attn.indexer = own if kind == "full" else lambda *_, **__: choices[0]
    with mock.patch.object(margins, "load_model", return_value=(model, config)):
        return margins.clear_tokens(folder, LENGTH, margins.FLOAT16_CACHE)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        ids = clear_tokens(Path(temporary) / "whole")
        command = [sys.argv[1], "-c", TRANSFORMERS, write(Path(temporary) / "model")]
        logits = json.loads(subprocess.check_output(command, input=json.dumps(ids), text=True))
    np.savez(RECORDED, ids=np.int16(ids), logits=np.float32(logits)[:, :COLUMNS])
