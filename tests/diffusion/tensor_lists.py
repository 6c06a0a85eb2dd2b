"""Lists of tensors' names and shapes, in a form that has one line for all the layers."""

import math
import re
from collections import defaultdict
from typing import NamedTuple

ITEM_BYTES = {"BF16": 2, "F16": 2, "F32": 4, "U32": 4, "I64": 8}


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    #: For one that mflux saved, the tensor of diffusers' layout that it was made from.
    source: str = "-"

    @property
    def bytes(self):
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


def natural_order(name):
    return [part.zfill(4) if part.isdigit() else part for part in name.split(".")]


def to_lines(tensors):
    """Such as `layers.{0..27}.mlp.up_proj.weight BF16 [128,64] -`."""
    groups = defaultdict(list)
    for name, dtype, shape, source in sorted(tensors, key=lambda it: natural_order(it.name)):
        found = re.search(r"\.(\d+)\.", name)
        if found:
            name, source = (text.replace(found[0], ".{}.", 1) for text in (name, source))
        line = f"{name} {dtype} [{','.join(map(str, shape))}] {source}"
        runs = groups[line]
        index = int(found[1]) if found else 0
        if runs and runs[-1][1] == index - 1:
            runs[-1][1] = index
        else:
            runs.append([index, index])
    return [
        line.replace("{}", f"{{{first}..{last}}}")
        for line, runs in groups.items()
        for first, last in runs
    ]


def from_lines(lines):
    tensors = []
    for line in lines:
        found = re.search(r"\{(\d+)\.\.(\d+)\}", line)
        indexes = range(int(found[1]), int(found[2]) + 1) if found else []
        for text in [line.replace(found[0], str(index)) for index in indexes] or [line]:
            name, dtype, shape, source = text.split()
            tensors.append(Tensor(name, dtype, tuple(map(int, re.findall(r"\d+", shape))), source))
    return sorted(tensors, key=lambda it: natural_order(it.name))
