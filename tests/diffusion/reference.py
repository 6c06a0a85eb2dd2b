"""Runs the tiny pipelines in diffusers, and saves records. It needs PyTorch."""

import contextlib
import functools
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from unittest import mock

import diffusers
import mlx.core as mx
import numpy as np
import torch
from diffusers.pipelines.qwenimage.pipeline_qwenimage_edit_plus import calculate_dimensions
from PIL import Image
from transformers import Qwen2VLImageProcessorPil

from diffusion import folders, seeded
from diffusion.cases import TINY, input_image

torch.set_grad_enabled(False)


def float_weights(name, component):
    """In diffusers' layout. Those of a pipeline that mflux saved are dequantised."""
    if not TINY[name].bits:
        return folders.weights(name, component)
    arrays, saved = folders.weights(TINY[name].base, component), folders.weights(name, component)
    for it in folders.tensors(name, component):
        if it.dtype == "U32":
            tables = (saved[it.name.removesuffix("weight") + end] for end in ("scales", "biases"))
            arrays[it.source] = seeded.dequantized(saved[it.name], *tables)
    return arrays


def load(name):
    """diffusers' pipeline, in float32, read from the folder that the tests use."""
    source = TINY[name].base if TINY[name].bits else name
    arrays = {it: float_weights(name, it) for it in folders.layout(source)["tensors"]}
    with tempfile.TemporaryDirectory() as scratch:
        folders.write(source, scratch, weights=lambda _, component: arrays[component])
        pipe = diffusers.DiffusionPipeline.from_pretrained(scratch)
        if hasattr(pipe, "processor"):
            # Pillow's bicubic filter, which torchvision only approximates.
            processor = Qwen2VLImageProcessorPil.from_pretrained(Path(scratch, "processor"))
            pipe.processor.image_processor = processor
            pipe.text_encoder.register_forward_pre_hook(_mark_images, with_kwargs=True)
    for component, written in arrays.items():
        known = {array.tobytes() for array in written.values()}
        for key, tensor in getattr(pipe, component).named_parameters():
            assert tensor.numpy().tobytes() in known, f"{component} did not load {key}"
    pipe.set_progress_bar_config(disable=True)
    return pipe


def _mark_images(encoder, args, kwargs):
    """Without this, transformers gives a picture's tokens the positions of text."""
    marks = (kwargs["input_ids"] == encoder.config.image_token_id).int()
    return args, kwargs | {"mm_token_type_ids": marks}


def save(name, record, arrays):
    """Writes `records/NAME.RECORD.npz`, for `folders.recorded` and for Rust's `Tiny::recorded`."""
    arrays = {key: np.asarray(array) for key, array in arrays.items()}
    narrow = {"float64": np.float32, "int64": np.uint32}
    arrays = {key: it.astype(narrow.get(it.dtype.name, it.dtype)) for key, it in arrays.items()}
    owner = TINY[name].base or name
    for other in TINY[owner].cases:
        if (owner, other) == (name, record):
            break
        for key, array in folders.recorded(owner, other).items():
            if key in arrays and array.size > 256 and np.array_equal(array, arrays[key]):
                arrays[key] = np.array(f"{owner}.{other}")
    path = folders.HERE / "records" / f"{name}.{record}.npz"
    path.parent.mkdir(exist_ok=True)
    np.savez_compressed(path, **arrays)


def pack(latents):
    """From `[channels, height, width]` to `[tokens, 4 * channels]`."""
    cells = torch.nn.functional.pixel_unshuffle(latents, 2)
    return cells.flatten(1).T


def unpack(tokens, rows):
    return torch.nn.functional.pixel_shuffle(tokens.T.reshape(tokens.shape[1], rows, -1), 2)


