"""Tiny seeded encoders, in their publishers' layouts, and what transformers makes of them.

The results are recorded so that the tests need no torch. To record them again, run this file with
a Python that has torch and transformers.
"""

import json
import tempfile
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

RECORDING = Path(__file__).with_suffix(".npz")
WIDTH, INNER, HEADS, LAYERS, VOCABULARY, POSITIONS = 64, 96, 4, 2, 260, 300
QUERY = "Who keeps the light?"
#: A token is a byte. The last text has distances far past MPNet's last bucket.
TEXTS = ["A", "The keeper climbs the stairs.", " ".join(str(number**2) for number in range(60))]
SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_attention_heads": HEADS,
    "num_hidden_layers": LAYERS,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": POSITIONS,
    "layer_norm_eps": 1e-5,
    "pad_token_id": 1,
}
ONE_LABEL = {"id2label": {"0": "LABEL_0"}}


def with_biases(parts):
    weights = {f"{name}.weight": shape for name, shape in parts.items()}
    return weights | {f"{name}.bias": shape[:1] for name, shape in parts.items()}


def each_layer(prefix, shapes):
    return {f"{prefix}.{at}.{name}": shapes[name] for at in range(LAYERS) for name in shapes}


def like_bert(projections, attention_norm):
    layer = {f"attention.{name}": (WIDTH, WIDTH) for name in projections}
    layer |= {attention_norm: (WIDTH,), "output.LayerNorm": (WIDTH,)}
    layer |= {"intermediate.dense": (INNER, WIDTH), "output.dense": (WIDTH, INNER)}
    return with_biases(each_layer("encoder.layer", layer) | {"embeddings.LayerNorm": (WIDTH,)}) | {
        "embeddings.word_embeddings.weight": (VOCABULARY, WIDTH),
        "embeddings.position_embeddings.weight": (POSITIONS, WIDTH),
    }


def classifier(prefix, shapes):
    head = with_biases({"classifier.dense": (WIDTH, WIDTH), "classifier.out_proj": (1, WIDTH)})
    return head | {f"{prefix}.{name}": shape for name, shape in shapes.items()}


ROBERTA = like_bert(
    ["self.query", "self.key", "self.value", "output.dense"], "attention.output.LayerNorm"
) | {"embeddings.token_type_embeddings.weight": (1, WIDTH)}
MPNET = like_bert(["attn.q", "attn.k", "attn.v", "attn.o"], "attention.LayerNorm") | {
    "encoder.relative_attention_bias.weight": (32, HEADS)
}
NOMIC_LAYER = with_biases({"norm1": (WIDTH,), "norm2": (WIDTH,)}) | {
    "attn.Wqkv.weight": (3 * WIDTH, WIDTH),
    "attn.out_proj.weight": (WIDTH, WIDTH),
    "mlp.fc11.weight": (INNER, WIDTH),
    "mlp.fc12.weight": (INNER, WIDTH),
    "mlp.fc2.weight": (WIDTH, INNER),
}
NOMIC = each_layer("encoder.layers", NOMIC_LAYER) | with_biases({"emb_ln": (WIDTH,)})
NOMIC["embeddings.word_embeddings.weight"] = (VOCABULARY, WIDTH)
NOMIC["embeddings.token_type_embeddings.weight"] = (2, WIDTH)
GEMMA_NORMS = ["input", "post_attention", "pre_feedforward", "post_feedforward"]
GEMMA_LAYER = {f"{name}_layernorm.weight": (WIDTH,) for name in GEMMA_NORMS} | {
    "self_attn.q_proj.weight": (HEADS * 32, WIDTH),
    "self_attn.k_proj.weight": (32, WIDTH),
    "self_attn.v_proj.weight": (32, WIDTH),
    "self_attn.o_proj.weight": (WIDTH, HEADS * 32),
    "self_attn.q_norm.weight": (32,),
    "self_attn.k_norm.weight": (32,),
    "mlp.gate_proj.weight": (INNER, WIDTH),
    "mlp.up_proj.weight": (INNER, WIDTH),
    "mlp.down_proj.weight": (WIDTH, INNER),
}
GEMMA = each_layer("layers", GEMMA_LAYER)
GEMMA |= {"embed_tokens.weight": (VOCABULARY, WIDTH), "norm.weight": (WIDTH,)}
GEMMA_KEYS = {
    "model_type": "gemma3_text",
    "architectures": ["Gemma3TextModel"],
    "use_bidirectional_attention": True,
    "head_dim": 32,
    "num_key_value_heads": 1,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 24,
}

#: The config and the tensors' shapes of each model.
RERANKERS = {
    "xlm-roberta-reranker": (
        SIZES
        | ONE_LABEL
        | {"model_type": "xlm-roberta", "type_vocab_size": 1}
        | {"architectures": ["XLMRobertaForSequenceClassification"]},
        classifier("roberta", ROBERTA),
    ),
    "mpnet-reranker": (
        SIZES
        | ONE_LABEL
        | {"model_type": "mpnet", "architectures": ["MPNetForSequenceClassification"]},
        classifier("mpnet", MPNET),
    ),
}
EMBEDDERS = {
    "xlm-roberta": (SIZES | {"model_type": "xlm-roberta", "type_vocab_size": 1}, ROBERTA),
    "mpnet": (SIZES | {"model_type": "mpnet"}, MPNET),
    "nomic": (SIZES | {"model_type": "nomic_bert"}, NOMIC),
    "embeddinggemma": (SIZES | GEMMA_KEYS, GEMMA),
}


def seeded(name, shape):
    """Vectors are far from both 0 and 1, so that a bias or a norm that is dropped shows."""
    values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, "float32")
    if len(shape) > 1:
        return values / np.float32(np.sqrt(shape[-1]))
    return 0.3 * values + name.endswith("weight")


def tokenizer():
    names = ["<s>", "<pad>", "</s>", "<unk>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    made = Tokenizer(models.BPE({name: at for at, name in enumerate(names)}, []))
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    # As in BGE's rerankers, there is a second type that the model has no row for.
    made.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>",
        pair="<s> $A </s> </s>:1 $B:1 </s>:1",
        special_tokens=[("<s>", 0), ("</s>", 2)],
    )
    return made


def write(folder, name):
    config, shapes = (RERANKERS | EMBEDDERS)[name]
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: seeded(name, shape) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def recorded(name):
    """For each of `TEXTS`, its logit with `QUERY`, or the mean of its last hidden state."""
    return np.load(RECORDING)[name]


def record(folder, name):
    import torch
    from transformers import AutoModel, AutoModelForSequenceClassification

    kind = AutoModelForSequenceClassification if name in RERANKERS else AutoModel
    model, report = kind.from_pretrained(write(folder, name), output_loading_info=True)
    assert all("pooler" in key for key in report["missing_keys"]), report
    assert not report["unexpected_keys"], report

    def run(*texts):
        return model.requires_grad_(False)(torch.tensor([tokenizer().encode(*texts).ids]))

    if name in RERANKERS:
        return np.array([run(QUERY, text).logits.item() for text in TEXTS], "float32")
    return np.array([run(text).last_hidden_state[0].mean(0).numpy() for text in TEXTS])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        np.savez(RECORDING, **{it: record(Path(root, it), it) for it in RERANKERS | EMBEDDERS})
