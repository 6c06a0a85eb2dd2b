"""Records diffusers' results for the named tiny pipelines, or for all, and the tables.

With PyTorch, diffusers 0.43 and mflux 0.24 installed, and after any of the others before it:

    PYTHONPATH=tests python -m diffusion.record_vocabularies
    PYTHONPATH=tests python -m diffusion.record_layouts
    PYTHONPATH=tests python -m diffusion.record [NAME...]
"""

import json
import sys
from dataclasses import replace

import diffusers
import numpy as np
from diffusers.pipelines.flux.pipeline_flux import calculate_shift
from diffusers.pipelines.flux2.image_processor import Flux2ImageProcessor
from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu
from PIL import Image

from diffusion import configs, folders, reference
from diffusion.cases import TINY, input_image

#: In levels of 255, on average. Tests allow one level at the worst pixel.
LEAST_CHANGE = 2
SHIFT_KEYS = ["base_image_seq_len", "max_image_seq_len", "base_shift", "max_shift"]
INPUT_SIZES = [(1024, 1024), (4032, 3024), (1080, 1920), (640, 480), (1001, 333), (3000, 400)]


def changes(pipe, case, picture):
    """How far the picture moves when each thing that it should depend on does."""
    others = {"prompt": (replace(case, prompt="the old oak"),), "seed": (replace(case, seed=8),)}
    if case.guidance:
        others["guidance"] = (replace(case, guidance=case.guidance + 2),)
    if case.negative_prompt:
        others["negative_prompt"] = (replace(case, negative_prompt="green"),)
    for index in range(case.inputs):
        images = [input_image(it) for it in range(case.inputs)]
        images[index] = 255 - images[index]
        others[f"input.{index}"] = (case, images)
    pictures = {key: reference.run(pipe, *other)["picture"] for key, other in others.items()}
    return {key: round(np.abs(it - picture.astype(int)).mean(), 1) for key, it in pictures.items()}


def record(name):
    pipe = reference.load(name)
    for label, case in TINY[name].cases.items():
        arrays = reference.run(pipe, case)
        reference.save(name, label, arrays)
        # A relative has the same weights, but for rounding.
        if not TINY[name].base:
            moved = changes(pipe, case, arrays["picture"])
            print(name, label, *(f"{key}: {it}" for key, it in moved.items()), flush=True)
            assert min(moved.values()) >= LEAST_CHANGE


def sigmas(name, steps, tokens):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(**configs.PUBLISHED[name]["scheduler"])
    if name.startswith("klein"):
        mu = compute_empirical_mu(tokens, steps)
    else:
        mu = calculate_shift(tokens, *(scheduler.config[key] for key in SHIFT_KEYS))
    scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=mu)
    return [round(it, 7) for it in scheduler.sigmas.tolist()]


def edit_sizes(size):
    fitted = {
        key: reference.calculate_dimensions(side * side, size[0] / size[1])
        for key, side in [("fitted", 1024), ("tower", 384)]
    }
    shrunk = Image.new("1", size)
    if size[0] * size[1] > 1024 * 1024:
        shrunk = Flux2ImageProcessor._resize_to_target_area(shrunk)
    return {"input": size, **fitted, "shrunk": shrunk.size}


def record_tables():
    requests = [(2, 4096), (4, 256), (9, 6144), (25, 4096)]
    rows = [
        {"pipeline": name, "steps": steps, "tokens": tokens, "sigmas": sigmas(name, steps, tokens)}
        for name in configs.PUBLISHED
        for steps, tokens in requests
    ]
    tables = {
        "sigmas": rows,
        "edit_sizes": [edit_sizes(size) for size in INPUT_SIZES],
        "digests": [{"pipeline": name, "weights": folders.digest(name)} for name in TINY],
    }
    for name, table in tables.items():
        lines = "".join(json.dumps(row) + "\n" for row in table)
        (folders.HERE / "records" / f"{name}.jsonl").write_text(lines)


if __name__ == "__main__":
    for name in sys.argv[1:] or TINY:
        record(name)
    record_tables()
