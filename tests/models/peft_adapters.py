"""Adapters as PEFT saves them for the tiny models, with the logits that it computes for them.

The tensors are seeded, so only their names and shapes are recorded. To record again:

    PYTHONPATH=tests python -m models.peft_adapters PYTHON_WITH_PEFT
"""

import json
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import mlx.core as mx
import numpy as np

from models.cases import CASES, LATENT, SMALL, Case
from support import adapters, layouts, tiny

RECORD = Path(__file__).with_suffix(".npz")
IDS = tiny.tokens(12, seed=3)
#: Only these are recorded. They end with the tokens that an adapter adds.
LOGITS = slice(-48, None)

BASES = CASES | {
    "llama": Case(SMALL | {"model_type": "llama", "attention_bias": True}),
    "tied": Case(SMALL | {"model_type": "llama", "tie_word_embeddings": True}),
    # Without what transformers reads otherwise than mlx-lm does.
    "phi3": Case(SMALL | {"model_type": "phi3"}),
    "deepseek_v3": Case(
        LATENT | {"model_type": "deepseek_v3", "num_key_value_heads": 4, "head_dim": 8},
        publish=layouts.deepseek,
    ),
}
#: Where its defaults differ from mlx-lm's.
FOR_TRANSFORMERS = {"pad_token_id": None, "bos_token_id": None}
ALL = {"target_modules": "all-linear"}
QUERIES = {"target_modules": ["q_proj"]}
EXPERTS = {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}
#: The base, and the arguments of `LoraConfig`. `tokens` resizes the embedding first.
ADAPTERS = {
    "all-linear": ("llama", ALL),
    "rslora": ("llama", ALL | {"use_rslora": True}),
    "patterns": (
        "llama",
        ALL
        | {"rank_pattern": {"v_proj": 5, "^model.layers.1.mlp.up_proj": 1}}
        | {"alpha_pattern": {r"layers\.0\..*_proj": 1, "_proj": 50}},
    ),
    "dora": ("llama", ALL | {"use_dora": True}),
    "biases": ("llama", QUERIES | {"bias": "all"}),
    "saved-norms": ("llama", QUERIES | {"modules_to_save": ["input_layernorm", "lm_head"]}),
    "embedding-and-head": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied-embedding": ("tied", {"target_modules": ["embed_tokens"]}),
    "tied-head": ("tied", {"target_modules": ["lm_head"]}),
    "tied-both": ("tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied-saved-embedding": ("tied", QUERIES | {"modules_to_save": ["embed_tokens"]}),
    "tied-saved-head": ("tied", QUERIES | {"modules_to_save": ["lm_head"]}),
    "tied-saved-both": (
        "tied",
        QUERIES | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "added-tokens": (
        "tied",
        QUERIES | {"modules_to_save": ["embed_tokens", "lm_head"], "tokens": 291},
    ),
    "fused": ("phi3", ALL),
    "recurrent": ("qwen3_next", ALL),
    "experts": ("qwen3_moe", ALL),
    "renamed-experts": ("mixtral", QUERIES | EXPERTS | {"modules_to_save": ["gate"]}),
    "interleaved-experts": ("gpt_oss", ALL | EXPERTS),
    "latent": ("deepseek_v3", ALL),
    "latent-dora": ("deepseek_v3", {"target_modules": ["kv_b_proj"], "use_dora": True}),
}


def seeded(config, shapes):
    tensors = {name: adapters.seeded(name, shape) for name, shape in shapes.items()}
    if config.get("ensure_weight_tying"):
        head, table = "base_model.model.lm_head.", "base_model.model.model.embed_tokens."
        twins = {"lora_A.weight": "lora_embedding_B", "lora_B.weight": "lora_embedding_A"}
        for name in (name for name in tensors if name.startswith(head)):
            own = name.removeprefix(head)
            tensors[name] = tensors[table + twins[own]].T if own in twins else tensors[table + own]
    return tensors


@cache
def recorded():
    return dict(np.load(RECORD))


def write(name, folder):
    saved = json.loads(recorded()["saved"].tobytes())[name]
    return adapters.save(folder, saved["config"], seeded(**saved))


def gpt_oss_floats(weights):
    published = {name: value for name, value in weights.items() if ".experts." not in name}
    for name in (name for name in weights if name.endswith("experts.up_proj.weight")):
        experts = name.removesuffix("up_proj.weight")
        for part, end in ("weight", ""), ("bias", "_bias"):
            gate, up, down = (
                weights[f"{experts}{it}_proj.{part}"] for it in ("gate", "up", "down")
            )
            pair = {"gate_up_proj": mx.stack([gate, up], axis=2).flatten(1, 2), "down_proj": down}
            for key, value in pair.items():
                published[experts + key + end] = value.swapaxes(1, -1)
    return published


def record(python, root):
    for base in {base for base, _ in ADAPTERS.values()}:
        publish = {"gpt_oss": gpt_oss_floats, "mixtral": layouts.minimax}.get(base)
        tiny.rewrite(BASES[base].write(root / base), publish or BASES[base].publish or dict)
        tiny.reconfigure(root / base, FOR_TRANSFORMERS)
    (root / "jobs.json").write_text(json.dumps({"ids": IDS, "adapters": ADAPTERS}))
    script = [python, "-I", Path(__file__).with_name("peft_adapters_reference.py"), root]
    saved = {}
    with subprocess.Popen(script, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peft:
        for line in peft.stdout:
            name = line.strip()
            folder = root / "adapters" / name
            config = json.loads((folder / adapters.CONFIG).read_text())
            tensors = mx.load(str(folder / adapters.PEFT_WEIGHTS))
            shapes = {key: value.shape for key, value in tensors.items()}
            saved[name] = {"config": config | {"base_model_name_or_path": None}, "shapes": shapes}
            adapters.save(folder, config, seeded(config, shapes))
            print(file=peft.stdin, flush=True)
    logits = {name: np.load(root / f"{name}.npy")[:, LOGITS] for name in ADAPTERS}
    np.savez_compressed(RECORD, saved=np.frombuffer(json.dumps(saved).encode(), "uint8"), **logits)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(sys.argv[1], Path(scratch))
