"""The energy that the cluster used during one benchmark request."""

import json
import time
from collections import defaultdict
from itertools import pairwise

from exo.api.errors import JsonObject
from exo_rs import Node

SAMPLE_PERIOD_SECONDS = 1.0

#: Seconds since the request began, and watts.
Sample = tuple[float, float]


def _joules(samples: list[Sample], start: float, end: float) -> float:
    steps = ((t0, t1, w0 + w1) for (t0, w0), (t1, w1) in pairwise(samples))
    return sum((t1 - t0) * watts / 2 for t0, t1, watts in steps if start <= t0 and t1 <= end)


class PowerMeter:
    """Integrates each node's `sysPower`, before the first token and after it."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._began = time.monotonic()
        self._samples: defaultdict[str, list[Sample]] = defaultdict(list)
        self._first_token: float | None = None
        self._sample()

    def _sample(self) -> float:
        self._sampled = now = time.monotonic() - self._began
        for node_id, system in json.loads(self._node.state_json())["nodeSystem"].items():
            self._samples[node_id].append((now, system["sysPower"]))
        return now

    def observe(self, *, generating: bool) -> None:
        if generating and self._first_token is None:
            self._first_token = self._sample()
        elif time.monotonic() - self._began >= self._sampled + SAMPLE_PERIOD_SECONDS:
            self._sample()

    def report(self) -> JsonObject:
        end = self._sample()
        split = end if self._first_token is None else self._first_token
        nodes: list[JsonObject] = [
            {"node_id": node_id, "samples": len(samples), "avg_sys_power": 0.0}
            for node_id, samples in self._samples.items()
        ]
        report: JsonObject = {"elapsed_seconds": end, "nodes": nodes, "total_energy_joules": 0.0}
        for phase, start, stop in (("prefill", 0.0, split), ("generation", split, end)):
            seconds, total = stop - start, 0.0
            for node in nodes:
                joules = _joules(self._samples[node["node_id"]], start, stop)
                node[f"{phase}_energy_joules"] = joules
                node[f"{phase}_avg_sys_power"] = joules / seconds if seconds else 0.0
                node["avg_sys_power"] += joules / end
                total += joules
            report[f"{phase}_seconds"] = seconds
            report[f"{phase}_energy_joules"] = total
            report[f"{phase}_avg_sys_power_watts"] = total / seconds if seconds else 0.0
            report["total_energy_joules"] += total
        return report | {"total_avg_sys_power_watts": report["total_energy_joules"] / end}
