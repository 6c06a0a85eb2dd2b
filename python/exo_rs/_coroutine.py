"""Makes real coroutines of Rust futures, so that `asyncio.run` and `create_task` accept them."""

from collections.abc import Awaitable
from typing import Protocol


class Call(Protocol):
    def start(self) -> Awaitable[object]: ...
    def abandon(self) -> None: ...


async def drive(call: Call) -> object:
    try:
        return await call.start()
    finally:
        call.abandon()
