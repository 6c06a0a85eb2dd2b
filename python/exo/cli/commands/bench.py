"""`exo bench`: how fast the cluster runs a model, measured through its API."""

import json
import random
import statistics
import time
from argparse import Namespace
from collections.abc import Callable

from rich.console import Console
from rich.table import Table

from exo.cli.client import Client
from exo.cli.local_node import connect
from exo.cli.models import link_if_path, obtain
from exo.state import JsonObject

#: With a space before it, each is one token in the common vocabularies.
WORDS = ("the", "of", "and", "house", "water", "green", "light", "under", "old", "road")


def _cases(client: Client, arguments: Namespace) -> dict[str, Callable[[], float]]:
    def reply(prompt: str, tokens: int, **fields: object) -> JsonObject:
        messages = [{"role": "user", "content": prompt}]
        body = {"model": arguments.model, "messages": messages, "max_tokens": tokens} | fields
        return dict(client.call("POST", "/bench/chat/completions", body, patient=True))

    def statistic(name: str, prompt: str, tokens: int) -> float:
        return float(reply(prompt, tokens)["generation_stats"][name])

    # The first reply loads the model, and shows how many tokens its template adds.
    template = reply("Hi", 1)["generation_stats"]["prompt_tokens"] - 1
    words = max(1, arguments.prompt_tokens - template)

    def concurrent() -> float:
        # With the prompt cached, nearly all of the time is decoding, on however many instances.
        reply("Hi", 1, use_prefix_cache=True)
        began = time.perf_counter()
        reply("Hi", arguments.max_tokens, n=arguments.streams, use_prefix_cache=True)
        return float(arguments.streams * arguments.max_tokens / (time.perf_counter() - began))

    return {
        "prefill": lambda: statistic("prompt_tps", " ".join(random.choices(WORDS, k=words)), 1),
        "decode": lambda: statistic("generation_tps", "Hi", arguments.max_tokens),
        "concurrent": concurrent,
    }


def measure(client: Client, arguments: Namespace) -> None:
    rates: dict[str, list[float]] = {}
    with Console(stderr=True).status("loading the model") as status:
        for name, case in _cases(client, arguments).items():
            for done in range(arguments.rounds):
                status.update(f"{name}, round {done + 1} of {arguments.rounds}")
                rates.setdefault(name, []).append(case())
    if arguments.json:
        return print(json.dumps({f"{name}_tps": rounds for name, rounds in rates.items()}))
    labels = (
        f"prefill, {arguments.prompt_tokens} tokens",
        "decode, 1 stream",
        f"decode, {arguments.streams} streams in all",
    )
    table = Table("CASE", "TOKENS/S", "RANGE", box=None, pad_edge=False)
    for label, rounds in zip(labels, rates.values(), strict=True):
        spread = f"{min(rounds):.1f} to {max(rounds):.1f}"
        table.add_row(label, f"{statistics.median(rounds):.1f}", spread)
    Console(highlight=False).print(table)


def bench(arguments: Namespace) -> None:
    with connect(arguments) as client:
        arguments.model = link_if_path(client, arguments.model)
        obtain(client, arguments.model)
        measure(client, arguments)
