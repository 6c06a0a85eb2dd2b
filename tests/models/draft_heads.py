"""A tiny seeded model with a multi-token prediction head, for each family that has one.

The references are mlx-vlm 0.8.6 and transformers 5.27.1, so the heads' logits are recorded in
`draft_heads.npz`. After a change to these models, record them again with a Python for each:

    PYTHONPATH=tests python -m models.draft_heads PYTHON_WITH_MLX_VLM PYTHON_WITH_TORCH
"""

import copy
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from models import deepseek_v4
from models.cases import CASES, FULL, QWEN3_5, SLIDING, TOP_K, text_of
from support import layouts, margins, tiny

RECORDED = Path(__file__).with_suffix(".npz")
#: How many tokens the model has computed: one, more than a window, and more than a chunk.
LENGTHS = (1, 40, 270)
#: How many tokens the head then takes, each with the state that it made of the one before.
DEPTH = 3
#: Of each row of logits, only so many are recorded.
COLUMNS = 48
IDS = tiny.tokens(LENGTHS[-1] + DEPTH)

WIDTH = 64
NORM, JOIN = (WIDTH,), (WIDTH, 2 * WIDTH)
#: The projections through which a token enters a head.
ENTRANCES = (".fc.weight", ".eh_proj.weight", ".e_proj.weight", "pre_projection.weight")


def weights(prefix, **shapes):
    return {f"{prefix}{name}.weight": shape for name, shape in shapes.items()}


def like_layer(model, layer, prefix):
    """The shapes of one of the model's layers, under another name."""
    mark = f"layers.{layer}."
    return {prefix + name.split(mark)[1]: shape for name, shape in model.items() if mark in name}


def qwen(model):
    own = weights("mtp.", fc=JOIN, pre_fc_norm_embedding=NORM, pre_fc_norm_hidden=NORM, norm=NORM)
    return own | like_layer(model, 1, "mtp.layers.0.")


def deepseek(model):
    own = weights("model.layers.2.", enorm=NORM, hnorm=NORM, eh_proj=JOIN)
    own |= weights("model.layers.2.shared_head.", norm=NORM)
    return own | like_layer(model, 1, "model.layers.2.")


def nemotron(model):
    own = weights("mtp.layers.0.", enorm=NORM, hnorm=NORM, eh_proj=JOIN)
    own |= weights("mtp.layers.1.", final_layernorm=NORM)
    return own | like_layer(model, 2, "mtp.layers.0.") | like_layer(model, 3, "mtp.layers.1.")


def v4(model):
    square = (WIDTH, WIDTH)
    own = weights("mtp.0.", enorm=NORM, hnorm=NORM, e_proj=square, h_proj=square, norm=NORM)
    own |= {name.replace("model.", "mtp.0."): model[name] for name in model if "hc_head" in name}
    layer = like_layer(model, 2, "mtp.0.")
    return own | {name: shape for name, shape in layer.items() if "compressor" not in name}


def assistant(width, heads, centroids):
    def shapes(_):
        own = weights("", pre_projection=(width, 2 * WIDTH), post_projection=(WIDTH, width))
        own |= weights("model.", embed_tokens=(tiny.VOCABULARY, width), norm=(width,))
        for index, head_dim in enumerate([16, 32]):
            layer, inner = f"model.layers.{index}.", heads * head_dim
            attention = {"q_proj": (inner, width), "o_proj": (width, inner), "q_norm": (head_dim,)}
            own |= weights(f"{layer}self_attn.", **attention) | {f"{layer}layer_scalar": (1,)}
            own |= weights(f"{layer}mlp.", gate_proj=(96, width), up_proj=(96, width))
            own |= weights(f"{layer}mlp.", down_proj=(width, 96))
            for place in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
                own[f"{layer}{place}_layernorm.weight"] = (width,)
        if centroids:
            own["masked_embedding.centroids.weight"] = (centroids, width)
            own["masked_embedding.token_ordering"] = (tiny.VOCABULARY,)
        return own

    return shapes


