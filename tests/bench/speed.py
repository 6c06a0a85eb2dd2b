"""Times exo, through its HTTP API, beside llama.cpp on the same models, threads and lengths.

    PYTHONPATH=tests uv run python tests/bench/speed.py MODELS LLAMA_CPP_BIN

MODELS holds, for each size and format such as 1.7B and 4bit, the folder
`local--SmolLM2-1.7B-4bit` and the file `SmolLM2-1.7B-4bit.gguf`. docs/performance.md says how
to make them. The two products take turns, so that a drifting machine affects both alike.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from support.nodes import Cluster
from support.timing import bench, memory_bandwidth, peak_megabytes, prompt_of, rate_of_streams

PROMPT, REPLY, DEPTH, STREAMS = 512, 64, 4096, 8


@dataclass(frozen=True)
class Case:
    model: str
    kind: str
    depth: int = 0

    def __str__(self):
        return f"{self.model} {self.kind}" + (f" at {self.depth}" if self.depth else "")


MODELS = ["1.7B-4bit", "1.7B-8bit", "1.7B-bf16", "135M-4bit"]
CASES = [Case(model, kind) for model in MODELS for kind in ("decode", "prefill")]
CASES += [Case(MODELS[0], "streams"), Case(MODELS[0], "memory")]
CASES += [Case(MODELS[0], kind, DEPTH) for kind in ("decode", "prefill")]


def peak_of_command(command):
    """Polled, because the usage that `wait` reports includes this process's own peak."""
    peak = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            # A process that has just exited has no such line.
            with suppress(StopIteration):
                peak = peak_megabytes(process.pid)
            time.sleep(0.02)
    assert process.returncode == 0, command
    return peak


def time_exo(node, case):
    model = f"local/SmolLM2-{case.model}"
    if case.kind == "memory":
        bench(node, model, prompt_of(PROMPT), REPLY)
        return sum(map(peak_megabytes, [node.process.pid, *node.runner_pids()]))
    if case.kind == "streams":
        return rate_of_streams(node, model, STREAMS, REPLY)
    # Only to reach a depth is the cache used, as llama-bench restores a saved state for it.
    context, cached = prompt_of(case.depth, seed=0), {"use_prefix_cache": case.depth > 0}
    if case.depth:
        bench(node, model, context, 1, **cached)
    if case.kind == "decode":
        return bench(node, model, context, REPLY, **cached)["generation_tps"]
    began = time.perf_counter()
    stats = bench(node, model, context + prompt_of(PROMPT, template=not case.depth), 1, **cached)
    return (stats["prompt_tokens"] - case.depth) / (time.perf_counter() - began)


def time_llama_cpp(options, case):
    """Several samples where one run can give them, since reaching a depth takes minutes."""
    common = ["-m", options.models / f"SmolLM2-{case.model}.gguf", "-t", options.threads]
    if case.kind == "streams":
        command = ["llama-batched-bench", *common, "-c", 2048, "-npp", 32, "-ntg", REPLY]
        command += ["-npl", STREAMS, "--output-format", "jsonl"]
    else:
        prompt, reply = PROMPT * (case.kind != "decode"), REPLY * (case.kind != "prefill")
        command = ["llama-bench", *common, "-p", prompt, "-n", reply, "-d", case.depth]
        command += ["-r", options.rounds if case.depth else 1, "-o", "jsonl", "--no-warmup"]
        # At a depth, its default of flash attention is the slower choice on a CPU.
        command += ["-lm", "none", "-fa", "off" if case.depth else "auto"]
    command[0] = options.llama_cpp / command[0]
    command = list(map(str, command))
    if case.kind == "memory":
        return [peak_of_command(command)]
    output = subprocess.check_output(command, stderr=subprocess.DEVNULL)
    lines = [line for line in output.splitlines() if line.startswith(b"{")]
    result = json.loads(lines[0])
    return [result["speed_tg"]] if case.kind == "streams" else result["samples_ts"]


def measure(options, node, case):
    ours, theirs = [], []
    while len(theirs) < options.rounds:
        theirs += time_llama_cpp(options, case)
        ours += [time_exo(node, case) for _ in theirs[len(ours) :]]
    return ours, theirs


def share_of_bandwidth(options, case, rate):
    """Measured after each case, since a shared machine's bandwidth drifts."""
    if case.kind != "decode" or case.depth:
        return ""
    files = (options.models / f"local--SmolLM2-{case.model}").glob("*.safetensors")
    bandwidth = memory_bandwidth(options.threads)
    share = sum(file.stat().st_size for file in files) * rate / bandwidth
    return f"{share:.0%} of {bandwidth / 1e9:.0f} GB/s"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path)
    parser.add_argument("llama_cpp", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="run the cases whose name has this text")
    parser.add_argument("--kernels", default="on", help="an instruction set, such as avx2")
    options = parser.parse_args()

    print("| Case | exo | llama.cpp | Ratio | Range | Of bandwidth |\n|---|--:|--:|--:|--:|--:|")
    for case in (case for case in CASES if options.only in str(case)):
        # A new node each time, so that one case's caches are not another's memory.
        with (
            tempfile.TemporaryDirectory() as home,
            closing(Cluster(Path(home), quiet=True)) as nodes,
        ):
            settings = {"EXO_THREADS": options.threads, "EXO_CPU_KERNELS": options.kernels}
            node = nodes.start(models=options.models, env=settings)
            # The node's own start, with its probe of memory, comes before any runner exists.
            Path(f"/proc/{node.process.pid}/clear_refs").write_text("5")
            node.place(f"local/SmolLM2-{case.model}")
            ours, theirs = measure(options, node, case)
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        cells = [case, *(f"{statistics.median(values):.1f}" for values in (ours, theirs))]
        cells += [f"{statistics.median(ratios):.2f}", f"{min(ratios):.2f} to {max(ratios):.2f}"]
        cells += [share_of_bandwidth(options, case, statistics.median(ours))]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
