"""Times what the serving engine adds: batches, the prefix cache and fairness.

    PYTHONPATH=tests uv run python tests/bench/serving.py MODELS [NAME...]

MODELS is the folder that speed.py takes. Every figure is a median of several rounds.
BENCH_MODEL names another model for `fairness` and `deep_fairness`.
"""

import os
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path

from support.models import STORY
from support.nodes import Cluster
from support.timing import bench, peak_megabytes, prompt_of, rate_of_streams

LARGE, SMALL = "local/SmolLM2-1.7B-4bit", "local/SmolLM2-135M-bf16"
ROUNDS = 7
SHARED = os.environ.get("BENCH_MODEL", LARGE)


@contextmanager
def nodes(count, *flags, threads=2):
    with tempfile.TemporaryDirectory() as home, closing(Cluster(Path(home), quiet=True)) as cluster:
        yield cluster.form(count, *flags, models=sys.argv[1], env={"EXO_THREADS": threads})[0]


def median(measure, rounds):
    return statistics.median(measure() for _ in range(rounds))


def seconds(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def compare(name, unit, measure, base, rounds=ROUNDS):
    """The two take turns, so that a drifting machine affects both alike."""
    pairs = [(measure(), base()) for _ in range(rounds)]
    value, base_value = map(statistics.median, zip(*pairs, strict=True))
    ratios = [value / base_value for value, base_value in pairs]
    spread = f"{statistics.median(ratios):.2f} times ({min(ratios):.2f} to {max(ratios):.2f})"
    print(f"{name}: {value:.4g} against {base_value:.4g} {unit}, {spread}", flush=True)


def loading():
    for count in (1, 2):
        with nodes(count) as node:

            def once(node=node, count=count):
                began = time.perf_counter()
                instance = node.place(SMALL, min_nodes=count)
                elapsed = time.perf_counter() - began
                node.http.delete(f"/instance/{instance}")
                return elapsed

            print(f"135M placed to ready on {count} nodes: {median(once, 5):.2f} s")


def load_peaks():
    for count, sharding in [(1, "Pipeline"), (2, "Pipeline"), (2, "Tensor")]:
        with nodes(count) as node:
            node.place(LARGE, min_nodes=count, sharding=sharding)
            peak = peak_megabytes(node.runner_pids()[0])
            print(f"A runner's peak once loaded, {sharding} of {count}: {peak:.0f} MiB", flush=True)


def batches():
    with nodes(1) as node:
        streams = partial(rate_of_streams, node, LARGE, max_tokens=64)
        compare("Eight streams", "tokens/s", partial(streams, 8), partial(streams, 1))


def prefix():
    with nodes(1) as node:
        shared = prompt_of(2000)

        def first_token(cached):
            prompt = shared + prompt_of(20, template=False)
            return seconds(lambda: bench(node, LARGE, prompt, 1, use_prefix_cache=cached))

        first_token(True)
        cold, warm = partial(first_token, False), partial(first_token, True)
        compare("First token without a cached prefix", "s", cold, warm, rounds=3)


def stream_beside(node, work):
    """The share of its speed that a stream keeps during `work`, its longest gap, and the seconds
    of `work`. Its speed alone is the mean of those before and after."""
    body = {"model": SHARED, "messages": STORY, "stream": True, "logprobs": True}
    with (
        node.http.stream("POST", "/bench/chat/completions", json=body, timeout=600) as reply,
        ThreadPoolExecutor() as pool,
    ):
        times = (time.perf_counter() for line in reply.iter_lines() if '"logprobs"' in line)

        def speed_alone():
            first, *_, last = (next(times) for _ in range(61))
            return 60 / (last - first)

        before = speed_alone()
        during, task = [time.perf_counter()], pool.submit(seconds, work)
        while not task.done():
            during.append(next(times))
        alone = (before + speed_alone()) / 2
    kept = (len(during) - 1) / (during[-1] - during[0]) / alone
    return kept, max(later - earlier for earlier, later in pairwise(during)), task.result()


def short_request_beside(node, work):
    """The seconds to the first token of short requests that come at random times during `work`."""
    waits = []
    with ThreadPoolExecutor() as pool:
        task = pool.submit(work)
        while not waits or not task.done():
            time.sleep(random.uniform(0.2, 1))
            waits.append(seconds(lambda: bench(node, SHARED, "Hi", 1)))
        task.result()
    return waits


def report_fairness(name, node, work, rounds=3):
    results, waits = [], []
    for _ in range(rounds):
        alone = seconds(work)
        kept, gap, beside = stream_beside(node, work)
        results.append((kept, gap, beside / alone, alone))
        waits += short_request_beside(node, work)
    kept, gaps, slowdowns, alone = zip(*results, strict=True)
    idle = median(lambda: seconds(lambda: bench(node, SHARED, "Hi", 1)), 3)
    print(
        f"{name}: a stream keeps {statistics.median(kept):.0%} (least {min(kept):.0%}), with a "
        f"longest gap of {max(gaps):.2f} s; the prompt takes {statistics.median(slowdowns):.2f} "
        f"times its {statistics.median(alone):.1f} s; a short request's first token takes "
        f"{statistics.median(waits):.2f} s (longest {max(waits):.2f}) against {idle:.2f} s",
        flush=True,
    )


def fairness():
    for count in (1, 2):
        with nodes(count, threads=2 // count) as node:
            node.place(SHARED, min_nodes=count)
            work = partial(bench, node, SHARED, prompt_of(2000), 1)
            report_fairness(f"2,000 tokens on {count} ranks", node, work)


def deep_fairness():
    """Near the end of SmolLM2's context, where attention takes most of the time."""
    with nodes(1) as node:
        shared = prompt_of(7000)

        def work():
            prompt = shared + prompt_of(500, template=False)
            bench(node, SHARED, prompt, 1, use_prefix_cache=True)

        work()
        report_fairness("500 tokens after 7,000 cached ones", node, work)


def soak():
    """Prompts of many lengths that share some beginnings, with mixed settings."""

    def request(number):
        rng = random.Random(number)
        prompt = prompt_of(rng.randrange(120), seed=rng.randrange(40)) + prompt_of(
            3, template=False
        )
        settings = {"temperature": rng.choice([0, 0.8]), "presence_penalty": rng.choice([0, 1])}
        bench(
            node,
            SMALL,
            prompt,
            rng.randrange(1, 12),
            use_prefix_cache=True,
            speculate=True,
            **settings,
        )

    def megabytes(pid):
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * 4096 >> 20

    with nodes(1) as node, ThreadPoolExecutor(8) as pool:
        node.place(SMALL)
        for done in range(250, 2001, 250):
            list(pool.map(request, range(done - 250, done)))
            sizes = [megabytes(pid) for pid in (node.process.pid, *node.runner_pids())]
            print(f"After {done} requests, node and runner hold {sizes} MB", flush=True)


if __name__ == "__main__":
    benchmarks = [loading, load_peaks, batches, prefix]
    for benchmark in (*benchmarks, fairness, deep_fairness, soak):
        if benchmark.__name__ in sys.argv[2:] or not sys.argv[2:]:
            benchmark()
