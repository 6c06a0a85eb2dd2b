"""Ollama's chat and generate routes."""

import json
import re
import time
from abc import abstractmethod
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field
from pydantic_core import to_json

from exo.api import generation
from exo.api.dialects.chat import Tool, ToolCall
from exo.api.errors import ApiError, JsonObject, ollama_error
from exo.api.events import unless_hung_up
from exo.api.reply import Choice, Reply, Writer, token_logprobs
from exo.api.routing import Body, Count, Deferred, Items, ModelName, ThisNode, prompt_router
from exo.api.written import Frame
from exo_rs import Node
from exo_rs.types import ChatPrompt, Prompt, Token

NDJSON = "application/x-ndjson"
_NO_TIME = re.compile(r"0(\.0*)?[a-z]*")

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

    #: Negative means no limit.
    num_predict: Annotated[int, Field(ge=-2, lt=2**32)] | None = None
    repeat_penalty: float | None = None
    repeat_last_n: Annotated[int, Field(ge=-1, lt=2**32)] | None = None
    stop: generation.Stop = None
    mirostat: int | None = None
    typical_p: float | None = None

    def sampling(self) -> generation.Sampling:
        generation.refuse_unsupported(
            mirostat=self.mirostat, typical_p=self.typical_p not in (None, 1.0)
        )
        window = self.repeat_last_n
        translated = {
            "repetition_penalty": 1.0 if window == 0 else self.repeat_penalty,
            "repetition_context_size": None if window is None else max(window, 0),
        }
        random = {"seed": None} if self.seed == -1 else {}
        return self.model_copy(update=generation.without_nulls(translated) | random)


class OllamaRequest(Body):
    model: ModelName
    stream: bool | None = None
    options: Options | None = None
    think: bool | Literal["low", "medium", "high"] | None = None
    format: Literal["", "json"] | JsonObject | None = None
    logprobs: bool | None = None
    top_logprobs: Count | None = None
    #: A duration. It matters only in an empty request, where zero unloads the model.
    keep_alive: Any = None


class Message(Body):
    role: Literal["system", "user", "assistant", "tool"]
    content: str | None = None
    thinking: str | None = None
    images: Items[str] | None = None
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    tool_name: str | None = None


class ChatRequest(OllamaRequest):
    messages: Items[Message] | None = None
    tools: Items[Tool] | None = None


class GenerateRequest(OllamaRequest):
    prompt: str | None = None
    system: str | None = None
    images: Items[str] | None = None
    raw: bool | None = None
    suffix: str | None = None
    template: str | None = None
    context: Any = None


def _message(message: Message) -> JsonObject:
    text = message.content or ""
    images = [generation.image_part(f"data:image/*;base64,{data}") for data in message.images or ()]
    content: object = [*images, generation.text_part(text)] if images else text
    calls = [call.model_dump(exclude_none=True) for call in message.tool_calls or ()]
    fields = {
        "role": message.role,
        "content": content,
        "reasoning_content": message.thinking,
        "tool_calls": calls or None,
        "tool_call_id": message.tool_call_id,
        "name": message.tool_name or message.name,
    }
    return generation.without_nulls(fields)


def _chat(body: OllamaRequest, messages: list[Message], tools: list[Tool]) -> ChatPrompt:
    return generation.chat(
        [_message(message) for message in messages],
        tools=[tool.model_dump(exclude_none=True) for tool in tools],
        thinking=None if body.think is None else bool(body.think),
        effort=body.think if isinstance(body.think, str) else None,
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

    def _calls(self, choice: Choice) -> list[JsonObject]:
        made = []
        for index, call in enumerate(self.calls(choice, "call_")):
            made.append(
                generation.function_call(call["id"], call["name"], json.loads(call["arguments"]))
            )
            made[-1]["function"]["index"] = index
        return made

    def _ending(self, choice: Choice) -> JsonObject:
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

    def whole(self, choices: list[Choice]) -> JsonObject:
        (choice,) = choices
        part = self.part(choice.text, choice.reasoning, self._calls(choice), choice.logprobs)
        return part | self._ending(choice)

    def token(self, choice: Choice, token: Token) -> Iterator[Frame]:
        if token["text"] or token["reasoning"] or token["logprobs"]:
            yield line(self.part(token["text"], token["reasoning"], logprobs=token_logprobs(token)))

    def finish(self, choice: Choice) -> Iterator[Frame]:
        if calls := self._calls(choice):
            yield line(self.part(calls=calls))
        yield line(self.part() | self._ending(choice))

    def fail(self, error: ApiError) -> Iterator[Frame]:
        yield line(ollama_error(error))


def _nanoseconds(tokens: int, per_second: float) -> int:
    # Clients divide by these, so none is zero.
    return max(round(tokens / per_second * 1e9), 1) if per_second else 1


class ChatWriter(OllamaWriter):
    def said(self, text: str, thinking: str, calls: list[JsonObject]) -> JsonObject:
        extras = generation.without_nulls(
            {"thinking": thinking or None, "tool_calls": calls or None}
        )
        return {"message": {"role": "assistant", "content": text} | extras}


class GenerateWriter(OllamaWriter):
    def said(self, text: str, thinking: str, calls: list[JsonObject]) -> JsonObject:
        return {"response": text} | ({"thinking": thinking} if thinking else {})


def _reply(body: OllamaRequest, prompt: Prompt, writer: OllamaWriter) -> Response:
    options = body.options or Options()
    limit = options.num_predict
    request = generation.request(
        model_name(body.model),
        prompt,
        options.sampling(),
        max_tokens=limit if limit is not None and limit > 0 else None,
        stop=options.stop,
        top_logprobs=body.top_logprobs or 0 if body.logprobs else None,
        json_schema=generation.ANY_OBJECT if body.format == "json" else body.format or None,
    )
    return Reply([request], writer, stream=body.stream is not False)


def _load_or_unload(node: Node, body: OllamaRequest, writer: OllamaWriter) -> Response:
    """What Ollama does with a request that has nothing to answer."""
    model, duration = model_name(body.model), body.keep_alive
    unload = isinstance(duration, str | int | float) and bool(
        _NO_TIME.fullmatch(str(duration)[:100])
    )

    async def act(http: Request) -> Response:
        if unload:
            await node.unload(model)
        else:
            await unless_hung_up(http.receive, node.load(model, task="TextGeneration"))
        ending = {"done": True, "done_reason": "unload" if unload else "load"}
        return JSONResponse(writer.part() | ending)

    return Deferred(act)


@router.post("/chat")
async def chat(body: ChatRequest, node: ThisNode) -> Response:
    if not body.messages:
        return _load_or_unload(node, body, ChatWriter(body))
    return _reply(body, _chat(body, body.messages, body.tools or []), ChatWriter(body))


@router.post("/generate")
async def generate(body: GenerateRequest, node: ThisNode) -> Response:
    generation.refuse_unsupported(
        suffix=body.suffix,
        template=body.template,
        context=body.context,
        images=body.raw and body.images,
    )
    if not body.prompt and not body.images:
        return _load_or_unload(node, body, GenerateWriter(body))
    if body.raw:
        return _reply(body, {"text": body.prompt or ""}, GenerateWriter(body))
    messages = [Message(role="system", content=body.system)] if body.system else []
    messages.append(Message(role="user", content=body.prompt, images=body.images))
    return _reply(body, _chat(body, messages, []), GenerateWriter(body))
