"""Whether MLX loads, and what would compute."""

import shutil
import signal
import subprocess
import sys
from argparse import Namespace

from exo.cli.doctor.finding import Finding
from exo_rs import _mlx

DEADLINE_SECONDS = 60
#: Runs in a child, as a runner does, since a library that does not suit the machine can crash.
LOAD = """
import sys
from exo_rs import ExoError, _native
try:
    print(_native._backend({threads}))
except ExoError as error:
    sys.exit(error.message)
"""


def check(arguments: Namespace) -> list[Finding]:
    if arguments.worker is False:
        return [Finding("mlx", "skip", "a node with --no-worker needs none")]
    if problem := _mlx.problem():
        detail, _, remedy = problem.rpartition("; ")
        return [Finding("mlx", "fail", detail, f"{remedy}, or start the node with --no-worker")]
    installed = Finding("mlx", "ok", f"{_mlx.VERSION}, for {', '.join(_mlx.backends())}")
    return [installed, _kernels(arguments.threads)]


def _kernels(threads: int | None) -> Finding:
    command = [sys.executable, "-P", "-c", LOAD.format(threads=threads)]
    reinstall = f"run `{_mlx.INSTALL_COMMAND} --reinstall`"
    try:
        child = subprocess.run(
            command, input="", capture_output=True, errors="replace", timeout=DEADLINE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return Finding("kernels", "fail", f"MLX did not load in {DEADLINE_SECONDS} s", reinstall)
    if child.returncode < 0:
        cause = signal.strsignal(-child.returncode)
        return Finding("kernels", "fail", f"loading MLX crashed: {cause}", reinstall)
    if child.returncode:
        cause = child.stderr.strip().rpartition("\n")[2]
        remedy = "correct or unset EXO_CPU_KERNELS" if "instruction set" in cause else reinstall
        return Finding("kernels", "fail", cause, remedy)
    return judge(child.stdout.strip(), _mlx.backends(), has_nvidia=bool(shutil.which("nvidia-smi")))


def judge(in_use: str, backends: list[str], *, has_nvidia: bool) -> Finding:
    """`in_use` is in the words of `Model.backend`."""
    if "GPU" in in_use:
        return Finding("kernels", "ok", in_use)
    if backends != ["MlxCpu"]:
        fault = "this MLX is built for a GPU, and finds none"
        remedy = "check the GPU's driver, and that this process may use the device"
    elif has_nvidia:
        fault = "this machine has NVIDIA's driver, and this MLX cannot use it"
        remedy = "run `uv sync --extra mlx-cuda13`, or mlx-cuda12 for an older driver"
    elif in_use.startswith("MLX"):
        fault, remedy = "exo's own kernels are much faster", "unset EXO_CPU_KERNELS"
    elif in_use.startswith("portable"):
        fault = "these use no vector instructions, and are slow"
        remedy = "unset EXO_CPU_KERNELS; in a virtual machine, pass the host's CPU type through"
    else:
        return Finding("kernels", "ok", in_use)
    return Finding("kernels", "warn", f"{in_use}: {fault}", remedy)
