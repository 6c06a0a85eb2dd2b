"""`Tokenizer.load` by a model's name, and pickles of `Tokenizer` and `State`."""

import copy
import json
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from operator import methodcaller

import pytest

import exo_rs
from models.cases import CASES
from support import gguf_files, tiny
from support.models import MODEL, QUESTION
from support.nodes import environment
from support.waiting import DEADLINE_SECONDS

TEXT = "naïve 漢字 <end> 42"


def behaviour(tokenizer):
    ids = tokenizer.encode(TEXT, add_special_tokens=True)
    sizes = tokenizer.stop_tokens, tokenizer.vocab_size
    return tokenizer.render(QUESTION), ids, tokenizer.decode(ids), sizes


@pytest.fixture
def folder(tmp_path):
    folder = CASES["qwen3"].write(tmp_path / "published")
    (folder / "generation_config.json").write_text('{"eos_token_id": [256, 7]}')
    (folder / "chat_template.jinja").write_text("Own. " + tiny.TEMPLATE)
    return folder


@pytest.fixture
def home(tmp_path, hub, monkeypatch):
    """Of a user who has no models, and whose Hub is `hub`."""
    for name in os.environ.keys() - environment().keys():
        monkeypatch.delenv(name)
    monkeypatch.setenv("EXO_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hf"))
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    return tmp_path / "home"


def test_a_hub_id_fetches_only_the_tokenizer_and_only_once(home, hub, folder):
    hub.models["acme/tiny"] = folder
    expected = behaviour(exo_rs.Tokenizer.load(folder=folder))
    with pytest.raises(exo_rs.ModelNotFoundError, match="offline"):
        exo_rs.Tokenizer.load("acme/tiny", offline=True)
    assert not hub.requests
    with ThreadPoolExecutor(3) as pool:
        for tokenizer in pool.map(exo_rs.Tokenizer.load, ["acme/tiny"] * 3):
            assert behaviour(tokenizer) == expected
    assert not any("safetensors" in path for _, path in hub.requests)
    assert [path.name for path in home.glob("*/*/*")] == ["acme--tiny"]
    assert not (home / "models").exists()

    hub.requests.clear()
    for offline in (False, True):
        assert behaviour(exo_rs.Tokenizer.load("acme/tiny", offline=offline)) == expected
    assert not hub.requests


def test_a_short_name_is_the_catalogues(home, hub, folder):
    hub.models[MODEL] = folder
    assert exo_rs.Tokenizer.load("smollm2-135m").render(QUESTION).startswith("Own. ")
    with pytest.raises(exo_rs.ModelNotFoundError, match="Did you mean"):
        exo_rs.Tokenizer.load("smolm2-135m")


def test_a_model_on_this_machine_needs_no_hub(home, hub, folder):
    hub.models["acme/tiny"] = folder
    exo_rs.Model.load("acme/tiny").close()
    hub.requests.clear()
    expected = behaviour(exo_rs.Tokenizer.load(folder))
    assert behaviour(exo_rs.Tokenizer.load("acme/tiny")) == expected
    # As with a download that has been paused.
    (home / "models/acme--tiny/model.safetensors").unlink()
    assert behaviour(exo_rs.Tokenizer.load("acme/tiny")) == expected
    assert not hub.requests and not (home / "tokenizers").exists()


def test_what_has_no_tokenizer_is_refused_and_leaves_nothing(home, hub, folder):
    (folder / "tokenizer.json").unlink()
    hub.models["acme/tiny"] = folder
    with pytest.raises(exo_rs.InvalidRequestError, match=r"acme/tiny.*no tokenizer\.json"):
        exo_rs.Tokenizer.load("acme/tiny")
    with pytest.raises(exo_rs.ModelNotFoundError, match="acme/absent"):
        exo_rs.Tokenizer.load("acme/absent")
    with pytest.raises(exo_rs.UnavailableError, match="absent"):
        exo_rs.Tokenizer.load(folder / "absent")
    assert not home.exists()


def test_the_cache_keeps_only_the_newest(home, hub, folder):
    cache = home / "tokenizers/v1"
    for number in range(70):
        (cache / f"acme--old{number}").mkdir(parents=True)
    hub.models["acme/tiny"] = folder
    exo_rs.Tokenizer.load("acme/tiny")
    assert len(list(cache.iterdir())) == 64 and (cache / "acme--tiny").is_dir()


def test_deepseeks_encoder_comes_from_its_publisher(home, hub, folder, tmp_path):
    (folder / "chat_template.jinja").unlink()
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<end>"}')
    tiny.reconfigure(folder, {"model_type": "deepseek_v32"})
    script = tmp_path / "publisher/encoding/encoding_dsv32.py"
    script.parent.mkdir(parents=True)
    script.write_text('\nTOOLS_TEMPLATE = """Our own words: {dsml_token} {tool_schemas}"""\n')
    hub.models["mlx-community/DeepSeek-V3.2-4bit"] = folder
    hub.models["deepseek-ai/DeepSeek-V3.2"] = tmp_path / "publisher"
    fetched = exo_rs.Tokenizer.load("deepseek-v3.2-4bit")
    tools = [{"type": "function", "function": {"name": "wave"}}]
    for tokenizer in (fetched, pickle.loads(pickle.dumps(fetched))):
        assert "Our own words" in tokenizer.render(QUESTION, tools=tools)


