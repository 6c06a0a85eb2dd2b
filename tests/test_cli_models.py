"""`exo list`, `exo search`, what `exo run` sends, and completion."""

import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
from PIL import Image

from exo.cli.chat import _paths
from exo.cli.models import download
from support.models import MODEL
from support.nodes import EXO, free_port, ok
from support.scripted import STARTED, finished, script, token
from support.waiting import wait_for

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Zürich"]}},
    "required": ["city"],
    "additionalProperties": False,
}


@pytest.fixture
def one_model(model_dir, tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / model_dir.name).symlink_to(model_dir)
    return tmp_path / "models"


def printed(result):
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("words", "meant"),
    [
        (["pull", MODEL, "--force"], "--force-master"),
        (["--off"], "--offline"),
        (["run", MODEL, "Hi", "--temp", "0"], "--temperature"),
        (["ps", "--js"], "--json"),
        (["list", "--api=1"], "--api-host or --api-key or --api-port"),
    ],
)
def test_a_flag_is_never_abbreviated(cluster, words, meant):
    result = cluster.prepare().command(*words)
    assert result.returncode == 2 and f"did you mean {meant}?" in result.stderr


def test_list_and_search(cluster, hub, model_dir, one_model):
    hub.models |= {"someone/SmolLM2-tuned": model_dir, MODEL: model_dir}
    holder = cluster.start(models=one_model, hub=hub.url)
    other = cluster.start(hub=hub.url)
    cluster.wait_until_joined([holder, other])

    (held,) = wait_for(lambda: printed(other.command("list", "--json")), "the model's listing")
    assert [(it["id"], it["status"]) for it in held["nodes"]] == [(holder.id, "downloaded")]
    assert held["id"] == MODEL and held["fits"] and held["tokens_per_second"] > 0
    assert held["size_bytes"] >= (model_dir / "model.safetensors").stat().st_size * 0.99

    result = other.command("list")
    _, row = result.stdout.splitlines()
    assert re.match(rf"{MODEL} +2\d\d\.\d MiB +[\d,.]+ tokens/s +\S", row), row
    _, *fitting = printed(other.command("list", "--all", "--json"))
    assert re.match(r"\d+ more would fit", result.stderr)
    assert fitting and all(it["fits"] and not it["nodes"] for it in fitting)
    assert not [it for it in fitting if "Kimi-K2" in it["id"]]
    speeds = {(it["tasks"][0], it["tokens_per_second"] is None) for it in fitting}
    assert ("TextEmbedding", True) in speeds
    assert all(is_unset != (task == "TextGeneration") for task, is_unset in speeds)

    found = {it["id"]: it for it in printed(other.command("search", "smollm2", "--json"))}
    assert found[MODEL]["downloaded"] and found[MODEL]["hub_downloads"] == 0
    assert list(found)[-1] == "someone/SmolLM2-tuned"
    assert found["someone/SmolLM2-tuned"]["fits"] is None
    assert "no model matches" in other.command("search", "nothing", "like&it").stderr

    shown = other.command("show", "someone/SmolLM2-tuned")
    lines = dict(re.split(r"  +", line, maxsplit=1) for line in shown.stdout.splitlines())
    assert (lines["context"], lines["files"]) == ("8192 tokens", "not downloaded"), shown
    assert lines["fits"].startswith("yes, on 1 node, at about ")
    assert other.http.get("/v1/models/someone/SmolLM2-tuned").status_code == 404
    assert other.command("show", "someone/Nothing").returncode == 1


def test_a_text_model_is_not_downloaded_for_a_picture(cluster, hub, model_dir, tmp_path):
    hub.models |= {"someone/SmolLM2-tuned": model_dir, MODEL: model_dir}
    node = cluster.start(hub=hub.url)
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    for model in (MODEL, "someone/SmolLM2-tuned"):
        result = node.command("run", model, "What is it?", "--image", tmp_path / "a.png")
        assert result.returncode == 1 and f"{model} takes only text" in result.stderr
    assert not list(node.home.rglob("*.safetensors*"))


