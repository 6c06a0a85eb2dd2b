"""Model folders as people really have them: in other layouts, edited, or nearly right."""

import json
import os
import re
import shutil
from pathlib import Path

import httpx
import pytest

import exo_rs
from models.cases import SMALL
from support import tiny
from support.mishaps import FILES, SHARDS, Mishap, good_folder, mishaps
from support.models import QUESTION, folder_name
from support.nodes import EXO, Node, free_port, ok
from support.waiting import wait_for

TINY = "acme/Tiny"
CHAT = "/v1/chat/completions"
#: Root reads any file, unless it gives up the right to.
UNPRIVILEGED = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.geteuid() == 0)


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    return good_folder(tmp_path_factory.mktemp("folders") / "good")


@pytest.fixture(scope="module")
def damaged(good) -> dict[str, tuple[Mishap, Path]]:
    """By model id. The folders share one root."""
    root = good.with_name("damaged")
    all_mishaps = mishaps(ignores_case=(good / "CONFIG.JSON").exists())
    by_id = {f"case/n{number}": mishap for number, mishap in enumerate(all_mishaps)}
    return {model: (it, it.copy(good, root / folder_name(model))) for model, it in by_id.items()}


def local_reply(folder: Path | str, **options: object) -> list[int]:
    model = exo_rs.Model.load(folder, threads=1, offline=True)
    try:
        return [token.token for token in model.chat(QUESTION, max_tokens=6, **options)]
    finally:
        model.close()


def ask(node: Node, model: str, **fields: object) -> httpx.Response:
    return node.http.post(
        CHAT, json={"model": model, "messages": QUESTION, "max_tokens": 6} | fields
    )


def text_of(response: httpx.Response) -> str:
    return ok(response)["choices"][0]["message"]["content"]


def downloaded(node: Node) -> dict[str, dict]:
    return {model["id"]: model for model in node.get("/models", status="downloaded")["data"]}


def test_a_folder_answers_as_before_or_is_refused_with_the_file_at_fault(good, damaged):
    expected = local_reply(good, temperature=0)
    wrong = {}
    for mishap, folder in damaged.values():
        try:
            outcome = local_reply(folder, temperature=0)
        except exo_rs.ExoError as error:
            outcome = str(error)
        if not (mishap.at_fault in outcome if mishap.at_fault else outcome == expected):
            wrong[mishap.name] = outcome
    assert len(damaged) > 150 and not wrong


def test_a_node_lists_what_can_run_and_says_what_is_wrong_with_the_rest(cluster, good, damaged):
    node = cluster.start(models=good.with_name("damaged"))
    listed, log = downloaded(node), node.output().splitlines()
    wrong = {}
    for model, (mishap, folder) in damaged.items():
        if (model in listed) != (mishap.at_fault is None or mishap.is_found_late):
            wrong[mishap.name] = "is listed" if model in listed else "is not listed"
        elif model not in listed:
            refusal = ask(node, model)
            hints = [line for line in log if f"passing over {folder}:" in line]
            if refusal.status_code not in (400, 404) or mishap.at_fault not in refusal.text:
                wrong[mishap.name] = refusal.text
            elif len(hints) != 1 or mishap.at_fault not in hints[0]:
                wrong[mishap.name] = hints
    assert not wrong
    assert not node.runner_pids()


@pytest.mark.skipif(bool(UNPRIVILEGED) and not shutil.which("setpriv"), reason="root reads all")
def test_a_file_that_may_not_be_read_is_named_until_it_may(cluster, good, tmp_path):
    locked = {}
    for number, name in enumerate([".", *FILES[:-2]]):
        model = f"locked/n{number}"
        locked[model] = shutil.copytree(good, tmp_path / "root" / folder_name(model)) / name
        locked[model].chmod(0)
    node = cluster.prepare(models=tmp_path / "root").start(command=[*UNPRIVILEGED, *EXO])
    assert not downloaded(node)
    for model, path in locked.items():
        refusal = ask(node, model).text
        assert str(path) in refusal and "Permission denied" in refusal
        path.chmod(0o700)
    assert downloaded(node).keys() == locked.keys()


