"""Writes image pipelines' folders from `layouts/`, and reads what is in `records/`.

A name is a key of `cases.TINY`, or that of a `layouts/published-*.json`. The latter have the real
sizes, in sparse files of zeros. Rust's tests come here through `folders.rs`.
"""

import dataclasses
import functools
import hashlib
import json
import os
import shutil
import struct
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import save_file

from diffusion import seeded
from diffusion.cases import TINY, input_image
from diffusion.tensor_lists import from_lines

HERE = Path(__file__).parent
NUMPY_TYPES = {"F32": "<f4", "F16": "<f2", "U32": "<u4", "I64": "<i8"}


def layout(name):
    return json.loads((HERE / "layouts" / f"{name}.json").read_text())


def tensors(name, component):
    listed = layout(name)["tensors"][component]
    return tensors(listed, component) if isinstance(listed, str) else from_lines(listed)


def weights(name, component):
    """A tiny component's arrays, by the names in its files."""
    listed = tensors(name, component)
    if not TINY[name].bits:
        return {it.name: seeded.values(component, it.name, it.shape) for it in listed}
    shapes = {it.name: it.shape for it in tensors(TINY[name].base, component)}
    return seeded.as_mflux_saves(component, listed, shapes)


def write(name, target, dtype="F32", weights=weights):
    """Makes the folder `target`. `dtype` is F32, BF16 or F16, and changes no value but in F16.

    As with real ones, the folder's name tells a model that mflux saved from its relatives, so it
    should contain `name`.
    """
    target, described = Path(target), layout(name)
    for subfolder, vocabulary in described["vocabularies"].items():
        shutil.copytree(HERE / "vocabularies" / vocabulary, target / subfolder)
    for path, config in described["configs"].items():
        _write_json(target / path, config)
    for component in described["tensors"]:
        shards = _shards(tensors(name, component), described["shard_bytes"].get(component))
        arrays = weights(name, component) if name in TINY else None
        dtypes = {"BF16": dtype if name in TINY else "BF16"}
        shards = [[it._replace(dtype=dtypes.get(it.dtype, it.dtype)) for it in s] for s in shards]
        _write_component(target / component, shards, arrays, described.get("mflux"))
    return target


def _shards(listed, most_bytes):
    shards, room = [], 0
    for tensor in listed:
        if tensor.bytes > room:
            shards.append([])
            room = most_bytes or float("inf")
        shards[-1].append(tensor)
        room -= tensor.bytes
    return shards


def _write_component(subfolder, shards, arrays, mflux):
    stem, count = "model", len(shards)
    if not mflux and not subfolder.name.startswith("text_encoder"):
        stem = "diffusion_pytorch_model"
    if mflux:
        files = [f"{index}.safetensors" for index in range(count)]
    elif count == 1:
        files = [f"{stem}.safetensors"]
    else:
        files = [f"{stem}-{index + 1:05}-of-{count:05}.safetensors" for index in range(count)]
    subfolder.mkdir(parents=True, exist_ok=True)
    for file, shard in zip(files, shards, strict=True):
        _write_safetensors(subfolder / file, shard, arrays, mflux or {"format": "pt"})
    if mflux or count > 1:
        places = {it.name: file for file, shard in zip(files, shards, strict=True) for it in shard}
        metadata = mflux or {"total_size": sum(it.bytes for shard in shards for it in shard)}
        index = {"metadata": metadata, "weight_map": places}
        _write_json(subfolder / f"{stem}.safetensors.index.json", index)


def _write_safetensors(path, shard, arrays, metadata):
    """By hand, since the library writes neither holes nor numpy's missing bfloat16."""
    header, end = {"__metadata__": metadata}, 0
    for it in shard:
        offsets = [end, end := end + it.bytes]
        header[it.name] = {"dtype": it.dtype, "shape": it.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        if arrays is None:
            file.truncate(file.tell() + end)
            return
        for it in shard:
            array = np.asarray(arrays[it.name], NUMPY_TYPES.get(it.dtype, "<f4"))
            if it.dtype == "BF16":
                array = (array.view("<u4") >> 16).astype("<u2")
            file.write(array.tobytes())


def _write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=2))


def recorded(name, record):
    """Arrays by name. For a case, `reference.run` lists them; `input.K` are its input images."""
    with np.load(HERE / "records" / f"{name}.{record}.npz") as stored:
        arrays = {key: stored[key] for key in stored.files}
    for key, array in arrays.items():
        # In place of a copy, the record that has the same array.
        if array.dtype.kind == "U":
            arrays[key] = recorded(*str(array).split("."))[key]
    if case := TINY[name].cases.get(record):
        arrays |= {f"input.{index}": input_image(index) for index in range(case.inputs)}
    return arrays


@functools.cache
def _cache():
    digest = hashlib.sha256()
    for path in sorted(HERE.rglob("*")):
        if path.is_file() and path.suffix != ".pyc" and not path.name.startswith("test_"):
            digest.update(path.name.encode() + path.read_bytes())
    return Path(tempfile.gettempdir(), f"exo-diffusion-{os.getuid()}", digest.hexdigest()[:16])


def folder(name, dtype="F32"):
    """A folder that all tests share, so it is read only. It is written on first use.

    Beside it, for Rust, are `RECORD.safetensors` for each record, `CASE.json`, and `input.K.png`.
    """
    home = _cache() / f"{name}.{dtype}"
    if not home.exists():
        home.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=home.parent) as scratch:
            staged = Path(scratch, "staged")
            write(name, staged / name, dtype)
            if name in TINY:
                _export_records(name, staged)
            try:
                staged.rename(home)
            except OSError:
                # Another process may have been quicker.
                if not home.exists():
                    raise
    return home / name


def _export_records(name, target):
    for path in (HERE / "records").glob(f"{name}.*.npz"):
        record = path.name.split(".")[1]
        arrays = {key: array.copy(order="C") for key, array in recorded(name, record).items()}
        save_file(arrays, target / f"{record}.safetensors")
    for record, case in TINY[name].cases.items():
        _write_json(target / f"{record}.json", dataclasses.asdict(case))
        for index in range(case.inputs):
            Image.fromarray(input_image(index)).save(target / f"input.{index}.png")


def digest(name):
    """Of a tiny pipeline's weights."""
    found = hashlib.sha256()
    for component in layout(name)["tensors"]:
        for _, array in sorted(weights(name, component).items()):
            found.update(array.tobytes())
    return found.hexdigest()[:16]


if __name__ == "__main__":
    print(folder(*sys.argv[1:]))
