"""Nodes' names, the cluster's history, `exo nodes` and `exo logs`."""

import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from models.cases import SMALL
from support import tiny
from support.models import folder_name
from support.nodes import EXO, Cluster
from support.waiting import wait_for

MODEL = "test/tiny"
FRONT = "Zoë's [b]desk"
LOGS = "/v1/cluster/logs"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    tiny.write(root / folder_name(MODEL), SMALL | {"model_type": "llama", "num_hidden_layers": 2})
    return root


def form(cluster, models):
    """Two workers of one host, of which the first is master, and a node that has a name."""
    env = {"EXO_TRACING_ENABLED": "true"}
    nodes = [
        cluster.prepare("--force-master", models=models, env=env),
        cluster.prepare(models=models, env=env),
        cluster.prepare("--no-worker", "--node-name", FRONT, env={"EXO_NODE_NAME": "overruled"}),
    ]
    for node in nodes:
        node.start(wait=False)
    for node in nodes:
        node.wait_until_up()

    def is_formed(node):
        summary = node.get("/v1/cluster")
        is_whole = len(summary["nodes"]) == 3 and len(node.get("/state/nodeMemory")) == 2
        return is_whole and summary["master"] == nodes[0].id

    wait_for(lambda: all(map(is_formed, nodes)), "one cluster")
    instance_id = nodes[2].place(MODEL, min_nodes=2)
    nodes[1].wait_until_ready(instance_id)
    return nodes


@pytest.fixture(scope="module")
def trio(tmp_path_factory, models):
    with closing(Cluster(tmp_path_factory.mktemp("trio"))) as cluster:
        yield form(cluster, models)


def names_of(nodes):
    names = nodes[-1].get("/v1/cluster")["names"]
    return [names[node.id] for node in nodes]


def entry(node, kind, text):
    """Waits for the first entry of that kind that has the text."""

    def history():
        return node.get("/v1/cluster/history")["history"]

    def find():
        return next((it for it in history() if it["kind"] == kind and text in it["message"]), None)

    return wait_for(find, lambda: f"{text!r} in {history()}")


def test_every_node_tells_the_nodes_apart_by_the_same_names(trio):
    first, second, front = trio
    host = front.get(f"/state/nodeIdentities/{first.id}/friendlyName")
    expected = {node.id: f"{host} ({node.id[:8]})" for node in (first, second)} | {front.id: FRONT}
    for node in trio:
        summary = node.get("/v1/cluster")
        assert summary["names"] == expected
        assert summary["workers"] == sorted([first.id, second.id])

    refusal = front.http.post("/place_instance", json={"model_id": MODEL, "min_nodes": 3}).text
    assert expected[first.id] in refusal and first.id not in refusal
    assert f"Name       {FRONT}\n" in front.output()

    reply = first.post("/v1/completions", model=MODEL, prompt="a", max_tokens=1)
    path = f"/v1/traces/{reply['id'].removeprefix('cmpl-')}/raw"
    trace = wait_for(lambda: first.http.get(path).json().get("otherData"), "the trace")
    assert {it["name"] for it in trace["nodes"]} == {expected[first.id], expected[second.id]}


def test_a_name_that_is_not_one_short_line_is_refused(cluster):
    result = cluster.prepare("--node-name", "two\nlines").command()
    assert result.returncode == 1 and "must be one line of 1 to 64 characters" in result.stderr


def test_exo_nodes(trio):
    first, second, front = trio
    report = json.loads(front.command("nodes", "--json").stdout)
    listed = {node["id"]: node for node in report["nodes"]}
    assert listed[front.id] == {
        "id": front.id,
        "name": FRONT,
        "is_master": False,
        "is_worker": False,
        "is_this_node": True,
        "chip": None,
        "backends": [],
        "memory": None,
        "disk": None,
        "models": [],
    }
    master = listed[first.id]
    assert master["is_master"] and master["models"] == [MODEL] and "MlxCpu" in master["backends"]
    assert all(0 < master[it]["available"] <= master[it]["total"] for it in ("memory", "disk"))
    assert report["warnings"] == []
    assert "model_loaded" in [it["kind"] for it in report["history"]]

    table, _, history = front.command("nodes").stdout.partition("\nHistory\n")
    rows = {node: next(it for it in table.splitlines() if node.id[:8] in it) for node in trio}
    assert rows[front].startswith(FRONT) and "no worker, this node" in rows[front]
    assert "master, worker" in rows[first] and "master" not in rows[second]
    assert "iB free of" in rows[second] and MODEL in rows[second]
    assert f"{MODEL} is loaded on {' and '.join(sorted(names_of(trio)[:2]))}\n" in history


