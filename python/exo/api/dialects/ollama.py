"""Ollama's chat and generate routes."""

import json
import time
from abc import abstractmethod
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Annotated, Literal

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field
from pydantic_core import to_json

from exo.api import generation, unsupported
from exo.api.dialects.chat_input import Tool, function_tools
from exo.api.durations import KeepAlive
from exo.api.errors import ApiError, JsonObject, invalid, ollama_error
from exo.api.events import unless_hung_up
from exo.api.reply import Choice, Reply, Writer, token_logprobs
from exo.api.routing import (
    WHOLE,
    Count,
    Deferred,
    Items,
    ModelName,
    ThisNode,
    TokenIds,
    prompt_router,
)
from exo.api.whole_calls import CallAssembler
from exo.api.written import Frame, Written, WrittenList, write
from exo_rs import Node
from exo_rs.types import ChatPrompt, Prompt, PromptToken, Token, ToolCallDelta

NDJSON = "application/x-ndjson"

router = prompt_router("Ollama")


def line(data: object) -> bytes:
    return to_json(data) + b"\n"


def timestamp() -> str:
    return datetime.now(UTC).isoformat().replace("+00:00", "Z")


def model_name(name: str) -> str:
    """Ollama's clients add a tag to a name that has none."""
    return name.removesuffix(":latest")


class Options(generation.Sampling):
    """Options that only tune how Ollama runs a model, such as `num_ctx`, are ignored."""

    #: No limit unless it is positive.
    num_predict: Annotated[int, Field(ge=-2, lt=2**32), WHOLE] | None = None
    stop: generation.Stop = None


class OllamaRequest(unsupported.Screened):
    unsupported = unsupported.OLLAMA

    model: ModelName
    stream: bool | None = None
    options: Options | None = None
    #: A switch, or an effort.
    think: bool | str | None = None
    format: Literal["", "json"] | JsonObject | None = None
    logprobs: bool | None = None
    top_logprobs: Count | None = None
    #: Unless it is false, the oldest turns are dropped from a prompt that is past the context.
    truncate: bool | None = None
    keep_alive: KeepAlive = None


class ChatRequest(OllamaRequest):
    messages: Items[JsonObject] | None = None
    tools: Items[Tool] | None = None


class GenerateRequest(OllamaRequest):
    prompt: str | None = None
    system: str | None = None
    images: Items[str] | None = None
    raw: bool | None = None
    suffix: str | None = None
    context: TokenIds | None = None


def _image(data: object) -> JsonObject:
    is_url = isinstance(data, str) and data.startswith("data:")
    return generation.image_part(str(data) if is_url else f"data:image/*;base64,{data}")


def _message(given: JsonObject) -> JsonObject:
    """In OpenAI's form. Whatever else is odd about it is left for Rust to read."""
    message = dict(given)
    if isinstance(role := message.get("role"), str):
        message["role"] = role.lower()
    for ollamas, openais in (("thinking", "reasoning_content"), ("tool_name", "name")):
        if value := message.pop(ollamas, None):
            message[openais] = value
    content = message.get("content")
    if content is None:
        message["content"] = content = ""
    if images := message.pop("images", None):
        parts = [generation.text_part(content)] if isinstance(content, str) else _listed(content)
        message["content"] = [*map(_image, _listed(images)), *parts]
    return generation.without_nulls(message)


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _chat(body: OllamaRequest, messages: list[JsonObject], tools: list[Tool] | None) -> ChatPrompt:
    return generation.chat(
        [_message(message) for message in messages],
        tools=[tool for _, tool in function_tools(tools)],
        thinking=body.think if isinstance(body.think, bool) else None,
        effort=body.think or None if isinstance(body.think, str) else None,
        truncate=body.truncate is not False,
    )


