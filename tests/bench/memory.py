"""Fills four models on a node with 1,000 MiB, and reports what their runners really hold.

    PYTHONPATH=tests uv run python tests/bench/memory.py

It needs Linux. The figures are anonymous resident memory, sampled every 10 ms.
"""

import tempfile
from contextlib import closing
from pathlib import Path

from support import filling
from support.filling import MIB
from support.nodes import Cluster


def main() -> None:
    print(f"{'':<32} {'peak':>8} {'after':>8}   MiB, of {filling.ROOM_MIB}")
    for kernels in ("on", "off"):
        with (
            tempfile.TemporaryDirectory() as folder,
            closing(Cluster(Path(folder), quiet=True)) as cluster,
        ):
            for stage in filling.fill_four_models(cluster, Path(folder) / "models", kernels):
                name = f"kernels {kernels}: {stage.name}"
                print(f"{name:<32} {stage.peak / MIB:8.0f} {stage.after / MIB:8.0f}")


if __name__ == "__main__":
    main()
