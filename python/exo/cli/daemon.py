"""`--legacy-daemon`: a node in a session of its own, for init systems that expect one.

It is a new interpreter rather than a fork, since macOS's resolver and its TLS verifier crash in a
process that was forked after they were loaded.
"""

import json
import os
import subprocess
import sys
from typing import NoReturn

DIED = "exo: the node died; see its log\n"
#: Tells the new process that it is the daemon.
MARK = "_EXO_IS_DAEMON"


class Daemon:
    """The detached process's line to the command that the user ran."""

    def __init__(self) -> None:
        self._pipe = os.fdopen(os.dup(1), "w")
        null = os.open(os.devnull, os.O_WRONLY)
        os.dup2(null, 1)
        os.close(null)

    def report(self, status: int, text: str) -> None:
        """Has that command print the text and exit with the status."""
        if not self._pipe.closed:
            with self._pipe:
                print(json.dumps([status, text]), file=self._pipe)


def detach() -> Daemon:
    """Returns only in the daemon."""
    if os.environ.pop(MARK, None):
        return Daemon()
    _start_and_exit()


def _start_and_exit() -> NoReturn:
    """Stays until the daemon reports, so that the exit status says whether the node started."""
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", "exo", *sys.argv[1:]],
        env=os.environ | {MARK: "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    assert child.stdout is not None
    # Python's start-up may have printed lines of its own.
    verdicts = child.stdout.read().splitlines()
    has_verdict = verdicts and verdicts[-1].startswith(b"[")
    status, text = json.loads(verdicts[-1]) if has_verdict else (1, DIED)
    print(text, end="", file=sys.stderr)
    sys.exit(status)