class OllamaWriter(Writer):
    media_type = NDJSON

    def __init__(self, request: OllamaRequest) -> None:
        super().__init__(request.model)
        self._began = time.monotonic_ns()

    @abstractmethod
    def said(self, text: str, thinking: str, calls: list[JsonObject]) -> JsonObject: ...

    def part(
        self,
        text: str = "",
        thinking: str = "",
        calls: list[JsonObject] | None = None,
        logprobs: object = None,
    ) -> JsonObject:
        part = {"model": self.model, "created_at": timestamp(), "done": False}
        extras = {"logprobs": logprobs} if logprobs else {}
        return part | self.said(text, thinking, calls or []) | extras

    def keep_alive(self) -> bytes:
        # These clients parse every line, so silence is filled with a part that says nothing.
        return line(self.part())

    def opening(self) -> bytes:
        return b""

    def ending(self, choice: Choice) -> JsonObject:
        counts, stats = choice.finish["usage"], choice.finish["stats"]
        fresh = counts["prompt_tokens"] - counts["cached_tokens"]
        prefill = _nanoseconds(fresh, stats["prompt_tps"])
        decode = _nanoseconds(counts["completion_tokens"], stats["generation_tps"])
        total = time.monotonic_ns() - self._began
        return {
            "done": True,
            "done_reason": "length" if choice.finish["reason"] == "length" else "stop",
            "total_duration": total,
            "load_duration": max(total - prefill - decode, 0),
            "prompt_eval_count": counts["prompt_tokens"],
            "prompt_eval_duration": prefill,
            "eval_count": counts["completion_tokens"],
            "eval_duration": decode,
        }

    def made_calls(self, choice: Choice) -> list[JsonObject]:
        return []

    def whole(self, choices: list[Choice]) -> JsonObject:
        (choice,) = choices
        part = self.part(choice.text, choice.reasoning, self.made_calls(choice), choice.logprobs)
        return part | self.ending(choice)

    def token(self, choice: Choice, token: Token) -> Iterator[Frame]:
        if token["text"] or token["reasoning"] or token["logprobs"]:
            yield line(self.part(token["text"], token["reasoning"], logprobs=token_logprobs(token)))

    def finish(self, choice: Choice) -> Iterator[Frame]:
        yield Written(*write(self.part() | self.ending(choice)).pieces, b"\n")

    def fail(self, error: ApiError) -> Iterator[Frame]:
        yield line(ollama_error(error))


def _nanoseconds(tokens: int, per_second: float) -> int:
    # Clients divide by these, so none is zero.
    return max(round(tokens / per_second * 1e9), 1) if per_second else 1


def _call(index: int, call_id: str | None, name: str, arguments: JsonObject) -> JsonObject:
    call = generation.function_call(call_id, name, arguments)
    call["function"]["index"] = index
    return call


class ChatWriter(OllamaWriter):
    """Arguments are an object here, so a stream has each call as soon as it is whole."""

    def __init__(self, request: OllamaRequest) -> None:
        super().__init__(request)
        self._assembler = CallAssembler()
        self._calls_sent = 0

    def held_bytes(self) -> int:
        return self._assembler.held_bytes()

    def said(self, text: str, thinking: str, calls: list[JsonObject]) -> JsonObject:
        extras = generation.without_nulls(
            {"thinking": thinking or None, "tool_calls": calls or None}
        )
        return {"message": {"role": "assistant", "content": text} | extras}

    def made_calls(self, choice: Choice) -> list[JsonObject]:
        return [
            _call(index, call["id"], call["name"], json.loads(call["arguments"]))
            for index, call in enumerate(self.calls(choice))
        ]

    def tool_call(self, choice: Choice, delta: ToolCallDelta) -> Iterator[Frame]:
        if call := self._assembler.add(delta):
            yield line(
                self.part(calls=[_call(self._calls_sent, call.id, call.name, call.arguments)])
            )
            self._calls_sent += 1


