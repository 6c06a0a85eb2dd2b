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


class ImageCall(Protocol):
    def next(self) -> Awaitable[object]: ...
    def take(self, event: object) -> object | None: ...
    def close(self) -> None: ...


async def picture(call: ImageCall) -> object:
    try:
        while (image := call.take(await call.next())) is None:
            pass
        return image
    finally:
        call.close()