def test_any_nodes_logs_are_read_from_any_other(trio):
    first, second, front = trio
    started = f"{FRONT} has started"
    wait_for(lambda: started in (front.home / "exo_log/exo.log").read_text(), "the line")
    lines = first.command("logs", "zoë", "--json").stdout.splitlines()
    (line,) = (it for it in map(json.loads, lines) if started in it["message"])
    assert (line["level"], line["source"]) == ("info", "exo")
    assert datetime.fromisoformat(line["time"]) <= datetime.now()

    written = second.home / "exo_log/runner_log/stderr.log"
    (last,) = front.command("logs", second.id[:8], "--runners", "-n", "1").stdout.splitlines()
    assert last in written.read_text().splitlines()

    shown = names_of(trio)
    assert front.get(LOGS, node=shown[0], lines=0)["node"] == first.id
    for query, status, words in [
        ({"node": shown[0].rpartition(" ")[0]}, 400, shown[1]),
        ({"node": "nowhere"}, 404, "the cluster has"),
        ({"node": first.id, "cursor": "../exo.pid"}, 400, "cursor"),
        ({"lines": 10_001}, 422, "lines"),
        ({"source": "../storage.json"}, 422, "source"),
    ]:
        refusal = front.http.get(LOGS, params=query)
        assert refusal.status_code == status and words in refusal.text, query


def test_the_loss_of_the_master_is_told_and_its_log_survives(cluster, models, tmp_path):
    master, survivor, front = nodes = form(cluster, models)
    lost, left, _ = names_of(nodes)
    followed = tmp_path / "followed.txt"
    with followed.open("w") as output:
        command = [*EXO, *front.flags, "logs", survivor.id, "--follow"]
        follower = subprocess.Popen(command, env=front.env, stdout=output)
    try:
        wait_for(lambda: "has started" in followed.read_text(), "the last lines")
        master.stop(signal.SIGKILL)
        wait_for(lambda: f"{lost} has left" in followed.read_text(), "a new line")
    finally:
        follower.kill()
        follower.wait()
    assert followed.read_text().count("has started") == 1

    for node in (survivor, front):
        loss = entry(node, "node_left", f"{lost} has left")
        assert loss["level"] == "warning" and "shut down" not in loss["message"]
        assert abs(datetime.fromisoformat(loss["time"]) - datetime.now(UTC)) < timedelta(hours=1)
        assert entry(node, "model_moved", f"to {left}")["message"].count(lost) == 1
    assert f"{lost} has left" in front.http.get(LOGS, params={"node": lost}).text
    front.stop()
    assert entry(survivor, "node_left", f"{FRONT} has left: it was shut down")["level"] == "info"

    # With no node up, and after a command that ran one of its own.
    log = master.home / "exo_log/exo.log"
    evidence = log.read_text()
    assert master.command("pull", "test/absent").returncode == 1
    assert log.read_text().startswith(evidence) and log.read_text() != evidence
    result = master.command("logs", "-n", "10000")
    assert (result.returncode, result.stdout) == (0, log.read_text())
    assert f"no node is running; reading {log.parent}" in result.stderr
    assert "no node is running" in master.command("logs", left).stderr


def test_downloads_are_in_the_history(cluster, hub, models):
    hub.models[MODEL] = models / folder_name(MODEL)
    node = cluster.start(hub=hub.url, env={"EXO_NODE_NAME": "attic"})
    node.post("/models/add", model_id=MODEL)
    hub.hold_at = 0
    with ThreadPoolExecutor() as pool:
        pull = pool.submit(node.post, "/api/pull", model=MODEL, stream=False)
        try:
            wait_for(lambda: "DownloadOngoing" in node.http.get("/state").text, "the download")
        finally:
            hub.released.set()
        pull.result()
    assert entry(node, "download_finished", f"attic has downloaded {MODEL}")["level"] == "info"
