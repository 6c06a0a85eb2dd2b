"""Times a pipeline's VAE on diffusers, untiled, in an environment that has PyTorch. Prints JSON.

python run_diffusers_vae.py FOLDER THREADS SIDE LATENTS PICTURE [TYPE]

The arguments are those of the example `vae_speed`. Without a TYPE, it takes the faster here of
float32 and bfloat16.
"""

import json
import resource
import sys
import time

import diffusers
import numpy as np
import torch

folder, threads, side, latents, picture, *asked = sys.argv[1:]
torch.set_num_threads(int(threads))
torch.set_grad_enabled(False)


def timed(work):
    began = time.perf_counter()
    return work(), time.perf_counter() - began


def faster_type():
    def cost(dtype):
        image, kernel = torch.randn(1, 128, 64, 64).to(dtype), torch.randn(128, 128, 3, 3).to(dtype)
        return min(timed(lambda: torch.nn.functional.conv2d(image, kernel))[1] for _ in range(20))

    return min([torch.float32, torch.bfloat16], key=cost)


def unpacked(vae, tokens):
    """What the decoder takes, as each pipeline makes it."""
    config, rows = vae.config, int(side) // 16
    tokens = tokens.reshape(rows * rows, -1)
    if hasattr(vae, "bn"):
        deviation = (vae.bn.running_var.float() + config.batch_norm_eps).sqrt()
        tokens = tokens * deviation + vae.bn.running_mean.float()
    image = torch.nn.functional.pixel_shuffle(tokens.T.reshape(1, -1, rows, rows), 2)
    if "z_dim" in config:
        mean, std = torch.tensor([config.latents_mean, config.latents_std])[..., None, None]
        return (image * std + mean)[:, :, None]
    return image if hasattr(vae, "bn") else image / config.scaling_factor + config.shift_factor


dtype = getattr(torch, asked[0]) if asked else faster_type()
vae = diffusers.AutoModel.from_pretrained(folder, subfolder="vae", torch_dtype=dtype)
start = unpacked(vae, torch.from_numpy(np.fromfile(latents, np.float32))).to(dtype)
vae.encode(vae.decode(start[..., :4, :4]).sample)
image, decode = timed(lambda: vae.decode(start).sample)
_, encode = timed(lambda: vae.encode(image.clamp(-1, 1)))
pixels = image.float().reshape(3, int(side), int(side)).permute(1, 2, 0)
(pixels * 127.5 + 127.5).clamp(0, 255).round().to(torch.uint8).numpy().tofile(picture)
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
    1 if sys.platform == "darwin" else 1024
)
print(json.dumps({"type": str(dtype), "decode": decode, "encode": encode, "process_bytes": peak}))
