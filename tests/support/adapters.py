"""Seeded LoRA adapters for the tiny models, as mlx-lm writes them and in PEFT's names."""

import json

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers, load_adapters

import exo_rs
from support import tiny

MLX_WEIGHTS, PEFT_WEIGHTS = "adapters.safetensors", "adapter_model.safetensors"
CONFIG = "adapter_config.json"
RANK, SCALE = 3, 2.0


def seeded(name, shape, size=0.08):
    """Updates are a fraction of their matrices. What is trained in full is like any weight."""
    if name.endswith((".m", "magnitude_vector")):
        return tiny.random_like(f"{name}.weight", shape)
    if "lora_" not in name:
        return tiny.random_like(name, shape)
    return size * tiny.random_like(name, shape) / tiny.distribution(name, shape)[1]


def save(folder, config, tensors, file=PEFT_WEIGHTS):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CONFIG).write_text(json.dumps(config))
    arrays = {name: mx.array(np.asarray(it, "float32")) for name, it in tensors.items()}
    mx.save_safetensors(str(folder / file), arrays)
    return folder


def write_mlx(folder, base, *, name=None, kind="lora", keys=None, size=0.08):
    """What `mlx_lm.lora` would train by default, in every layer, or else the modules in `keys`."""
    model, _ = tiny.load_model(base)
    model.freeze()
    parameters = {"rank": RANK, "scale": SCALE, "dropout": 0.0} | ({"keys": keys} if keys else {})
    linear_to_lora_layers(model, len(model.layers), parameters, use_dora=kind == "dora")
    trained = tree_flatten(model.trainable_parameters())
    tensors = {path: seeded(path, values.shape, size) for path, values in trained}
    config = {"model": name or str(base), "fine_tune_type": kind, "num_layers": len(model.layers)}
    return save(folder, config | {"lora_parameters": parameters}, tensors, MLX_WEIGHTS)


def to_peft(folder, source, name=None):
    """The same adapter as PEFT saved it while each expert was a module."""
    tensors = {}
    for path, values in mx.load(str(source / MLX_WEIGHTS)).items():
        module, factor = path.rsplit(".lora_", 1)
        end, values = f"lora_{factor.upper()}.weight", np.array(values)
        if values.ndim == 2:
            tensors[f"base_model.model.{module}.{end}"] = values.T
        for expert, matrix in enumerate(values if values.ndim == 3 else []):
            place = module.replace("switch_mlp", f"experts.{expert}")
            tensors[f"base_model.model.{place}.{end}"] = matrix
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK * SCALE}
    return save(folder, config | {"base_model_name_or_path": name}, tensors)


def reconfigure(folder, changes):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | changes))


def reference(base, adapter):
    """mlx-lm's model in float32."""
    model = load_adapters(tiny.load_model(base)[0], adapter)
    model.set_dtype(mx.float32)
    model.eval()
    return model


def reference_logits(base, adapter, ids):
    return np.array(reference(base, adapter)(mx.array([ids]))[0])


def logits(base, adapter, kernels, ids):
    return np.asarray(exo_rs.Model.load(base, adapter=adapter, kernels=kernels).logits(ids))