@dataclass
class Family:
    """Tensors have MLX's names and values, except that a head's are under its published prefix."""

    config: dict
    #: The shapes of the head's tensors, from those of the model's.
    head_shapes: Callable
    publish: Callable = dict
    #: Renames the head's tensors as mlx-vlm does when it gives them a repository of their own.
    apart: list = field(default_factory=list)
    #: For a head that has a config of its own.
    head_config: dict | None = None
    reference: str = "mlx_vlm"
    adjust: Callable | None = None

    @classmethod
    def of(cls, name, head_shapes, changes=(), **options):
        case = CASES[name]
        config = {"vocab_size": tiny.VOCABULARY, "eos_token_id": tiny.END} | case.config
        config = copy.deepcopy(config)
        text_of(config).update(changes)
        return cls(config, head_shapes, case.publish, adjust=case.adjust, **options)

    @property
    def layers(self):
        return text_of(self.config)["num_hidden_layers"]

    def untied(self):
        config = copy.deepcopy(self.config)
        config["tie_word_embeddings"] = text_of(config)["tie_word_embeddings"] = False
        return replace(self, config=config)

    def seeded(self):
        """The model's tensors and the head's, as numpy arrays by name."""
        if self.config["model_type"] == "deepseek_v4":
            shapes = deepseek_v4.shapes()
        else:
            tensors = tree_flatten(tiny.build(self.config).parameters())
            shapes = {name: value.shape for name, value in tensors}

        def values(name, shape):
            if name.endswith("token_ordering"):
                return np.random.default_rng(0).permutation(shape[0])
            found = np.array(deepseek_v4.seeded(name, shape))
            # As in real heads, which lets their convention be told.
            if name.endswith("pre_fc_norm_embedding.weight"):
                found *= 0.5
            return self.adjust(name, found) if self.adjust else found

        parts = shapes, self.head_shapes(shapes)
        return [{name: values(name, shape) for name, shape in part.items()} for part in parts]

    def steered(self):
        """With routers whose choices no rounding can change."""
        model, head = self.seeded()
        text = text_of(self.config)
        top_k = next((text[key] for key in TOP_K if key in text), None)
        if top_k is not None:
            margins.steer(model if self.head_config else model | head, top_k)
            for name, values in head.items():
                if name.endswith((*ENTRANCES, ".h_proj.weight")) and not self.head_config:
                    values[: margins.MARKERS] = 0
                if name.endswith(ENTRANCES) and not self.head_config:
                    values[: margins.MARKERS, : margins.MARKERS] = np.eye(margins.MARKERS)
        return model, head

    def save(self, folder, tensors, **options):
        folder.mkdir(parents=True)
        tiny.save(folder, tensors, **options)
        (folder / "config.json").write_text(json.dumps(self.config))
        tiny.write_tokenizer(folder)
        return folder

    def write_published(self, folder, model, head, **options):
        """The model's folder, and the head's if it has one of its own."""
        if self.head_config:
            return self.write_apart(folder, model, head, **options)
        return self.save(folder / "published", self.publish(arrays(model | head)), **options), None

    def write_apart(self, folder, model, head, **options):
        """A folder for the model and one for the head, as converted for MLX."""
        own = self.save(folder / "head", layouts.renamed(arrays(head), *self.apart))
        if self.head_config:
            (own / "config.json").write_text(json.dumps(self.head_config))
        return self.save(folder / "model", arrays(model), **options), own


def arrays(tensors):
    return {name: mx.array(values) for name, values in tensors.items()}


#: As published. mlx-vlm's default differs.
GEMMA_ROPE = {
    "rope_parameters": {
        FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
        SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    }
}


def gemma(name, width, heads, centroids=0):
    layers = {
        "hidden_size": width,
        "intermediate_size": 96,
        "num_attention_heads": heads,
        "num_hidden_layers": 2,
        "layer_types": [SLIDING, FULL],
        "num_kv_shared_layers": 2,
        "hidden_size_per_layer_input": 0,
        "use_double_wide_mlp": False,
        "enable_moe_block": False,
    }
    config = {
        "model_type": "gemma4_assistant",
        "text_config": text_of(CASES[name].config) | GEMMA_ROPE | layers,
        "backbone_hidden_size": WIDTH,
        "use_ordered_embeddings": centroids > 0,
        "num_centroids": centroids or 2048,
        "centroid_intermediate_top_k": 8,
    }
    return Family.of(name, assistant(width, heads, centroids), GEMMA_ROPE, head_config=config)


