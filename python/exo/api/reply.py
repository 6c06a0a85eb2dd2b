"""Runs generation requests for one HTTP request, and sends what a dialect makes of their events."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from exo.api.errors import ApiError, JsonObject
from exo.api.events import Events, IndexedEvent, generating
from exo_rs import Node
from exo_rs.types import Event, Failed, Finished, Request, Token, ToolCall

#: A stream that has been silent for this long gets a keep-alive.
KEEP_ALIVE_SECONDS = 10
#: A stream's status waits this long for the model to take the request. Later failures are events.
COMMIT_DEADLINE_SECONDS = 30

SSE_KEEP_ALIVE = b": keep-alive\n\n"
STREAM_HEADERS = {"Cache-Control": "no-cache", "Connection": "close", "X-Accel-Buffering": "no"}


def sse(data: object, event: str | None = None) -> bytes:
    name = b"" if event is None else b"event: %s\n" % event.encode()
    return b"%sdata: %s\n\n" % (name, to_json(data))


def token_logprobs(tokens: list[Token]) -> list[JsonObject]:
    """In the form that OpenAI and Ollama share."""
    found = (token["logprobs"] for token in tokens)
    return [{**each["chosen"], "top_logprobs": each["top"]} for each in found if each]


class Choice:
    """One reply, as far as it has come. Its tokens and finish are the node's events."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.prompt_tokens: int | None = None
        self.tokens: list[Token] = []
        self._finish: Finished | None = None

    def record(self, event: Event | Failed) -> None:
        if event["type"] == "token":
            self.tokens.append(event)
        elif event["type"] == "started":
            self.prompt_tokens = event["prompt_tokens"]
        elif event["type"] == "finished":
            self._finish = event
        elif event["type"] == "failed":
            raise ApiError.of_kind(event["kind"], event["message"], event["param"])

    @property
    def is_finished(self) -> bool:
        return self._finish is not None

    @property
    def finish(self) -> Finished:
        assert self._finish is not None, "only a reply that has ended has a finish"
        return self._finish

    @property
    def text(self) -> str:
        return "".join(token["text"] for token in self.tokens)

    @property
    def reasoning(self) -> str:
        return "".join(token["reasoning"] for token in self.tokens)


class Writer(ABC):
    """A dialect's account of one reply. The methods that yield bytes serve its stream."""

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

    def observe(self, choice: Choice) -> None:  # noqa: B027
        """Called as a reply that is not streamed grows, and every tick."""

    @abstractmethod
    def whole(self, choices: list[Choice]) -> JsonObject: ...

    def opening(self) -> bytes:
        return SSE_KEEP_ALIVE

    def keep_alive(self) -> bytes:
        return SSE_KEEP_ALIVE

    def start(self, choice: Choice) -> Iterator[bytes]:
        yield from ()

    def progress(self, processed_tokens: int, total_tokens: int) -> Iterator[bytes]:
        yield from ()

    @abstractmethod
    def token(self, choice: Choice, token: Token) -> Iterator[bytes]: ...

    @abstractmethod
    def finish(self, choice: Choice) -> Iterator[bytes]: ...

    def end(self, choices: list[Choice]) -> Iterator[bytes]:
        yield from ()

    @abstractmethod
    def fail(self, error: ApiError) -> Iterator[bytes]: ...


class Reply(Response):
    """The response to a generation route. A refusal or an early failure raises `ApiError` before
    any status is sent, and a client that hangs up cancels the work."""

    def __init__(
        self,
        node: Node,
        requests: Sequence[Request],
        writer: Writer,
        *,
        stream: bool | None,
        n: int = 1,
    ) -> None:
        super().__init__()
        self._node = node
        self._requests = requests
        self._writer = writer
        self._stream = stream
        self._n = n
        self._choices = [Choice(index) for index in range(len(requests) * n)]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        command_id, metrics = self._writer.command_id, scope["app"].state.metrics
        with generating(
            self._node, self._requests, command_id, receive, metrics, n=self._n
        ) as events:
            if self._stream:
                return await self._send_stream(events, send)
            while not self._finished():
                for index, event in await events.take():
                    self._choices[index].record(event)
                self._writer.observe(self._choices[0])
        body = to_json(self._writer.whole(self._choices))
        await Response(body, media_type="application/json")(scope, receive, send)

    def _finished(self) -> bool:
        return all(choice.is_finished for choice in self._choices)

    def _frames(self, events: list[IndexedEvent]) -> Iterator[bytes]:
        for index, event in events:
            choice = self._choices[index]
            choice.record(event)
            if event["type"] == "token":
                yield from self._writer.token(choice, event)
            elif event["type"] == "started":
                yield from self._writer.start(choice)
            elif event["type"] == "prefill_progress":
                yield from self._writer.progress(event["processed_tokens"], event["total_tokens"])
            elif event["type"] == "finished":
                yield from self._writer.finish(choice)

    async def _send_stream(self, events: Events, send: Send) -> None:
        frames = [self._writer.opening()]
        deadline = time.monotonic() + COMMIT_DEADLINE_SECONDS
        while any(c.prompt_tokens is None for c in self._choices) and time.monotonic() < deadline:
            frames += self._frames(await events.take())
        headers = STREAM_HEADERS | {"Content-Type": self._writer.media_type}
        raw = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": raw})

        try:
            while not self._finished():
                if frames:
                    await _send_frames(send, frames, more=True)
                    deadline = time.monotonic() + KEEP_ALIVE_SECONDS
                frames += self._frames(await events.take())
                if not frames and time.monotonic() >= deadline:
                    frames.append(self._writer.keep_alive())
            frames += self._writer.end(self._choices)
        except ApiError as failure:
            frames += self._writer.fail(failure)
        await _send_frames(send, frames, more=False)


async def _send_frames(send: Send, frames: list[bytes], *, more: bool) -> None:
    body = b"".join(frames)
    frames.clear()
    # The server drops a client that has stopped reading, which ends this wait.
    await send({"type": "http.response.body", "body": body, "more_body": more})
