"""Runs generation requests for one HTTP request, and sends what a dialect makes of their events."""

import asyncio
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile

from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from exo.api.errors import ApiError, JsonObject
from exo.api.events import Events, generating
from exo.api.routing import Work
from exo.api.written import Frame, Outbox, WrittenList, send_json, send_success
from exo_rs import _native
from exo_rs.types import (
    Event,
    Finished,
    Logprob,
    PromptToken,
    Request,
    Token,
    ToolCall,
    ToolCallDelta,
)

#: A stream that has been silent for this long gets a keep-alive.
KEEP_ALIVE_SECONDS = 10
#: A stream's status waits this long for the model to take the request. Later failures are events.
COMMIT_DEADLINE_SECONDS = 30

SSE_KEEP_ALIVE = b": keep-alive\n\n"
STREAM_HEADERS = {"Cache-Control": "no-cache", "Connection": "close", "X-Accel-Buffering": "no"}


def sse(data: object, event: str | None = None) -> bytes:
    name = b"" if event is None else b"event: %s\n" % event.encode()
    return b"%sdata: %s\n\n" % (name, to_json(data))


def _described(entry: Logprob) -> JsonObject:
    return {"token": entry["token"], "bytes": entry["bytes"], "logprob": entry["logprob"]}


def token_logprobs(token: Token) -> list[JsonObject]:
    """Its one entry, if it has any, in the form that OpenAI and Ollama share."""
    if not (found := token["logprobs"]):
        return []
    return [_described(found["chosen"]) | {"top_logprobs": list(map(_described, found["top"]))}]


class Choice:
    """One reply, as far as it has come."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.prompt_tokens: int | None = None
        self.token_count = 0
        #: Kept by `Writer.keep`, for a reply that is not streamed.
        self.logprobs = WrittenList()
        #: Of the tool calls that have begun.
        self.call_ids: list[str] = []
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

    def record_call(self, delta: ToolCallDelta, id_prefix: str) -> None:
        """Gives a call's first delta an id, if the model's format has none."""
        if delta["name"] is not None:
            delta["id"] = call_id = delta["id"] or id_prefix + uuid.uuid4().hex[:24]
            self.call_ids.append(call_id)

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
    call_id_prefix = "call_"

    def __init__(self, model: str) -> None:
        self.model = model
        self.command_id = str(uuid.uuid4())
        self.created = int(time.time())
        #: The client's names for the fields that the node's errors may name.
        self.field_names: dict[str | None, str | None] = {}

    def calls(self, choice: Choice) -> list[ToolCall]:
        """The reply's complete tool calls, with the ids that their deltas had."""
        calls = choice.finish["tool_calls"]
        for call, call_id in zip(calls, choice.call_ids, strict=True):
            call["id"] = call_id
        return [call for call in calls if not call["incomplete"]]

    def held_bytes(self) -> int:
        """What it keeps of the request or of the tokens, apart from what the choices do."""
        return 0

    def keep(self, choice: Choice, token: Token) -> None:
        """Keeps what `whole` needs of a token, besides its text."""
        for entry in token_logprobs(token):
            choice.logprobs.append(entry)

    def keep_tool_call(self, choice: Choice, delta: ToolCallDelta) -> None:  # noqa: B027
        """In place of `tool_call`, for a reply that is not streamed."""

    def keep_prompt(self, choice: Choice, tokens: list[PromptToken]) -> None:  # noqa: B027
        """In place of `prompt`, for a reply that is not streamed."""

    def observe(self, choice: Choice) -> None:  # noqa: B027
        """Called as a reply that is not streamed grows, and every tick."""

    async def settle(self, choices: list[Choice]) -> None:  # noqa: B027
        """Awaited once every choice has finished, before `whole` or `end`. May raise `ApiError`."""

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

    def prompt(self, choice: Choice, tokens: list[PromptToken]) -> Iterator[Frame]:
        """The prompt's next tokens, if the request asked for them."""
        yield from ()

    @abstractmethod
    def token(self, choice: Choice, token: Token) -> Iterator[Frame]: ...

    def tool_call(self, choice: Choice, delta: ToolCallDelta) -> Iterator[Frame]:
        """Every call passes through here before `finish`, in its order among the text. Its first
        delta has its id and name."""
        yield from ()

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
        try:
            await self._respond(scope, receive, send)
        except ApiError as refusal:
            refusal.param = self._writer.field_names.get(refusal.param, refusal.param)
            raise

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._stream:
            self._outbox.add(self._writer.opening())
        command_id = self._writer.command_id
        with generating(scope, receive, self._requests, command_id, self, n=self._n) as events:
            if self._stream:
                return await self._send_stream(events, send)
            while not events.have_finished:
                await events.wait()
                self._writer.observe(self._choices[0])
            await self._writer.settle(self._choices)
            await send_json(send, self._writer.whole(self._choices))

    def held_bytes(self) -> int:
        kept = sum(choice.held_bytes() for choice in self._choices)
        return kept + self._outbox.size + self._writer.held_bytes() - self._prepaid

    def on_event(self, index: int, event: Event) -> None:
        choice = self._choices[index]
        choice.record(event)
        if event["type"] == "token":
            self._on_token(choice, event)
        elif not self._stream:
            if event["type"] == "prompt_tokens":
                self._writer.keep_prompt(choice, event["tokens"])
        elif event["type"] == "prompt_tokens":
            self._add(self._writer.prompt(choice, event["tokens"]))
        elif event["type"] == "started":
            self._add(self._writer.start(choice))
        elif event["type"] == "prefill_progress":
            self._add(self._writer.progress(event["processed_tokens"], event["total_tokens"]))
        elif event["type"] == "finished":
            self._add(self._writer.finish(choice))

    def _on_token(self, choice: Choice, token: Token) -> None:
        # A token may end one call, add text, and begin the next call, in that order.
        deltas = token["tool_calls"]
        continued = list(takewhile(lambda delta: delta["name"] is None, deltas))
        self._on_calls(choice, continued)
        if self._stream:
            self._add(self._writer.token(choice, token))
        else:
            self._writer.keep(choice, token)
        self._on_calls(choice, deltas[len(continued) :])

    def _on_calls(self, choice: Choice, deltas: Iterable[ToolCallDelta]) -> None:
        for delta in deltas:
            choice.record_call(delta, self._writer.call_id_prefix)
            if self._stream:
                self._add(self._writer.tool_call(choice, delta))
            else:
                self._writer.keep_tool_call(choice, delta)

    def _add(self, frames: Iterable[Frame]) -> None:
        for frame in frames:
            self._outbox.add(frame)

    async def _send_stream(self, events: Events, send: Send) -> None:
        deadline = time.monotonic() + COMMIT_DEADLINE_SECONDS
        while any(c.prompt_tokens is None for c in self._choices) and time.monotonic() < deadline:
            await events.wait()
        events.raise_failure()
        await send_success(send, STREAM_HEADERS | {"Content-Type": self._writer.media_type})
        deadline = time.monotonic() + KEEP_ALIVE_SECONDS

        try:
            while not events.have_finished:
                if self._outbox.size:
                    await self._outbox.send_block(send, is_complete=False)
                    deadline = time.monotonic() + KEEP_ALIVE_SECONDS
                elif time.monotonic() >= deadline:
                    self._outbox.add(self._writer.keep_alive())
                await (asyncio.sleep(0) if self._outbox.size else events.wait())
            await self._writer.settle(self._choices)
            self._add(self._writer.end(self._choices))
        except ApiError as failure:
            self._add(self._writer.fail(failure))
        await self._outbox.send_rest(send)
