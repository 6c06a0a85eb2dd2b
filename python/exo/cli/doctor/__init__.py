"""`exo doctor`: what stands between this machine and a working cluster, and what to do about it.

Each check turns facts into findings. None changes anything, and each has a deadline.
"""

import json
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import asdict
from threading import Thread
from typing import TypeVar

from rich.console import Console
from rich.text import Text

from exo.cli.doctor import backend, disk, peers, ports, rdma, report, self_test
from exo.cli.doctor.finding import Finding
from exo.cli.doctor.running import Running, ask
from exo.cli.error import CliError
from exo.cli.flags import NODE_SETTINGS
from exo.cli.terminal import printable
from exo_rs import ExoError, _native

#: Above the sum of any one check's own deadlines; a dead network drive has none.
DEADLINE_SECONDS = 70
STYLES = {"ok": "green", "skip": "dim", "warn": "yellow", "fail": "bold red"}

T = TypeVar("T")


def _begin(work: Callable[[], T], deadline: float | None = DEADLINE_SECONDS) -> Callable[[], T]:
    """Starts `work` on a thread that may be abandoned, and returns the means to wait for it."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    Thread(target=run, daemon=True).start()
    return lambda: outcome.result(deadline)


def _late(check: str, remedy: str) -> Finding:
    return Finding(check, "fail", f"no answer in {DEADLINE_SECONDS} s", remedy)


def _of_survey(arguments: Namespace) -> Iterator[Finding]:
    settings = {name: getattr(arguments, name) for name in NODE_SETTINGS}
    drives = "check that the drives that hold exo's folders are mounted and answer"
    asking = _begin(lambda: ask(arguments))
    try:
        survey = _begin(lambda: _native._survey(settings))()
    except ExoError as error:
        yield Finding("settings", "fail", error.message, "correct that flag or variable")
        return
    except TimeoutError:
        yield _late("settings", drives)
        return
    try:
        answer = asking()
    except TimeoutError:
        answer = CliError("its answer never ends")
    running = answer if isinstance(answer, Running) else None
    yield ports.api(arguments, answer)
    yield ports.zenoh(survey, running)
    yield ports.discovery(survey)
    yield from peers.multicast(survey, arguments.interfaces)
    yield from peers.check(survey, running)
    try:
        yield from _begin(lambda: disk.check(survey))()
    except TimeoutError:
        yield _late("disk", drives)
    yield from rdma.check(survey["thunderbolt"], survey["rdma_addresses"], running)


def _show(findings: list[Finding]) -> None:
    # Lines are left whole, so that a command in one can be copied.
    console = Console(highlight=False, soft_wrap=True)
    width = max(len(finding.check) for finding in findings)
    for finding in findings:
        status = (f"{finding.status:4}", STYLES[finding.status])
        rest = f"  {finding.check:{width}}  {printable(finding.detail)}"
        console.print(Text.assemble(status, rest.rstrip()))
        if finding.remedy:
            console.print(Text(f"{'':{width + 8}}fix: {printable(finding.remedy)}", "bold"))


def _of_device(
    arguments: Namespace, loading: Callable[[], list[Finding]], began: float
) -> list[Finding]:
    try:
        findings = loading()
    except TimeoutError:
        findings = [_late("mlx", "check the drive that holds exo's environment")]
    if not (arguments.self_test or arguments.report):
        return findings
    if not any(one.check == "kernels" and one.status != "fail" for one in findings):
        return [*findings, Finding("self-test", "skip", "it needs MLX")]
    seconds = self_test.allowed_seconds()
    return [*findings, *self_test.check(backend.environment(arguments), seconds, began)]


def doctor(arguments: Namespace) -> None:
    began = time.monotonic()
    with Console(stderr=True).status("checking"):
        loading = _begin(lambda: backend.check(arguments))
        surveying = _begin(lambda: list(_of_survey(arguments)), deadline=None)
        of_device, of_survey = _of_device(arguments, loading, began), surveying()
    machine = report.machine() if arguments.report else {}
    if arguments.report:
        of_device = list(map(report.without_paths, of_device))
        of_survey = list(map(report.status_only, of_survey))
    findings = [*of_device, *of_survey]
    is_well = all(finding.status != "fail" for finding in findings)
    if arguments.json:
        whole = {"ok": is_well, "checks": list(map(asdict, findings))}
        print(json.dumps(whole | ({"machine": machine} if machine else {})))
    else:
        for name, value in machine.items():
            print(f"{name:10} {printable(value)}")
        if machine:
            print()
        _show(findings)
    sys.stdout.flush()
    sys.exit(0 if is_well else 1)