BARE = [("mtp.", "")]
LAST = "model.layers.2."
FINAL_NORM = ("shared_head.norm", "shared_head_norm")
#: An indexer that keeps every token has no near ties.
KEEPS_ALL = {"index_topk": 512}
#: Keys that only the references need, or read otherwise than mlx-lm does.
MROPE = {"rope_parameters": QWEN3_5["rope_parameters"] | {"mrope_section": [1, 1, 0]}}
ONE_HEAD = {"num_nextn_predict_layers": 1}
LATENT = ONE_HEAD | {"head_dim": 8, "num_key_value_heads": 4}

FAMILIES = {
    "qwen3_next": Family.of("qwen3_next", qwen, apart=BARE),
    "qwen3_5": Family.of("qwen3_5", qwen, MROPE, apart=BARE),
    "qwen3_5_moe": Family.of("qwen3_5_moe", qwen, MROPE, apart=BARE),
    "nemotron_h": Family.of(
        "nemotron_h",
        nemotron,
        ONE_HEAD | {"mtp_hybrid_override_pattern": "*E"},
        apart=BARE,
    ),
    "deepseek_v3": Family.of("deepseek_v3", deepseek, LATENT, reference="transformers"),
    "glm4_moe": Family.of("glm4_moe", deepseek, reference="transformers"),
    "glm4_moe_lite": Family.of(
        "glm4_moe_lite",
        deepseek,
        # transformers gives the latents' norms this epsilon, and mlx-lm the config's.
        LATENT | {"rms_norm_eps": 1e-6},
        reference="transformers",
        apart=[
            FINAL_NORM,
            *((LAST + name, f"model.{name}") for name in ("enorm", "hnorm", "eh_", "shared_h")),
            (LAST, "model.mtp_block."),
        ],
    ),
    "glm_moe_dsa": Family.of(
        "glm_moe_dsa",
        deepseek,
        KEEPS_ALL | ONE_HEAD,
        apart=[FINAL_NORM, (LAST, "mtp.")],
    ),
    "deepseek_v4": Family(
        deepseek_v4.CONFIG | KEEPS_ALL,
        v4,
        deepseek_v4.publish,
        apart=[("mtp.0.attn", "decoder.attn"), ("mtp.0.ffn", "decoder.ffn"), ("mtp.0.", "")],
    ),
    "gemma4-moe": gemma("gemma4-moe", width=64, heads=2),
    "gemma4-shared": gemma("gemma4-shared", width=32, heads=4, centroids=12),
}


def predictable(family):
    """Tensors for a model that mostly counts upwards, and a head that mostly knows it."""
    model, head = family.seeded()
    embedding = next(model[name] for name in model if name.endswith(margins.EMBEDDINGS))
    successors = np.zeros_like(embedding)
    successors[: tiny.END] = np.roll(embedding[: tiny.END], 1, axis=0)
    embedding *= 24
    for name, values in [*model.items(), *head.items()]:
        if "norm" in name and values.ndim == 1:
            values[:] = 0.5 + values / 2
        if name.endswith("lm_head.weight"):
            values[:] = successors
    for name, values in head.items():
        if name.endswith(ENTRANCES):
            values[:, :WIDTH] += 1.2 * np.eye(WIDTH)
        if name.endswith("embed_tokens.weight"):
            values[:] = successors
    return model, head


def record(family, pythons, folder):
    model, head = family.steered()
    converted, apart = family.write_apart(folder, model, head)
    published = converted
    if not family.head_config:
        published, _ = family.write_published(folder, model, head)
        # mlx-vlm takes a file in MLX's format to be converted.
        tensors = family.publish(arrays(model | head))
        mx.save_safetensors(str(published / "model.safetensors"), tensors, {"format": "pt"})
    job = {"converted": str(converted), "apart": str(apart), "published": str(published)}
    job |= {"ids": IDS, "lengths": LENGTHS, "depth": DEPTH}
    script = Path(__file__).with_name("draft_heads_reference.py")
    command = [pythons[family.reference], script, family.reference]
    logits = json.loads(subprocess.check_output(command, input=json.dumps(job), text=True))
    return np.float32(logits)[..., :COLUMNS]


if __name__ == "__main__":
    pythons = {"mlx_vlm": sys.argv[1], "transformers": sys.argv[2]}
    recorded = dict(np.load(RECORDED)) if RECORDED.exists() else {}
    for name in sys.argv[3:] or FAMILIES:
        with tempfile.TemporaryDirectory() as temporary:
            recorded[name] = record(FAMILIES[name], pythons, Path(temporary))
        np.savez(RECORDED, **recorded)
