"""`exo pull --upgrade` and `--revision`, on two nodes and a Hub that has several commits."""

import filecmp
import json
import os
import shutil
import signal
import subprocess
import threading
from contextlib import closing
from pathlib import Path

import pytest

from models.cases import SMALL
from support import gguf_files, tiny
from support.hub import History, MockHub
from support.models import QUESTION, folder_name
from support.nodes import EXO, Cluster, ok, variant
from support.waiting import wait_for

FIXTURE = Path(__file__).with_name("fixtures") / "revisions-1" / "storage.json"
CONFIG = SMALL | {"model_type": "llama", "tie_word_embeddings": False}


def other_head(name, values):
    return -values if name.startswith("lm_head") else values


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """The second has another head, in a file of the same size, and another generation config. The
    third has one more layer."""
    root = tmp_path_factory.mktemp("versions")
    deeper = CONFIG | {"num_hidden_layers": CONFIG["num_hidden_layers"] + 1}
    folders = [
        tiny.write(root / "1", CONFIG, shards=2, index=True),
        tiny.write(root / "2", CONFIG, shards=2, index=True, adjust=other_head),
        tiny.write(root / "3", deeper),
    ]
    for number, folder in enumerate(folders):
        (folder / "generation_config.json").write_text(json.dumps({"top_k": 10 + number}))
    return folders


@pytest.fixture(scope="module")
def hub():
    with closing(MockHub()) as hub:
        yield hub


@pytest.fixture(scope="module")
def nodes(tmp_path_factory, hub):
    with closing(Cluster(tmp_path_factory.mktemp("upgrades"))) as cluster:
        yield cluster.form(2, hub=hub.url)


@pytest.fixture
def model(request, nodes, hub, versions):
    """Its first version, tagged v1, is on the Hub and on both nodes."""
    model = f"acme/{request.node.name[5:45].strip('_')}"
    hub.models[model] = History()
    hub.models[model].push(versions[0], "v1")
    for node in nodes:
        node.post("/api/pull", model=model, stream=False)
    yield model
    nodes[0].http.delete(f"/v1/downloads/{model}")


def folder(node, model):
    return node.home / "models" / folder_name(model)


def differing(one, other):
    """The files of `one` that `other` lacks or has in another form."""
    names = sorted(path.name for path in one.iterdir())
    return [name for name in names if name not in filecmp.cmpfiles(one, other, names, False)[0]]


def has(node, model, version):
    filecmp.clear_cache()
    return not differing(version, folder(node, model))


def leftovers(node):
    return list((node.home / "models").glob(".exo-*/*"))


def upgrade(node, model, **fields):
    body = {"model": model, "upgrade": True, "stream": False} | fields
    return node.http.post("/api/pull", json=body)


def reply(node, model):
    return node.reply(QUESTION, model, max_tokens=8)


def header_bytes(path):
    return 8 + int.from_bytes(path.read_bytes()[:8], "little")


def test_an_upgrade_fetches_only_changes_keeps_edits_and_reloads(nodes, hub, versions, model):
    (first, second), (old, new, _) = nodes, versions
    first.place(model, min_nodes=2)
    before, logged = reply(first, model), len(first.output())
    assert "already up to date" in first.command("pull", model, "--upgrade").stdout

    mine = folder(second, model)
    edited = (old / "tokenizer_config.json").read_text() + "\n"
    (mine / "tokenizer_config.json").write_text(edited)
    (mine / "generation_config.json").write_text('{"top_k": 3}')
    (mine / "notes").mkdir()
    (mine / "notes" / "läs mig.txt").write_text("mine")
    commit = hub.models[model].push(new)
    first.post("/api/pull", model=model, stream=False)
    assert has(first, model, old)

    hub.sent.clear()
    said = first.command("pull", model, "--upgrade")
    assert f"now at {commit[:12]} on 2 nodes" in said.stdout, said.stderr
    assert f"kept as {mine / 'generation_config.json.old'}" in said.stdout
    changed = differing(new, old)
    assert len(changed) == 2 and hub.bytes_sent("tokenizer.json") == 0
    for path in new.glob("*.safetensors"):
        fetched = path.stat().st_size if path.name in changed else 0
        assert hub.bytes_sent(path.name) == header_bytes(path) + fetched
    assert has(first, model, new) and differing(new, mine) == ["tokenizer_config.json"]
    assert (mine / "tokenizer_config.json").read_text() == edited
    assert (mine / "generation_config.json.old").read_text() == '{"top_k": 3}'
    assert (mine / "notes" / "läs mig.txt").read_text() == "mine"
    assert not leftovers(first) and not leftovers(second)
    assert reply(first, model) != before
    history = [it for it in first.get("/v1/cluster/history")["history"] if model in it["message"]]
    assert {it["level"] for it in history} == {"info"} and "reloads" in str(history), history
    assert " failed: " not in first.output()[logged:]

    typo = second.command("pull", model, "--revision", "v9")
    assert typo.returncode == 1 and 'has a branch, tag or commit "v9"' in typo.stderr
    assert "pinned to v1" in second.command("pull", model, "--revision", "v1").stdout
    assert has(first, model, old) and reply(second, model) == before
    again = ok(upgrade(first, model))
    assert (again["nodes"], again["pin"]) == ([], "v1")
    assert ok(upgrade(first, model, revision="main"))["pin"] is None and has(first, model, new)


