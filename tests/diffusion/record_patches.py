"""Records what diffusers makes with PipeFusion's patches, and its decoded latents at every step.

    PYTHONPATH=tests python -m diffusion.record_patches

Nothing is split here. For each patch, diffusers' transformer runs on the whole picture, while its
attention sees kept keys and values for every token but the text's and the patch's. Only the
patch's rows of the result are used.
"""

import itertools
import sys
from unittest import mock

import numpy as np
import torch

from diffusion import folders, reference
from diffusion.cases import TINY
from diffusion.pictures import PATCHED


def with_patches(pipe, case, stages, sync_steps):
    module = sys.modules[type(pipe.transformer).__module__]
    attend, predict = module.dispatch_attention_fn, pipe.transformer.forward
    rows, columns = case.height // 16, case.width // 16
    tokens, band = rows * columns, -(-rows // stages) * columns
    prompts = 2 if type(pipe).__name__.startswith("Qwen") else 1
    calls, kept = itertools.count(), {}

    def run(prompt, patch, arguments):
        text, blocks = arguments["encoder_hidden_states"].shape[1], itertools.count()

        def attend_to_kept(query, *fresh, **options):
            block = prompt, next(blocks)
            if patch is None:
                kept[block] = [it.clone() for it in fresh]
            else:
                for old, new in zip(kept[block], fresh, strict=True):
                    old[:, :text] = new[:, :text]
                    old[:, text:][:, patch] = new[:, text:][:, patch]
            return attend(query, *kept[block], **options)

        with mock.patch.object(module, "dispatch_attention_fn", attend_to_kept):
            return predict(**arguments)[0]

    def forward(**arguments):
        step, prompt = divmod(next(calls), prompts)
        if step < sync_steps:
            return (run(prompt, None, arguments),)
        patches = [slice(at, min(at + band, tokens)) for at in range(0, tokens, band)]
        return (torch.cat([run(prompt, it, arguments)[:, it] for it in patches], dim=1),)

    with mock.patch.object(pipe.transformer, "forward", forward):
        return reference.run(pipe, case)["picture"]


def previews(pipe, name):
    """Of a FLUX.1 pipeline."""
    rows, vae = TINY[name].cases["generate"].height // 16, pipe.vae
    for latents in folders.recorded(name, "generate")["latents"][1:-1]:
        scaled = torch.tensor(latents) / vae.config.scaling_factor + vae.config.shift_factor
        decoded = vae.decode(reference.unpack(scaled, rows)[None]).sample
        yield np.array(pipe.image_processor.postprocess(decoded)[0])


if __name__ == "__main__":
    for name, runs in itertools.groupby(PATCHED, lambda run: run.name):
        pipe, arrays = reference.load(name), {}
        for run in runs:
            case = TINY[name].cases[run.case]
            arrays[run.key] = with_patches(pipe, case, run.stages, run.sync_steps)
        if name == "flux-dev":
            arrays["previews"] = np.stack(list(previews(pipe, name)))
        reference.save(name, "patches", arrays)
