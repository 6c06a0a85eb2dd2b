"""The tiny image pipelines, and the requests whose results diffusers has given for each."""

from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class Case:
    prompt: str = "A red fox's 2 cubs,  asleep under the old oak. Café 🦊"
    negative_prompt: str | None = None
    guidance: float | None = None
    #: How many of `INPUT_SIZES` it edits.
    inputs: int = 0
    #: Six rows of five tokens: two or three stages divide the rows, and the columns are odd.
    width: int = 80
    height: int = 96
    steps: int = 4
    seed: int = 7


@dataclass(frozen=True)
class Tiny:
    #: By the name of the record.
    cases: dict[str, Case]
    #: The pipeline whose weights this one has, and whose records fill the gaps in its own.
    base: str | None = None
    #: Set if mflux saved it.
    bits: int | None = None


PLAIN = Case()
EMBEDDED = Case(guidance=3.0)
CFG = Case(guidance=2.5, negative_prompt="blurry and dark")
# Inputs are resized to the output's area, so a small size keeps an edit quick.
EDIT = Case(prompt="Make the sky green.", inputs=1, width=128, height=96, steps=3)
CFG_EDIT = replace(EDIT, guidance=2.5, inputs=2)

TINY = {
    "flux-schnell": Tiny({"generate": PLAIN}),
    "flux-dev": Tiny({"generate": EMBEDDED}),
    "flux-kontext": Tiny({"edit": replace(EDIT, guidance=3.0)}),
    "qwen-image": Tiny({"generate": CFG}),
    "qwen-edit-2509": Tiny({"edit": CFG_EDIT}),
    "qwen-edit-2511": Tiny({"edit": CFG_EDIT}, "qwen-edit-2509"),
    "qwen-edit": Tiny({"edit": replace(CFG_EDIT, inputs=1)}, "qwen-edit-2509"),
    "z-image-turbo": Tiny({"generate": PLAIN}),
    "z-image": Tiny({"generate": CFG}, "z-image-turbo"),
    "klein": Tiny({"generate": PLAIN, "edit": replace(EDIT, prompt=PLAIN.prompt, inputs=2)}),
    "klein-base": Tiny({"generate": Case(guidance=2.5)}, "klein"),
}
TINY |= {
    f"{base}-{bits}bit": Tiny(dict([next(iter(TINY[base].cases.items()))]), base, bits)
    for base, bits in [
        ("flux-schnell", 4),
        ("flux-kontext", 8),
        ("qwen-image", 4),
        ("qwen-edit-2509", 8),
        ("z-image-turbo", 4),
        ("klein", 8),
    ]
}

#: Width and height. None is a multiple of 16.
INPUT_SIZES = [(150, 100), (72, 110)]


def input_image(index):
    """`[height, width, 3]` bytes: slopes, with a disc and a bar whose edges show the resampling."""
    width, height = INPUT_SIZES[index]
    y, x = np.mgrid[:height, :width]
    pixels = np.stack([x * 255 // width, y * 255 // height, np.full_like(x, 90)], axis=-1)
    pixels[(x - width // 3) ** 2 + (y - height // 2) ** 2 < 400] = (250, 240, 20)
    pixels[height // 6 : height // 4, width // 2 :] = (10, 30, 220)
    return np.roll(pixels, index, axis=-1).astype(np.uint8)
