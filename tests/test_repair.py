"""A damaged download says that pulling repairs it, and pulling does."""

import filecmp

import pytest

from models.cases import SMALL
from support import tiny
from support.models import QUESTION, folder_name
from support.waiting import wait_for

TINY = "acme/Tiny"
DAMAGE = {
    "cut weights": ("model.safetensors", lambda data: data[: len(data) // 2]),
    "garbled header": ("model.safetensors", lambda data: data[:20] + b"\xff" * 40 + data[60:]),
    "garbled name": ("model.safetensors", lambda data: data.replace(b"q_proj", b"x_proj", 1)),
    "empty config": ("config.json", lambda data: b""),
    "cut tokenizer": ("tokenizer.json", lambda data: data[: len(data) // 2]),
}


@pytest.fixture
def original(hub, tmp_path):
    hub.models[TINY] = tiny.write(tmp_path / "original", SMALL | {"model_type": "llama"})
    return hub.models[TINY]


def pull(node):
    return node.http.post("/api/pull", json={"model": TINY, "stream": False})


def ask(node):
    body = {"model": TINY, "messages": QUESTION, "max_tokens": 4, "temperature": 0}
    return node.http.post("/v1/chat/completions", json=body)


def damage(node, kind):
    name, change = DAMAGE[kind]
    path = node.home / "models" / folder_name(TINY) / name
    path.write_bytes(change(path.read_bytes()))
    return path


def unload(node):
    for instance in node.state()["instances"]:
        node.http.delete(f"/instance/{instance}")
    wait_for(lambda: not node.runner_pids(), "the runner to exit")


def test_the_error_names_the_remedy_and_the_next_request_is_answered(cluster, hub, original):
    node = cluster.start(hub=hub.url)
    assert pull(node).status_code == 200
    expected = ask(node).json()["choices"]
    for kind in DAMAGE:
        unload(node)
        path = damage(node, kind)
        refused = ask(node)
        assert refused.status_code >= 400 and "exo pull" in refused.text, (kind, refused.text)

        assert pull(node).status_code == 200, kind
        assert filecmp.cmp(path, original / path.name, shallow=False), kind
        answered = ask(node)
        assert answered.status_code == 200, (kind, answered.text)
        assert answered.json()["choices"] == expected, kind


def test_a_node_that_starts_on_a_damaged_folder_repairs_it_from_a_peer(cluster, hub, original):
    holder, node = cluster.form(2, hub=hub.url)
    assert pull(holder).status_code == pull(node).status_code == 200
    node.stop()
    paths = [damage(node, kind) for kind in ("garbled header", "empty config", "cut tokenizer")]
    hub.models.clear()
    cluster.wait_until_joined([holder, node.start()])

    pulled = node.command("pull", TINY)
    assert pulled.returncode == 0, pulled.stderr
    assert all(filecmp.cmp(path, original / path.name, shallow=False) for path in paths)


def test_a_pull_that_cannot_repair_does_not_report_success(cluster, original, tmp_path):
    root = tmp_path / "read-only"
    root.mkdir()
    folder = original.rename(root / folder_name(TINY))
    (folder / "tokenizer.json").write_text("{")
    refused = pull(cluster.start(models=root))
    assert refused.status_code == 502
    assert "tokenizer.json is broken" in refused.text and "only reads" in refused.text
