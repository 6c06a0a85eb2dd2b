"""The conversations that the Responses API's `previous_response_id` continues."""

import threading
from collections import OrderedDict

from pydantic_core import to_json

from exo.api import body
from exo.api.errors import ApiError, JsonObject
from exo.api.lanes import Lane
from exo_rs import _native

MAX_STORED_BYTES = 64 * 1024 * 1024
MAX_STORED_RESPONSES = 1024
#: A chain of responses may not grow past what one body could hold. Translation adds a few levels.
_LIMITS = body.PROMPT_LIMITS._replace(depth=body.PROMPT_LIMITS.depth + 8)


class Conversations:
    """In memory only; the least recent goes first. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        #: The JSON of a response's input messages, and of its reply.
        self._stored: OrderedDict[str, tuple[bytes, bytes]] = OrderedDict()
        self._bytes = 0

    def get(self, response_id: str, lane: Lane) -> list[JsonObject]:
        with self._lock:
            if response_id not in self._stored:
                message = f"Previous response with id {response_id[:100]!r} not found on this node."
                kind = "previous_response_not_found"
                raise ApiError(400, message, param="previous_response_id", kind=kind)
            self._stored.move_to_end(response_id)
            history, reply = self._stored[response_id]
        lane.add(len(history) + len(reply))
        lane.add(0, body.count_values("the stored conversation", history, _LIMITS))
        return [*_native._read_json(history), _native._read_json(reply)]

    def put(self, response_id: str, history: bytes, reply: JsonObject) -> None:
        texts = (history, to_json(reply))
        with self._lock:
            self._stored[response_id] = texts
            self._bytes += sum(map(len, texts))
            while self._bytes > MAX_STORED_BYTES or len(self._stored) > MAX_STORED_RESPONSES:
                _, oldest = self._stored.popitem(last=False)
                self._bytes -= sum(map(len, oldest))