def test_a_new_shape_renews_the_card_and_the_placement(nodes, hub, versions, model):
    first, second = nodes
    first.post("/models/add", model_id=model)
    instance = first.place(model, min_nodes=2, context_length=100)
    hub.models[model].push(versions[2])
    assert ok(upgrade(second, model))["instances"] == [instance]

    layers = CONFIG["num_hidden_layers"] + 1
    second.wait_until_ready(instance)
    assigned = variant(second.get(f"/instance/{instance}"))[1]["shardAssignments"]
    assert max(variant(it)[1]["endLayer"] for it in assigned["runnerToShard"].values()) == layers
    assert [it["context_length"] for it in second.get("/v1/instances")["instances"]] == [100]
    assert second.get("/state/customModelCards")[model]["nLayers"] == layers
    assert reply(first, model) is not None
    assert differing(folder(first, model), versions[2]) == [".exo-manifest.json"]


def test_a_node_that_was_away_catches_up_from_its_peer(nodes, hub, versions, model):
    first, second = nodes
    instance = first.place(model, min_nodes=2)
    second.stop(signal.SIGKILL)
    wait_for(lambda: first.get("/v1/cluster")["nodes"] == [first.id], "the node to be gone")
    hub.models[model].push(versions[1])
    ok(upgrade(first, model))
    expected = reply(first, model)

    # As a crash between the two renames leaves it, where folders cannot be exchanged.
    root = second.home / "models"
    (root / ".exo-parked").mkdir(exist_ok=True)
    folder(second, model).rename(root / ".exo-parked" / folder_name(model))
    # One swap was finished. After another crash, a new download has taken the folder's name.
    for name in ["a--done", "a--taken", ".exo-upgrade/a--taken"]:
        (root / name).mkdir(parents=True)
    for name in ["a--done", "a--taken"]:
        (root / ".exo-parked" / name).mkdir()
        (root / ".exo-parked" / name / "notes.txt").write_text("mine")
    del hub.models[model]
    Cluster.wait_until_joined([first, second.start()])
    wait_for(lambda: len(first.runners(instance)) == 2, "the split")
    first.wait_until_ready(instance)
    assert has(second, model, versions[1]) and reply(second, model) == expected
    (root / ".exo-upgrade" / "a--taken").rmdir()
    assert list(root.rglob("notes.txt")) == [root / "a--taken.old" / "notes.txt"]


def download_apart(nodes, hub, model, version):
    """Gives the second node another version, as on two machines that meet later."""
    first, second = nodes
    hub.models[model].push(version)
    aside = folder(first, model).rename(first.home / folder_name(model))
    ok(second.http.delete(f"/download/{second.id}/{model}"))
    second.post("/api/pull", model=model, stream=False)
    aside.rename(folder(first, model))
    assert has(second, model, version) and not has(first, model, version)


def test_ranks_that_differ_only_in_settings_start(nodes, hub, versions, model, tmp_path):
    later = shutil.copytree(versions[0], tmp_path / "later")
    (later / "generation_config.json").write_text('{"top_k": 3}')
    (later / "chat_template.jinja").write_text(tiny.TEMPLATE)
    download_apart(nodes, hub, model, later)
    nodes[0].place(model, min_nodes=2)
    assert reply(nodes[0], model) is not None


def test_ranks_with_different_revisions_refuse_to_start(nodes, hub, versions, model):
    first, _ = nodes
    download_apart(nodes, hub, model, versions[1])
    instance = first.post("/place_instance", model_id=model, min_nodes=2)["instance_id"]
    wait_for(lambda: "--upgrade` makes them agree" in first.http.get("/events").text, "a refusal")
    assert [node["node_id"] for node in ok(upgrade(first, model))["nodes"]] == [first.id]
    assert reply(first, model) is not None and first.runners(instance)


