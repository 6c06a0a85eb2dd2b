"""`Model.hidden_states` against transformers and mlx-lm, and batches of it and of `logits`."""

import json

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.utils import load_model

import exo_rs
from diffusion import folders
from models import encoders
from models.cases import CASES
from models.hidden_states import COLUMNS, IDS, RECORDING, WRITERS
from support import tiny

PATHS = ["on", "off"]
#: Some share a step, one fills a step, and one takes two.
BATCH = [tiny.tokens(length, seed=length) for length in (1, 40, 7, 1, 256, 3, 290, 2, 30)]


def assert_states_agree(found, expected, kernels):
    assert found.shape == expected.shape
    for state, reference in zip(found, expected, strict=True):
        if kernels == "off":
            assert np.abs(state - reference).max() < 1e-4 * max(1, np.abs(reference).max())
        else:
            tiny.assert_close(state, reference, tiny.FLOAT_KERNELS)


def last_states(folder, kernels, count, ids=IDS):
    with exo_rs.Model.load(folder, kernels=kernels) as model:
        assert count in (1, model.num_layers + 1)
        return np.asarray(model.hidden_states(ids, layers=range(-count, 0)))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    with exo_rs.Model.load(WRITERS["llama"](tmp_path_factory.mktemp("llama") / "model")) as model:
        yield model


@pytest.mark.parametrize("name", WRITERS)
def test_hidden_states_match_transformers(name, tmp_path):
    folder, expected = WRITERS[name](tmp_path / name), np.load(RECORDING)[name]
    assert len(expected) == (1 if name == "deepseek_v4" else 3)
    for kernels in PATHS:
        found = last_states(folder, kernels, len(expected))
        assert_states_agree(found[..., :COLUMNS], expected, kernels)


def states_of_mlx_lm(folder, monkeypatch):
    """Each layer's input, and the result of the last norm to run."""
    model, _ = load_model(folder)
    inputs, normed = [], []
    layer_call, norm_call = type(model.layers[0]).__call__, nn.RMSNorm.__call__

    def layer(self, hidden, *arguments, **options):
        inputs.append(hidden)
        return layer_call(self, hidden, *arguments, **options)

    def norm(self, hidden):
        normed.append(norm_call(self, hidden))
        return normed[-1]

    monkeypatch.setattr(type(model.layers[0]), "__call__", layer)
    monkeypatch.setattr(nn.RMSNorm, "__call__", norm)
    model(mx.array([IDS]))
    return [np.array(state)[0] for state in (*inputs, normed[-1])]


@pytest.mark.parametrize(
    "name", ["gemma4-shared", "gpt_oss", "qwen3_next", "nemotron_h", "deepseek_v3", "kimi_k3"]
)
def test_hidden_states_match_mlx_lm(name, tmp_path, monkeypatch):
    folder = CASES[name].write_steered(tmp_path / name)
    expected = states_of_mlx_lm(folder, monkeypatch)
    expected = np.array(expected[-1:] if name == "kimi_k3" else expected)
    assert len(expected) > 2 or name == "kimi_k3"
    for kernels in PATHS:
        assert_states_agree(last_states(folder, kernels, len(expected)), expected, kernels)


def test_the_last_state_has_its_norm_whatever_job_the_folder_gives_the_model(tmp_path):
    folder = WRITERS["granite"](tmp_path / "model")
    expected = np.load(RECORDING)["granite"]
    for module, settings in [
        ("1_Pooling", {"pooling_mode_lasttoken": True}),
        ("1_LogitScore", {"true_token_id": 1, "false_token_id": 2}),
    ]:
        (folder / module).mkdir()
        (folder / module / "config.json").write_text(json.dumps(settings))
        with exo_rs.Model.load(folder, kernels="off") as model:
            with pytest.raises(exo_rs.InvalidRequestError, match="does not generate text"):
                model.logits(IDS)
            found = np.asarray(model.hidden_states(IDS, layers=[0, 1, 2]))
        assert_states_agree(found[..., :COLUMNS], expected, "off")
        (folder / module / "config.json").unlink()
        (folder / module).rmdir()


