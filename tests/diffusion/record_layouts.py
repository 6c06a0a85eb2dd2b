"""Writes `layouts/`: the configs and tensors that diffusers' and mflux's own classes have."""

import copy
import json
import re
import tempfile
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import diffusers
import mlx.core as mx
import torch
import transformers
from mflux.models.common.config.model_config import ModelConfig
from mflux.models.common.weights.loading.loaded_weights import LoadedWeights, MetaData
from mflux.models.common.weights.loading.weight_applier import WeightApplier
from mflux.models.common.weights.mapping.weight_mapper import WeightMapper
from mflux.models.common.weights.saving.model_saver import ModelSaver
from mflux.utils.version_util import VersionUtil
from mlx import nn
from mlx.utils import tree_flatten

from diffusion import configs, folders
from diffusion.cases import TINY
from diffusion.tensor_lists import Tensor, to_lines

TOKENIZERS = {
    "clip": "CLIPTokenizer",
    "t5": "T5TokenizerFast",
    "qwen2": "Qwen2Tokenizer",
    "qwen3": "Qwen2Tokenizer",
}
#: From the names that transformers has in memory to those in the published files. None: absent.
PUBLISHED_NAMES = {
    "CLIPTextModel": {"^": "text_model."},
    "T5EncoderModel": {r"^encoder\.embed_tokens": None},
    "Qwen2_5_VLForConditionalGeneration": {
        r"^model\.visual": "visual",
        r"^model\.language_model": "model",
    },
    "Qwen3ForCausalLM": {"^lm_head": None},
}
MLX_TYPES = {mx.bfloat16: "BF16", mx.float32: "F32", mx.uint32: "U32"}
#: The first pipeline to have each list of tensors.
owners = {}


def save(name, layout, listed):
    layout["tensors"] = {}
    for component, tensors in listed.items():
        lines = to_lines(tensors)
        owner = owners.setdefault((component, *lines), name)
        layout["tensors"][component] = lines if owner == name else owner
    if name in TINY:
        layout["shard_bytes"] = {"transformer": sum(it.bytes for it in listed["transformer"]) // 5}
    path = folders.HERE / "layouts" / f"{name}.json"
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(layout, indent=1) + "\n")


def describe_component(kind, arguments, is_tiny):
    with torch.device("meta"):
        if hasattr(diffusers, kind):
            library, model = "diffusers", getattr(diffusers, kind)(**arguments)
            config = json.loads(model.to_json_string())
        else:
            library, constructor = "transformers", getattr(transformers, kind)
            model = constructor(constructor.config_class.from_dict(copy.deepcopy(arguments)))
            # The published configs have transformers 4's keys.
            config = json.loads(model.config.to_json_string()) if is_tiny else arguments
    tensors = []
    for name, tensor in model.state_dict().items():
        for pattern, published in PUBLISHED_NAMES.get(kind, {}).items():
            if name and re.search(pattern, name):
                name = published and re.sub(pattern, published, name)
        if name:
            dtype = "BF16" if tensor.is_floating_point() else "I64"
            tensors.append(Tensor(name, dtype, tuple(tensor.shape)))
    return library, config, tensors


def record_diffusers(name, parts):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(**parts["scheduler"])
    index = parts["index"] | {"scheduler": ["diffusers", type(scheduler).__name__]}
    files = {
        "model_index.json": index,
        "scheduler/scheduler_config.json": json.loads(scheduler.to_json_string()),
    }
    for subfolder, vocabulary in parts["vocabularies"].items():
        index[subfolder] = ["transformers", TOKENIZERS[vocabulary]]
    if "processor" in index:
        index["processor"] = ["transformers", "Qwen2VLProcessor"]
        files["processor/preprocessor_config.json"] = configs.PREPROCESSOR
    listed = {}
    for component, part in parts.items():
        if isinstance(part, tuple):
            library, config, listed[component] = describe_component(*part, name in TINY)
            index[component], files[f"{component}/config.json"] = [library, part[0]], config
    shard_bytes = {it: 5 * 10**9 if it.startswith("text") else 10**10 for it in listed}
    layout = {"vocabularies": parts["vocabularies"], "configs": files, "shard_bytes": shard_bytes}
    save(name, layout, listed)


def mflux_model(base):
    """At the published size, with weights that are never evaluated; and how mflux stores it."""

    def classes(package, initializer, definition):
        stem = f"mflux.models.{package}"
        return (
            getattr(import_module(f"{stem}.{package}_initializer"), initializer),
            getattr(import_module(f"{stem}.weights.{package}_weight_definition"), definition),
        )

    model = SimpleNamespace()
    if base.startswith("flux"):
        initializer, definition = classes("flux", "FluxInitializer", "FluxWeightDefinition")
        config = ModelConfig.schnell() if "schnell" in base else ModelConfig.dev_kontext()
        counts = SimpleNamespace(
            num_transformer_blocks=lambda: 19, num_single_transformer_blocks=lambda: 38
        )
        initializer._init_models(model, config, counts)
    elif base.startswith("qwen"):
        initializer, definition = classes("qwen", "QwenImageInitializer", "QwenWeightDefinition")
        model.model_config = ModelConfig.qwen_image_edit()
        (initializer._init_edit_models if "edit" in base else initializer._init_models)(model)
    elif base.startswith("z-image"):
        initializer, definition = classes("z_image", "ZImageInitializer", "ZImageWeightDefinition")
        initializer._init_models(model)
    else:
        initializer, definition = classes("flux2", "Flux2Initializer", "Flux2KleinWeightDefinition")
        model.model_config, model.small_text_encoder = ModelConfig.flux2_klein_4b(), False
        initializer._init_models(model)
    return model, definition


