"""Times a cluster's start, joining, loading, pauses and idling, with real nodes on this host.

    PYTHONPATH=tests uv run python tests/bench/cluster.py

It needs the test model, which the tests download. With `idle COUNT` it only measures idle nodes.
"""

import ctypes
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from itertools import pairwise
from pathlib import Path

from support.models import MODEL, STORY, models_root
from support.nodes import Cluster

SETTLING_SECONDS = 10
#: As long as the slowest timer of an idle node.
IDLE_SECONDS = 30


@contextmanager
def cluster():
    with tempfile.TemporaryDirectory() as root, closing(Cluster(Path(root), quiet=True)) as nodes:
        yield nodes


@contextmanager
def timed(what):
    start = time.monotonic()
    yield
    print(f"{what}: {time.monotonic() - start:.2f} s", flush=True)


def until(condition):
    """Polls faster than the tests do, since the wait is what is measured."""
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def starting():
    with cluster() as nodes:
        with timed("start to first answer"):
            first = nodes.start(models=models_root())
        with timed("placed to ready"):
            instance_id = first.post("/place_instance", model_id=MODEL)["instance_id"]
            until(lambda: first.runners(instance_id)[0][0] == "RunnerReady")
        with timed("second node's start to an accepted two-node placement"):
            nodes.prepare(models=models_root()).start(wait=False)
            body = {"model_id": MODEL, "min_nodes": 2}
            until(lambda: first.http.post("/place_instance", json=body).is_success)


def pause(victim, number):
    with cluster() as nodes:
        pair = nodes.form(2, models=models_root())
        master = pair[0].get("/v1/cluster")["master"]
        asked, other = sorted(pair, key=lambda node: (node.id == master) == (victim == "master"))
        asked.place(min_nodes=2)
        pids = other.runner_pids() + ([] if victim == "runner" else [other.process.pid])
        body = {"model": MODEL, "messages": STORY, "max_tokens": 100, "seed": 3, "stream": True}
        times = []
        with asked.http.stream("POST", "/v1/chat/completions", json=body) as response:
            for line in filter(lambda line: line.startswith("data:"), response.iter_lines()):
                assert '"error"' not in line, line
                times.append(time.monotonic())
                for pid in pids if len(times) == 10 else []:
                    os.kill(pid, number)
        longest = max(after - before for before, after in pairwise(times))
        print(f"pause after {number.name} of the {victim}: {longest:.2f} s", flush=True)


def cpu_seconds(pid: int) -> float:
    """Of all the process's threads, from its CPU clock: /proc counts only in hundredths."""
    clock = ctypes.c_int()
    assert ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)) == 0
    return time.clock_gettime(clock.value)


def idling(count: int) -> None:
    def files(home: Path) -> dict[Path, int]:
        return {path: path.stat().st_mtime_ns for path in home.rglob("*")}

    with cluster() as nodes:
        with timed(f"{count} nodes from start to one cluster"):
            members = nodes.form(count)
        master_id = members[0].get("/v1/cluster")["master"]
        members.sort(key=lambda node: node.id != master_id)
        master = members[0]
        time.sleep(SETTLING_SECONDS)
        before = files(master.home)
        start = [cpu_seconds(node.process.pid) for node in members]
        time.sleep(IDLE_SECONDS)
        percents = [
            100 * (cpu_seconds(node.process.pid) - seconds) / IDLE_SECONDS
            for node, seconds in zip(members, start, strict=True)
        ]
        rss = subprocess.check_output(["ps", "-o", "rss=", "-p", str(master.process.pid)])
        written = len(files(master.home).items() - before.items())
        print(
            f"  idle master: {percents[0]:.2f}% of a core, {int(rss) / 1000:.0f} MB, "
            f"{written} files written"
        )
        if followers := percents[1:]:
            median = statistics.median(followers)
            print(f"  idle followers: median {median:.2f}%, most {max(followers):.2f}%")


def everything() -> None:
    starting()
    for victim in ("runner", "worker", "master"):
        for number in (signal.SIGKILL, signal.SIGSTOP):
            pause(victim, number)
    if sys.platform == "linux":
        for count in (1, 2, 16):
            idling(count)


if __name__ == "__main__":
    if sys.argv[1:2] == ["idle"]:
        idling(int(sys.argv[2]))
    else:
        everything()
