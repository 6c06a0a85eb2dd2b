"""Times splits and speculation, each against the same work without it.

    PYTHONPATH=tests uv run python tests/bench/splits.py MODELS [CASE...] [--quick] [--rounds N]

MODELS is the folder that speed.py takes. The two sides of a case take turns, and must give the
same reply. Beside each decode speed is the one that placement predicts. `delayed` needs the
privilege to make network namespaces.
"""

import argparse
import inspect
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path

from support import instances, switch
from support.instances import Placed
from support.models import folder_name, variant_of
from support.timing import prompt_of

LARGE = "local/SmolLM2-1.7B-4bit"
SMALL, SMALL_4BIT = "local/SmolLM2-135M-bf16", "local/SmolLM2-135M-4bit"
#: One for each round. Both sizes of SmolLM2 answer them at length.
PROSE = [
    "Write a long story about a lighthouse keeper.",
    "Describe a walk through an old harbour town at dawn, in several paragraphs.",
    "Write an essay on how the printing press changed Europe.",
    "Explain to a curious child, at length, why the seasons change.",
    "Write a long letter to a friend about your first week on a farm.",
    "Tell the story of a fox who wanted to see the ocean.",
    "Write an essay about why people keep gardens.",
]
EDIT = "Rename the variable `node` to `server` in this code, and give the whole code:\n\n"
STREAMS = 8
#: A reply with more of its three-word runs repeated is a loop, which is easy to draft.
MOST_REPEATED = 0.15

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("models", type=Path)
parser.add_argument("cases", nargs="*", metavar="case")
parser.add_argument("--quick", action="store_true", help="two rounds of half the length")
parser.add_argument("--rounds", type=int)
arguments = parser.parse_intermixed_args()
faults = []
# A node times itself again after four idle seconds, since its own start slows the first attempt.
placed = partial(instances.placed, idle=5)


@dataclass
class Side:
    instance: Placed
    speculate: bool = False

    def reply(self, prompt, max_tokens, **fields):
        """The texts and the statistics of a reply that runs to `max_tokens`."""
        body = {
            "model": self.instance.model,
            "messages": [{"role": "user", "content": prompt}],
            "max_tokens": max_tokens,
            "temperature": 0,
            "speculate": self.speculate,
        }
        http = self.instance.node.http
        response = http.post("/bench/chat/completions", json=body | fields, timeout=600)
        answer = response.raise_for_status().json()
        texts = [choice["message"]["content"] for choice in answer["choices"]]
        return texts, answer["generation_stats"]


# Work takes a side, a round's number and a length, and gives texts and tokens a second.


def prose(side, number, tokens):
    texts, stats = side.reply(PROSE[number % len(PROSE)], tokens, use_prefix_cache=True)
    words = texts[0].split()
    runs = list(zip(words, words[1:], words[2:], strict=False))
    if len(set(runs)) < (1 - MOST_REPEATED) * len(runs):
        faults.append(f"this is a loop, not prose: {texts[0]!r}")
    return texts, stats["generation_tps"]


def editing(side, number, tokens):
    code = inspect.getsource(Placed.speculation_counts) + inspect.getsource(Placed.predicted)
    texts, stats = side.reply(EDIT + code, tokens, use_prefix_cache=True)
    return texts, stats["generation_tps"]


def random_tokens(side, number, tokens):
    """A greedy reply from random weights would repeat one token, and so read the same experts."""
    texts, stats = side.reply("Hi", tokens, temperature=1, seed=number)
    return texts, stats["generation_tps"]


def prefill(side, number, tokens):
    texts, stats = side.reply(prompt_of(tokens, seed=number), 1)
    return texts, stats["prompt_tps"]


def streams(side, number, tokens, count=STREAMS):
    """By the client's clock. The prompt is cached beforehand."""
    reply = partial(side.reply, PROSE[0], use_prefix_cache=True)
    reply(1)
    began = time.perf_counter()
    texts, _ = reply(tokens, n=count, temperature=0.8, seed=number)
    return texts, count * tokens / (time.perf_counter() - began)


