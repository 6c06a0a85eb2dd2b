"""The `recv` coroutines. Items are taken here, on the event loop, so cancelling loses none."""

from collections.abc import Awaitable
from typing import Protocol


class Receiver(Protocol):
    def claim(self) -> None: ...
    def release(self) -> None: ...
    def take(self) -> tuple[object] | None: ...
    def ready(self) -> Awaitable[object]: ...


async def receive(receiver: Receiver) -> object:
    receiver.claim()
    try:
        while (taken := receiver.take()) is None:
            await receiver.ready()
        return taken[0]
    finally:
        receiver.release()