def test_a_failed_or_interrupted_upgrade_changes_nothing(nodes, hub, versions, model, tmp_path):
    (first, second), (old, new, _) = nodes, versions
    for revision, status in [("nowhere", 404), ("refs/pr/1", 400), ("", 400)]:
        assert upgrade(first, model, revision=revision).status_code == status, revision
    assert "model of its own" in upgrade(first, f"{model}@v1", revision="v1").text

    broken = shutil.copytree(new, tmp_path / "broken")
    (broken / "tokenizer.json").write_text("{")
    hub.models[model].push(broken)
    assert "tokenizer.json" in upgrade(first, model).text

    large = shutil.copytree(new, tmp_path / "large")
    (large / "vocab.txt").write_text("word\n" * 500_000)
    hub.models[model].push(large)
    hub.hold_at, hub.released = 2 << 20, threading.Event()
    command = [*EXO, *first.flags, "pull", model, "--upgrade", "--json"]
    with subprocess.Popen(command, env=first.env, stdout=subprocess.PIPE) as pull:
        wait_for(lambda: hub.bytes_sent("vocab.txt") >= hub.hold_at, "the upgrade to stall")
        assert reply(first, model) is not None
        second.stop(signal.SIGKILL)
        pull.communicate()
    assert pull.returncode == 1 and has(first, model, old) and has(second, model, old)

    hub.released.set()
    Cluster.wait_until_joined([first, second.start()])
    ok(upgrade(first, model))
    assert all(has(node, model, large) and not leftovers(node) for node in nodes)


def test_what_an_earlier_try_left_is_not_trusted(nodes, hub, versions, model):
    first, new = nodes[0], versions[1]
    mine = folder(first, model)
    before = sum(it["bytes"] for it in first.get(f"/v1/downloads/{model}")["copies"])
    # The old files with no manifest, as after a crash in a swap, and one that was since deleted.
    staged = mine.parent / ".exo-upgrade" / mine.name
    shutil.copytree(mine, staged, copy_function=os.link, ignore=shutil.ignore_patterns(".exo-*"))
    assert sum(it["bytes"] for it in first.get(f"/v1/downloads/{model}")["copies"]) == before
    (staged / "chat_template.jinja").write_text("deleted")
    # On a Mac, this name would pass for the new file's.
    (mine / "generation_config.json").rename(mine / "Generation_Config.json")

    hub.models[model].push(new)
    ok(upgrade(first, model))
    assert has(first, model, new)
    assert differing(mine, new) == [".exo-manifest.json", "Generation_Config.json.old"]


def test_a_reply_in_flight_goes_on_unless_the_vocabulary_changes(nodes, hub, model, tmp_path):
    first, _ = nodes
    endless = CONFIG | {"max_position_embeddings": 200_000}
    hub.models[model].push(tiny.write(tmp_path / "1", endless))
    ok(upgrade(first, model))
    instance = first.place(model, min_nodes=2)
    body = {"model": model, "messages": QUESTION, "ignore_eos": True, "max_tokens": 190_000}
    with first.http.stream("POST", "/v1/chat/completions", json=body | {"stream": True}) as stream:
        lines = (line for line in stream.iter_lines() if line.startswith("data: {"))
        next(line for line in lines if json.loads(line[6:])["choices"][0]["delta"].get("content"))
        stopped = set(first.get("/state/runners"))
        hub.models[model].push(tiny.write(tmp_path / "2", endless, adjust=other_head))
        assert ok(upgrade(first, model))["instances"] == [instance]

        def goes_on():
            runners = first.get("/state/runners").items()
            return any(it not in stopped and "RunnerRunning" in status for it, status in runners)

        wait_for(goes_on, "the reply to go on")
        last = shutil.copytree(tmp_path / "2", tmp_path / "3")
        (last / "tokenizer.json").write_text((last / "tokenizer.json").read_text() + "\n")
        hub.models[model].push(last)
        ok(upgrade(first, model))
        *_, ending = lines
    assert "cannot continue this reply" in ending


