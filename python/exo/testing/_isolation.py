"""What keeps a test's nodes apart from other tests' and from the user's: ports and variables."""

import os
import random
import socket
from contextlib import ExitStack
from pathlib import Path

HOST = "127.0.0.1"
#: Below the ranges from which systems draw ports, so that no connection takes one first.
PORTS = range(20000, 32000)
PORT_TRIES = 1000
SETTINGS = ("EXO_", "OVERRIDE_MEMORY_MB", "ENABLE_DISAGGREGATION")


def reserve_port(kind: socket.SocketKind, held: ExitStack) -> int:
    """A free port for a socket of that kind.

    The same number of the other kind stays bound until `held` closes, so a process that chooses
    ports in this way cannot take it before the node does.
    """
    other = socket.SOCK_DGRAM if kind == socket.SOCK_STREAM else socket.SOCK_STREAM
    # Plugins give `random` the same seed in every worker.
    for port in random.SystemRandom().sample(PORTS, PORT_TRIES):
        claim = socket.socket(type=other)
        try:
            claim.bind((HOST, port))
            with socket.socket(type=kind) as trial:
                trial.bind((HOST, port))
        except OSError:
            claim.close()
        else:
            held.enter_context(claim)
            return port
    raise OSError(f"no port from {PORTS.start} to {PORTS.stop} is free on {HOST}")


def without_settings() -> dict[str, str]:
    """This process's environment, less what configures the user's own exo."""
    return {name: value for name, value in os.environ.items() if not name.startswith(SETTINGS)}


def downloads_folder() -> Path:
    """It lasts from one run to the next."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("EXO_TEST_MODELS") or cache / "exo-tests" / "models")


def default_settings(size: int) -> dict[str, str]:
    """For each node of a cluster of that size."""
    from exo_rs import _native

    settings = {
        "EXO_DEFAULT_MODELS_DIR": str(downloads_folder().expanduser().absolute()),
        "EXO_MODELS_READ_ONLY_DIRS": os.pathsep.join(map(str, _native._models_folders())),
        "EXO_DISK_CACHE": "0",
    }
    # A runner takes every core unless it is told otherwise.
    sharers = size * int(os.environ.get("PYTEST_XDIST_WORKER_COUNT") or 1)
    if sharers > 1:
        settings["EXO_THREADS"] = str(max(1, _cores() // sharers))
    return settings


def _cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1
