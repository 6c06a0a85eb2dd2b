"""Whether MLX loads, and what would compute."""

import json
import os
import signal
import subprocess
import sys
from argparse import Namespace

from exo.cli import nvidia
from exo.cli.doctor.finding import Finding
from exo_rs import _mlx

DEADLINE_SECONDS = 60
#: A child, since a library that does not suit the machine can crash.
DESCRIBE_DEVICE = [sys.executable, "-P", "-m", "exo.runner", "--device"]


def check(arguments: Namespace) -> list[Finding]:
    if arguments.worker is False:
        return [Finding("mlx", "skip", "a node with --no-worker needs none")]
    if problem := _mlx.problem():
        detail, _, remedy = problem.rpartition("; ")
        return [Finding("mlx", "fail", detail, f"{remedy}, or start the node with --no-worker")]
    installed = Finding("mlx", "ok", f"{_mlx.VERSION}, for {', '.join(_mlx.backends())}")
    return [installed, *_kernels(arguments)]


def environment(arguments: Namespace) -> dict[str, str]:
    """For a child that computes as the node's runners would."""
    return os.environ | ({"EXO_THREADS": str(arguments.threads)} if arguments.threads else {})


def _kernels(arguments: Namespace) -> list[Finding]:
    try:
        child = subprocess.run(
            DESCRIBE_DEVICE,
            env=environment(arguments),
            input="",
            capture_output=True,
            errors="replace",
            timeout=DEADLINE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return [_failure(f"MLX did not load in {DEADLINE_SECONDS} s")]
    if child.returncode < 0:
        return [_failure(f"loading MLX crashed: {signal.strsignal(-child.returncode)}")]
    if child.returncode:
        return [_failure(child.stderr.strip().rpartition("\n")[2])]
    device = json.loads(child.stdout.splitlines()[-1])
    facts = [device["name"], device["architecture"]]
    if device["working_set"]:
        facts.append(f"a working set of {device['working_set'] / 2**30:.1f} GiB")
    described = Finding("device", "ok", ", ".join(filter(None, facts)) or "MLX gives it no name")
    return [described, judge(device["backend"], _mlx.backends(), nvidia.idle_gpu())]


def _failure(cause: str) -> Finding:
    if variable := next((name for name in ("EXO_CPU_KERNELS", "EXO_DEVICE") if name in cause), ""):
        remedy = f"correct or unset {variable}"
    elif "libcuda.so" in cause or cause.startswith("MLX failed: cuda"):
        remedy = f"check NVIDIA's driver, or run `{_mlx.install_command('mlx')}` to use the CPU"
    else:
        remedy = f"run `{_mlx.install_command()} --reinstall`"
    return Finding("kernels", "fail", cause, remedy)


def judge(in_use: str, backends: list[str], idle: nvidia.IdleGpu | None) -> Finding:
    """`in_use` is in the words of `Model.backend`."""
    if "GPU" in in_use:
        return Finding("kernels", "ok", in_use)
    if backends != ["MlxCpu"]:
        fault = "this MLX is built for a GPU, and finds none"
        remedy = "check the GPU's driver, and that this process may use the device"
    elif idle:
        fault, remedy = idle.problem, idle.remedy
    elif in_use.startswith("MLX"):
        fault, remedy = "exo's own kernels are much faster", "unset EXO_CPU_KERNELS"
    elif in_use.startswith("portable"):
        fault = "these use no vector instructions, and are slow"
        remedy = "unset EXO_CPU_KERNELS; in a virtual machine, pass the host's CPU type through"
    else:
        return Finding("kernels", "ok", in_use)
    return Finding("kernels", "warn", f"{in_use}: {fault}", remedy)
