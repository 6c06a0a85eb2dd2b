"""Times exo, through its HTTP API, beside its peers on the same models, threads and lengths.

    PYTHONPATH=tests uv run python tests/bench/speed.py MODELS LLAMA_CPP_BIN OPENVINO PYTORCH

The last two are the Pythons of environments that have those products. docs/performance.md says how
to make them and MODELS. The products take turns, so that a drifting machine affects all alike.
"""

import argparse
import base64
import itertools
import re
import statistics
import tempfile
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import peers
from peers import PROMPT, QUESTION, REPLY, STREAMS, TEXT_TOKENS, TEXTS

from support import pictures
from support.nodes import Cluster
from support.timing import bench, machine_limits, peak_megabytes, prompt_of, rate_of_streams

PEERS = {"llama.cpp": peers.llama_cpp, "OpenVINO": peers.openvino, "PyTorch": peers.pytorch}
ENCODERS = {
    "SmolVLM": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "MiniLM": "sentence-transformers/all-MiniLM-L6-v2",
}
SEEDS = itertools.count()


@dataclass(frozen=True)
class Case:
    model: str
    kind: str
    peers: tuple[str, ...] = ("llama.cpp", "OpenVINO")
    depth: int = 0

    def __str__(self):
        return f"{self.model} {self.kind}" + (f" at {self.depth}" if self.depth else "")

    @property
    def model_id(self):
        return ENCODERS.get(self.model, f"local/SmolLM2-{self.model}")

    def folder(self, options):
        return options.models / self.model_id.replace("/", "--")

    def gguf(self, options):
        return options.models / f"SmolLM2-{self.model}.gguf"


CASES = [
    *(Case("1.7B-4bit", kind) for kind in ("prefill", "decode", "streams")),
    *(Case("135M-4bit", kind) for kind in ("prefill", "decode")),
    # Both read the same file.
    *(Case("1.7B-Q4_K_M", kind, ("llama.cpp",)) for kind in ("prefill", "decode", "memory")),
    # OpenVINO reads no bfloat16 from a GGUF file.
    Case("1.7B-bf16", "prefill", ("llama.cpp", "PyTorch")),
    Case("1.7B-bf16", "decode", ("llama.cpp",)),
    Case("SmolVLM", "picture", ("PyTorch",)),
    Case("MiniLM", "embed", ("PyTorch",)),
    Case("1.7B-4bit", "memory", ("llama.cpp",)),
    *(Case("1.7B-4bit", kind, ("llama.cpp",), 4096) for kind in ("decode", "prefill")),
]


def seconds_to_post(node, path, body):
    began = time.perf_counter()
    node.http.post(path, json=body, timeout=600).raise_for_status()
    return time.perf_counter() - began


def time_exo(options, node, case):
    model = case.model_id
    if case.kind == "embed":
        # Each word is a token, and the tokenizer adds two.
        texts = [prompt_of(TEXT_TOKENS - 2, template=False) for _ in range(TEXTS)]
        body = {"model": model, "input": texts, "encoding_format": "base64"}
        return TEXTS / seconds_to_post(node, "/v1/embeddings", body)
    if case.kind == "picture":
        file = pictures.file_of(pictures.noise(640, 480, next(SEEDS)), "JPEG")
        options.picture.write_bytes(file)
        url = "data:image/jpeg;base64," + base64.b64encode(file).decode()
        parts = [
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "text", "text": QUESTION},
        ]
        body = {"model": model, "messages": [{"role": "user", "content": parts}], "max_tokens": 1}
        return 1 / seconds_to_post(node, "/v1/chat/completions", body)
    if case.kind == "memory":
        bench(node, model, prompt_of(PROMPT), REPLY)
        return sum(map(peak_megabytes, [node.process.pid, *node.runner_pids()]))
    if case.kind == "streams":
        return rate_of_streams(node, model, STREAMS, REPLY)
    # Only to reach a depth is the cache used, as llama-bench restores a saved state for it.
    context, cached = prompt_of(case.depth, seed=0), {"use_prefix_cache": case.depth > 0}
    bench(node, model, context, 1, **cached)
    if case.kind == "decode":
        return bench(node, model, context, REPLY, **cached)["generation_tps"]
    began = time.perf_counter()
    stats = bench(node, model, context + prompt_of(PROMPT, template=not case.depth), 1, **cached)
    return (stats["prompt_tokens"] - case.depth) / (time.perf_counter() - began)


def share_of_bandwidth(options, case, rate):
    """Measured after each sample, since a shared machine's bandwidth drifts."""
    files = case.folder(options).iterdir()
    size = sum(file.stat().st_size for file in files if file.suffix in (".safetensors", ".gguf"))
    return size * rate / machine_limits(options.threads)["bandwidth"]


def measure(options, node, case):
    """A row of the table. Each round's ratio is to that round's best peer."""
    samples = {name: [] for name in ["exo", *case.peers]}
    shares = []
    for _ in range(options.rounds):
        samples["exo"].append(time_exo(options, node, case))
        if case.kind == "decode" and not case.depth:
            shares.append(share_of_bandwidth(options, case, samples["exo"][-1]))
        for name in case.peers:
            samples[name].append(PEERS[name](options, case))
    ratios = [ours / max(theirs) for ours, *theirs in zip(*samples.values(), strict=True)]
    medians = {name: statistics.median(values) for name, values in samples.items()}
    scale = 60 if case.kind == "picture" else 1
    cells = [f"{medians[name] * scale:.1f}" if name in medians else "" for name in ["exo", *PEERS]]
    cells += [f"{statistics.median(ratios):.2f}", f"{min(ratios):.2f} to {max(ratios):.2f}"]
    return [case, *cells, f"{statistics.median(shares):.0%}" if shares else ""]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("models", "llama_cpp", "openvino", "pytorch"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="run the cases that this pattern matches")
    parser.add_argument("--kernels", default="on", help="an instruction set, such as avx2")
    options = parser.parse_args()

    limits = {name: f"{rate / 1e9:.0f}" for name, rate in machine_limits(options.threads).items()}
    print("{bandwidth} GB/s; {float32} GMAC/s in float32 and {int8} in int8\n".format(**limits))
    print("| Case | exo |", " | ".join(PEERS), "| Ratio | Range | Of bandwidth |")
    print("|---" + "|--:" * (len(PEERS) + 4) + "|")
    for case in (case for case in CASES if re.search(options.only, str(case))):
        # A new node each time, so that one case's caches are not another's memory.
        with (
            tempfile.TemporaryDirectory() as home,
            closing(Cluster(Path(home), quiet=True)) as nodes,
        ):
            options.picture = Path(home, "picture.jpg")
            settings = {"EXO_THREADS": options.threads, "EXO_CPU_KERNELS": options.kernels}
            node = nodes.start(models=options.models, env=settings)
            # The node's own start, with its probe of memory, comes before any runner exists.
            Path(f"/proc/{node.process.pid}/clear_refs").write_text("5")
            node.place(case.model_id)
            print("|", " | ".join(map(str, measure(options, node, case))), "|", flush=True)


if __name__ == "__main__":
    main()
