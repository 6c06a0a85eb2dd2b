"""Times a node's start and its HTTP layer, with a scripted runner in place of a model.

PYTHONPATH=tests python tests/bench/api.py
"""

import json
import socket
import statistics
import subprocess
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

from support import scripted
from support.models import MODEL, models_root
from support.nodes import Cluster

TOKENS = 5000


def milliseconds(action, repeats):
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        action()
        times.append(time.perf_counter() - began)
    return f"{statistics.median(times) * 1e3:.1f} ms"


def start_to_answer(cluster):
    node = cluster.prepare().start(wait=False)
    while True:
        with suppress(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", node.api_port)).close()
            return node.get("/node_id")
        time.sleep(0.005)


def first_token(node):
    messages = scripted.script(scripted.STARTED, scripted.token("x"))
    body = {"model": MODEL, "messages": messages, "stream": True}
    with node.http.stream("POST", "/v1/chat/completions", json=body) as response:
        next(line for line in response.iter_lines() if line.startswith("data: "))


def cpu_seconds(node):
    """Linux's `ps` counts whole seconds, so there the kernel's own figures are read."""
    threads = list(Path(f"/proc/{node.process.pid}/task").glob("*/schedstat"))
    if threads:
        return sum(int(path.read_text().split()[0]) for path in threads) / 1e9
    clock = subprocess.check_output(["ps", "-o", "time=", "-p", str(node.process.pid)], text=True)
    minutes, seconds = clock.split(":")
    return int(minutes) * 60 + float(seconds)


def cpu_per_token(node):
    """Of the whole node process, with tokens far enough apart that each is sent alone."""
    paced = [scripted.pause(0.001), scripted.token("x")] * TOKENS
    messages = scripted.script(scripted.STARTED, *paced, scripted.finished())
    before = cpu_seconds(node)
    node.http.post(
        "/v1/chat/completions", json={"model": MODEL, "messages": messages, "stream": True}
    )
    return f"{(cpu_seconds(node) - before) / TOKENS * 1e6:.0f} µs"


def main():
    figures = {}
    with tempfile.TemporaryDirectory() as root:
        with closing(Cluster(Path(root, "start"), quiet=True)) as cluster:
            figures["start to first answer"] = milliseconds(lambda: start_to_answer(cluster), 5)
        with closing(Cluster(Path(root, "serve"), quiet=True)) as cluster:
            node = cluster.prepare(models=models_root()).start(command=scripted.COMMAND)
            node.place()
            figures["GET /state"] = milliseconds(lambda: node.http.get("/state"), 200)
            figures["request to first token"] = milliseconds(lambda: first_token(node), 200)
            figures["CPU a token"] = cpu_per_token(node)
    print(json.dumps(figures, indent=2, ensure_ascii=False))


if __name__ == "__main__":
    main()
