"""Tiny seeded models that take images, in their publishers' layouts.

The reference is transformers, from its processors to its logits. It needs torch, so the tensors'
shapes and its replies are recorded in `towers.jsonl`. After a change to these models, record them
again with a Python that has torch, torchvision and transformers:

    PYTHONPATH=tests python -m models.towers OTHER_PYTHON
"""

import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from tokenizers import Tokenizer

from support import pictures, tiny

RECORDED = Path(__file__).with_suffix(".jsonl")
#: One is shrunk and one enlarged, and no side is a whole number of patches.
PICTURES = [pictures.noise(61, 43, seed=1), pictures.noise(7, 13, seed=2)]
MESSAGES = [pictures.says("Compare", PICTURES[0], "with", PICTURES[1], "please.")]
#: Of the recorded replies, and of the log-probabilities at each of their tokens.
LENGTH, TOP = 5, 6

#: A family's own tokens follow those of the plain tokenizer.
IMAGE, OPEN, CLOSE, OTHER = range(tiny.END + 2, tiny.END + 6)
TEXT = {
    "vocab_size": tiny.VOCABULARY,
    "eos_token_id": tiny.END,
    "pad_token_id": 0,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
}
TOWER = {"hidden_size": 32, "intermediate_size": 40, "patch_size": 2}
LEVELS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.5, 0.4], "do_normalize": True}


@dataclass
class Family:
    config: dict[str, Any]
    processor: dict[str, Any]
    #: From `IMAGE` on.
    tokens: list[str]
    #: What the template writes for an image.
    written: str


def qwen(model_type: str, text: dict[str, Any], taps: list[int]) -> Family:
    tower = TOWER | {"depth": 3, "out_hidden_size": 64, "spatial_merge_size": 2}
    # As in the real towers, a head is not a whole number of SIMD vectors.
    tower |= {"hidden_size": 40, "num_heads": 2} if taps else {"num_heads": 2}
    tower |= {"num_position_embeddings": 25, "deepstack_visual_indexes": taps}
    config = {
        "model_type": model_type,
        "text_config": TEXT | text | {"model_type": f"{model_type}_text"},
        "vision_config": tower,
        "image_token_id": IMAGE,
        "vision_start_token_id": OPEN,
        "vision_end_token_id": CLOSE,
        "video_token_id": OTHER,
    }
    sizes = {"size": {"shortest_edge": 200, "longest_edge": 1400}, "patch_size": 2}
    tokens = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
    return Family(config, LEVELS | sizes, tokens, tokens[1] + tokens[0] + tokens[2])