def test_a_downloads_name_and_figures_are_whole_in_80_columns(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    reports = [{"status": f"pulling {MODEL}", "total": 260 << 20, "completed": 0}]
    download(SimpleNamespace(stream=lambda *_: [*reports, {"status": "success"}]), MODEL)
    name, figures = capsys.readouterr().err.splitlines()
    assert name == f"pulling {MODEL}" and " 260.0/260.0 MiB " in figures


def test_with_no_node_and_no_hub(cluster, one_model):
    node = cluster.prepare("--offline", models=one_model)
    assert [it["id"] for it in printed(node.command("list", "--json"))] == [MODEL]
    result = node.command("search", "135M", "smol")
    assert MODEL in result.stdout and "the Hub was not searched" in result.stderr
    assert node.command("search", "nothing-like-it").returncode == 1
    assert "from 1 to 100" in node.command("search", "smol", "--limit", "101").stderr


def test_a_node_that_only_answers_a_question_is_given_no_model(cluster, one_model):
    laptop = cluster.start(models=one_model)
    instance_id = laptop.post("/place_instance", model_id=MODEL)["instance_id"]
    laptop.stop()

    def is_explained():
        (alone,) = printed(laptop.command("show", MODEL, "--json"))["instances"]
        assert (alone["id"], alone["nodes"]) == (instance_id, [])
        return alone["status"] == "waiting: no node that runs models is up"

    def entries_if_joined():
        entries = printed(laptop.command("list", "--all", "--json"))
        return any(it["aliases"] == ["mario"] for it in entries) and entries

    wait_for(is_explained, "the reason that it waits")
    front = cluster.start("--no-worker")
    ok(front.http.put("/v1/model-settings/mario", json={"model": "llama-3.2-1b"}))
    held, *_ = wait_for(entries_if_joined, "the peer's alias")
    assert (held["id"], held["fits"], held["loaded"]) == (MODEL, True, False)
    assert "is placed on" not in front.output()


def test_list_has_the_files_of_a_node_that_runs_no_models(cluster, one_model):
    node = cluster.start("--no-worker", models=one_model)
    (held,) = printed(node.command("list", "--json"))
    assert (held["id"], [it["id"] for it in held["nodes"]]) == (MODEL, [node.id])

    elsewhere = node.command("list", "--api-port", str(free_port()))
    assert elsewhere.returncode == 1 and "no node answers at 127.0.0.1" in elsewhere.stderr
    assert "give the running node's --api-port; one with --no-api" in elsewhere.stderr


def test_show_says_why_a_model_on_the_hub_does_not_fit(cluster, hub, model_dir):
    hub.models["someone/Tuned"] = model_dir
    node = cluster.start(hub=hub.url, env={"OVERRIDE_MEMORY_MB": 1})
    shown = node.command("show", "someone/Tuned")
    assert re.search(r"^fits +no: \S", shown.stdout, re.MULTILINE), shown


def test_a_model_that_has_failed_is_not_listed_as_loaded(cluster):
    node = cluster.start()
    node.post("/place_instance", model_id="llama-3.2-1b")
    wait_for(lambda: '"failed: ' in node.http.get("/v1/instances").text, "the load to fail")

    def is_listed_as_failed():
        entries = printed(node.command("list", "--json"))
        assert not any(it["loaded"] for it in entries), entries
        return [it["nodes"][0]["status"] for it in entries] == ["failed"]

    wait_for(is_listed_as_failed, "the download to be listed as failed")


def test_run_follows_a_format(served, tmp_path):
    ask = ("run", MODEL, "Name a city.", "--temperature", "0", "--format")
    # As Notepad saves it.
    (tmp_path / "my schema.json").write_text(json.dumps(SCHEMA), encoding="utf-8-sig")
    for schema in (json.dumps(SCHEMA), tmp_path / "my schema.json"):
        assert printed(served.command(*ask, schema))["city"] in ("Paris", "Zürich")
    for more in ([], ["--json"]):
        cut = served.command(*ask, "json", "--max-tokens", "1", *more)
        assert cut.returncode == 1 and "{" in cut.stdout and "cut short" in cut.stderr
    for bad, reason in (("yaml", "No such file"), ("{'type'", "not JSON")):
        refusal = served.command(*ask, bad)
        assert refusal.returncode == 2 and reason in refusal.stderr


def test_run_prints_the_speed_beside_the_reply(scripted):
    prompt = script(STARTED, token("Hello"), finished())[0]["content"]
    result = scripted.command("run", MODEL, "--stats", stdin=prompt)
    assert result.stdout == "Hello\n"
    speed = "prompt 10 tokens at 100.0 tokens/s (with the prefix cache), reply 5 tokens at 10.0 "
    assert result.stderr.startswith(speed)
    result = scripted.command("run", MODEL, "--stats", "--json", stdin=prompt)
    assert printed(result) and result.stderr.startswith("prompt 10 tokens, reply 5 tokens, ")


def test_run_sends_pictures_in_order(scripted, served, tmp_path):
    flags = []
    for name, size in (("a b.png", (8, 8)), ("ü.jpg", (64, 64))):
        Image.new("RGB", size, "red").save(tmp_path / name)
        flags += ["--image", tmp_path / name]
    request = printed(scripted.command("run", MODEL, "Compare", *flags, "them"))
    first, second, text = request["prompt"]["chat"]["messages"][0]["content"]
    assert "iVBOR" in json.dumps(first) and "/9j/" in json.dumps(second)
    assert text["text"] == "Compare them"

    assert "image" in served.command("run", MODEL, "What is it?", *flags).stderr
    missing = served.command("run", MODEL, "Hi", "--image", tmp_path / "none.png")
    assert missing.returncode == 1 and "none.png" in missing.stderr


def test_a_pictures_path_may_be_typed_or_dropped(tmp_path):
    path = tmp_path / "Ann's cat.png"
    path.touch()
    dropped = str(path).replace(" ", "\\ ").replace("'", "\\'")
    assert _paths(str(path)) == _paths(dropped) == _paths(f'"{path}"') == [str(path)]
    assert _paths(f"{dropped} b.png") == [str(path), "b.png"]


def test_bash_completes_commands_flags_models_and_files(served, tmp_path):
    (tmp_path / "exo").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m exo "$@"\n')
    (tmp_path / "exo").chmod(0o755)
    (tmp_path / "photo.png").touch()
    press_tab = """eval "$(exo completion bash)"
        COMP_LINE=$1 COMP_POINT=${#1} COMP_TYPE=9
        $(complete -p exo | sed 's/.*-F \\([^ ]*\\) .*/\\1/') exo
        printf '%s\\n' "${COMPREPLY[@]}"
    """

    def completions(line):
        env = served.env | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        command = ["bash", "-c", press_tab, "bash", line]
        return subprocess.check_output(command, env=env, cwd=tmp_path, text=True).split()

    assert completions("exo li") == ["list"]
    assert completions("exo run --temp") == ["--temperature"]
    assert completions("exo run m --image ph") == ["photo.png"]
    assert completions(f"exo stop --api-port {served.api_port} ") == [MODEL]
    assert completions(f"exo stop --api-port {served.api_port} Smol") == ["Smollm2-135m-instruct"]
    assert len(completions(f"exo --api-port {served.api_port} pull mlx-community/Qw")) > 1
    assert completions(f"exo stop --api-port {free_port()} ") == []


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_other_shells_have_a_script(shell):
    text = subprocess.check_output([*EXO, "completion", shell], text=True)
    assert (
        "_ARGCOMPLETE" in text and {"zsh": "compdef", "fish": "complete --command"}[shell] in text
    )
