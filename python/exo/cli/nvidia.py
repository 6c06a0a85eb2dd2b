"""Notices an NVIDIA GPU that the installed MLX cannot use."""

import subprocess
from dataclasses import dataclass

from exo_rs import _mlx

DEADLINE_SECONDS = 5
QUERY = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
#: What MLX's CUDA wheels ask for: the least compute capability, and each one's least driver.
LEAST_CAPABILITY = 7.5
EXTRAS = {"mlx-cuda13": 580, "mlx-cuda12": 550}


@dataclass(frozen=True)
class IdleGpu:
    problem: str
    remedy: str


def idle_gpu() -> IdleGpu | None:
    """Runs nvidia-smi only where the CPU's MLX is installed."""
    if _mlx.backends() != ["MlxCpu"] or _mlx.is_cpu_wanted():
        return None
    try:
        listing = subprocess.run(
            QUERY, input="", capture_output=True, errors="replace", timeout=DEADLINE_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return judge(listing.stdout)


def judge(listing: str) -> IdleGpu | None:
    """Of the first GPU in nvidia-smi's answer, which is the one that MLX takes."""
    try:
        name, driver, capability = listing.partition("\n")[0].rsplit(", ", 2)
        major, is_supported = int(driver.partition(".")[0]), float(capability) >= LEAST_CAPABILITY
    except ValueError:
        return None
    if not is_supported:
        return None
    problem = f"the installed MLX uses only the CPU, and not this machine's {name}"
    for extra, least in EXTRAS.items():
        if major >= least:
            return IdleGpu(problem, f"run `{_mlx.install_command(extra)}`")
    extra, least = next(iter(EXTRAS.items()))
    upgrade = f"upgrade NVIDIA's driver from {driver} to {least} or later"
    return IdleGpu(problem, f"{upgrade}, and run `{_mlx.install_command(extra)}`")