class GenerateWriter(OllamaWriter):
    """If the request echoes its prompt, the reply ends with every token of both as `context`."""

    def __init__(self, request: OllamaRequest) -> None:
        super().__init__(request)
        self._context = WrittenList()

    def held_bytes(self) -> int:
        return self._context.size

    def said(self, text: str, thinking: str, calls: list[JsonObject]) -> JsonObject:
        return {"response": text} | ({"thinking": thinking} if thinking else {})

    def keep_prompt(self, choice: Choice, tokens: list[PromptToken]) -> None:
        for token in tokens:
            self._context.append(token["id"])

    def prompt(self, choice: Choice, tokens: list[PromptToken]) -> Iterator[Frame]:
        self.keep_prompt(choice, tokens)
        yield from ()

    def _extend_context(self, token: Token) -> None:
        if self._context:
            self._context.append(token["id"])

    def keep(self, choice: Choice, token: Token) -> None:
        super().keep(choice, token)
        self._extend_context(token)

    def token(self, choice: Choice, token: Token) -> Iterator[Frame]:
        self._extend_context(token)
        yield from super().token(choice, token)

    def ending(self, choice: Choice) -> JsonObject:
        return super().ending(choice) | ({"context": self._context} if self._context else {})


def _reply(
    body: OllamaRequest, prompt: Prompt, writer: OllamaWriter, *, echo: bool = False
) -> Response:
    options = body.options or Options()
    limit = options.num_predict
    request = generation.request(
        model_name(body.model),
        prompt,
        options,
        max_tokens=limit if limit is not None and limit > 0 else None,
        stop=options.stop,
        top_logprobs=body.top_logprobs or 0 if body.logprobs else None,
        json_schema=generation.ANY_OBJECT if body.format == "json" else body.format or None,
    )
    request["echo"] = echo
    request["keep_alive"] = body.keep_alive
    return Reply([request], writer, stream=body.stream is not False)


def _load_or_unload(node: Node, body: OllamaRequest, writer: OllamaWriter) -> Response:
    """What Ollama does with a request that has nothing to answer."""
    model, unload = model_name(body.model), body.keep_alive == 0

    async def act(http: Request) -> Response:
        if unload:
            await node.unload(model, graceful=True)
        else:
            loading = node.load(model, task="TextGeneration", keep_alive=body.keep_alive)
            await unless_hung_up(http.receive, loading)
        ending = {"done": True, "done_reason": "unload" if unload else "load"}
        return JSONResponse(writer.part() | ending)

    return Deferred(act)


def _refuse_with(mode: str, body: GenerateRequest, *fields: str) -> None:
    for field in fields:
        if getattr(body, field):
            raise invalid(field, f"{field} cannot be combined with {mode}")


@router.post("/chat")
async def chat(body: ChatRequest, node: ThisNode) -> Response:
    if not body.messages:
        return _load_or_unload(node, body, ChatWriter(body))
    return _reply(body, _chat(body, body.messages, body.tools), ChatWriter(body))


@router.post("/generate")
async def generate(body: GenerateRequest, node: ThisNode) -> Response:
    if not (body.prompt or body.images or body.suffix):
        return _load_or_unload(node, body, GenerateWriter(body))
    text = body.prompt or ""
    if body.raw:
        _refuse_with("raw", body, "system", "context", "images", "suffix")
        return _reply(body, {"text": text}, GenerateWriter(body))
    if body.suffix:
        _refuse_with("suffix", body, "context", "images")
        infill: Prompt = {"infill": {"prefix": text, "suffix": body.suffix}}
        return _reply(body, infill, GenerateWriter(body))
    messages: list[JsonObject] = [{"role": "system", "content": body.system}] if body.system else []
    messages.append({"role": "user", "content": text, "images": body.images})
    prompt = _chat(body, messages, None)
    prompt["chat"]["context"] = body.context or []
    # Token ids cannot stand for an image, so a turn that has one gives no context.
    return _reply(body, prompt, GenerateWriter(body), echo=not body.images)
