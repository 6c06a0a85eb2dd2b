"""`exo rm` and the routes that delete a model, on two nodes."""

import json
import os
import pty
import re
import shutil
import subprocess
from contextlib import closing

import pytest

from models.cases import SMALL
from support import tiny
from support.hub import MockHub
from support.models import folder_name
from support.nodes import EXO, Cluster, ok
from support.waiting import DEADLINE_SECONDS, wait_for

SHELVED = "acme/Shelved"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    root = tmp_path_factory.mktemp("shelf")
    return tiny.write(root / folder_name(SHELVED), SMALL | {"model_type": "llama"})


@pytest.fixture(scope="module")
def hub():
    with closing(MockHub()) as hub:
        yield hub


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return tmp_path_factory.mktemp("shared")


@pytest.fixture(scope="module")
def nodes(tmp_path_factory, hub, original, shared):
    """The first also reads the original's folder."""
    options = {"hub": hub.url, "env": {"EXO_MODELS_DIRS": shared}}
    with closing(Cluster(tmp_path_factory.mktemp("removal"))) as cluster:
        nodes = [cluster.prepare(models=root, **options) for root in (original.parent, None)]
        for node, name in zip(nodes, ("Ann's Mac Studio", "MacBook"), strict=True):
            node.env["EXO_NODE_NAME"] = name
            node.start(wait=False)
        cluster.wait_until_joined([node.wait_until_up() for node in nodes])
        yield nodes


def folder(node, model):
    return node.home / "models" / folder_name(model)


def download(nodes, hub, original, model):
    hub.models[model] = original
    for node in nodes:
        node.post("/api/pull", model=model, stream=False)


def tags(node):
    return [model["name"] for model in node.get("/api/tags")["models"]]


def answering(node, answer, *words):
    """Runs `exo WORDS` with a terminal for its input."""
    keyboard, terminal = pty.openpty()
    try:
        os.write(keyboard, answer)
        options = {"capture_output": True, "text": True, "timeout": DEADLINE_SECONDS}
        return subprocess.run([*EXO, *node.flags, *words], env=node.env, stdin=terminal, **options)
    finally:
        os.close(keyboard)
        os.close(terminal)


def test_rm_says_what_goes_and_asks_first(nodes, hub, original):
    model = "acme/Asked-1B"
    download(nodes, hub, original, model)
    instance = nodes[0].place(model)

    refused = nodes[0].command("rm", "asked-1b")
    assert refused.returncode == 1 and "--yes" in refused.stderr
    assert all(f"delete  {folder(node, model)} on" in refused.stderr for node in nodes)
    assert f"stop    instance {instance[:8]}" in refused.stderr
    assert answering(nodes[0], b"\n", "rm", model).returncode == 1
    assert "not downloaded" in nodes[0].command("rm", "-y", model, "acme/Absent").stderr
    assert all(folder(node, model).is_dir() for node in nodes) and nodes[0].runners(instance)

    ok(nodes[0].http.put("/v1/model-settings/mario", json={"model": model}))
    assert nodes[0].command("rm", "Mario", "--yes").stdout == "removed the alias mario\n"
    assert all(folder(node, model).is_dir() for node in nodes)
    assert not nodes[0].get("/v1/model-settings")["settings"]

    removed = answering(nodes[0], b"y\n", "rm", model, "asked-1b")
    assert removed.returncode == 0 and removed.stdout.count(f"removed {model} (") == 1
    assert not any(folder(node, model).exists() for node in nodes)
    assert not nodes[0].state()["instances"] and model not in tags(nodes[0])


def test_rm_from_one_node_and_then_ollamas_delete_from_the_other(nodes, hub, original):
    model, (first, second) = "acme/Twice", nodes
    download(nodes, hub, original, model)
    size = sum(path.stat().st_size for path in folder(first, model).iterdir())
    assert 'no node "nobody"' in second.command("rm", model, "-y", "--node", "nobody").stderr
    ambiguous = second.command("rm", model, "-y", "--node", "mac")
    assert ambiguous.returncode == 1 and "MacBook and Ann's Mac Studio" in ambiguous.stderr
    asked = answering(second, b"n\n", "rm", model, "--node", "STUDIO").stderr
    assert f"{folder(first, model)} on Ann's Mac Studio (" in asked and "MacBook" not in asked
    assert folder(first, model).is_dir() and folder(second, model).is_dir()

    removed = second.command("rm", model, "--yes", "--json", "--node", first.id[:8])
    (copy,) = json.loads(removed.stdout)["copies"]
    assert (copy["node_id"], copy["bytes"], copy["revision"]) == (first.id, size, "5" * 40)
    assert not folder(first, model).exists() and model in tags(first)

    ok(first.http.request("DELETE", "/api/delete", json={"model": model}))
    assert not folder(second, model).exists() and model not in tags(first)
    for route in (f"/v1/downloads/{model}", f"/download/{second.id}/{model}", "/api/delete"):
        again = first.http.request("DELETE", route, json={"model": model})
        assert again.status_code == 404 and "not downloaded" in again.text, route


