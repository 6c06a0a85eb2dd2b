"""What this node's API has served and its schedulers have done, for Prometheus."""

import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from typing import TYPE_CHECKING

from exo_rs import State
from exo_rs.types import Event, Failed, Finished, SchedulerStats

if TYPE_CHECKING:
    from prometheus_client import Metric

FIRST_TOKEN_BUCKETS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
SPEED_BUCKETS = (1, 2, 5, 10, 20, 50, 100, 200, 500)
IMAGE_BUCKETS = (1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800)
OUTCOMES = ("stop", "length", "tool_calls", "failed", "abandoned")
SCHEDULER_LABELS = ["model", "instance_id"]


class _Histogram:
    def __init__(self, bounds: tuple[float, ...]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def add(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self.sum += value

    def buckets(self) -> list[tuple[str, float]]:
        bounds = [*map(str, self._bounds), "+Inf"]
        return list(zip(bounds, accumulate(self._counts), strict=True))


class Metrics:
    """Plain counters. prometheus-client is slow to import, so that waits for the first scrape."""

    def __init__(self) -> None:
        self.open: set[Tally] = set()
        self.outcomes = Counter(dict.fromkeys(OUTCOMES, 0))
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self.completion_tokens = 0
        self.cache_hits = 0
        self.first_token = _Histogram(FIRST_TOKEN_BUCKETS)
        self.speed = _Histogram(SPEED_BUCKETS)
        self.images = 0
        self.image_time = _Histogram(IMAGE_BUCKETS)

    def add_reply(self, finish: Finished) -> None:
        usage = finish["usage"]
        self.prompt_tokens += usage["prompt_tokens"]
        self.cached_tokens += usage["cached_tokens"]
        self.completion_tokens += usage["completion_tokens"]
        if usage["cached_tokens"]:
            self.cache_hits += 1
        if speed := finish["stats"]["generation_tps"]:
            self.speed.add(speed)

    def text(self, state: State, schedulers: list[SchedulerStats]) -> bytes:
        from prometheus_client import generate_latest

        return generate_latest(_Scrape(self, state, schedulers))


class _Scrape:
    """A collector, in prometheus-client's terms."""

    def __init__(self, metrics: Metrics, state: State, schedulers: list[SchedulerStats]) -> None:
        self._metrics = metrics
        self._state = state
        self._schedulers = schedulers

    def collect(self) -> Iterator["Metric"]:
        yield from self._requests()
        yield from self._scheduler_gauges()
        yield from self._scheduler_counters()
        yield from self._cluster()

    def _requests(self) -> Iterator["Metric"]:
        from prometheus_client.core import CounterMetricFamily as Total
        from prometheus_client.core import GaugeMetricFamily as Gauge
        from prometheus_client.core import HistogramMetricFamily as Histogram

        metrics = self._metrics
        generating = sum(tally.generating for tally in metrics.open)
        waiting = len(metrics.open) - generating
        yield Gauge("exo_requests_waiting", "Replies that have no token yet.", waiting)
        yield Gauge("exo_requests_generating", "Replies in progress.", generating)

        outcomes = Total("exo_requests", "Replies that have ended.", labels=["outcome"])
        for outcome, count in metrics.outcomes.items():
            outcomes.add_metric([outcome], count)
        yield outcomes

        for name, about, count in [
            ("prompt_tokens", "Prompt tokens of finished replies.", metrics.prompt_tokens),
            ("cached_tokens", "Prompt tokens from the prefix cache.", metrics.cached_tokens),
            ("completion_tokens", "Tokens of finished replies.", metrics.completion_tokens),
            ("cache_hits", "Finished replies that used the prefix cache.", metrics.cache_hits),
            ("images", "Pictures that were made.", metrics.images),
        ]:
            yield Total(f"exo_{name}", about, count)
        for name, about, histogram in [
            ("first_token_seconds", "Time from a request to its first token.", metrics.first_token),
            ("tokens_per_second", "Speed of replies.", metrics.speed),
            ("image_seconds", "Time spent on a picture.", metrics.image_time),
        ]:
            yield Histogram(f"exo_{name}", about, histogram.buckets(), histogram.sum)

    def _scheduler_gauges(self) -> Iterator["Metric"]:
        from prometheus_client.core import GaugeMetricFamily

        def gauge(name: str, about: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"exo_{name}", about, labels=SCHEDULER_LABELS)

        running = gauge("num_requests_running", "Requests with a place in the batch.")
        waiting = gauge("num_requests_waiting", "Requests queued or preempted.")
        capacity = gauge("kv_cache_capacity_bytes", "Cache memory of the fullest rank.")
        usage = gauge("kv_cache_usage_perc", "Share of it that running requests hold, 0 to 1.")
        prefixes = gauge("prefix_cache_usage_perc", "Share of it in cached prefixes, 0 to 1.")
        for stats in self._schedulers:
            labels = _labels(stats)
            running.add_metric(labels, stats["num_running"])
            waiting.add_metric(labels, stats["num_waiting"])
            capacity.add_metric(labels, stats["capacity_bytes"])
            capacity_bytes = max(stats["capacity_bytes"], 1)
            usage.add_metric(labels, stats["running_bytes"] / capacity_bytes)
            prefixes.add_metric(labels, stats["prefix_cache_bytes"] / capacity_bytes)
        yield from (running, waiting, capacity, usage, prefixes)

    def _scheduler_counters(self) -> Iterator["Metric"]:
        from prometheus_client.core import CounterMetricFamily

        def counter(name: str, about: str, *labels: str) -> CounterMetricFamily:
            return CounterMetricFamily(f"exo_{name}", about, labels=[*SCHEDULER_LABELS, *labels])

        queries = counter("prefix_cache_queries", "Prompt tokens looked up in the prefix cache.")
        hits = counter("prefix_cache_hits", "Prompt tokens that were not computed here.", "tier")
        preemptions = counter("num_preemptions", "Times that a request lost its place.")
        drafts = counter("spec_decode_num_drafts", "Drafts that were verified.")
        proposed = counter("spec_decode_num_draft_tokens", "Draft tokens proposed.")
        accepted = counter("spec_decode_num_accepted_tokens", "Draft tokens accepted.")
        overlapped = counter("spec_decode_num_overlapped_runs", "Runs sent before a verdict.")
        void = counter("spec_decode_num_void_runs", "Those that the verdict made void.")
        for stats in self._schedulers:
            labels = _labels(stats)
            queries.add_metric(labels, stats["queried_tokens"])
            hits.add_metric([*labels, "memory"], stats["memory_hit_tokens"])
            hits.add_metric([*labels, "disk"], stats["disk_hit_tokens"])
            hits.add_metric([*labels, "linked"], stats["linked_hit_tokens"])
            preemptions.add_metric(labels, stats["preemptions"])
            drafts.add_metric(labels, stats["drafts"])
            proposed.add_metric(labels, stats["draft_tokens"])
            accepted.add_metric(labels, stats["accepted_tokens"])
            overlapped.add_metric(labels, stats["overlapped_runs"])
            void.add_metric(labels, stats["void_runs"])
        yield from (queries, hits, preemptions, drafts, proposed, accepted, overlapped, void)

    def _cluster(self) -> Iterator["Metric"]:
        from prometheus_client.core import GaugeMetricFamily as Gauge

        placed = [instance for instance in self._state.instances() if instance["nodes"]]
        yield Gauge("exo_nodes", "Nodes in the topology.", len(self._state.nodes))
        yield Gauge("exo_instances", "Placed instances.", len(placed))
        total = Gauge("exo_memory_total_bytes", "RAM total.", labels=["node"])
        available = Gauge("exo_memory_available_bytes", "RAM available.", labels=["node"])
        for node, memory in self._state.memory().items():
            total.add_metric([node], memory["total"])
            available.add_metric([node], memory["available"])
        yield total
        yield available


def _labels(stats: SchedulerStats) -> list[str]:
    return [stats["model"], stats["instance_id"]]


class Tally:
    """Counts one reply, from its request until `close`."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._began = time.monotonic()
        self.generating = False
        self._has_images = False
        metrics.open.add(self)

    def observe(self, event: Event | Failed) -> None:
        if event["type"] == "token":
            if not self.generating:
                self.generating = True
                self._metrics.first_token.add(time.monotonic() - self._began)
        elif event["type"] in ("embedding", "score", "image_progress"):
            self.generating = True
        elif event["type"] == "image":
            self._has_images = True
            self._metrics.images += 1
            self._metrics.image_time.add(event["seconds"])
        elif event["type"] == "finished":
            # A picture's tokens would swamp those of text.
            if not self._has_images:
                self._metrics.add_reply(event)
            self.close(event["reason"])
        elif event["type"] == "failed":
            self.close("failed")

    def close(self, outcome: str = "abandoned") -> None:
        if self in self._metrics.open:
            self._metrics.open.remove(self)
            self._metrics.outcomes[outcome] += 1