def _arguments(pipe, case, images, patches):
    kind, area, rows = type(pipe).__name__, case.width * case.height, case.height // 16
    shape = (1, area // 256, 128 if "Klein" in kind else 64)
    noise = torch.tensor(np.array(mx.random.normal(shape, key=mx.random.key(case.seed))))
    arguments = {"latents": noise, "image": images or None}
    if kind.startswith("Qwen"):
        negative = case.negative_prompt or " "
        arguments |= {"true_cfg_scale": case.guidance, "negative_prompt": negative}
        if images:
            module = sys.modules[type(pipe).__module__]
            fit = module.calculate_dimensions
            within = lambda most, ratio: fit(min(most, area), ratio)  # noqa: E731
            patches.enter_context(mock.patch.object(module, "calculate_dimensions", within))
            arguments["image"] = images if "Plus" in kind else images[0]
    elif kind.startswith("ZImage"):
        arguments |= {"guidance_scale": case.guidance or 0, "negative_prompt": case.negative_prompt}
        arguments["latents"] = unpack(noise[0], rows)[None]
    elif "Klein" in kind:
        arguments["guidance_scale"] = case.guidance or 1
        arguments["latents"] = noise[0].T.reshape(1, 128, rows, -1)
    else:
        arguments["guidance_scale"] = case.guidance or 0
        arguments["max_sequence_length"] = 512 if case.guidance else 256
        if images:
            size = calculate_dimensions(area, images[0].width / images[0].height)
            resized = images[0].resize(size, Image.Resampling.LANCZOS)
            arguments |= {"image": resized, "max_area": area, "_auto_resize": False}
    return {key: value for key, value in arguments.items() if value is not None}


def run(pipe, case, images=None):
    """The arrays of a case, none with a batch axis. Latents are packed, as `pack` does it.

    | Name | |
    |---|---|
    | `ids`, `unpadded` | The main text encoder's tokens, and how many of them are not masked |
    | `pooled_ids`, `pooled` | CLIP's tokens and vector |
    | `text` | What the transformer is given |
    | `prediction` | Its velocity at step 1, from `latents[1]` and `sigmas[1]`, before any CFG |
    | `negative.*` | All of those for the negative prompt |
    | `sigmas`, `latents` | At the start and after each step, so `latents[0]` is the noise |
    | `input.K.pixels`, `input.K.latents` | What the VAE is given of input K, and its tokens |
    | `input.K.tower_pixels` | What the tower's processor is given, before its own resizing |
    | `tower` | The tower's tokens, of all inputs |
    | `picture` | `[height, width, 3]` bytes |
    """
    images = images or [input_image(index) for index in range(case.inputs)]
    calls = defaultdict(list)
    with contextlib.ExitStack() as patches:

        def watch(label, owner, method="forward"):
            original = getattr(owner, method)

            @functools.wraps(original)
            def watched(*args, **kwargs):
                result = original(*args, **kwargs)
                calls[label].append((args, kwargs, result))
                return result

            patches.enter_context(mock.patch.object(owner, method, watched))

        watch("transformer", pipe.transformer)
        watch("step", pipe.scheduler, "step")
        watch("vae", pipe.vae, "encode")
        watch("text", getattr(pipe, "text_encoder_2", pipe.text_encoder))
        if hasattr(pipe, "text_encoder_2"):
            watch("clip", pipe.text_encoder)
        if hasattr(pipe, "processor"):
            watch("prompt", pipe, "_get_qwen_prompt_embeds")
            watch("tower", pipe.text_encoder.model.visual)
        arguments = _arguments(pipe, case, [Image.fromarray(it) for it in images], patches)
        size = {"width": case.width, "height": case.height}
        output = pipe(prompt=case.prompt, num_inference_steps=case.steps, **size, **arguments)
    arrays = _collect(calls, case, is_z_image=type(pipe).__name__.startswith("ZImage"))
    return arrays | {"sigmas": pipe.scheduler.sigmas, "picture": np.array(output.images[0])}


def _collect(calls, case, is_z_image):
    tokens, prompts = case.width * case.height // 256, len(calls["text"])
    latents = [calls["step"][0][0][2][0], *(result[0][0] for *_, result in calls["step"])]
    arrays = {"latents": torch.stack([pack(it) if is_z_image else it for it in latents])}
    for index, prefix in enumerate(["", "negative."][:prompts]):
        args, kwargs, _ = calls["text"][index]
        ids = (args[0] if args else kwargs["input_ids"])[0]
        unpadded = int(kwargs["attention_mask"].sum()) if "attention_mask" in kwargs else len(ids)
        if is_z_image:
            args, _, result = calls["transformer"][1]
            own = {"text": args[2][index], "prediction": -pack(result[0][index][:, 0])}
            ids = ids[:unpadded]
        else:
            _, kwargs, result = calls["transformer"][prompts + index]
            own = {"text": kwargs["encoder_hidden_states"][0], "prediction": result[0][0, :tokens]}
        if calls["clip"]:
            own["pooled_ids"] = calls["clip"][0][0][0][0]
            own["pooled"] = kwargs["pooled_projections"][0]
        own |= {"ids": ids, "unpadded": [unpadded]}
        arrays |= {prefix + key: array for key, array in own.items()}
    for index, (args, *_) in enumerate(calls["vae"]):
        pixels = args[0].reshape(3, *args[0].shape[-2:]).permute(1, 2, 0)
        start, tokens = tokens, tokens + pixels.numel() // (3 * 256)
        arrays[f"input.{index}.pixels"] = ((pixels + 1) * 127.5).round().to(torch.uint8)
        arrays[f"input.{index}.latents"] = kwargs["hidden_states"][0, start:tokens]
    if calls["tower"]:
        seen = calls["prompt"][0][0][1]
        for index, image in enumerate(seen if isinstance(seen, list) else [seen]):
            arrays[f"input.{index}.tower_pixels"] = np.array(image)
        arrays["tower"] = calls["tower"][0][2].pooler_output
    return arrays