def test_another_node_learns_of_a_fault_and_of_its_end(cluster, good, tmp_path):
    weights = shutil.copytree(good, tmp_path / "root" / folder_name(TINY)) / SHARDS[1]
    whole = weights.read_bytes()
    weights.write_bytes(whole[:-100])
    holder, other = cluster.start(models=tmp_path / "root"), cluster.start("--no-worker")
    wait_for(lambda: SHARDS[1] in ask(other, TINY).text, lambda: ask(other, TINY).text)
    assert f"({holder.id[:8]})" in ask(other, TINY).text and not downloaded(other)
    # As a copy that was still running would finish.
    with weights.open("ab") as file:
        file.write(whole[-100:])
    wait_for(lambda: TINY in downloaded(other), "the model to be listed")
    ok(ask(other, TINY))


def test_other_programs_layouts_are_served_and_never_changed(cluster, good):
    node = cluster.prepare()
    root = node.home / "models"
    shutil.copytree(good, root / "studio" / "Tiny")
    (root / "studio" / "Tiny" / "tokenizer.json").unlink()
    repository = root / "models--cached--Tiny"
    shutil.copytree(good, repository / "blobs")
    (repository / "snapshots" / "0123").mkdir(parents=True)
    for name in os.listdir(good):
        (repository / "snapshots" / "0123" / name).symlink_to(f"../../blobs/{name}")
    before = {path: path.lstat().st_mtime_ns for path in root.rglob("*")}

    models = ["cached/Tiny", "studio/Tiny"]
    assert sorted(downloaded(node.start())) == models
    assert len({text_of(ask(node, model, temperature=0)) for model in models}) == 1
    for model in models:
        node.post("/api/pull", model=model, stream=False)
        assert "only reads" in node.http.delete(f"/download/{node.id}/{model}").text
    assert node.http.delete(f"/download/{node.id}/studio").status_code == 404
    assert {path: path.lstat().st_mtime_ns for path in root.rglob("*")} == before


def test_yarn_added_as_qwen_advises_gives_four_times_the_context(cluster, tmp_path):
    # The second has a card in the catalogue, which knows only the old context.
    contexts = {TINY: 64, "mlx-community/Qwen3-0.6B-4bit": 32768}
    for model, context in contexts.items():
        yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": context}
        config = {"model_type": "qwen3", "max_position_embeddings": context, "rope_scaling": yarn}
        tiny.write(tmp_path / "root" / folder_name(model), SMALL | config)
    node = cluster.start(models=tmp_path / "root")
    listed = {model: it["context_length"] for model, it in downloaded(node).items()}
    assert listed == {model: 4 * context for model, context in contexts.items()}

    def complete(length: int) -> httpx.Response:
        body = {"model": TINY, "prompt": tiny.tokens(length), "max_tokens": 1}
        return node.http.post("/v1/completions", json=body)

    assert ok(complete(255))["usage"]["prompt_tokens"] == 255
    assert complete(256).json()["error"]["code"] == "context_length_exceeded"


def test_a_split_is_refused_if_only_one_node_has_added_yarn(cluster, good, tmp_path):
    roots = [tmp_path / "plain", tmp_path / "edited"]
    _, edited = (shutil.copytree(good, root / folder_name(TINY)) for root in roots)
    tiny.reconfigure(edited, {"rope_scaling": {"type": "yarn", "factor": 4.0}})
    nodes = [cluster.start(models=root) for root in roots]
    cluster.wait_until_joined(nodes)
    instance_id = nodes[0].post("/place_instance", model_id=TINY, min_nodes=2)["instance_id"]
    # It is placed again, on one node.
    ok(ask(nodes[0], TINY))
    assert len(nodes[0].runners(instance_id)) == 1
    log = "".join(node.output() for node in nodes)
    assert re.search(r"config\.json: .* contexts of \[(2048, 8192|8192, 2048)\]", log)