@pytest.mark.parametrize("shards", [1, 2])
def test_a_gguf_model_gives_only_its_headers(home, hub, folder, tmp_path, shards):
    repository = tmp_path / "repository"
    path = gguf_files.write(folder, repository / "tiny-F32.gguf", shards=shards)
    hub.models["acme/tiny-GGUF"] = repository
    local, fetched = exo_rs.Tokenizer.load(path), exo_rs.Tokenizer.load("acme/tiny-GGUF:F32")
    pickles = [pickle.dumps(local), pickle.dumps(fetched)]
    assert max(map(len, pickles)) < path.stat().st_size / 10
    shutil.rmtree(repository)
    shutil.rmtree(home)
    for tokenizer in (fetched, *map(pickle.loads, pickles)):
        assert behaviour(tokenizer) == behaviour(local)


def test_a_tokenizers_pickle_needs_no_folder(folder):
    tokenizer = exo_rs.Tokenizer.load(folder)
    shutil.rmtree(folder)
    for protocol in (0, pickle.HIGHEST_PROTOCOL):
        again = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(tokenizer, protocol))))
        assert (behaviour(again), repr(again)) == (behaviour(tokenizer), repr(tokenizer))
    assert behaviour(copy.deepcopy([tokenizer])[0]) == behaviour(copy.copy(tokenizer))


def test_a_bare_vocabulary_pickles(minilm_dir, tmp_path):
    for name in ("config.json", "tokenizer_config.json", "vocab.txt"):
        shutil.copyfile(minilm_dir / name, tmp_path / name)
    again = pickle.loads(pickle.dumps(exo_rs.Tokenizer.load(tmp_path)))
    assert again.encode("Hello", add_special_tokens=True) == [101, 7592, 102]


def test_a_live_clusters_state_pickles(served):
    state = exo_rs.State.from_json(json.dumps(served.state()))
    assert state.instances()
    for one in (state, exo_rs.State(), exo_rs.State.synthetic({"my_mac": 8, "b": 9}, link="rdma")):
        assert pickle.loads(pickle.dumps(one)) == copy.deepcopy(one) == copy.copy(one) == one


def test_both_cross_to_a_spawned_process_and_back(folder):
    tokenizer, state = exo_rs.Tokenizer.load(folder), exo_rs.State.synthetic({"a": 8})
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:

        def run(function, argument):
            return pool.submit(function, argument).result(DEADLINE_SECONDS)

        assert run(tokenizer.encode, TEXT) == tokenizer.encode(TEXT)
        assert run(tokenizer.render, QUESTION) == tokenizer.render(QUESTION)
        assert run(methodcaller("memory"), state) == state.memory()
        assert run(copy.copy, state) == state
        assert behaviour(run(copy.copy, tokenizer)) == behaviour(tokenizer)
        with pytest.raises(exo_rs.PlacementError, match="GiB"):
            run(state.plan, "llama-3.3-70b-instruct-8bit")


def test_a_forked_pool_reports_the_fork_instead_of_hanging(folder):
    program = """
import multiprocessing, sys, exo_rs
tokenizer = exo_rs.Tokenizer.load(sys.argv[1])
with multiprocessing.get_context("fork").Pool(1) as pool:
    pool.apply(tokenizer.encode, ["Hi"])
"""
    command = [sys.executable, "-c", program, folder]
    run = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_SECONDS)
    assert "UnavailableError" in run.stderr and '"spawn" method' in run.stderr


def stored(name, version, contents):
    """A pickle as the first release with pickles wrote it."""
    call = f"cbuiltins\ngetattr\n(cexo_rs\n{name}\nV_unpickle\ntR".encode()
    return call + pickle.dumps((version, contents), 0).removesuffix(b".") + b"R."


def test_format_1_keeps_opening_and_a_later_one_is_refused():
    assert (
        pickle.loads(stored("State", 1, '{"lastEventAppliedIdx": 4}')).last_event_applied_idx == 4
    )
    files = [
        ("vocab.txt", b"[UNK]\n[CLS]\n[SEP]\n[PAD]\n[MASK]\nhi\n"),
        ("tokenizer_config.json", b'{"tokenizer_class": "BertTokenizer"}'),
    ]
    assert pickle.loads(stored("Tokenizer", 1, ("acme/tiny", files))).encode("Hi") == [5]
    for name in ("State", "Tokenizer"):
        with pytest.raises(exo_rs.InvalidRequestError, match=f"{name} has format 2.*upgrade"):
            pickle.loads(stored(name, 2, None))
    with pytest.raises(exo_rs.InvalidRequestError, match="cannot be one of a tokenizer's files"):
        pickle.loads(stored("Tokenizer", 1, ("acme/tiny", [("notes/vocab.txt", b"")])))
