"""The fixtures that exo ships, in a user's own run of pytest, and `exo.testing` beneath them."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import httpx
import pytest

from exo import testing
from exo.testing import _isolation
from models.cases import CASES
from support.nodes import environment
from support.waiting import DEADLINE_SECONDS, wait_for

#: Only these plugins, for a quick start. `-p` finds ours whether or not it is installed.
PYTEST = [sys.executable, "-m", "pytest", "-p", "exo.pytest_plugin", "-p", "pytest_asyncio.plugin"]

SUITE = """
import httpx, openai, pytest

ASK = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5, "temperature": 0}
replies = []

def test_one_node(exo_node):
    client = openai.OpenAI(base_url=exo_node.base_url, api_key="unused")
    exo_node.pull("acme/remote")
    for model in ("acme/remote", "me/own"):
        reply = client.chat.completions.create(model=model, **ASK)
        replies.append(reply.choices[0].message.content)
    assert replies[0] == replies[1] != ""

def test_the_users_models_cannot_be_deleted(exo_node):
    refusal = httpx.delete(f"{exo_node.url}/download/{exo_node.id}/me/own", trust_env=False)
    assert "only reads" in refusal.text

@pytest.mark.asyncio
async def test_two_nodes(exo_cluster, exo_node):
    cluster = exo_cluster(2)
    instance = cluster.place("acme/remote", min_nodes=2)
    async with httpx.AsyncClient(trust_env=False) as http:
        state = (await http.get(f"{cluster.url}/state")).json()
    shards = state["instances"][instance]["MlxRingInstance"]["shardAssignments"]
    ids = {node.id for node in cluster.nodes}
    assert set(shards["nodeToRunner"]) == set(state["topology"]["nodes"]) == ids
    assert len(ids) == 2 and exo_node.id not in ids
    async with openai.AsyncOpenAI(base_url=cluster.nodes[1].base_url, api_key="unused") as client:
        reply = await client.chat.completions.create(model="acme/remote", **ASK)
    assert reply.choices[0].message.content == replies[0]
    cluster.nodes[1].kill()
    pytest.fail("on purpose")
"""

WAITING_SUITE = """
import pathlib, sys

def test_waits(exo_node):
    exo_node.place("acme/remote")
    pathlib.Path("ready").touch()
    sys.stdin.read()
"""


@pytest.fixture
def user(tmp_path, hub):
    """The environment of someone who has an exo of their own, with one model, and another on
    their Hub."""
    CASES["mistral"].write(tmp_path / "exo/models/me--own")
    hub.models["acme/remote"] = CASES["mistral"].write(tmp_path / "remote")
    (tmp_path / "project").mkdir()
    return environment(
        XDG_CACHE_HOME=tmp_path / "cache",
        HF_HOME=tmp_path / "hf",
        HF_ENDPOINT=hub.url,
        EXO_HOME=tmp_path / "exo",
        # Each would break the suite if it reached a node.
        EXO_API_KEY="the user's",
        EXO_OFFLINE="true",
        EXO_MAX_CONCURRENT_REQUESTS=0,
        OVERRIDE_MEMORY_MB=1,
        PYTEST_DISABLE_PLUGIN_AUTOLOAD=1,
    )


def start_pytest(tmp_path, suite, env, *flags):
    (tmp_path / "project/test_mine.py").write_text(suite)
    return subprocess.Popen(
        [*PYTEST, f"--basetemp={tmp_path / 'temporary'}", *flags],
        cwd=tmp_path / "project",
        env=env,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def parents():
    """Of every process that has not ended."""
    listing = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid=,stat="], text=True)
    rows = map(str.split, listing.splitlines())
    return {int(pid): int(parent) for pid, parent, state in rows if not state.startswith("Z")}


def descendants(pid, table):
    children = {child for child, parent in table.items() if parent == pid}
    return children.union(*(descendants(child, table) for child in children))


def test_a_users_suite_runs_twice_and_leaves_nothing_even_if_killed(tmp_path, hub, user):
    own_files = sorted((tmp_path / "exo").rglob("*"))
    output, _ = start_pytest(tmp_path, SUITE, user).communicate(timeout=5 * DEADLINE_SECONDS)
    assert "1 failed, 2 passed" in output and "Failed: on purpose" in output, output
    assert output.count("Captured log of <exo.testing.Node") == 2 and "has started" in output
    assert sorted((tmp_path / "exo").rglob("*")) == own_files
    assert (tmp_path / "cache/exo-tests/models/acme--remote/model.safetensors").is_file()

    hub.sent.clear()
    with start_pytest(tmp_path, WAITING_SUITE, user, "-s") as run:

        def is_ready():
            assert run.poll() is None, run.stdout.read()
            return (tmp_path / "project/ready").exists()

        try:
            wait_for(is_ready, "the model to load")
            started = descendants(run.pid, parents())
        finally:
            run.kill()
    assert len(started) >= 2, "a node and its runner"
    wait_for(lambda: not started & parents().keys(), "the node and its runner to end")
    assert hub.bytes_sent("model.safetensors") == 0


def test_the_plugin_imports_nothing_else():
    program = """
import json, sys, pytest
before = set(sys.modules)
import exo.pytest_plugin
print(json.dumps(sorted(set(sys.modules) - before)))
"""
    imported = json.loads(subprocess.check_output([sys.executable, "-c", program]))
    assert imported == ["exo", "exo.pytest_plugin"]


def test_a_cluster_needs_no_pytest(tmp_path, monkeypatch):
    monkeypatch.setenv("EXO_TEST_MODELS", str(tmp_path))
    with testing.cluster(flags=["--offline"], env={"EXO_API_KEY": "secret"}) as cluster:
        (node,) = cluster.nodes
        assert httpx.get(f"{cluster.base_url}/models", trust_env=False).status_code == 401
        with pytest.raises(testing.NodeError, match=r"(?s)not pull acme/absent.*offline.*started"):
            cluster.place("acme/absent")
        pid = int((node.home / "exo.pid").read_text())
        assert parents()[pid] == os.getpid()
    assert pid not in parents() and not node.home.exists()


def test_a_node_that_cannot_start_shows_its_log():
    with (
        pytest.raises(testing.NodeError, match=r"(?s)could not start.*Its log.*EXO_THREADS"),
        testing.cluster(2, env={"EXO_THREADS": "many"}),
    ):
        pass
    commands = subprocess.check_output(["ps", "-A", "-ww", "-o", "args="], text=True)
    assert f"exo.testing._launch {os.getpid()} " not in commands


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"size": 0}, "at least 1"),
        ({"flags": "--offline"}, "takes a list"),
        ({"flags": ["--namespace=mine"]}, "cannot have --namespace"),
        ({"flags": ["--no-api"]}, "cannot have --no-api"),
    ],
)
def test_bad_arguments_are_refused(options, words):
    with pytest.raises((TypeError, ValueError), match=words), testing.cluster(**options):
        pass


def test_a_reserved_port_is_free_for_its_node_and_for_no_other_worker(monkeypatch):
    with ExitStack() as held:
        port = _isolation.reserve_port(socket.SOCK_STREAM, held)
        monkeypatch.setattr(_isolation, "PORTS", range(port, port + 1))
        monkeypatch.setattr(_isolation, "PORT_TRIES", 1)
        for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
            with pytest.raises(OSError, match="no port"):
                _isolation.reserve_port(kind, held)
        socket.create_server(("127.0.0.1", port)).close()
