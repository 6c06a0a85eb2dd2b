"""What this node's API has served, in Prometheus's text format."""

import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate

from exo.state import JsonObject

FIRST_TOKEN_BUCKETS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
SPEED_BUCKETS = (1, 2, 5, 10, 20, 50, 100, 200, 500)
OUTCOMES = ("stop", "length", "tool_calls", "failed", "abandoned")


def _family(
    name: str, kind: str, about: str, samples: Iterable[tuple[str, float]]
) -> Iterator[str]:
    yield f"# HELP exo_{name} {about}\n# TYPE exo_{name} {kind}\n"
    yield from (f"exo_{name}{suffix} {value}\n" for suffix, value in samples)


def _label(name: str, value: object) -> str:
    text = str(value).replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
    return f'{{{name}="{text}"}}'


class _Histogram:
    def __init__(self, bounds: tuple[float, ...]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def add(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def samples(self) -> Iterator[tuple[str, float]]:
        for bound, count in zip((*self._bounds, "+Inf"), accumulate(self._counts), strict=True):
            yield f"_bucket{_label('le', bound)}", count
        yield from (("_sum", self._sum), ("_count", sum(self._counts)))


class Metrics:
    def __init__(self) -> None:
        self.open: set[Tally] = set()
        self.outcomes = Counter(dict.fromkeys(OUTCOMES, 0))
        self.tokens: Counter[str] = Counter()
        self.cache_hits = 0
        self.first_token = _Histogram(FIRST_TOKEN_BUCKETS)
        self.speed = _Histogram(SPEED_BUCKETS)

    def text(self, state: JsonObject) -> str:
        waiting = sum(not tally.generating for tally in self.open)
        gauges = {
            "requests_waiting": ("Replies that have no token yet.", waiting),
            "requests_generating": ("Replies in progress.", len(self.open) - waiting),
            "nodes": ("Nodes in the topology.", len(state["topology"]["nodes"])),
            "instances": ("Placed instances.", len(state["instances"])),
        }
        counters = {
            "prompt_tokens": "Prompt tokens of finished replies.",
            "cached_tokens": "Prompt tokens that came from the prefix cache.",
            "completion_tokens": "Tokens of finished replies.",
        }
        outcomes = [(_label("outcome", name), count) for name, count in self.outcomes.items()]
        families = [
            _family("requests_total", "counter", "Replies that have ended.", outcomes),
            _family(
                "first_token_seconds",
                "histogram",
                "Time from a request to its first token.",
                self.first_token.samples(),
            ),
            _family(
                "cache_hits_total",
                "counter",
                "Finished replies whose prompt began in the prefix cache.",
                [("", self.cache_hits)],
            ),
            _family("tokens_per_second", "histogram", "Speed of replies.", self.speed.samples()),
        ]
        for name, (about, value) in gauges.items():
            families.append(_family(name, "gauge", about, [("", value)]))
        for name, about in counters.items():
            families.append(_family(f"{name}_total", "counter", about, [("", self.tokens[name])]))
        for name, key in (("total", "ramTotal"), ("available", "ramAvailable")):
            nodes = state["nodeMemory"].items()
            sizes = [(_label("node", node), memory[key]["inBytes"]) for node, memory in nodes]
            families.append(_family(f"memory_{name}_bytes", "gauge", f"RAM {name}.", sizes))
        return "".join(line for family in families for line in family)


class Tally:
    """Counts one reply, from its request until `close`."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._began = time.monotonic()
        self.generating = False
        metrics.open.add(self)

    def observe(self, event: JsonObject) -> None:
        match event["type"]:
            case "token" if not self.generating:
                self.generating = True
                self._metrics.first_token.add(time.monotonic() - self._began)
            case "embedding":
                self.generating = True
            case "finished":
                self._metrics.tokens.update(event["usage"])
                self._metrics.cache_hits += event["usage"]["cached_tokens"] > 0
                if speed := event["stats"]["generation_tps"]:
                    self._metrics.speed.add(speed)
                self.close(event["reason"])
            case "failed":
                self.close("failed")

    def close(self, outcome: str = "abandoned") -> None:
        if self in self._metrics.open:
            self._metrics.open.remove(self)
            self._metrics.outcomes[outcome] += 1
