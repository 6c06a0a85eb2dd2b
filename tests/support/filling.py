"""Fills the caches of several models on one node, and watches their resident memory. Linux only."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from support import tiny
from support.models import folder_name
from support.nodes import Cluster, Node

MIB = 1 << 20
ROOM_MIB = 1000
MODELS = [f"test/model-{number}" for number in range(4)]
#: Nearly all cache: a short prompt takes 8 MiB on our kernels and 64 MiB on MLX's operations.
WIDE_CACHE = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 32,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 256,
}
#: By `EXO_CPU_KERNELS`: enough at once to take over half of the node's memory.
REQUESTS = {"on": 72, "off": 9}
SAMPLE_SECONDS = 0.01


@dataclass
class Stage:
    """The runners' resident memory together, in bytes."""

    name: str
    peak: int
    after: int


def start_node(cluster: Cluster, root: Path, config: dict[str, object], kernels: str) -> Node:
    """A node with `ROOM_MIB`, and the files of `MODELS`."""
    for model in MODELS:
        tiny.write(root / folder_name(model), config)
    env = {
        "OVERRIDE_MEMORY_MB": ROOM_MIB,
        "EXO_CPU_KERNELS": kernels,
        "EXO_MAX_CONCURRENT_REQUESTS": max(REQUESTS.values()),
    }
    return cluster.start(models=root, env=env)


def resident_bytes(pid: int) -> int:
    """Without mapped files, which the system counts as available."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("RssAnon:")[1].split()[0]) * 1024


class _Watcher:
    def __init__(self, node: Node) -> None:
        self.node, self.peak, self.is_done = node, 0, threading.Event()
        self.pids = node.runner_pids()
        self.thread = threading.Thread(target=self._watch, daemon=True)
        self.thread.start()

    def _total(self) -> int:
        total = 0
        for pid in self.pids:
            with suppress(OSError, IndexError):
                total += resident_bytes(pid)
        return total

    def _watch(self) -> None:
        while not self.is_done.wait(SAMPLE_SECONDS):
            self.peak = max(self.peak, self._total())

    def stop(self, name: str) -> Stage:
        self.is_done.set()
        self.thread.join()
        self.pids = self.node.runner_pids()
        after = self._total()
        return Stage(name, max(self.peak, after), after)


def _fill(node: Node, models: list[str], count: int) -> None:
    def ask(model: str) -> None:
        # Choices arrive together, and each has a cache of its own.
        body = {"model": model, "prompt": "Once", "n": 9, "max_tokens": 12}
        reply = node.post("/v1/completions", **body, logit_bias={str(tiny.END): -100})
        assert reply["usage"]["completion_tokens"] == 9 * 12

    asked = models * (count // 9)
    with ThreadPoolExecutor(len(asked)) as pool:
        list(pool.map(ask, asked))


def fill_four_models(cluster: Cluster, root: Path, kernels: str) -> list[Stage]:
    node = start_node(cluster, root, WIDE_CACHE, kernels)
    first, *others = MODELS
    node.place(first)
    watcher = _Watcher(node)
    _fill(node, [first], REQUESTS[kernels])
    stages = [watcher.stop("one model, filled")]

    watcher = _Watcher(node)
    for model in others:
        node.place(model)
    stages.append(watcher.stop("three more placed"))

    watcher = _Watcher(node)
    _fill(node, MODELS, REQUESTS[kernels])
    return [*stages, watcher.stop("four models, filled")]