def test_a_shared_folder_is_counted_once(nodes, original, shared):
    model = "acme/Shared"
    own = shutil.copytree(original, shared / folder_name(model))
    removed = nodes[0].command("rm", model, "--yes")
    (size,) = re.findall(r"\(([^()]+), not from the Hub\)", removed.stderr)
    assert removed.stdout == f"removed {model} ({size})\n" and not own.exists()
    assert removed.stderr.count("(shared with a node above)") == 1


def test_an_id_in_another_case_stops_the_models_instances(nodes, hub, original):
    model = "acme/MixedCase"
    download(nodes, hub, original, model)
    instance = nodes[0].place(model)
    removed = ok(nodes[0].http.delete(f"/v1/downloads/{model.lower()}"))
    assert (removed["model_id"], removed["instances"]) == (model, [instance])
    assert not any(folder(node, model).exists() for node in nodes)


def test_a_read_only_copy_is_named_and_stays(nodes, original):
    first, second = nodes
    shutil.copytree(original, folder(second, SHELVED))
    removed = first.command("rm", SHELVED, "--yes")
    assert removed.returncode == 0 and f"keep    {original} on" in removed.stderr
    assert not folder(second, SHELVED).exists()

    folder(second, SHELVED).symlink_to(original)
    refused = first.http.request("DELETE", "/api/delete", json={"model": SHELVED})
    assert refused.status_code == 400 and "other copies were deleted" in refused.text
    assert not folder(second, SHELVED).is_symlink()
    assert "only reads" in first.http.delete(f"/v1/downloads/{SHELVED}").text
    assert "only reads" in first.command("rm", SHELVED, "--yes").stderr
    assert (original / "model.safetensors").is_file() and SHELVED in tags(second)


def test_files_outlive_their_card_and_can_be_resumed_and_removed(nodes, hub, original):
    whole, begun, (first, second) = "acme/Whole", "acme/Begun", nodes
    download([second], hub, original, whole)
    hub.models[begun] = original
    for model in (whole, begun):
        first.post("/models/add", model_id=model)
        assert model in first.get("/state/customModelCards")
    hub.hold_at = 1
    target = {"targetNodeId": second.id, "modelId": begun}
    first.post("/download/start", **target)
    wait_for(folder(second, begun).exists, "the download to begin")

    def listed():
        return {model["id"] for model in first.get("/models")["data"]} & {whole, begun}

    for model in (whole, begun):
        ok(first.http.delete(f"/models/custom/{model}"))
    wait_for(lambda: listed() == {whole, begun}, "both to be listed")
    assert whole in tags(first) and begun not in tags(first)
    first.post("/download/cancel", **target)
    first.post("/download/start", **target)
    assert first.get(f"/v1/downloads/{begun}")["copies"][0]["downloading"]

    for model in (whole, begun):
        ok(first.http.delete(f"/v1/downloads/{model}"))
        assert not folder(second, model).exists()
    hub.released.set()
    wait_for(lambda: not listed(), "both to leave the list")


def test_with_no_node_up_nothing_loads_and_stored_placements_go(cluster, hub, original):
    model, other = "acme/Stored", "acme/Other"
    hub.models[model] = hub.models[other] = original
    node = cluster.start("--node-name", "solo", hub=hub.url)
    instance = node.place(model)
    node.stop()
    log = next(path for path in node.home.rglob("*.log") if "is placed on" in path.read_text())

    assert node.command("pull", other).returncode == 0 and folder(node, other).is_dir()
    removed = node.command("rm", model, "--yes", "--node", "solo")
    assert removed.returncode == 0 and f"stop    instance {instance[:8]}" in removed.stderr
    assert log.read_text().count("is placed on") == 1
    # It answers once the stored placements have been restored.
    assert node.start().get(f"/v1/downloads/{other}") and not node.get("/v1/instances")["instances"]
    assert not folder(node, model).exists()
