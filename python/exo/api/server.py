"""Serves an ASGI application on a socket that is already bound."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import cast

import uvicorn
from starlette.types import ASGIApp

from exo.api.connection import Connection, Pool
from exo_rs import _native

#: How long open requests get to send their last words once the node stops.
SHUTDOWN_DEADLINE_SECONDS = 3
#: Longer than clients keep an idle connection, so that they are the side that closes it.
IDLE_CONNECTION_SECONDS = 120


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
    _native._return_freed_memory()
    config = uvicorn.Config(
        app,
        # uvicorn only calls it.
        http=cast(type[asyncio.Protocol], partial(Connection, Pool())),
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=IDLE_CONNECTION_SECONDS,
        timeout_graceful_shutdown=SHUTDOWN_DEADLINE_SECONDS,
    )
    await _Server(config, stop).serve([listener])
