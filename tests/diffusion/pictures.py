"""The tiny pipelines' cases as a runner's requests, and its events as pixels."""

import base64
import io
from typing import NamedTuple

import numpy as np
from PIL import Image

from diffusion.cases import TINY, input_image


class Patched(NamedTuple):
    """A run that `record_patches.py` has a reference for."""

    name: str
    case: str
    stages: int
    sync_steps: int

    @property
    def key(self):
        return f"{self.stages}-stages.{self.sync_steps}-sync"


PATCHED = [
    Patched("flux-dev", "generate", 2, 1),
    Patched("flux-dev", "generate", 3, 2),
    Patched("flux-kontext", "edit", 2, 1),
    Patched("qwen-image", "generate", 2, 1),
    Patched("qwen-image", "generate", 3, 1),
    Patched("qwen-edit-2511", "edit", 2, 1),
    Patched("klein", "edit", 2, 1),
]


def num_blocks(name):
    return 4 if name.startswith("qwen") else 5


def file_of(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def input_files(case):
    return [file_of(Image.fromarray(input_image(index))) for index in range(case.inputs)]


def request(name, case="generate", *, seed=None, resume=(), **fields):
    """Exact on any split, unless `fields` has fewer `num_sync_steps`."""
    case = TINY[name].cases[case]
    prompt = {
        "prompt": case.prompt,
        "negative_prompt": case.negative_prompt,
        "guidance": case.guidance,
        "images": [data_url(file) for file in input_files(case)],
        "size": f"{case.width}x{case.height}",
        "num_inference_steps": case.steps,
        "num_sync_steps": 100,
    }
    sampling = {"seed": case.seed if seed is None else seed}
    return {"prompt": {"image": prompt | fields}, "sampling": sampling, "resume": resume}


def pixels(file):
    return np.asarray(Image.open(io.BytesIO(file))).astype(int)


def pictures(events):
    """The previews and the final pictures of a reply that has succeeded, in order."""
    assert events[-1]["type"] == "finished", events[-1]
    images = [it.get("image", it) for it in events if it["type"] in ("image", "image_preview")]
    return np.stack([pixels(base64.b64decode(image["base64"])) for image in images])


def distance(found, expected):
    """At the worst pixel, in levels of 255."""
    assert found.shape == expected.shape
    return np.abs(found - expected.astype(int)).max()
