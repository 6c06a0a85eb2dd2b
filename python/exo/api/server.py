"""Serves an ASGI application on a socket that is already bound."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

#: How long open requests get to send their last words once the node stops.
SHUTDOWN_DEADLINE_SECONDS = 3
#: Longer than clients keep an idle connection, so that they are the side that closes it.
IDLE_CONNECTION_SECONDS = 120
#: A client that reads nothing between two checks this far apart is dropped.
SEND_DEADLINE_SECONDS = 300
#: A request's line and headers together.
MAX_HEAD_BYTES = 64 * 1024


class _Connection(HttpToolsProtocol):
    """Adds two bounds that uvicorn lacks: on a request's head, and on a reply that is not read."""

    #: What the head may still take; None while a body is arriving.
    _head_room: int | None = MAX_HEAD_BYTES
    _unread_timer: asyncio.TimerHandle | None = None

    def data_received(self, data: bytes) -> None:
        while data and self._head_room is not None and not self.transport.is_closing():
            if self._head_room == 0:
                return self.send_400_response(f"The headers exceed {MAX_HEAD_BYTES} bytes.")
            part, data = data[: self._head_room], data[self._head_room :]
            self._head_room -= len(part)
            super().data_received(part)
        if data and not self.transport.is_closing():
            super().data_received(data)

    def on_headers_complete(self) -> None:
        self._head_room = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_room = MAX_HEAD_BYTES
        super().on_message_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._drop_unless_read(None)

    def resume_writing(self) -> None:
        self._stop_timer()
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def _drop_unless_read(self, unsent_before: int | None) -> None:
        unsent = self.transport.get_write_buffer_size()
        if unsent_before is not None and unsent >= unsent_before:
            # `close` would wait for the client to read the rest.
            return self.transport.abort()
        delay = SEND_DEADLINE_SECONDS
        self._unread_timer = self.loop.call_later(delay, self._drop_unless_read, unsent)

    def _stop_timer(self) -> None:
        if self._unread_timer is not None:
            self._unread_timer.cancel()


class _Server(uvicorn.Server):
    """Leaves signals to the caller, and sleeps instead of polling for the time to stop."""

    def __init__(self, config: uvicorn.Config, stop: asyncio.Event) -> None:
        super().__init__(config)
        self._stop = stop

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def main_loop(self) -> None:
        await self._stop.wait()


async def serve(app: ASGIApp, listener: socket.socket, stop: asyncio.Event) -> None:
    config = uvicorn.Config(
        app,
        http=_Connection,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=IDLE_CONNECTION_SECONDS,
        timeout_graceful_shutdown=SHUTDOWN_DEADLINE_SECONDS,
    )
    await _Server(config, stop).serve([listener])