@pytest.mark.parametrize(
    ("advice", "meaning"),
    [
        ({"do_sample": False, "temperature": 1.5}, {"temperature": 0}),
        ({"top_k": 1}, {"temperature": 0}),
        ({"temperature": 2, "top_k": 9.0, "min_p": 0}, {"temperature": 2, "top_k": 9, "min_p": 0}),
        ({"top_p": 0.3, "top_k": -1, "min_p": None}, {"top_p": 0.3}),
        ({"repetition_penalty": 0.05}, {"repetition_penalty": 0.05}),
        ({"temperature": "hot", "top_p": 7, "top_k": 2}, {"top_k": 2}),
    ],
)
def test_the_authors_defaults_mean_what_a_requests_fields_do(good, tmp_path, advice, meaning):
    folder = shutil.copytree(good, tmp_path / "advised")
    (folder / "generation_config.json").write_text(json.dumps(advice))
    expected = local_reply(good, seed=1, **meaning)
    assert local_reply(folder, seed=1) == expected != local_reply(good, seed=1)


def test_the_authors_defaults_reach_any_node_and_a_card_that_the_release_stored(cluster):
    holder = cluster.prepare()
    shutil.copytree(
        Path(__file__).parent / "fixtures/9a1b0c4/home", holder.home, dirs_exist_ok=True
    )
    folder = holder.home / "models" / folder_name(TINY)
    (folder / "generation_config.json").write_text('{"top_k": 1}')
    other = cluster.start("--no-worker")
    holder.start()
    wait_for(lambda: TINY in downloaded(other), "news of the model")
    greedy = text_of(ask(holder, TINY, temperature=0))
    hot = {"temperature": 2, "min_p": 0}
    for seed in range(3):
        assert {text_of(ask(node, TINY, seed=seed, **hot)) for node in (holder, other)} == {greedy}
    assert text_of(ask(other, TINY, seed=0, top_k=0, **hot)) != greedy


@pytest.mark.parametrize(
    "name",
    [
        *("EXO_OFFLINE", "HF_HUB_OFFLINE", "EXO_NO_BATCH", "EXO_FAST_SYNCH", "EXO_KEEP_AWAKE"),
        *("EXO_WIRE_MEMORY", "EXO_TRACING_ENABLED", "EXO_ALLOW_PRIVATE_IMAGE_URLS"),
        *("ENABLE_DISAGGREGATION", "EXO_ENABLE_IMAGE_MODELS", "HF_HUB_DISABLE_IMPLICIT_TOKEN"),
    ],
)
@pytest.mark.asyncio
async def test_a_node_refuses_a_switch_that_is_neither_on_nor_off(monkeypatch, tmp_path, name):
    monkeypatch.setenv(name, "ture")
    ports = {"zenoh_port": free_port(), "discovery_port": free_port()}
    with pytest.raises(exo_rs.ExoError, match=f'{name} must be .* not "ture"'):
        await exo_rs.Node.start(home=tmp_path, interfaces=["lo"], namespace=tmp_path.name, **ports)


def test_a_notebook_follows_the_switches_too(monkeypatch, hub, good, tmp_path):
    hub.models[TINY] = good
    for name, value in [
        ("EXO_HOME", tmp_path),
        ("HF_HUB_CACHE", tmp_path),
        ("HF_ENDPOINT", hub.url),
    ]:
        monkeypatch.setenv(name, str(value))
    for value, refusal in [("1", "while offline"), ("ture", "EXO_OFFLINE must be")]:
        monkeypatch.setenv("EXO_OFFLINE", value)
        with pytest.raises(exo_rs.ExoError, match=refusal):
            exo_rs.Model.load(TINY)
    assert not hub.requests