def gemma(text: dict[str, Any], tower: dict[str, Any]) -> Family:
    text = text | {"model_type": "gemma4_text", "sliding_window": 40, "global_head_dim": 32}
    text |= {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"]}
    tower = tower | {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    tower |= {"head_dim": 16, "pooling_kernel_size": 3, "position_embedding_size": 64}
    config = {
        "model_type": "gemma4",
        "text_config": TEXT | text | {"vocab_size_per_layer_input": tiny.VOCABULARY},
        "vision_config": TOWER | tower,
        "image_token_id": IMAGE,
        "boi_token_id": OPEN,
        "eoi_token_id": CLOSE,
    }
    tokens = ["<|image|>", "<|image>", "<image|>"]
    return Family(config, {"max_soft_tokens": 70, "patch_size": 2}, tokens, tokens[0])


def rope(*sections: int, **more: float) -> dict[str, Any]:
    kind = {"rope_type": "default", "rope_theta": 50.0, "mrope_interleaved": True}
    return {"rope_parameters": kind | {"mrope_section": sections} | more}


DELTA = {
    "layer_types": ["linear_attention", "full_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_conv_kernel_dim": 4,
}
LATENT = {
    "model_type": "kimi_k2",
    "num_key_value_heads": 4,
    "head_dim": 8,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "first_k_dense_replace": 3,
}
#: A token takes them all, so that no rounding can change the choice.
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
DEPTH = {"num_hidden_layers": 2, "num_attention_heads": 2}
FAMILIES = {
    "idefics3": Family(
        {
            "model_type": "idefics3",
            "text_config": TEXT | {"model_type": "llama"},
            "vision_config": TOWER | DEPTH | {"image_size": 12},
            "scale_factor": 2,
            "image_token_id": IMAGE,
        },
        LEVELS | {"size": {"longest_edge": 22}, "max_image_size": {"longest_edge": 12}},
        ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"],
        "<image>",
    ),
    "qwen3_vl": qwen("qwen3_vl", rope(4, 2, 2), taps=[0, 1]),
    "qwen3_vl_moe": qwen("qwen3_vl_moe", EXPERTS | rope(4, 2, 2), taps=[0, 1]),
    "qwen3_5": qwen("qwen3_5", DELTA | rope(2, 1, 1, partial_rotary_factor=0.5), taps=[]),
    "gemma4_small": gemma({"hidden_size_per_layer_input": 16}, {"use_clipped_linears": True}),
    "gemma4_large": gemma(
        {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
        {"standardize": True},
    ),
    "kimi_k25": Family(
        {
            "model_type": "kimi_k25",
            "text_config": TEXT | LATENT,
            "vision_config": TOWER | DEPTH | {"pos_emb_height": 5, "pos_emb_width": 5},
            "projection_hidden_size": 32,
            "image_token_id": IMAGE,
        },
        LEVELS | {"max_patches": 200, "patch_size": 2},
        ["<|media_pad|>", "<|media_begin|>", "<|media_end|>"],
        "<|media_begin|>image<|media_pad|><|media_end|>\n",
    ),
}


def recorded(name: str) -> dict[str, Any]:
    records = map(json.loads, RECORDED.read_text().splitlines())
    return next(record for record in records if record["name"] == name)


def describe(folder: Path, family: Family) -> Path:
    """Writes everything but the weights."""
    folder.mkdir(parents=True)
    tiny.write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(family.tokens)
    tokenizer.save(str(folder / "tokenizer.json"))
    content = (
        "{% if message.content is string %}{{ message.content }}{% else %}"
        "{% for part in message.content %}{{ part.text if part.type == 'text' else "
        + json.dumps(family.written)
        + " }}{% endfor %}{% endif %}"
    )
    template = tiny.TEMPLATE.replace("{{ message.content }}", content)
    (folder / "chat_template.jinja").write_text(template)
    (folder / "config.json").write_text(json.dumps(family.config | {"tie_word_embeddings": False}))
    (folder / "preprocessor_config.json").write_text(json.dumps(family.processor))
    return folder


def adjust(name: str, values: np.ndarray) -> np.ndarray:
    if name.endswith(("_min", "_max")):
        return values + (1.5 if name.endswith("_max") else -1.5)
    # Gemma does not scale its scores, which would then pick out single keys.
    return values / 2 if name.endswith(("q_norm.weight", "k_norm.weight")) else values


def seeded(name: str, shape: list[int]) -> mx.array:
    return mx.array(np.asarray(adjust(name, tiny.random_like(name, shape)), "float32"))


def write(folder: Path, name: str, shapes: dict[str, list[int]] | None = None) -> Path:
    shapes = shapes or recorded(name)["shapes"]
    tiny.save(describe(folder, FAMILIES[name]), {key: seeded(key, shapes[key]) for key in shapes})
    return folder


def record(python: str, root: Path) -> None:
    def ask(task: str, *arguments: object) -> Any:
        command = [python, str(Path(__file__).with_name("towers_reference.py")), task]
        return json.loads(subprocess.check_output(command, input=json.dumps(arguments), text=True))

    bare = [str(describe(root / "bare" / name, FAMILIES[name])) for name in FAMILIES]
    shapes = dict(zip(FAMILIES, ask("shapes", bare), strict=True))
    folders = [str(write(root / name, name, shapes[name])) for name in FAMILIES]
    replies = ask("replies", folders, MESSAGES, LENGTH, TOP)
    with RECORDED.open("w") as file:
        for name, reply in zip(FAMILIES, replies, strict=True):
            entry = {"name": name, **reply, "shapes": shapes[name]}
            print(json.dumps(entry, separators=(",", ":")), file=file)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        record(sys.argv[1], Path(temporary))