def drop_unloaded_layers(module, loaded):
    """Leaves as many layers as the tiny model has. Loading has already replaced their shapes."""

    def is_loaded(layer):
        flags = [id(array) in loaded for _, array in tree_flatten(layer.parameters())]
        return 3 * sum(flags) >= len(flags)

    for _, parent in module.named_modules():
        for child in parent.values():
            if isinstance(child, list) and all(isinstance(it, nn.Module) for it in child):
                child[:] = filter(is_loaded, child)


def record_mflux(name, base, bits):
    model, definition = mflux_model(base.removeprefix("published-"))
    modules, trees, sources = {}, {}, {}
    for part in definition.get_components():
        if name in TINY:
            arrays = folders.weights(base, part.hf_subdir).items()
            arrays = {key: mx.array(array).astype(mx.bfloat16) for key, array in arrays}
        else:
            listed = folders.tensors(base, part.hf_subdir)
            arrays = {it.name: mx.zeros(it.shape, mx.bfloat16) for it in listed}
        mapping = part.mapping_getter()
        targets = WeightMapper._build_flat_mapping(mapping, 64, 64)
        sources[part.name] = {to: key for key in arrays for to, _ in targets.get(key, [])}
        trees[part.name] = WeightMapper.apply_mapping(arrays, mapping, 64, 64)
        module = modules[part.name] = getattr(model, part.model_attr or part.name)
        module.update(trees[part.name], strict=False)
        drop_unloaded_layers(module, {id(array) for _, array in tree_flatten(trees[part.name])})

    class Definition(definition):
        @staticmethod
        def quantization_predicate(path, module, bits):
            usual = WeightApplier._predicate_with_bits(definition.quantization_predicate, bits)
            # Only a tiny T5's position table can be too narrow.
            is_wide = hasattr(module, "to_quantized") and module.weight.shape[-1] % 64 == 0
            return is_wide and usual(path, module)

    unquantized = MetaData(quantization_level=None, mflux_version=None)
    loaded = LoadedWeights(components={key: {} for key in trees}, meta_data=unquantized)
    WeightApplier.apply_and_quantize(loaded, modules, bits, Definition)
    listed = {}
    for part in definition.get_components():
        listed[part.hf_subdir] = [
            Tensor(
                key,
                MLX_TYPES[array.dtype],
                array.shape,
                sources[part.name].get(re.sub(r"\.(scales|biases)$", ".weight", key), "-")
                if name in TINY
                else "-",
            )
            for key, array in tree_flatten(modules[part.name].parameters())
        ]
    own = folders.layout(base)["vocabularies"]
    saved_forms = {"clip": "clip-saved", "qwen2": "qwen2-saved"}
    layout = {
        "mflux": {
            "quantization_level": str(bits),
            "mflux_version": VersionUtil.get_mflux_version(),
        },
        "vocabularies": {k: saved_forms.get(it, it) for k, it in own.items() if k != "processor"},
        "configs": {},
        "shard_bytes": dict.fromkeys(listed, 2 << 30),
    }
    save(name, layout, listed)
    if name in TINY:
        check_against_saved(name, model, definition, bits)


def check_against_saved(name, model, definition, bits):
    """What `folders.write` makes without mflux must be what mflux saves, bit for bit."""

    def read(subfolder):
        files = [mx.load(str(it), return_metadata=True) for it in subfolder.glob("*.safetensors")]
        index = json.loads((subfolder / "model.safetensors.index.json").read_text())
        arrays = {key: array for arrays, _ in files for key, array in arrays.items()}
        return arrays, (files[0][1], index["metadata"], sorted(index["weight_map"]))

    with tempfile.TemporaryDirectory() as scratch:
        ours, theirs = folders.write(name, Path(scratch, "ours"), "BF16"), Path(scratch, "theirs")
        ModelSaver.save_model(model, bits, str(theirs), definition)
        for component in folders.layout(name)["tensors"]:
            (made, notes), (saved, saved_notes) = read(ours / component), read(theirs / component)
            assert notes == saved_notes
            for it in folders.tensors(name, component):
                assert made[it.name].dtype == saved[it.name].dtype, it
                assert it.source != "-" or re.search("inv_freq|time_conv", it.name), it
                assert it.source == "-" or mx.array_equal(made[it.name], saved[it.name]).item(), it


def main():
    for name, tiny in TINY.items():
        if tiny.bits:
            record_mflux(name, tiny.base, tiny.bits)
            record_mflux(f"published-{name}", f"published-{tiny.base}", tiny.bits)
        else:
            record_diffusers(name, configs.tiny(name))
            if not tiny.base:
                record_diffusers(f"published-{name}", configs.PUBLISHED[name])
        print(name, flush=True)


if __name__ == "__main__":
    main()
