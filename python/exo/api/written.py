"""JSON that is written a little at a time. Writing a large reply at once would hold up every other
client, and its text is far smaller than the dicts that it stands for."""

import asyncio
import uuid
from collections import deque

from pydantic_core import to_json
from starlette.types import Send

#: The most that is copied or sent in one turn of the event loop.
BLOCK_BYTES = 256 * 1024

#: Stands for a `Written` while the JSON around it is written. No client ever sees it.
_PLACEHOLDER = uuid.uuid4().hex
_QUOTED_PLACEHOLDER = to_json(_PLACEHOLDER)


class Written:
    """Text in pieces, which are never joined."""

    def __init__(self, *pieces: bytes) -> None:
        self.pieces = pieces

    @property
    def size(self) -> int:
        return sum(map(len, self.pieces))


class WrittenList:
    """A JSON array whose items are written as they are appended."""

    def __init__(self) -> None:
        self._blocks: list[bytes] = []
        self._last_block = bytearray()
        self.size = 0

    def __bool__(self) -> bool:
        return self.size > 0

    def append(self, item: object) -> None:
        text = (b"," if self else b"") + to_json(item)
        self._last_block += text
        self.size += len(text)
        if len(self._last_block) >= BLOCK_BYTES:
            self._blocks.append(bytes(self._last_block))
            self._last_block.clear()

    def without_brackets(self) -> Written:
        return Written(*self._blocks, bytes(self._last_block))

    @property
    def pieces(self) -> tuple[bytes, ...]:
        return (b"[", *self.without_brackets().pieces, b"]")


def write(value: object) -> Written:
    """JSON for a value that may have a `Written` or a `WrittenList` anywhere in it."""
    inner: list[Written | WrittenList] = []

    def set_aside(written: Written | WrittenList) -> str:
        inner.append(written)
        return _PLACEHOLDER

    first, *rest = to_json(value, fallback=set_aside).split(_QUOTED_PLACEHOLDER)
    pieces = [first]
    for written, after in zip(inner, rest, strict=True):
        pieces += (*written.pieces, after)
    return Written(*pieces)


Frame = bytes | Written


class Outbox:
    """The part of a response's body that has not been sent."""

    def __init__(self) -> None:
        self._pieces: deque[bytes | memoryview] = deque()
        self.size = 0

    def add(self, frame: Frame) -> None:
        for piece in frame.pieces if isinstance(frame, Written) else (frame,):
            self._pieces.append(piece)
            self.size += len(piece)

    async def send_block(self, send: Send, *, is_complete: bool) -> None:
        """With `is_complete`, nothing more will be added, so the last block ends the response."""
        block = bytearray()
        while self._pieces and (room := BLOCK_BYTES - len(block)):
            piece = self._pieces.popleft()
            if len(piece) > room:
                self._pieces.appendleft(memoryview(piece)[room:])
            block += piece[:room]
        self.size -= len(block)
        more_body = self.size > 0 or not is_complete
        # The server drops a client that has stopped reading, which ends this wait.
        await send({"type": "http.response.body", "body": bytes(block), "more_body": more_body})

    async def send_rest(self, send: Send) -> None:
        while self.size > BLOCK_BYTES:
            await self.send_block(send, is_complete=True)
            # `send` does not yield to other tasks while the client keeps up.
            await asyncio.sleep(0)
        await self.send_block(send, is_complete=True)


async def send_success(send: Send, headers: dict[str, str]) -> None:
    raw = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": 200, "headers": raw})


async def send_whole(send: Send, body: Frame, headers: dict[str, str]) -> None:
    outbox = Outbox()
    outbox.add(body)
    await send_success(send, {"Content-Length": str(outbox.size)} | headers)
    await outbox.send_rest(send)


async def send_json(send: Send, value: object, headers: dict[str, str] | None = None) -> None:
    await send_whole(send, write(value), {"Content-Type": "application/json"} | (headers or {}))
