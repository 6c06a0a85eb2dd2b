"""Compares a decode step on MLX's operations, the path that a GPU runs, with a step of mlx-lm's
`BatchGenerator`.

    PYTHONPATH=tests uv run python tests/bench/graphs.py

Host time is the CPU time of the thread that builds and queues steps. MLX computes on another.
"""

import argparse
import tempfile
from itertools import product
from pathlib import Path
from statistics import median

from models.cases import CASES
from support import graphs

PRODUCTS = ("exo", "mlx-lm")
#: Each is the median of the steps, and is given for both products.
FIGURES = {
    "Primitives": lambda step: step.primitives.total(),
    "Waits": lambda step: step.waits,
    "Cache copies": lambda step: step.copies,
    "Host ms": lambda step: step.host_seconds * 1e3,
}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.split("\n\n")[0])
    parser.add_argument("--models", nargs="+", choices=graphs.KINDS, default=list(graphs.KINDS))
    parser.add_argument("--streams", nargs="+", type=int, default=[1, 8, 32])
    parser.add_argument("--penalties", nargs="+", choices=["no", "yes"], default=["no", "yes"])
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--differences", action="store_true", help="list them by primitive")
    return parser.parse_args()


def measure(arguments, root):
    """The steps of each product under each load. The products take turns."""
    spy, loads = graphs.build_spy(root), []
    for kind in arguments.models:
        folder = graphs.write_model(root / kind, CASES[graphs.KINDS[kind]], arguments.layers)
        for streams, penalties in product(arguments.streams, arguments.penalties):
            loads.append(graphs.Load(folder, streams, penalties == "yes"))
    results = {load: {name: [] for name in PRODUCTS} for load in loads}
    for name in PRODUCTS * arguments.rounds:
        for load, steps in graphs.trace(spy, name, loads).items():
            results[load][name] += steps
    return results


def main():
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory() as root:
        results = measure(arguments, Path(root))
    print("Each figure is exo's, then mlx-lm's.\n")
    print(f"| Model | Streams | Penalties | {' | '.join(FIGURES)} |")
    print("|---|--:|---|" + "--:|" * len(FIGURES))
    for load, steps in results.items():
        cells = [load.folder.name, str(load.streams), "yes" if load.penalties else "no"]
        for figure in FIGURES.values():
            medians = [round(median(map(figure, steps[name])), 2) for name in PRODUCTS]
            cells.append(" / ".join(f"{value:g}" for value in medians))
        print(f"| {' | '.join(cells)} |")
        if arguments.differences:
            ours, theirs = (steps[name][-1].primitives for name in PRODUCTS)
            print(f"    more: {dict(ours - theirs)}\n    fewer: {dict(theirs - ours)}")


if __name__ == "__main__":
    main()
