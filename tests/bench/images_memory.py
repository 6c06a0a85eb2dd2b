"""Loads image models at their published sizes, and compares a runner's memory with its estimate.

    PYTHONPATH=tests uv run python tests/bench/images_memory.py [NAME...] [--size 256x256]

The weights are zeros in sparse files. Each model is loaded, and then makes one step of a picture.
`--layers N` keeps only the first N of each list of the transformer and of Qwen2.5-VL or T5, so that
a small machine can check every shape. It needs Linux.
"""

import argparse
import contextlib
import io
import re
import tempfile
from pathlib import Path
from unittest import mock

from diffusion import folders
from diffusion.cases import TINY
from diffusion.pictures import request
from support.runners import Runners

LAYER = re.compile(
    r"^(?:(?:single_)?transformer_blocks|layers|t5_blocks|encoder\.block|(model|encoder)\.layers)"
    r"\.(\d+)\."
)
COUNTS = "num_layers", "num_single_layers", "n_layers"

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("names", nargs="*", default=["z-image-turbo-4bit", "klein-8bit"])
parser.add_argument("--size", default="256x256")
parser.add_argument("--layers", type=int)
parser.add_argument("--load-only", action="store_true")
arguments = parser.parse_args()


def write(name, target):
    """Qwen3 stays whole, since its states are read after fixed layers."""
    most, published = arguments.layers or 1000, f"published-{name}"
    layout, tensors = folders.layout(published), folders.tensors
    has_qwen_vl = name.startswith("qwen")

    def is_kept(tensor, component):
        found = LAYER.match(tensor.name)
        is_cut = component in ("transformer", "text_encoder_2") or has_qwen_vl
        return not (found and is_cut and int(found[2]) >= most)

    listed = {
        component: [it for it in tensors(published, component) if is_kept(it, component)]
        for component in layout["tensors"]
    }
    for path, config in layout["configs"].items():
        for key in COUNTS if path.startswith(("transformer", "text_encoder_2")) else []:
            if key in config:
                config[key] = min(config[key], most)
        if has_qwen_vl and path.startswith("text_encoder"):
            decoder = config.get("text_config", config)
            decoder["num_hidden_layers"] = min(decoder["num_hidden_layers"], most)
            decoder.pop("layer_types", None)
    with (
        mock.patch.object(folders, "layout", lambda _: layout),
        mock.patch.object(folders, "tensors", lambda _, component: listed[component]),
    ):
        return folders.write(published, target / published)


def megabytes(process, field):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+) kB", status)[1]) * 1024 // 10**6


def set_budget(runners, size):
    runners.send({"set_budget": {"bytes": size}})
    assert runners.receive() == "budget_applied"


def measure(name, runners):
    [process], case = runners.processes, next(iter(TINY[name].cases))
    weights = re.search(r"loaded (\d+) MB", runners.logs[0].read_text())[1]
    line = f"{name}: weights {weights} MB, resident {megabytes(process, 'VmRSS')}"
    line += f", peak of the load {megabytes(process, 'VmHWM')}"
    if arguments.load_only:
        return line
    body = request(name, case, size=arguments.size, num_inference_steps=1)
    set_budget(runners, 1)
    [[refusal]] = runners.run(body)
    estimate = int(re.search(r"needs (\d+) MB", refusal["message"])[1])
    set_budget(runners, estimate * 10**6)
    # This forgets the peak so far.
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    with mock.patch("support.runners.DEADLINE_SECONDS", 3600):
        [events] = runners.run(body)
    assert events[-1]["type"] == "finished", events[-1]
    return f"{line}; {arguments.size}: estimate {estimate}, peak {megabytes(process, 'VmHWM')}"


print("A runner may take 134 MB beside its estimate.")
for name in arguments.names:
    with tempfile.TemporaryDirectory() as scratch:
        folder, whole = write(name, Path(scratch)), [{"tensor": {"shares": [1]}}]
        with mock.patch("support.runners.DEADLINE_SECONDS", 3600):
            runners = Runners(folder, whole, Path(scratch), threads=None)
        try:
            print(measure(name, runners), flush=True)
        finally:
            with contextlib.redirect_stdout(io.StringIO()):
                runners.close()
