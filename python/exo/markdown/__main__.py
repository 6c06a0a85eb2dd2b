"""Answers each line of JSON on standard input with one on standard output, until the input ends."""

import json
import signal
import sys
import time

from exo.markdown.document import render

MAX_ANSWER_BYTES = 16 * 1024 * 1024


def _answer(line: bytes) -> bytes:
    began = time.process_time()
    request = json.loads(line)
    try:
        rendering = render(request["text"], is_streaming=request["streaming"])._asdict()
    except Exception:
        # Whatever a library makes of one text, the page can still show it as written.
        return b"null"
    rendering["seconds"] = time.process_time() - began
    answer = json.dumps(rendering, separators=(",", ":")).encode()
    return answer if len(answer) <= MAX_ANSWER_BYTES else b"null"


def _main(cpu_seconds: float) -> None:
    for line in sys.stdin.buffer:
        # SIGPROF ends the process even inside a C call, and even if the node has been killed.
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        sys.stdout.buffer.write(_answer(line) + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _main(float(sys.argv[1]))
