"""What a release stored opens whole. Traces and the browser's data have tests of their own.

`home` was written by a node of that commit, which had also deleted an instance and a card.
`answers.json` is what that node said about it.
"""

import json
import shutil
from pathlib import Path

from support.models import QUESTION
from support.waiting import wait_for

RELEASE = Path(__file__).with_name("fixtures") / "9a1b0c4"
MODEL = "acme/Tiny"


def assert_includes(found, expected):
    """A later release may add fields."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_includes(found[key], value)
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_includes(*pair)
    else:
        assert found == expected


def test_a_node_starts_on_the_home_of_a_release(cluster):
    answers = json.loads((RELEASE / "answers.json").read_text())
    node = cluster.prepare(env={"ENABLE_DISAGGREGATION": "true"})
    shutil.copytree(RELEASE / "home", node.home, dirs_exist_ok=True)
    assert node.start().id == answers["node_id"]

    for instance in answers["instances"]:
        node.wait_until_ready(instance)
    state = node.state()
    assert sorted(state["instances"]) == answers["instances"]
    assert list(state["customModelCards"]) == [MODEL]
    assert_includes(state["customModelCards"], answers["cards"])
    assert wait_for(lambda: node.get("/v1/instance-links"), "the link") == answers["links"]
    custom = [model for model in node.get("/models")["data"] if model["is_custom"]]
    for model in answers["models"]:
        del model["created"]
    assert_includes(custom, answers["models"])
    assert node.get("/v1/cluster")["warnings"] == []
    reply = node.post("/v1/chat/completions", model=MODEL, messages=QUESTION, max_tokens=1)
    assert reply["usage"]["completion_tokens"] == 1

    # Only the manifest's hash can tell that a weight has changed.
    assert node.post("/api/pull", model=MODEL, stream=False) == {"status": "success"}
    weights = node.home / "models" / "acme--Tiny" / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    refused = node.http.post("/api/pull", json={"model": MODEL, "stream": False})
    assert "is not the repository's file" in refused.text
