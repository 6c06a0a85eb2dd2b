"""What a long prompt does to a running stream, with and without a linked instance to prefill it,
and what tracing costs.

PYTHONPATH=tests python tests/bench/linked.py MODELS [MODEL]
"""

import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from support.models import MODEL, STORY
from support.nodes import Cluster
from support.waiting import wait_for

BENCH = "/bench/chat/completions"
ROUNDS = 3
PROMPT_WORDS = 1970
QUIET_SECONDS = 4


def place_on(node, model):
    previews = node.get("/instance/previews", model_id=model, node_ids=node.id)["previews"]
    instance_id = node.post("/instance", instance=previews[0]["instance"])["instance_id"]
    node.wait_until_ready(instance_id)
    return instance_id


def beside_a_prompt(node, model):
    """The share of its speed that a stream keeps, and the long prompt's seconds to a token."""
    body = {"model": model, "messages": STORY, "max_tokens": 6000, "stream": True}
    long = [{"role": "user", "content": " water" * PROMPT_WORDS}]
    times, asked, prompt = [], None, None
    with (
        node.http.stream("POST", BENCH, json=body | {"logprobs": True}) as reply,
        ThreadPoolExecutor() as pool,
    ):
        for _ in (line for line in reply.iter_lines() if '"logprobs"' in line):
            times.append(time.perf_counter())
            if prompt is None and times[-1] - times[0] > QUIET_SECONDS:
                asked = len(times) - 1
                prompt = pool.submit(node.post, BENCH, model=model, messages=long, max_tokens=1)
            if prompt and prompt.done():
                break
        prompt.result()
    before, during = times[asked] - times[0], times[-1] - times[asked]
    return (len(times) - 1 - asked) / during / (asked / before), during


def linking(root, models, model):
    with closing(Cluster(root, quiet=True)) as cluster:
        decoder, prefiller = cluster.form(2, models=models, env={"ENABLE_DISAGGREGATION": "true"})
        decode = place_on(decoder, model)
        for name in ("unlinked", "linked"):
            if name == "linked":
                sides = {"prefill_instances": [place_on(prefiller, model)]}
                decoder.post("/v1/instance-links", **sides, decode_instances=[decode])
                wait_for(lambda: prefiller.get("/v1/instance-links"), "the link")
            rounds = [beside_a_prompt(decoder, model) for _ in range(ROUNDS)]
            print(name, *(f"keeps {kept:.0%}, prompt {seconds:.1f} s;" for kept, seconds in rounds))


def tracing(root, models):
    with (
        closing(Cluster(root / "off", quiet=True)) as off,
        closing(Cluster(root / "on", quiet=True)) as on,
    ):
        nodes = [
            off.start(models=models),
            on.start(models=models, env={"EXO_TRACING_ENABLED": "true"}),
        ]

        def speed(node):
            reply = node.post(BENCH, model=MODEL, messages=STORY, max_tokens=64)
            return reply["generation_stats"]["generation_tps"]

        ratios = [speed(nodes[1]) / speed(nodes[0]) for _ in range(15)]
        print(f"traced decode: {statistics.median(ratios):.3f} of untraced,", end=" ")
        print(f"{min(ratios):.2f} to {max(ratios):.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        linking(Path(root), sys.argv[1], sys.argv[2] if len(sys.argv) > 2 else MODEL)
        tracing(Path(root), sys.argv[1])