def test_a_path_whose_files_have_changed_is_not_split_with_old_copies(nodes, versions, tmp_path):
    (first, second), (old, new, _) = nodes, versions
    path = shutil.copytree(old, tmp_path / "trained")
    ran = first.command("run", str(path), "Hi", "--max-tokens", "1", "--json")
    model = json.loads(ran.stdout)["model"]
    second.post("/api/pull", model=model, stream=False)
    shutil.copytree(new, path, dirs_exist_ok=True)
    first.post("/place_instance", model_id=model, min_nodes=2)
    wait_for(lambda: "`exo run` that path again" in first.http.get("/events").text, "a refusal")

    ran = first.command("run", str(path), "Hi", "--max-tokens", "1", "--json")
    renewed = json.loads(ran.stdout)["model"]
    listed = [it["id"] for it in json.loads(first.command("list", "--json").stdout)]
    assert [it for it in listed if it.startswith("local/")] == [renewed] != [model]
    assert not folder(second, model).exists()
    ok(first.http.delete(f"/v1/downloads/{renewed}"))


def test_copies_that_exo_did_not_download(nodes, hub, versions, model, tmp_path):
    (first, second), (old, new, _) = nodes, versions
    ok(first.http.delete(f"/v1/downloads/{model}"))
    cached = first.home / "hf" / f"models--{folder_name(model)}" / "snapshots" / "0123"
    shutil.copytree(old, cached)
    own = shutil.copytree(old, tmp_path / "own")
    folder(second, model).symlink_to(own)
    assert ok(upgrade(first, model))["nodes"] == []

    hub.models[model].push(new)
    assert "is a link" in upgrade(first, model).text and not differing(own, old)
    folder(second, model).unlink()
    own.rename(folder(second, model))
    kept = {node["node_id"]: node["set_aside"] for node in ok(upgrade(first, model))["nodes"]}
    expected = [f"{folder(second, model) / name}.old" for name in differing(new, old)]
    assert kept == {first.id: [], second.id: expected}
    assert has(first, model, new) and has(second, model, new) and not differing(cached, old)


def test_a_pin_holds_for_new_downloads_until_the_model_is_removed(nodes, hub, versions, model):
    first, second = nodes
    ok(first.http.delete(f"/v1/downloads/{model}"))
    hub.models[model].push(versions[1])
    assert ok(upgrade(first, model, revision="v1"))["downloaded"]
    assert has(first, model, versions[0]) and not folder(second, model).exists()

    ok(first.http.delete(f"/v1/downloads/{model}"))
    first.post("/api/pull", model=model, stream=False)
    assert has(first, model, versions[1])


def test_a_gguf_file_is_replaced(nodes, hub, tmp_path):
    model, history = "acme/Tiny-GGUF:F32", History()
    hub.models["acme/Tiny-GGUF"] = history
    for number, adjust in enumerate([None, other_head]):
        version = tiny.write(tmp_path / f"source{number}", CONFIG, adjust=adjust)
        (commit := tmp_path / str(number)).mkdir()
        gguf_files.write(version, commit / "tiny-F32.gguf")
        history.push(commit)
        ok(upgrade(nodes[0], model))
        ours = nodes[0].home / "models" / "acme--Tiny-GGUF+F32"
        assert not differing(commit, ours) and not list(ours.glob("*.old"))
        filecmp.clear_cache()


def test_a_download_in_progress_goes_on_at_the_new_revision(nodes, hub, versions, model):
    first, _ = nodes
    ok(first.http.delete(f"/v1/downloads/{model}"))
    large = tiny.write(versions[0].with_name("large"), CONFIG | {"vocab_size": 8192})
    hub.models[model].push(large)
    hub.hold_at, hub.released = 1 << 20, threading.Event()
    hub.sent.clear()
    first.post("/place_instance", model_id=model)
    wait_for(lambda: hub.bytes_sent("model.safetensors") >= hub.hold_at, "the download to stall")

    ok(upgrade(first, model, revision="v1"))
    assert reply(first, model) is not None
    hub.released.set()
    holders = [node for node in nodes if folder(node, model).exists()]
    wait_for(lambda: all(has(node, model, versions[0]) for node in holders), "the old revision")
    assert not any(list(folder(node, model).glob("*.partial")) for node in holders)


def test_a_pin_and_a_bounded_placement_in_format_1_keep_opening(cluster, hub, versions):
    """A node wrote the fixture after `--revision v1`, and a placement with a context of 100."""
    model = "acme/pinned"
    hub.models[model] = History()
    hub.models[model].push(versions[0], "v1")
    hub.models[model].push(versions[1])
    node = cluster.prepare(hub=hub.url)
    shutil.copytree(versions[0], folder(node, model))
    shutil.copy(FIXTURE, node.home)
    node.start()

    assert ok(upgrade(node, model))["pin"] == "v1" and has(node, model, versions[0])

    def contexts():
        return [
            (it["model"], it["context_length"]) for it in node.get("/v1/instances")["instances"]
        ]

    wait_for(lambda: contexts() == [(model, 100)], contexts)
