"""`--report`: the findings with versions and hardware, fit to be shown to strangers."""

import os
import platform
import sys
from dataclasses import replace
from pathlib import Path

import exo_rs
from exo.cli.doctor.finding import Finding
from exo_rs import _mlx

#: Those that change how a model computes. None holds a secret or an address.
VARIABLES = ("EXO_CPU_KERNELS", "EXO_DEVICE", "EXO_THREADS", "EXO_FAST_SYNCH", "EXO_WIRE_MEMORY")


def machine() -> dict[str, str]:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    settings = [f"{name}={os.environ[name]}" for name in VARIABLES if name in os.environ]
    return {
        "exo": exo_rs.__version__,
        "Python": platform.python_version(),
        "MLX": _mlx.describe(),
        "System": platform.platform(),
        "CPU": f"{_processor()}, {os.cpu_count()} cores",
        "Memory": f"{memory / 2**30:.1f} GiB",
        "Variables": " ".join(settings) or "none",
    }


def _processor() -> str:
    """A Mac's chip is named by its `device` finding."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(": ")[2] for line in lines if line.startswith(("model name", "Model")))
    return next(names, platform.machine())


def without_paths(finding: Finding) -> Finding:
    """For what MLX and the self-test found. A remedy may hold the address that exo came from."""
    detail = finding.detail
    for folder, stand_in in ((sys.prefix, "ENV"), (os.path.expanduser("~"), "~")):
        if len(folder) > 1:
            detail = detail.replace(folder, stand_in)
    return replace(finding, detail=detail, remedy=None)


def status_only(finding: Finding) -> Finding:
    """For what was found of the network and the disks, which names machines and folders."""
    return replace(finding, detail="", remedy=None)
