"""Models that differ from one in `cases.py` only in their names, their keys or their files."""

import mlx.core as mx
import pytest

from models.cases import GEMMA4, SCALED_KEYS, multimodal, text_of
from support import layouts, tiny
from support.equivalence import assert_all_agree
from support.runners import pipeline, tensor

both_paths = pytest.mark.parametrize("kernels", ["on", "off"])
IDS = tiny.tokens(40)
LIMITS = {"on": tiny.FLOAT_KERNELS, "off": 1e-4}


def with_unused(weights, *names):
    return weights | {name: mx.ones((4, 4)) for name in names}


@both_paths
def test_gemma4_unified_takes_text(kernels, tmp_path):
    text = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    config = multimodal("gemma4_unified", text | {"use_bidirectional_attention": "vision"})
    folder = tiny.write(tmp_path / "model", config, adjust=SCALED_KEYS)
    expected = tiny.reference_logits(folder, IDS)
    # transformers has no such key for this model, and mlx-lm needs it.
    del text_of(config)["hidden_size_per_layer_input"]
    tiny.reconfigure(folder, config | {"vision_config": {}, "audio_config": {}})
    others = (
        "model.vision_embedder.patch_dense.weight",
        "model.embed_vision.embedding_projection.weight",
        "model.embed_audio.embedding_projection.weight",
    )
    tiny.rewrite(folder, lambda weights: with_unused(layouts.multimodal_names(weights), *others))
    tiny.assert_close(tiny.logits(folder, kernels, IDS), expected, LIMITS[kernels])
    assert_all_agree(folder, kernels, tmp_path, [pipeline(0, 1, 2), tensor(1, 1)], brief=True)
