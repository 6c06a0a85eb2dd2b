"""Offers published configs to a download, and rewrites the table in `docs/checkpoints.md`.

    PYTHONPATH=tests python -m models.real_configs [FOLDER]

FOLDER has files named `TYPE/OWNER--NAME_config.json`.
"""

import json
import os
import re
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from unittest.mock import patch

import exo_rs
from support import shared, stand_ins
from support.hub import MockHub
from support.models import folder_name

PAGE = Path(__file__).parents[2] / "docs" / "checkpoints.md"
TABLE = re.compile(r"^\| Result \| Repositories \|\n(?:\|.*\n)+", re.MULTILINE)
PASSES = "Passes"


def format_of(model, config):
    """Some of NVIDIA's configs declare none, and only the repository's name tells."""
    declared = config.get("quantization_config") or {}
    if "NVFP4" in model:
        return "nvfp4"
    if "weight_block_size" in declared:
        return "fp8 blocks"
    if "FP8" in model:
        return "fp8"
    return "int4" if declared.get("quant_method") == "compressed-tensors" else "floats"


def refusal_of(model, text, hub, root):
    """`None` if the download went on to the weights."""
    config = json.loads(text)
    config |= config.get("text_config", {})
    layers = config.get("num_hidden_layers") or len(config["layers_block_type"])
    hub.models[model] = root / "hub" / folder_name(model)
    tensors = stand_ins.tensors_of(format_of(model, config), layers)
    stand_ins.write(hub.models[model], text, tensors)
    error = None
    with suppress(exo_rs.UnavailableError):
        try:
            exo_rs.Model.load(model)
        except exo_rs.InvalidRequestError as refusal:
            error = str(refusal)
    if (root / "models" / folder_name(model) / stand_ins.WEIGHTS).exists():
        return None
    assert error and error.startswith(f"cannot run {model}: "), error
    return error.removeprefix(f"cannot run {model}: ")


def result_of(refusal):
    if refusal is None:
        return PASSES
    if found := re.match(r"its weights' format, (.+), is not supported", refusal):
        return f"Refused: {found[1]}"
    if found := re.search(r'model_type "(.+?)" is not supported', refusal):
        return f"Refused: `model_type` `{found[1]}`"
    return f"Refused: {refusal.removeprefix('config.json: ')}"


def table(folder):
    texts = {
        path.name.removesuffix("_config.json").replace("--", "/"): path.read_text()
        for path in folder.glob("*/*_config.json")
    }
    models, rows = sorted(texts, key=str.lower), defaultdict(list)
    with tempfile.TemporaryDirectory() as temporary, closing(MockHub()) as hub:
        root = Path(temporary)
        settings = {"EXO_HOME": temporary, "HF_HOME": temporary, "HF_ENDPOINT": hub.url}
        others = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "EXO_"))}
        environment = others | settings | {"EXO_DEVICE": "cpu"}
        with patch.dict(os.environ, environment, clear=True), ThreadPoolExecutor(4) as pool:
            refusals = [*pool.map(lambda it: refusal_of(it, texts[it], hub, root), models)]
    for model, refusal in zip(models, refusals, strict=True):
        has_copy = refusal and ", such as " in refusal
        rows[result_of(refusal)].append(model + ("†" if has_copy else ""))
    lines = [f"| {result} | {', '.join(rows[result])} |\n" for result in sorted(rows)]
    return "| Result | Repositories |\n|---|---|\n" + "".join(lines)


if __name__ == "__main__":
    results = table(Path(sys.argv[1]) if sys.argv[1:] else shared.REAL_CONFIGS)
    PAGE.write_text(TABLE.sub(lambda _: results, PAGE.read_text()))
    print(results)
