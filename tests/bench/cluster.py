"""Times a cluster's start, joining, loading, pauses and idling, with real nodes on this host.

    PYTHONPATH=tests uv run python tests/bench/cluster.py

It needs the test model, which the tests download.
"""

import os
import signal
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager
from itertools import pairwise
from pathlib import Path

from support.models import MODEL, STORY, models_root
from support.nodes import Cluster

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


def idling(count):
    def cpu_seconds(pid):
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def files(home):
        return {path: path.stat().st_mtime_ns for path in home.rglob("*")}

    with cluster() as nodes:
        with timed(f"{count} nodes from start to one cluster"):
            node = nodes.form(count)[0]
        time.sleep(5)
        pid = node.process.pid
        cpu, before = cpu_seconds(pid), files(node.home)
        time.sleep(IDLE_SECONDS)
        percent = 100 * (cpu_seconds(pid) - cpu) / IDLE_SECONDS
        megabytes = int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(pid)])) / 1000
        written = len(files(node.home).items() - before.items())
        print(f"  idle: {percent:.2f}% of a core, {megabytes:.0f} MB, {written} files written")


if __name__ == "__main__":
    starting()
    for victim in ("runner", "worker", "master"):
        for number in (signal.SIGKILL, signal.SIGSTOP):
            pause(victim, number)
    if Path("/proc").exists():
        for count in (1, 2, 16):
            idling(count)
