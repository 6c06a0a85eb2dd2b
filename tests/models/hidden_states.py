"""Tiny models, and the hidden states that transformers gives for them.

To record them again: PYTHONPATH=tests python -m models.hidden_states PYTHON_WITH_TORCH
"""

import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from models import cases, deepseek_v4, encoders
from support import tiny

RECORDING = Path(__file__).with_suffix(".npz")
#: Past the sliding windows. Positions start after an encoder's padding token, so none is that.
IDS = [token + 2 for token in tiny.tokens(27)]
#: The recording keeps only so many values of each state.
COLUMNS = 12

WRITERS = {
    "llama": partial(tiny.write, config=cases.SMALL | {"model_type": "llama"}),
    # These two keep their residual streams at another scale than transformers does.
    "gemma3": partial(
        tiny.write, config=cases.GEMMA3 | {"tie_word_embeddings": False}, adjust=cases.less_one
    ),
    "granite": partial(tiny.write, config=cases.GRANITE),
    "deepseek_v4": partial(deepseek_v4.write, change=deepseek_v4.publish),
    **{name: partial(encoders.write, name=name) for name in encoders.EMBEDDERS},
}

TRANSFORMERS = """
import json, sys, torch, transformers
ids, found = torch.tensor([json.load(sys.stdin)]), []
for folder in sys.argv[1:]:
    model, report = transformers.AutoModel.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, experts_implementation="eager"
    )
    assert all("pooler" in key for key in report["missing_keys"]), report
    states = model(ids, output_hidden_states=True).hidden_states
    # DeepSeek V4's other states have an axis for its streams.
    found.append([state[0].tolist() for state in states if state.ndim == 3])
print(json.dumps(found))
"""

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        folders = [write(Path(root, name)) for name, write in WRITERS.items()]
        command = [sys.argv[1], "-c", TRANSFORMERS, *folders]
        found = json.loads(subprocess.check_output(command, input=json.dumps(IDS), text=True))
    states = (np.float32(states)[..., :COLUMNS] for states in found)
    np.savez(RECORDING, **dict(zip(WRITERS, states, strict=True)))
