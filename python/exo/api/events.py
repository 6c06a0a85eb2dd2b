"""Starts the generations of one HTTP request, and follows them until the client hangs up."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from starlette.types import Receive

from exo.api.errors import CANCELLED, ApiError, JsonObject
from exo.api.metrics import Metrics, Tally
from exo_rs import Generation, Node

#: How often a waiting reply looks at the clock.
TICK_SECONDS = 1


class Events:
    """The events of several generations, as they arrive. No other thread takes part, since a
    hand-over through the GIL would cost more than all else that is done for a token."""

    def __init__(self, cleanup: ExitStack, receive: Receive) -> None:
        self._cleanup = cleanup
        self._loop = asyncio.get_running_loop()
        #: Each with its generation's index. The model's context bounds their number.
        self._pending: list[tuple[int, JsonObject]] = []
        self._wake = asyncio.Event()
        self._hung_up = False
        self._ticker = self._loop.call_later(TICK_SECONDS, self._tick)
        cleanup.callback(lambda: self._ticker.cancel())
        cleanup.callback(asyncio.create_task(self._watch_client(receive)).cancel)

    def follow(self, index: int, generation: Generation, tally: Tally) -> None:
        self._cleanup.callback(tally.close)
        self._cleanup.callback(generation.close)
        self._loop.add_reader(generation.fileno(), self._collect, index, generation, tally)
        self._cleanup.callback(self._loop.remove_reader, generation.fileno())
        self._collect(index, generation, tally)

    async def take(self) -> list[tuple[int, JsonObject]]:
        """What has arrived, or nothing after a tick."""
        await self._wake.wait()
        if self._hung_up:
            raise ApiError(CANCELLED, "the client hung up")
        self._wake.clear()
        events, self._pending = self._pending, []
        return events

    def _collect(self, index: int, generation: Generation, tally: Tally) -> None:
        for event in generation.poll():
            tally.observe(event)
            self._pending.append((index, event))
            self._wake.set()

    def _tick(self) -> None:
        self._ticker = self._loop.call_later(TICK_SECONDS, self._tick)
        self._wake.set()

    async def _watch_client(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._hung_up = True
        self._wake.set()


@contextmanager
def generating(
    node: Node, requests: Sequence[JsonObject], command_id: str, receive: Receive, metrics: Metrics
) -> Iterator[Events]:
    """However this block ends, so do the generations."""
    with ExitStack() as cleanup:
        events = Events(cleanup, receive)
        for index, request in enumerate(requests):
            own_id = f"{command_id}-{index}" if index else command_id
            events.follow(index, node.generate(request, own_id), Tally(metrics))
        yield events
