"""`exo run PATH`, for a folder or a GGUF file."""

import json
import os
import shutil
from contextlib import closing

import pytest

import exo_rs
from models.cases import SMALL
from support import gguf_files, tiny
from support.nodes import Cluster

CONFIG = SMALL | {"model_type": "llama"}
GREEDY = ("--max-tokens", "8", "--temperature", "0", "--json")


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with closing(Cluster(tmp_path_factory.mktemp("paths"))) as cluster:
        yield cluster.start()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("original") / "Tiny", CONFIG)


def run(node, path):
    """The model's id, and its reply."""
    ran = node.command("run", str(path), "Hi", *GREEDY)
    assert ran.returncode == 0, ran.stderr
    reply = json.loads(ran.stdout)
    return reply["model"], reply["choices"][0]["message"]["content"]


def expected(path):
    question = [{"role": "user", "content": "Hi"}]
    reply = exo_rs.Model.load(path).chat(question, max_tokens=8, temperature=0)
    return "".join(token.text for token in reply)


def snapshot(folder):
    return {path: (path.stat().st_ctime_ns, path.stat().st_size) for path in folder.rglob("*")}


def test_a_folder_runs_in_place_and_is_never_changed(node, original, tmp_path, monkeypatch):
    folder = shutil.copytree(original, tmp_path / "acme" / "SmolLM2-135M-Instruct")
    before = snapshot(tmp_path)
    monkeypatch.chdir(tmp_path)
    model, reply = run(node, "acme/SmolLM2-135M-Instruct")
    assert model.startswith("local/SmolLM2-135M-Instruct-") and reply == expected(folder)
    assert not list(node.home.rglob("*.safetensors"))
    assert node.get("/v1/models/smollm2-135m")["id"].startswith("HuggingFaceTB/")
    body = {"model": str(folder), "stream": False}
    assert node.http.post("/api/pull", json=body).status_code == 400

    node.post("/api/pull", model=model, stream=False)
    assert "is a link" in node.command("pull", model, "--upgrade").stderr
    removed = node.command("rm", model, "--yes")
    assert removed.returncode == 0 and f"unlink  {folder.resolve()} on" in removed.stderr
    assert model not in str(node.get("/api/tags")) and snapshot(tmp_path) == before


def test_paths_with_one_name_and_files_that_change_are_told_apart(node, original, tmp_path):
    one = shutil.copytree(original, tmp_path / "a" / "我的 模型")
    other = tiny.write(tmp_path / "b" / "我的 模型", CONFIG, adjust=lambda _, values: -values)
    (first, reply), (second, other_reply) = run(node, one), run(node, other)
    assert first != second and reply != other_reply

    os.replace(other / "model.safetensors", one / "model.safetensors")
    third, new_reply = run(node, f"{one}/../{one.name}/")
    assert third not in (first, second) and new_reply == other_reply
    assert node.http.get(f"/v1/downloads/{first}").status_code == 404


def test_a_split_gguf_runs_from_any_shard_with_no_node_up(cluster, original, tmp_path):
    (folder := tmp_path / "files").mkdir()
    gguf_files.write(original, folder / "tiny.Q8.gguf", shards=2)
    last = max(folder.iterdir())
    gguf_files.write(original, folder / "another.gguf")
    (folder / "mmproj-F16.gguf").write_bytes(b"GGUF")
    model, reply = run(cluster.prepare(), last)
    assert "00001-of-00002" in model and reply == expected(last)


def test_what_cannot_run_gets_its_reason(node, original, tmp_path):
    broken = shutil.copytree(original, tmp_path / "broken")
    (broken / "tokenizer.json").write_text("{")
    (tmp_path / "cut.gguf").write_bytes(b"GGUF")
    for path, reason in [
        (broken, "tokenizer.json"),
        (tmp_path / "cut.gguf", "cut.gguf"),
        ("absent.gguf", "is not a folder or a GGUF file"),
        (broken / "config.json", "is not a folder or a GGUF file"),
    ]:
        refused = node.command("run", str(path), "Hi")
        assert refused.returncode == 1 and reason in refused.stderr, refused.stderr


def test_a_node_with_another_home_is_not_given_the_path(node, original, tmp_path, monkeypatch):
    monkeypatch.setitem(node.env, "EXO_HOME", str(tmp_path))
    refused = node.command("run", str(original), "Hi")
    assert refused.returncode == 1 and "EXO_HOME" in refused.stderr
