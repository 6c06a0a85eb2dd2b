"""Compares a decode step on MLX's operations, the path that a GPU runs, with mlx-lm's.

    PYTHONPATH=tests uv run python tests/bench/graphs.py

Host time is the CPU time of the thread that builds and queues steps. MLX computes on another.
"""

import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import median

from models.cases import CASES
from support import graphs

ROUNDS = 5


def figures(calls):
    steps = graphs.steps(calls)
    times = [after["host_seconds"] - before["host_seconds"] for before, after in pairwise(steps)]
    primitives = median(step["primitives"].total() for step in steps)
    return primitives, median(step["copies"] for step in steps), median(times) * 1e3


def main():
    print("| Model | Product | Primitives | Cache copies | Host ms |\n|---|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as root:
        spy = graphs.build_spy(Path(root))
        for name in graphs.KINDS.values():
            folder = graphs.write_model(Path(root, name), CASES[name])
            rounds = {"exo": [], "mlx-lm": []}
            for product in list(rounds) * ROUNDS:
                rounds[product].append(figures(graphs.trace(spy, product, folder)))
            for product, results in rounds.items():
                primitives, copies, host = map(median, zip(*results, strict=True))
                print(f"| {name} | {product} | {primitives:g} | {copies:g} | {host:.2f} |")


if __name__ == "__main__":
    main()
