"""Traces of real requests on two real nodes."""

import json
import os
import shutil
import signal
import time
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from threading import Thread

import pytest

from support.models import MODEL, STORY
from support.nodes import Cluster, variant
from support.waiting import wait_for

TOKENS = 12
#: A trace of a pipeline of two that 0.4.0 wrote, and what 0.4.0 answered when asked for it.
RECORDED = Path(__file__).with_name("traces")


@pytest.fixture(scope="module")
def nodes(tmp_path_factory, models_root):
    with closing(Cluster(tmp_path_factory.mktemp("traced"))) as cluster:
        yield cluster.form(2, models=models_root, env={"EXO_TRACING_ENABLED": "true"})


@pytest.fixture
def place(nodes):
    placed = []
    yield lambda **options: placed.append(nodes[0].place(**options))
    nodes[0].http.delete(f"/instance/{placed[0]}")
    wait_for(lambda: not any(node.runner_pids() for node in nodes), "the runners to end")


def traced(nodes, tokens=TOKENS):
    """The path of a new reply's trace, once every node has it."""
    body = {"model": MODEL, "messages": STORY, "max_tokens": tokens}
    path = "/v1/traces/" + nodes[0].post("/bench/chat/completions", **body)["id"]
    wait_for(lambda: all(node.http.get(path).is_success for node in nodes), "the trace")
    return path


@pytest.mark.parametrize(
    ("options", "ranks", "links"),
    [({}, 1, 0), ({"min_nodes": 2}, 2, 2), ({"min_nodes": 2, "sharding": "Tensor"}, 2, 0)],
    ids=["whole", "pipeline", "tensor"],
)
def test_every_rank_has_its_spans_in_every_form(nodes, place, options, ranks, links):
    place(**options)
    path = traced(nodes)
    stats = nodes[1].get(f"{path}/stats")
    assert list(stats["byRank"]) == [str(rank) for rank in range(ranks)]
    for rank, own in stats["byRank"].items():
        counts = {name: figures["count"] for name, figures in own["byCategory"].items()}
        assert (counts["prefill"], counts["decode"]) == (1, TOKENS - 1)
        assert ("queueing" in counts, "transfer" in counts) == (rank == "0", links > 0)
        assert "waiting" in counts

    raw = nodes[1].http.get(f"{path}/raw")
    assert raw.headers["content-disposition"].startswith("attachment")
    assert "lighthouse" not in raw.text
    events, facts = raw.json()["traceEvents"], raw.json()["otherData"]
    assert (facts["version"], facts["model"], len(facts["nodes"])) == (1, MODEL, ranks)
    lanes = [event["tid"] for event in events if event["name"] == "thread_name"]
    assert sorted(lanes) == list(range(ranks + links))
    for lane in lanes:
        # Perfetto drops spans of one thread that overlap.
        spans = [event for event in events if event["ph"] == "X" and event["tid"] == lane]
        assert spans and all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(spans))
    spans = nodes[0].get(path)["traces"]
    assert len(spans) == len(events) - len(lanes)
    assert spans[0].keys() == {"name", "startUs", "durationUs", "rank", "category"}
    assert stats["totalWallTimeUs"] == max(span["startUs"] + span["durationUs"] for span in spans)


def test_a_rank_that_is_held_up_stands_out(nodes, place):
    place(min_nodes=2)
    (instance,) = nodes[0].state()["instances"].values()
    assigned = variant(instance)[1]["shardAssignments"]
    slow = variant(assigned["runnerToShard"][assigned["nodeToRunner"][nodes[1].id]])[1][
        "deviceRank"
    ]
    (pid,), paths = nodes[1].runner_pids(), []
    asking = Thread(target=lambda: paths.append(traced(nodes, 30)))
    asking.start()
    while asking.is_alive():
        for number, seconds in ((signal.SIGSTOP, 0.05), (signal.SIGCONT, 0.001)):
            os.kill(pid, number)
            time.sleep(seconds)
    by_rank = nodes[0].get(f"{paths[0]}/stats")["byRank"]
    assert max(by_rank, key=lambda it: by_rank[it]["byCategory"]["decode"]["totalUs"]) == str(slow)


def test_listing_deleting_and_odd_names(nodes, place):
    place()
    node, names = nodes[0], [traced(nodes, 1).rpartition("/")[2] for _ in range(2)]
    listed = node.get("/v1/traces")["traces"]
    assert [trace["taskId"] for trace in listed[:2]] == names[::-1]
    assert listed[0].keys() == {"taskId", "createdAt", "fileSize"}
    assert node.post("/v1/traces/delete", taskIds=[names[0], "none"]) == {
        "deleted": names[:1],
        "notFound": ["none"],
    }
    assert node.http.get(f"/v1/traces/{names[0]}").status_code == 404

    refused = node.http.post("/v1/traces/delete", json={"taskIds": [names[1], "../../storage"]})
    assert refused.status_code == 400 and node.get(f"/v1/traces/{names[1]}")
    for name in ("a%00b", "x" * 300, "..%5C"):
        assert node.http.get(f"/v1/traces/{name}/raw").status_code == 400


def test_version_1_opens_and_a_broken_or_later_file_is_named(cluster):
    node = cluster.start("--no-worker")
    span = {"name": "decode", "cat": "decode", "ph": "X", "ts": 5, "dur": 7, "pid": 0, "tid": 1}
    first = {"otherData": {"version": 1}, "traceEvents": [span | {"args": {"rank": 1}}]}
    files = {"one": first, "later": first | {"otherData": {"version": 2}}, "broken": [1]}
    (node.home / "traces").mkdir()
    for name, contents in files.items():
        (node.home / f"traces/trace_{name}.json").write_text(json.dumps(contents))
    figures = {"totalUs": 7, "count": 1, "minUs": 7, "maxUs": 7, "avgUs": 7}
    assert node.get("/v1/traces/one/stats")["byRank"] == {"1": {"byCategory": {"decode": figures}}}
    for name in ("later", "broken"):
        refusal = node.http.get(f"/v1/traces/{name}")
        assert refusal.status_code == 400 and f"trace_{name}.json" in refusal.text


def test_a_file_from_the_first_release_gives_the_answers_that_it_gave(cluster):
    node = cluster.start("--no-worker")
    (node.home / "traces").mkdir()
    file = Path(shutil.copy(RECORDED / "trace_v1.json", node.home / "traces"))
    os.utime(file, (0, 1_767_225_600.25))
    for route, name in [("", "spans"), ("/stats", "stats")]:
        expected = json.loads((RECORDED / f"v1_{name}.json").read_text())
        assert node.get(f"/v1/traces/v1{route}") == expected
    assert node.http.get("/v1/traces/v1/raw").content == file.read_bytes()
    listing = {"taskId": "v1", "createdAt": "2026-01-01T00:00:00.250000+00:00"}
    listing["fileSize"] = file.stat().st_size
    assert node.get("/v1/traces") == {"traces": [listing], "enabled": False}


def test_nothing_is_recorded_unless_it_is_asked_for(served):
    served.reply(STORY, max_tokens=1)
    assert served.get("/v1/traces") == {"traces": [], "enabled": False}
    assert served.get("/v1/feature-flags") == {"disaggregation": False}
    assert not (served.home / "traces").exists()
