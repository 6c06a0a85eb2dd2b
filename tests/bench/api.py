"""Times a node's start and its HTTP layer, with a scripted runner in place of a model, and then
what a very large prompt does to a real model's other streams.

PYTHONPATH=tests python tests/bench/api.py
"""

import asyncio
import json
import math
import os
import socket
import statistics
import subprocess
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import cycle, islice, pairwise, takewhile
from pathlib import Path

import exo_rs
from support import scripted
from support.models import MODEL, STORY, models_root
from support.nodes import Cluster, free_port
from support.timing import prompt_of

CHAT = "/v1/chat/completions"
TOKENS = 5000
REPEATS = 200
FIRST_TOKEN = scripted.script(scripted.STARTED, scripted.token("x"))


def show(seconds):
    return f"{seconds * 1e3:.1f} ms"


def median_seconds(action, repeats):
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        action()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def start_to_answer(cluster):
    node = cluster.prepare().start(wait=False)
    while True:
        with suppress(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", node.api_port)).close()
            return node.get("/node_id")
        time.sleep(0.005)


def first_token(node):
    body = {"model": MODEL, "messages": FIRST_TOKEN, "stream": True}
    began = time.perf_counter()
    with node.http.stream("POST", CHAT, json=body) as response:
        lines = response.iter_lines()
        next(line for line in lines if line.startswith("data: "))
        return time.perf_counter() - began


async def first_token_without_http(home):
    """The same node and runner, asked through `exo_rs`."""
    os.environ["EXO_MODELS_READ_ONLY_DIRS"] = str(models_root())
    starting = exo_rs.Node.start(
        home=home,
        namespace=f"bench-{uuid.uuid4().hex}",
        interfaces=["lo"],
        zenoh_port=free_port(),
        discovery_port=free_port(),
        offline=True,
        runner_command=[*scripted.COMMAND[:-1], "runner"],
    )
    request = {"model": MODEL, "prompt": {"chat": {"messages": FIRST_TOKEN}}}
    times = []
    async with await starting as node:
        for _ in range(REPEATS):
            began = time.perf_counter()
            with closing(node.generate(request)) as generation:
                while (await anext(generation))["type"] != "token":
                    pass
                times.append(time.perf_counter() - began)
    return statistics.median(times)


def cpu_seconds(node):
    """Of the process, and of its main thread, which is the HTTP layer. Linux's `ps` counts whole
    seconds, so there the kernel's own figures are read; elsewhere only the first is known."""
    pid = node.process.pid
    threads = {
        int(path.parent.name): int(path.read_text().split()[0]) / 1e9
        for path in Path(f"/proc/{pid}/task").glob("*/schedstat")
    }
    if threads:
        return sum(threads.values()), threads[pid]
    clock = subprocess.check_output(["ps", "-o", "time=", "-p", str(pid)], text=True)
    minutes, seconds = clock.split(":")
    return int(minutes) * 60 + float(seconds), math.nan


def cpu_per_token(node):
    """With tokens far enough apart that each is sent alone."""
    paced = [scripted.pause(0.001), scripted.token("x")] * TOKENS
    messages = scripted.script(scripted.STARTED, *paced, scripted.finished())
    before = cpu_seconds(node)
    body = {"model": MODEL, "messages": messages, "stream": True}
    node.http.post(CHAT, json=body).raise_for_status()
    pairs = zip(before, cpu_seconds(node), strict=True)
    whole, http = (f"{(after - start) / TOKENS * 1e6:.0f} µs" for start, after in pairs)
    return {"CPU a token, whole node": whole, "CPU a token, HTTP layer": http}


def megabyte_conversation():
    texts = (prompt_of(5000, seed=turn)[:5000] for turn in range(200))
    roles = cycle(["assistant", "user"])
    turns = [{"role": next(roles), "content": text} for text in texts]
    return json.dumps({"model": MODEL, "messages": turns, "max_tokens": 1}).encode()


def beside_a_large_prompt(node):
    """The gaps between one stream's tokens, alone and then while 1 MB conversations arrive. Each
    is rendered and tokenized, and then refused as past the context, so none is prefilled."""
    large = megabyte_conversation()

    def send_large():
        error = node.http.post(CHAT, content=large).json()["error"]
        # A prompt that is larger still is refused on an estimate, without the work.
        assert error["code"] == "context_length_exceeded" and "about" not in error["message"], error

    def gaps(tokens):
        times = [time.perf_counter() for _ in tokens]
        spans = [later - earlier for earlier, later in pairwise(times)]
        return f"median {show(statistics.median(spans))}, longest {show(max(spans))}"

    # With log-probabilities every token has a frame, whether or not it releases text.
    body = {"model": MODEL, "messages": STORY, "stream": True, "logprobs": True}
    with (
        node.http.stream("POST", "/bench/chat/completions", json=body) as response,
        ThreadPoolExecutor(1) as pool,
    ):
        tokens = (line for line in response.iter_lines() if '"logprobs"' in line)
        alone = gaps(islice(tokens, REPEATS))
        sending = pool.submit(median_seconds, send_large, 10)
        beside = gaps(takewhile(lambda _: not sending.done(), tokens))
        return {
            "1 MB conversation, rendered and tokenized": show(sending.result()),
            "gap between tokens, alone": alone,
            "gap between tokens, beside 1 MB conversations": beside,
        }


def measure(root):
    figures = {}
    with closing(Cluster(root / "start", quiet=True)) as cluster:
        figures["start to first answer"] = show(median_seconds(lambda: start_to_answer(cluster), 5))
    direct = asyncio.run(first_token_without_http(root / "direct"))
    with closing(Cluster(root / "scripted", quiet=True)) as cluster:
        node = cluster.prepare(models=models_root()).start(command=scripted.COMMAND)
        node.place()
        figures["GET /state"] = show(median_seconds(lambda: node.http.get("/state"), REPEATS))
        first = statistics.median(first_token(node) for _ in range(REPEATS))
        figures["request to first token"] = show(first)
        figures["of which HTTP, the client included"] = show(first - direct)
        figures |= cpu_per_token(node)
    with closing(Cluster(root / "real", quiet=True)) as cluster:
        node = cluster.start(models=models_root(), env={"EXO_THREADS": None})
        node.place()
        return figures | beside_a_large_prompt(node)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(measure(Path(folder)), indent=2, ensure_ascii=False))
