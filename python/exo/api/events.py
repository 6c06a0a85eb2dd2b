"""Starts the generations of one HTTP request, and follows them until the client hangs up."""

import asyncio
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import product
from typing import TypeVar

from starlette.types import Receive

from exo.api.errors import CANCELLED, ApiError
from exo.api.metrics import Metrics, Tally
from exo_rs import Generation, Node
from exo_rs.types import Event, Failed, Request

#: How often a waiting reply looks at the clock.
TICK_SECONDS = 1

Result = TypeVar("Result")
#: With the index of its generation.
IndexedEvent = tuple[int, Event | Failed]


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def unless_hung_up(receive: Receive, work: Awaitable[Result]) -> Result:
    """Cancels `work` if the client hangs up first."""
    task = asyncio.ensure_future(work)
    watcher = asyncio.create_task(_hang_up(receive))
    try:
        await asyncio.wait([task, watcher], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ApiError(CANCELLED, "the client hung up")
        return task.result()
    finally:
        task.cancel()
        watcher.cancel()


class Events:
    """The events of several generations, as they arrive. No other thread takes part, since a
    hand-over through the GIL would cost more than all else that is done for a token."""

    def __init__(self, cleanup: ExitStack, receive: Receive) -> None:
        self._cleanup = cleanup
        self._loop = asyncio.get_running_loop()
        #: The model's context bounds their number.
        self._pending: list[IndexedEvent] = []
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

    async def take(self) -> list[IndexedEvent]:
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
        await _hang_up(receive)
        self._hung_up = True
        self._wake.set()


@contextmanager
def generating(
    node: Node,
    requests: Sequence[Request],
    command_id: str,
    receive: Receive,
    metrics: Metrics,
    *,
    n: int = 1,
) -> Iterator[Events]:
    """Starts `n` choices of each request. However this block ends, so do the generations."""
    with ExitStack() as cleanup:
        events = Events(cleanup, receive)
        for index, (request, choice) in enumerate(product(requests, range(n))):
            own_id = f"{command_id}-{index}" if index else command_id
            events.follow(index, node.generate(request, own_id, choice=choice), Tally(metrics))
        yield events
