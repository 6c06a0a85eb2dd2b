"""`--self-test`: runs the core's cases on this machine's own device.

They run in child processes, because a faulty driver or kernel can crash or hang. After any
failure a new child takes the rest, since a GPU's error can stay with the process.
"""

import json
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from threading import Thread
from typing import IO

from exo.cli.doctor.finding import Finding
from exo.cli.error import CliError
from exo_rs import _mlx, _native

#: For all cases together. One case may take a third of it.
DEADLINE_VARIABLE, DEADLINE_SECONDS = "EXO_SELF_TEST_SECONDS", 54
#: On its first run, MLX compiles a CUDA kernel for each weight format.
CUDA_DEADLINE_SECONDS = 600
CHILD = """
import json, signal, sys
from exo_rs import ExoError, _native
names, ring, seconds = json.loads(sys.argv[1])
# So that it ends even if the doctor is killed.
signal.alarm(seconds)
try:
    _native._self_test(names, ring and tuple(ring))
except ExoError as error:
    sys.exit(error.message)
"""
REPORT = "send us the output of `exo doctor --report`"

#: A rank, and the ports of both.
Ring = tuple[int, int, int]


def allowed_seconds() -> int:
    default = CUDA_DEADLINE_SECONDS if "MlxCuda" in _mlx.backends() else DEADLINE_SECONDS
    text = os.environ.get(DEADLINE_VARIABLE, "").strip() or str(default)
    if not (text.isascii() and text.isdecimal() and len(text) < 6 and int(text) > 0):
        raise CliError(f"{DEADLINE_VARIABLE} must be a number from 1 to 99999, not {text!r}")
    return int(text)


def check(environment: dict[str, str], seconds: int, began: float) -> list[Finding]:
    """One finding for each case. It ends `seconds` after `began`, on the monotonic clock."""
    # Otherwise some GPUs multiply float32 with a 10-bit mantissa, and the tight limits fail.
    children = Children(environment | {"MLX_ENABLE_TF32": "0"}, began + seconds, seconds / 3)
    cases = _native._self_test_cases()
    # These are few and quick, so time does not run out before them.
    paired = children.in_pair([name for name, needs_two in cases if needs_two])
    alone = children.alone([name for name, needs_two in cases if not needs_two])
    return [*alone, *paired]


@dataclass(frozen=True)
class Children:
    """Runs cases until `deadline`, on the monotonic clock, with `case_seconds` for each."""

    environment: dict[str, str]
    deadline: float
    case_seconds: float

    def alone(self, names: list[str]) -> list[Finding]:
        findings: list[Finding] = []
        while len(findings) < len(names) and time.monotonic() < self.deadline:
            findings += self._run(names[len(findings) :], None)
        return findings + [_out_of_time(name) for name in names[len(findings) :]]

    def in_pair(self, names: list[str]) -> list[Finding]:
        if time.monotonic() >= self.deadline:
            return list(map(_out_of_time, names))
        with (
            socket.create_server(("127.0.0.1", 0)) as a,
            socket.create_server(("127.0.0.1", 0)) as b,
        ):
            ports = a.getsockname()[1], b.getsockname()[1]
        with ThreadPoolExecutor(2) as pool:
            first, second = pool.map(lambda rank: self._run(names, (rank, *ports)), range(2))
        findings = [
            other if one.status == "ok" and other.status != "ok" else one
            for one, other in zip(first, second, strict=False)
        ]
        rest = names[len(findings) :]
        return findings + [Finding(name, "skip", "the ranks had stopped") for name in rest]

    def _run(self, names: list[str], ring: Ring | None) -> list[Finding]:
        """The findings of the first few of `names`: all, unless one fails or time runs out."""
        order = json.dumps([names, ring, max(math.ceil(self.deadline - time.monotonic()), 0) + 5])
        with tempfile.TemporaryFile() as errors:
            child = subprocess.Popen(
                [sys.executable, "-P", "-c", CHILD, order],
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
            )
            try:
                return self._follow(child, names, errors)
            finally:
                child.kill()

    def _follow(
        self, child: subprocess.Popen[bytes], names: list[str], errors: IO[bytes]
    ) -> list[Finding]:
        verdicts: SimpleQueue[bytes | None] = SimpleQueue()
        Thread(target=_read, args=(child, verdicts), daemon=True).start()
        findings: list[Finding] = []
        for name in names:
            left = self.deadline - time.monotonic()
            try:
                line = verdicts.get(timeout=max(min(left, self.case_seconds), 0))
            except Empty:
                if left < self.case_seconds:
                    return [*findings, _out_of_time(name)]
                detail = f"no answer in {self.case_seconds:.0f} s"
                return [*findings, Finding(name, "fail", detail, REPORT)]
            if line is None:
                return [*findings, Finding(name, "fail", _cause(child.returncode, errors), REPORT)]
            verdict = json.loads(line)
            if verdict["status"] == "fail":
                return [*findings, Finding(name, "fail", verdict["detail"], REPORT)]
            findings.append(Finding(name, verdict["status"], verdict["detail"]))
        return findings


def _read(child: subprocess.Popen[bytes], verdicts: SimpleQueue[bytes | None]) -> None:
    """Passes on each verdict, and then None once the child has ended."""
    assert child.stdout is not None
    with child.stdout:
        for line in child.stdout:
            # MLX and drivers print lines of their own.
            if line.startswith(b'{"status"'):
                verdicts.put(line)
    child.wait()
    verdicts.put(None)


def _cause(status: int, errors: IO[bytes]) -> str:
    errors.seek(0)
    last_words = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
    ending = f"it crashed ({signal.strsignal(-status)})" if status < 0 else "it stopped"
    return f"{ending}: {last_words}" if last_words else ending


def _out_of_time(name: str) -> Finding:
    remedy = f"run it again, as a GPU keeps what it has compiled, or raise {DEADLINE_VARIABLE}"
    return Finding(name, "warn", "time ran out before it had run", remedy)
