"""Embedding models in this process: real BERT weights, and a tiny Qwen3."""

import json
import shutil

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.utils import load_model

import exo_rs
from models.cases import CASES
from support import minilm, tiny
from support.minilm import TEXTS, cosines
from support.models import variant_of

both_paths = pytest.mark.parametrize("kernels", ["on", "off"])
#: The recorded vectors are in float16, which alone costs 3e-8.
AGREEMENT = 0.99999


def embed(folder, texts=TEXTS, kernels="on", **options):
    model = exo_rs.Model.load(folder, kernels=kernels)
    return np.asarray(model.embed(texts, **{"truncate": True} | options))


@pytest.fixture
def copy(minilm_dir, tmp_path):
    return variant_of(minilm_dir, tmp_path, "me/copy")


def change_tensors(folder, change):
    weights = dict(mx.load(str(folder / "model.safetensors")))
    mx.eval(weights)
    (folder / "model.safetensors").unlink()
    tiny.save(folder, change(weights))


@both_paths
def test_minilm_matches_sentence_transformers(minilm_dir, kernels):
    vectors = embed(minilm_dir, kernels=kernels)
    assert cosines(vectors, minilm.expected()).min() > AGREEMENT
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-5)


def test_a_vector_does_not_depend_on_its_batch(minilm_dir):
    model = exo_rs.Model.load(minilm_dir)
    alone = [np.asarray(model.embed([text], truncate=True))[0] for text in TEXTS]
    assert np.array_equal(model.embed(TEXTS * 3, truncate=True), alone * 3)


@pytest.mark.parametrize(
    ("pooling", "settings"),
    [
        ("cls", {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}),
        ("max", {"pooling_mode_max_tokens": True}),
        ("mean", {"pooling_mode_mean_sqrt_len_tokens": True}),
        ("lasttoken", {"pooling_mode": "lasttoken"}),
        ("weightedmean", {"pooling_mode": ["weightedmean"]}),
    ],
)
def test_the_models_own_pooling_is_used(copy, pooling, settings):
    (copy / "1_Pooling/config.json").write_text(json.dumps(settings))
    assert cosines(embed(copy), minilm.expected(pooling)).min() > AGREEMENT


def test_an_encoder_saved_for_a_task_under_old_names_is_pooled_by_its_mean(copy):
    def old_name(name):
        return "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    change_tensors(copy, lambda weights: {old_name(name): it for name, it in weights.items()})
    (copy / "modules.json").unlink()
    shutil.rmtree(copy / "1_Pooling")
    assert cosines(embed(copy), minilm.expected()).min() > AGREEMENT


def test_robertas_positions_start_after_its_padding_token(copy):
    name = "embeddings.position_embeddings.weight"
    change_tensors(copy, lambda it: it | {name: mx.concatenate([mx.ones((2, 384)), it[name]])})
    changes = {"model_type": "xlm-roberta", "pad_token_id": 1, "max_position_embeddings": 514}
    tiny.reconfigure(copy, changes)
    assert cosines(embed(copy), minilm.expected()).min() > AGREEMENT
    (copy / "sentence_bert_config.json").unlink()
    assert exo_rs.Model.load(copy).context_length == 512


@pytest.mark.parametrize(
    ("file", "contents", "complaint"),
    [
        ("modules.json", '[{"type": "sentence_transformers.models.Dense"}]', "a Dense module"),
        ("modules.json", "[", "modules.json is broken"),
        ("1_Pooling/config.json", '{"pooling_mode": ["cls", "max"]}', "several kinds"),
        ("1_Pooling/config.json", "{}", "no known kind"),
        ("1_Pooling/config.json", None, "1_Pooling/config.json is missing"),
    ],
)
def test_settings_that_would_give_other_vectors_are_refused(copy, file, contents, complaint):
    (copy / file).write_text(contents) if contents else (copy / file).unlink()
    with pytest.raises(exo_rs.ExoError, match=complaint):
        exo_rs.Model.load(copy)


def test_a_long_input_is_refused_or_cut(minilm_dir):
    model = exo_rs.Model.load(minilm_dir)
    assert model.embed(["word " * 254]).shape == (1, 384)
    with pytest.raises(exo_rs.ExoError, match=r"input 1 has 257 tokens.* 256 tokens"):
        model.embed(["short", "word " * 255])
    # Only the start of a huge text is read, however far in its words begin.
    huge = "word" + " " * 200_000 + "word " * 2_000_000
    assert np.array_equal(model.embed([huge], truncate=True), model.embed(["word " * 254]))


def test_each_kind_of_model_refuses_the_others_work(minilm_dir, model_dir):
    model = exo_rs.Model.load(minilm_dir)
    for call in (
        lambda: model.complete("Hi"),
        lambda: model.logits([1]),
        lambda: model.decode([1]),
    ):
        with pytest.raises(exo_rs.ExoError, match="is an embedding model"):
            call()
    with pytest.raises(exo_rs.ExoError, match="not an embedding model"):
        exo_rs.Model.load(model_dir).embed(["Hi"])


@both_paths
@pytest.mark.parametrize("pooling", ["lasttoken", "mean", None])
def test_qwen3_matches_mlx_lms_hidden_state(tmp_path, kernels, pooling):
    folder = tiny.write(tmp_path / "qwen", CASES["qwen3"].config)
    # The long ones take several steps, which the short ones share.
    inputs = [tiny.tokens(count, seed=count) for count in (700, 1, 300, 40)]
    states = [np.array(load_model(folder)[0].model(mx.array([ids]))[0]) for ids in inputs]
    expected = np.array([rows.mean(axis=0) if pooling == "mean" else rows[-1] for rows in states])

    # As Qwen publishes them: no prefix, no head, and the 8B's config says that it has one.
    tiny.rewrite(folder, lambda it: {name.removeprefix("model."): it[name] for name in it})
    tiny.reconfigure(folder, {"tie_word_embeddings": False})
    modules = [{"type": f"sentence_transformers.models.{it}"} for it in ("Transformer", "Pooling")]
    (folder / "modules.json").write_text(json.dumps(modules))
    if pooling:
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode": pooling}))
    assert cosines(embed(folder, inputs, kernels), expected).min() > AGREEMENT
    shortened = embed(folder, inputs, kernels, dimensions=24)
    assert cosines(shortened, expected[:, :24]).min() > AGREEMENT
    assert np.linalg.norm(shortened, axis=1) == pytest.approx(1, abs=1e-5)
