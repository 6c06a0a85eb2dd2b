"""`--legacy-daemon`: the double fork, for init systems that expect one."""

import json
import os
import sys

DIED = "exo: the node died; see its log\n"


class Daemon:
    """Detaches this process, which must not have started a thread. The command that the user ran
    stays until `report` is called, so that its exit status says whether the node started."""

    def __init__(self) -> None:
        reader, writer = os.pipe()
        if os.fork():
            os.close(writer)
            with os.fdopen(reader) as pipe:
                verdict = pipe.readline()
            status, text = json.loads(verdict) if verdict else (1, DIED)
            print(text, end="", file=sys.stderr, flush=True)
            # An ordinary exit would remove the pidfile, which is now the daemon's.
            os._exit(status)
        os.close(reader)
        os.setsid()
        if os.fork():
            os._exit(0)
        null = os.open(os.devnull, os.O_RDWR)
        for stream in range(3):
            os.dup2(null, stream)
        os.close(null)
        self._pipe = os.fdopen(writer, "w")

    def report(self, status: int, text: str) -> None:
        """Has that command print the text and exit with the status."""
        if not self._pipe.closed:
            with self._pipe:
                print(json.dumps([status, text]), file=self._pipe)
