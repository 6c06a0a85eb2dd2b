"""What the benchmarks share: requests to the SmolLM2 models, and memory's speed and use."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

#: Tokens that SmolLM2's chat template puts around one user message.
TEMPLATE_TOKENS = 30
#: Each is one token.
WORDS = [" the", " of", " and", " house", " river", " green", " light", " under", " old", " road"]


def prompt_of(tokens, *, seed=None, template=True):
    """Text that makes a prompt of that many tokens, or of the fewest possible."""
    count = max(1, tokens - TEMPLATE_TOKENS * template)
    return "".join(random.Random(seed).choices(WORDS, k=count))


def bench(node, model, prompt, max_tokens, **fields):
    """The statistics of one greedy reply that runs to `max_tokens`."""
    body = {"model": model, "messages": [{"role": "user", "content": prompt}], "temperature": 0}
    body |= {"max_tokens": max_tokens} | fields
    response = node.http.post("/bench/chat/completions", json=body, timeout=600)
    return response.raise_for_status().json()["generation_stats"]


def rate_of_streams(node, model, streams, max_tokens):
    """Tokens a second in all, by the client's clock. The short prompt is cached beforehand."""
    bench(node, model, "Hi", 1, use_prefix_cache=True)
    began = time.perf_counter()
    bench(node, model, "Hi", max_tokens, n=streams, use_prefix_cache=True)
    return streams * max_tokens / (time.perf_counter() - began)


def memory_bandwidth(threads):
    """Bytes a second that plain sequential reads reach."""
    parts = np.array_split(np.ones(1 << 28, np.int64), threads)
    with ThreadPoolExecutor(threads) as pool:

        def once():
            began = time.perf_counter()
            list(pool.map(np.max, parts))
            return (8 << 28) / (time.perf_counter() - began)

        return max(once() for _ in range(20))


def peak_megabytes(pid):
    line = next(line for line in open(f"/proc/{pid}/status") if line.startswith("VmHWM"))  # noqa: SIM115
    return int(line.split()[1]) / 1024
