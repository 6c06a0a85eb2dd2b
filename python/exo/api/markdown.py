"""The dashboard's own route for rendering replies. It is no part of the API, and may change.

Parsers and lexers can take very long over a hostile text, so `exo.markdown` runs in a helper
process with limits. That starts with the first request, and ends when it has been idle.
"""

import asyncio
import os
import selectors
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Annotated

from fastapi import Request, Response
from pydantic import Field

from exo.api.errors import ApiError
from exo.api.routing import Body, Items, new_router
from exo_rs import _native

MIB = 1024 * 1024
#: The page's `markdown/renderer.js` keeps within these two.
MAX_CHARACTERS = 600_000
MAX_TEXTS = 500
#: For each text.
CPU_SECONDS = 10
MAX_MEMORY_BYTES = 512 * MIB
CHECK_SECONDS = 0.05
#: A request that has taken this long, or made this much, is answered with what it has so far.
BATCH_SECONDS = 5
BATCH_BYTES = 4 * MIB
DEADLINE_SECONDS = 45
MAX_WAITING = 32
IDLE_SECONDS = 300

#: The answer for a text that is past a limit, which the page shows as written.
_NOT_RENDERED = b"null"
_FAULTS_OF_THE_TEXT = (-signal.SIGPROF, -signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT)

router = new_router("Dashboard")


class _Helper:
    """For one thread."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None

    def answer(self, line: bytes, abandoned: threading.Event) -> bytes:
        if self._child is None or self._child.poll() is not None:
            self.stop()
            self._child = _start()
        answer = None
        try:
            answer = _exchange(self._child, line, abandoned)
        finally:
            if answer is None:
                self.stop()
        return answer or _NOT_RENDERED

    def stop(self) -> None:
        if self._child is not None:
            with self._child:
                self._child.kill()
            self._child = None


def _start() -> subprocess.Popen[bytes]:
    command = [sys.executable, "-P", "-m", "exo.markdown", str(CPU_SECONDS)]
    pipe = subprocess.PIPE
    try:
        # A library's messages could quote the reply.
        return subprocess.Popen(command, 0, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
    except OSError as cause:
        raise _unavailable(f"could not be started: {cause.strerror}") from None


def _exchange(
    child: subprocess.Popen[bytes], line: bytes, abandoned: threading.Event
) -> bytes | None:
    """None if the text took the child past a limit."""
    assert child.stdin is not None and child.stdout is not None
    unsent, answer = memoryview(line), bytearray()
    os.set_blocking(child.stdin.fileno(), False)
    with selectors.DefaultSelector() as selector:
        selector.register(child.stdin, selectors.EVENT_WRITE)
        selector.register(child.stdout, selectors.EVENT_READ)
        while not answer.endswith(b"\n"):
            ready = [key.fileobj for key, _ in selector.select(CHECK_SECONDS)]
            if abandoned.is_set():
                raise _unavailable("was stopped")
            if not ready and (_native._private_bytes(child.pid) or 0) > MAX_MEMORY_BYTES:
                return None
            if child.stdin in ready:
                # If the child has died, its output ends too.
                with suppress(BrokenPipeError, BlockingIOError):
                    unsent = unsent[os.write(child.stdin.fileno(), unsent) :]
                if not unsent:
                    selector.unregister(child.stdin)
            if child.stdout in ready:
                if chunk := os.read(child.stdout.fileno(), MIB):
                    answer += chunk
                elif child.wait() in _FAULTS_OF_THE_TEXT:
                    return None
                else:
                    raise _unavailable(f"ended with status {child.returncode}")
    return bytes(answer[:-1])


def _unavailable(what_happened: str) -> ApiError:
    return ApiError.of_kind(
        "unavailable", f"the process that renders replies {what_happened}", None
    )


class Text(Body):
    text: Annotated[str, Field(max_length=MAX_CHARACTERS)]
    #: Whether more of it is to come.
    streaming: bool


class Renderer:
    def __init__(self) -> None:
        self._helper = _Helper()
        self._thread = ThreadPoolExecutor(1, "exo-markdown")
        self._waiting = 0
        self._idle: asyncio.TimerHandle | None = None

    async def render(self, texts: list[Text]) -> list[bytes]:
        """JSON for the first text, and for as many more as a batch has room for."""
        if self._waiting >= MAX_WAITING:
            raise ApiError.of_kind("overloaded", "too many replies wait to be rendered", None)
        loop, abandoned = asyncio.get_running_loop(), threading.Event()
        self._waiting += 1
        try:
            async with asyncio.timeout(DEADLINE_SECONDS):
                return await self._batch(texts, abandoned)
        except TimeoutError:
            raise _unavailable(f"did not answer within {DEADLINE_SECONDS} s") from None
        finally:
            abandoned.set()
            self._waiting -= 1
            if self._idle is not None:
                self._idle.cancel()
            self._idle = loop.call_later(IDLE_SECONDS, self._thread.submit, self._helper.stop)

    async def _batch(self, texts: list[Text], abandoned: threading.Event) -> list[bytes]:
        def answer(text: Text) -> bytes:
            return self._helper.answer(text.model_dump_json().encode() + b"\n", abandoned)

        answers: list[bytes] = []
        began, size = time.monotonic(), 0
        for text in texts:
            # Each text queues afresh, so that requests take turns.
            answers.append(await asyncio.wrap_future(self._thread.submit(answer, text)))
            size += len(answers[-1])
            if size > BATCH_BYTES or time.monotonic() - began > BATCH_SECONDS:
                break
        return answers


class TextsBody(Body):
    texts: Annotated[Items[Text], Field(max_length=MAX_TEXTS)]


@router.post("/dashboard/markdown", include_in_schema=False)
async def render(body: TextsBody, request: Request) -> Response:
    renderer: Renderer = request.app.state.renderer
    answers = await renderer.render(body.texts)
    return Response(b"[%s]" % b",".join(answers), media_type="application/json")