def compare(name, work, tokens, side, base, rounds=5):
    """The sides take turns to go first, so that a drifting machine affects both alike."""
    if arguments.quick:
        rounds, tokens = 2, tokens // 2
    sides, rates = (side, base), ([], [])
    # The engine sizes its chunks and its drafts by the times of earlier steps.
    for each in sides:
        work(each, len(PROSE) - 1, tokens // 2 if work in (prefill, streams) else 64)
    for number in range(arguments.rounds or rounds):
        replies = [None, None]
        for index in (0, 1) if number % 2 else (1, 0):
            replies[index], rate = work(sides[index], number, tokens)
            rates[index].append(rate)
        check_alike(name, side, *replies)
    report(name, sides, rates, is_decode=work not in (prefill, streams))


def check_alike(name, side, texts, base_texts):
    for text, base_text in zip(texts, base_texts, strict=True):
        if text == base_text:
            continue
        at = next(at for at in count() if text[at : at + 1] != base_text[at : at + 1])
        message = f"{name}: after {at} characters, {text[at:][:30]!r} is {base_text[at:][:30]!r}"
        if side.instance.sharding == "Tensor":
            print(f"{message}; a tensor split rounds its sums differently")
        else:
            faults.append(message)


def spread(ratios):
    return f"{statistics.median(ratios):.2f} times ({min(ratios):.2f} to {max(ratios):.2f})"


def report(name, sides, rates, is_decode):
    ratios = [rate / base_rate for rate, base_rate in zip(*rates, strict=True)]
    print(f"{name}: {spread(ratios)}")
    for label, side, own in zip(("with", "without"), sides, rates, strict=True):
        instance, rate = side.instance, statistics.median(own)
        notes = [f"{rate:.1f} tokens/s"]
        if is_decode:
            predicted = instance.predicted(speculate=side.speculate)
            notes.append(f"predicted {predicted:.1f} ({predicted / rate - 1:+.0%})")
        if len(instance.shards) > 1 and instance.sharding == "Pipeline":
            notes.append(f"layers {instance.layers()}")
        if side.speculate:
            counts = instance.speculation_counts().items()
            notes += [f"{number} {what.replace('_', ' ')}" for what, number in counts]
        print(f"    {label:8}{', '.join(notes)}", flush=True)


def against_no_speculation(name, work, tokens, model, *, rounds=5, models=None, **layout):
    with placed(models or arguments.models, model, **{"threads": 2} | layout) as instance:
        compare(name, work, tokens, Side(instance, speculate=True), Side(instance), rounds)


def against_one_rank(name, work, tokens, *, rounds=5, sharding="Pipeline", draft=None):
    on_nodes = partial(placed, arguments.models, LARGE, draft=draft)
    with on_nodes() as one, on_nodes(ranks=2, sharding=sharding) as two:
        sides = (Side(instance, speculate=bool(draft)) for instance in (two, one))
        compare(f"{name}, two ranks of one thread against one", work, tokens, *sides, rounds)


def ceiling():
    """What two ranks can gain at most on this host, whose cores share memory and more."""
    on_node = partial(placed, arguments.models, LARGE)
    with on_node() as first, on_node() as second, ThreadPoolExecutor() as threads:
        sides = [Side(first), Side(second)]
        # A pipeline divides a batch, and each half reads all the weights.
        half_batch = partial(streams, count=STREAMS // 2)
        cases = [(prefill, prefill, 256), (prose, prose, 24), (streams, half_batch, 16)]
        for work, shared, tokens in cases:
            ratios = []
            for number in range(1 + (arguments.rounds or 5)):
                _, alone = work(sides[number % 2], number, tokens)
                together = threads.map(partial(shared, number=number, tokens=tokens), sides)
                ratios.append(sum(rate for _, rate in together) / alone)
            print(f"Two instances at once against one, {work.__name__}: {spread(ratios[1:])}")


def delayed():
    if not switch.is_available():
        print("delayed: skipped, since it needs network namespaces and TAP devices")
        return
    name = "Three ranks at 15 ms, 135M drafted by its 4-bit copy, against no speculation"
    layout = {"ranks": 3, "threads": 1, "delay": 0.015, "draft": SMALL_4BIT}
    against_no_speculation(name, prose, 64, SMALL, **layout)


def useless_draft():
    """The 135M model with its embedding shuffled: it costs the same, and is never right."""
    import mlx.core as mx

    from support import tiny

    with tempfile.TemporaryDirectory() as models:
        root = Path(models)
        variant_of((arguments.models / folder_name(LARGE)).resolve(), root, LARGE)
        source = (arguments.models / folder_name(SMALL_4BIT)).resolve()
        folder = variant_of(source, root, "local/useless")
        weights = dict(mx.load(str(source / "model.safetensors")))
        for name in (name for name in weights if "embed_tokens" in name):
            weights[name] = mx.roll(weights[name], 1000, axis=0)
        (folder / "model.safetensors").unlink()
        tiny.save(folder, weights)
        name = "1.7B drafted by a useless model, against no speculation"
        against_no_speculation(name, prose, 96, LARGE, models=root, draft="local/useless")


def experts():
    """Each draft token reads experts of its own. Random drafts are right only by luck."""
    from cpu import write_experts

    from models.cases import CASES
    from support import tiny

    with tempfile.TemporaryDirectory() as models:
        write_experts(Path(models, "local--experts"))
        config = CASES["qwen3"].config | {"max_position_embeddings": 4096}
        tiny.write(Path(models, "local--draft"), config)
        name = "Experts drafted by a tiny model, against no speculation"
        options = {"models": models, "draft": "local/draft", "rounds": 9}
        against_no_speculation(name, random_tokens, 128, "local/experts", **options)


def speculating(name, work, tokens, model, **options):
    name = f"{name}, against no speculation"
    return partial(against_no_speculation, name, work, tokens, model, **options)


CASES = {
    "ceiling": ceiling,
    "delayed": delayed,
    "drafted_pipeline": partial(
        against_one_rank, "1.7B drafted by 135M on prose", prose, 64, draft=SMALL_4BIT
    ),
    "pipeline_decode": partial(against_one_rank, "Pipeline decode", prose, 32, rounds=7),
    "pipeline_prefill": partial(against_one_rank, "Pipeline prefill", prefill, 512, rounds=3),
    "pipeline_streams": partial(against_one_rank, "Eight streams", streams, 32, rounds=3),
    "tensor_decode": partial(against_one_rank, "Tensor decode", prose, 32, sharding="Tensor"),
    "tensor_prefill": partial(
        against_one_rank, "Tensor prefill", prefill, 512, rounds=3, sharding="Tensor"
    ),
    "lookup_prose": speculating("Prompt lookup on prose", prose, 96, LARGE),
    "useless_draft": useless_draft,
    "slow_draft": speculating(
        "4-bit 135M drafted by its slower original", prose, 96, SMALL_4BIT, draft=SMALL, rounds=14
    ),
    "experts": experts,
    "lookup_editing": speculating("Prompt lookup, editing code", editing, 96, LARGE, rounds=3),
    "draft_editing": speculating(
        "1.7B drafted by 135M, editing code", editing, 96, LARGE, draft=SMALL_4BIT, rounds=3
    ),
    "draft_prose": speculating("1.7B drafted by 135M on prose", prose, 64, LARGE, draft=SMALL_4BIT),
}

if __name__ == "__main__":
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no case is called {', '.join(unknown)}; there are {', '.join(CASES)}")
    for case in arguments.cases or CASES:
        CASES[case]()
    sys.exit("\n".join(dict.fromkeys(faults)) or None)