def test_layers_index_the_states(llama):
    every = np.asarray(llama.hidden_states(BATCH[6], layers=[0, 1, 2]))
    assert every.shape == (3, 290, 64) and every.dtype == np.float32
    assert np.array_equal(llama.hidden_states(BATCH[6]), every[-1])
    for layers in (0, 1, -1, -3, np.int64(2), [1], [2, 0, 2], np.array([-2, 0])):
        assert np.array_equal(llama.hidden_states(BATCH[6], layers=layers), every[layers])
    for layers, words in [(3, "from -3 to 2, not 3"), ([0, -4], "not -4"), ([], "empty")]:
        with pytest.raises(exo_rs.InvalidRequestError, match=words) as refusal:
            llama.hidden_states(IDS, layers=layers)
        assert refusal.value.param == "layers"


def test_a_model_that_has_no_such_state_refuses(tmp_path):
    for folder in (WRITERS["deepseek_v4"](tmp_path / "v4"), CASES["kimi_k3"].write(tmp_path / "k")):
        with exo_rs.Model.load(folder) as model:
            for layers in (0, [-1, 1]):
                with pytest.raises(exo_rs.InvalidRequestError, match="several residual streams"):
                    model.hidden_states(IDS, layers=layers)
    with (
        exo_rs.Model.load(folders.folder("qwen-image")) as model,
        pytest.raises(exo_rs.InvalidRequestError, match="an image model"),
    ):
        model.hidden_states(IDS)


def assert_same(together, alone, kernels):
    assert [each.shape for each in together] == [each.shape for each in alone]
    for found, expected in zip(together, alone, strict=True):
        limit = 0 if kernels == "on" else 1e-3
        assert np.abs(np.asarray(found) - np.asarray(expected)).max() <= limit


@pytest.mark.parametrize("kernels", PATHS)
@pytest.mark.parametrize("name", ["gemma4-shared", "qwen3_next", "deepseek_v3"])
def test_each_sequence_of_a_batch_gets_its_lone_result(name, kernels, tmp_path):
    with exo_rs.Model.load(CASES[name].write_steered(tmp_path / name), kernels=kernels) as model:
        assert_same(model.logits(BATCH), [model.logits(ids) for ids in BATCH], kernels)
        short = BATCH[:4]
        alone = [model.hidden_states(ids, layers=[1, -1]) for ids in short]
        assert_same(model.hidden_states(short, layers=[1, -1]), alone, kernels)


@pytest.mark.parametrize("kernels", PATHS)
def test_an_encoders_sequences_stay_whole_and_apart(kernels, tmp_path):
    batch = [IDS * 10, *(encoders.tokenizer().encode(t).ids for t in encoders.TEXTS)]
    assert max(map(len, batch)) > 256
    with exo_rs.Model.load(WRITERS["mpnet"](tmp_path / "model"), kernels=kernels) as model:
        together = model.hidden_states(batch)
        assert_same(together, [model.hidden_states(ids) for ids in batch], kernels)
    means = [np.mean(states, axis=0) for states in together[1:]]
    tiny.assert_close(means, encoders.recorded("mpnet"), tiny.FLOAT_KERNELS)


def test_a_batch_may_be_an_array_and_may_run_beside_a_reply(llama):
    options = {"max_tokens": 300, "ignore_eos": True, "temperature": 0, "use_prefix_cache": False}
    expected = [token.token for token in llama.complete(IDS, **options)]
    reply, rows = llama.complete(IDS, **options), np.arange(600).reshape(100, 6) % 256
    together = llama.logits(rows)
    assert [token.token for token in reply] == expected
    assert np.shape(together) == (100, 6, tiny.VOCABULARY)
    assert np.array_equal(together[-1], llama.logits(rows[-1]))
    assert isinstance(llama.logits([IDS]), list) and isinstance(llama.logits(IDS), memoryview)


def test_bad_sequences_are_refused(llama):
    for tokens, words in [
        ([], "^there must be 1 to 2048 tokens, not 0"),
        ([[1], []], "^sequence 1: there must be 1 to 2048"),
        ([[1] * 2049, [1]], "^sequence 0: .* not 2049"),
        ([[1], [2], [288]], "^sequence 2: tokens has token 288"),
    ]:
        for call in (llama.logits, llama.hidden_states):
            with pytest.raises(exo_rs.InvalidRequestError, match=words):
                call(tokens)
    for tokens in ("Hello", ["Hello"], [1, [2]], [[1], 2], 1):
        with pytest.raises(TypeError):
            llama.logits(tokens)


def test_a_result_that_memory_cannot_hold_is_refused(llama):
    with pytest.raises(exo_rs.UnavailableError, match=r"take 50000\.0 GiB, with 500\.0 GiB more"):
        llama.hidden_states([[1] * 2048] * 100, layers=[0] * 1_024_000)
