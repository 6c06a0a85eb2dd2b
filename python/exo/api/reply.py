"""Runs generation requests for one HTTP request, and sends what a dialect makes of their events."""

import asyncio
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence

from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from exo.api.errors import ApiError, JsonObject
from exo.api.events import Events, generating
from exo.api.routing import Work
from exo.api.written import Frame, Outbox, WrittenList, send_json
from exo_rs import _native
from exo_rs.types import Event, Finished, Request, Token, ToolCall

#: A stream that has been silent for this long gets a keep-alive.
KEEP_ALIVE_SECONDS = 10
#: A stream's status waits this long for the model to take the request. Later failures are events.
COMMIT_DEADLINE_SECONDS = 30

SSE_KEEP_ALIVE = b": keep-alive\n\n"
STREAM_HEADERS = {"Cache-Control": "no-cache", "Connection": "close", "X-Accel-Buffering": "no"}


def sse(data: object, event: str | None = None) -> bytes:
    name = b"" if event is None else b"event: %s\n" % event.encode()
    return b"%sdata: %s\n\n" % (name, to_json(data))


def token_logprobs(token: Token) -> list[JsonObject]:
    """Its one entry, if it has any, in the form that OpenAI and Ollama share."""
    found = token["logprobs"]
    return [{**found["chosen"], "top_logprobs": found["top"]}] if found else []


class Choice:
    """One reply, as far as it has come."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.prompt_tokens: int | None = None
        self.token_count = 0
        #: Kept by `Writer.keep`, for a reply that is not streamed.
        self.logprobs = WrittenList()
        self._text = bytearray()
        self._reasoning = bytearray()
        self._finish: Finished | None = None

    def record(self, event: Event) -> None:
        if event["type"] == "token":
            self.token_count += 1
            self._text += event["text"].encode()
            self._reasoning += event["reasoning"].encode()
        elif event["type"] == "started":
            self.prompt_tokens = event["prompt_tokens"]
        elif event["type"] == "finished":
            self._finish = event

    def held_bytes(self) -> int:
        return len(self._text) + len(self._reasoning) + self.logprobs.size

    @property
    def finish(self) -> Finished:
        assert self._finish is not None, "only a reply that has ended has a finish"
        return self._finish

    @property
    def text(self) -> str:
        return self._text.decode()

    @property
    def reasoning(self) -> str:
        return self._reasoning.decode()


class Writer(ABC):
    """A dialect's account of one reply. The methods that give frames serve its stream."""

    media_type = "text/event-stream; charset=utf-8"

    def __init__(self, model: str) -> None:
        self.model = model
        self.command_id = str(uuid.uuid4())
        self.created = int(time.time())

    def calls(self, choice: Choice, id_prefix: str) -> list[ToolCall]:
        """The reply's tool calls, each with an id that is the same on every call of this."""
        calls = choice.finish["tool_calls"]
        for call in calls:
            call["id"] = call["id"] or id_prefix + uuid.uuid4().hex[:24]
        return calls

    def held_bytes(self) -> int:
        """What it keeps of the request or of the tokens, apart from what the choices do."""
        return 0

    def keep(self, choice: Choice, token: Token) -> None:
        """Keeps what `whole` needs of a token, besides its text."""
        for entry in token_logprobs(token):
            choice.logprobs.append(entry)

    def observe(self, choice: Choice) -> None:  # noqa: B027
        """Called as a reply that is not streamed grows, and every tick."""

    @abstractmethod
    def whole(self, choices: list[Choice]) -> JsonObject: ...

    def opening(self) -> Frame:
        return SSE_KEEP_ALIVE

    def keep_alive(self) -> Frame:
        return SSE_KEEP_ALIVE

    def start(self, choice: Choice) -> Iterator[Frame]:
        yield from ()

    def progress(self, processed_tokens: int, total_tokens: int) -> Iterator[Frame]:
        yield from ()

    @abstractmethod
    def token(self, choice: Choice, token: Token) -> Iterator[Frame]: ...

    @abstractmethod
    def finish(self, choice: Choice) -> Iterator[Frame]: ...

    def end(self, choices: list[Choice]) -> Iterator[Frame]:
        yield from ()

    @abstractmethod
    def fail(self, error: ApiError) -> Iterator[Frame]: ...


class Reply(Work):
    """The response to a generation route. A refusal or an early failure raises `ApiError` before
    any status is sent, and a client that hangs up cancels the work."""

    def __init__(
        self, requests: Sequence[Request], writer: Writer, *, stream: bool | None, n: int = 1
    ) -> None:
        self._requests = [_native._Request(request) for request in requests]
        super().__init__(n * sum(request.cost for request in self._requests) + writer.held_bytes())
        self._writer = writer
        self._stream = stream
        self._n = n
        self._choices = [Choice(index) for index in range(len(requests) * n)]
        self._outbox = Outbox()
        #: What the writer keeps of the request, which `cost` covers.
        self._prepaid = writer.held_bytes()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._stream:
            self._outbox.add(self._writer.opening())
        command_id = self._writer.command_id
        with generating(scope, receive, self._requests, command_id, self, n=self._n) as events:
            if self._stream:
                return await self._send_stream(events, send)
            while not events.have_finished:
                await events.wait()
                self._writer.observe(self._choices[0])
            await send_json(send, self._writer.whole(self._choices))

    def held_bytes(self) -> int:
        kept = sum(choice.held_bytes() for choice in self._choices)
        return kept + self._outbox.size + self._writer.held_bytes() - self._prepaid

    def on_event(self, index: int, event: Event) -> None:
        choice = self._choices[index]
        choice.record(event)
        if not self._stream:
            if event["type"] == "token":
                self._writer.keep(choice, event)
        elif event["type"] == "token":
            self._add(self._writer.token(choice, event))
        elif event["type"] == "started":
            self._add(self._writer.start(choice))
        elif event["type"] == "prefill_progress":
            self._add(self._writer.progress(event["processed_tokens"], event["total_tokens"]))
        elif event["type"] == "finished":
            self._add(self._writer.finish(choice))

    def _add(self, frames: Iterable[Frame]) -> None:
        for frame in frames:
            self._outbox.add(frame)

    async def _send_stream(self, events: Events, send: Send) -> None:
        deadline = time.monotonic() + COMMIT_DEADLINE_SECONDS
        while any(c.prompt_tokens is None for c in self._choices) and time.monotonic() < deadline:
            await events.wait()
        events.raise_failure()
        headers = STREAM_HEADERS | {"Content-Type": self._writer.media_type}
        raw = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": raw})

        try:
            while not events.have_finished:
                if self._outbox.size:
                    await self._outbox.send_block(send, is_complete=False)
                    deadline = time.monotonic() + KEEP_ALIVE_SECONDS
                elif time.monotonic() >= deadline:
                    self._outbox.add(self._writer.keep_alive())
                await (asyncio.sleep(0) if self._outbox.size else events.wait())
            self._add(self._writer.end(self._choices))
        except ApiError as failure:
            self._add(self._writer.fail(failure))
        await self._outbox.send_rest(send)
