"""Anthropic's Messages API."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Literal

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field

from exo.api import generation
from exo.api.errors import ApiError, JsonObject, claude_error, invalid
from exo.api.events import unless_hung_up
from exo.api.reply import Choice, Reply, Writer, sse
from exo.api.routing import Body, Count, Deferred, Items, ModelName, ThisNode, prompt_router
from exo.api.written import Frame
from exo_rs import _native
from exo_rs.types import ChatPrompt, Token

#: Claude Code leads its system prompt with such a line, which changes on every call and so would
#: defeat the prefix cache.
_BILLING_LINE = re.compile(r"^x-anthropic-[\w-]+:(?:.*;[ \t]*|.*)\n?", re.MULTILINE)
#: How much of a text is searched for it. A search holds the GIL.
_BILLING_SEARCH_LENGTH = 256 * 1024

router = prompt_router("Claude")


class Text(Body):
    type: Literal["text"]
    text: str


class ImageSource(Body):
    media_type: str = ""
    data: str = ""
    url: str | None = None


class Image(Body):
    type: Literal["image"]
    source: ImageSource


class Thinking(Body):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(Body):
    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonObject


class ToolResult(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[JsonObject] | None = None
    is_error: bool | None = None


class Tool(Body):
    type: str | None = None
    name: str
    description: str | None = None
    #: Absent from the tools that Anthropic's servers run.
    input_schema: JsonObject | None = None
    defer_loading: bool | None = None


class ToolReference(Body):
    type: Literal["tool_reference"]
    name: str


class ToolDefinition(Body):
    type: Literal["tool_definition"]
    definition: Tool


class ToolChange(Body):
    type: Literal["tool_addition", "tool_removal"]
    tool: Annotated[ToolReference | ToolDefinition, Field(discriminator="type")]


Block = Annotated[
    Text | Image | Thinking | ToolUse | ToolResult | ToolChange, Field(discriminator="type")
]


class Message(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Block]


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class OutputConfig(Body):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: JsonObject | None = None


class CountRequest(generation.Sampling):
    model: ModelName
    messages: Items[Message]
    system: str | Items[Text] | None = None
    tools: Items[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: JsonObject | None = None


class MessagesRequest(CountRequest):
    max_tokens: Count
    stop_sequences: Items[str] | None = None
    stream: bool | None = None


def _part(block: Text | Image) -> JsonObject:
    if isinstance(block, Text):
        return generation.text_part(block.text)
    source = block.source
    return generation.image_part(source.url or f"data:{source.media_type};base64,{source.data}")


def _tool_message(result: ToolResult) -> JsonObject:
    return {
        "role": "tool",
        "tool_call_id": result.tool_use_id,
        "content": result.content or "",
        "is_error": bool(result.is_error),
    }


def _turns(message: Message) -> Iterator[JsonObject]:
    """A message's tool results, which must follow their calls, and then the rest of it."""
    blocks = message.content
    if isinstance(blocks, str):
        yield {"role": message.role, "content": blocks}
        return
    results = [_tool_message(block) for block in blocks if isinstance(block, ToolResult)]
    yield from results
    parts = [_part(block) for block in blocks if isinstance(block, Text | Image)]
    reasoning = "\n".join(block.thinking for block in blocks if isinstance(block, Thinking))
    uses = (block for block in blocks if isinstance(block, ToolUse))
    calls = [generation.function_call(use.id, use.name, use.input) for use in uses]
    if parts or calls or not (results or message.role == "system"):
        extras = {"reasoning_content": reasoning or None, "tool_calls": calls or None}
        yield {"role": message.role, "content": parts or ""} | generation.without_nulls(extras)


def _offered(body: CountRequest) -> list[Tool]:
    """The tools on offer at the end of the conversation. A deferred one waits until a search has
    found it or a message has added it."""
    known = {tool.name: tool for tool in body.tools or ()}
    # Anthropic's own search is skipped like any hosted tool, and so would never find them.
    findable = not any((tool.type or "").startswith("tool_search") for tool in known.values())
    hidden = {name for name, tool in known.items() if tool.defer_loading and findable}
    for block in (b for m in body.messages if isinstance(m.content, list) for b in m.content):
        match block:
            case ToolResult(content=[*parts]):
                found = (part for part in parts if part.get("type") == "tool_reference")
                hidden -= {it for part in found if isinstance(it := part.get("tool_name"), str)}
            case ToolChange(type="tool_removal", tool=ToolReference(name=name)):
                hidden.add(name)
            case ToolChange(type="tool_addition", tool=ToolReference(name=name)):
                hidden.discard(name)
            case ToolChange(type="tool_addition", tool=ToolDefinition(definition=tool)):
                known[tool.name] = tool
                hidden.discard(tool.name)
    return [tool for name, tool in known.items() if name not in hidden]


def _without_billing(text: str) -> str:
    end = len(text)
    if end > _BILLING_SEARCH_LENGTH:
        end = text.rfind("\n", 0, _BILLING_SEARCH_LENGTH) + 1
    return _BILLING_LINE.sub("", text[:end]) + text[end:]


def _prompt(body: CountRequest) -> ChatPrompt:
    output = body.output_config or OutputConfig()
    texts = [body.system] if isinstance(body.system, str) else [b.text for b in body.system or ()]
    system = "\n".join(filter(None, map(_without_billing, texts)))
    turns = [turn for message in body.messages for turn in _turns(message)]
    choice = body.tool_choice or ToolChoice(type="auto")
    if choice.type == "tool" and choice.name is None:
        raise invalid("tool_choice", "a tool_choice of type tool needs a name")
    thinking = None if body.thinking is None else body.thinking.type != "disabled"
    return generation.chat(
        [{"role": "system", "content": system}, *turns] if system and turns else turns,
        tools=[
            generation.function_tool(tool.name, tool.description, tool.input_schema)
            for tool in _offered(body)
            if tool.input_schema is not None
        ],
        tool_choice="required" if choice.type in ("any", "tool") else choice.type,
        tool_name=choice.name if choice.type == "tool" else None,
        parallel_calls=not choice.disable_parallel_tool_use,
        # Here an effort does not ask for thinking: Claude Code sends one even for a title.
        thinking=bool(thinking) if output.effort else thinking,
        effort=output.effort,
    )


def _event(kind: str, **fields: object) -> bytes:
    return sse({"type": kind, **fields}, kind)


def _text_block(kind: str, text: str) -> JsonObject:
    return {"type": kind, kind: text} | ({"signature": ""} if kind == "thinking" else {})


def _usage(prompt_tokens: int, cached_tokens: int = 0, completion_tokens: int = 0) -> JsonObject:
    return {
        "input_tokens": prompt_tokens - cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached_tokens,
        "output_tokens": completion_tokens,
    }


def _final_usage(choice: Choice) -> JsonObject:
    counts = choice.finish["usage"]
    return _usage(counts["prompt_tokens"], counts["cached_tokens"], counts["completion_tokens"])


def _stop(choice: Choice) -> JsonObject:
    reason, sequence = choice.finish["reason"], choice.finish["stop_sequence"]
    if reason == "stop" and sequence is not None:
        return {"stop_reason": "stop_sequence", "stop_sequence": sequence}
    names = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
    return {"stop_reason": names[reason], "stop_sequence": None}


class ClaudeWriter(Writer):
    def __init__(self, request: MessagesRequest) -> None:
        super().__init__(request.model)
        self._index = -1
        self._open_kind: str | None = None

    def _message(self, content: list[JsonObject], usage: JsonObject) -> JsonObject:
        return {
            "id": f"msg_{self.command_id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }

    def _tool_uses(self, choice: Choice) -> Iterator[tuple[JsonObject, str]]:
        for call in self.calls(choice, "toolu_"):
            block: JsonObject = {
                "type": "tool_use",
                "id": call["id"],
                "name": call["name"],
                "input": {},
            }
            yield block, call["arguments"]

    def whole(self, choices: list[Choice]) -> JsonObject:
        (choice,) = choices
        texts = (("thinking", choice.reasoning), ("text", choice.text))
        content = [_text_block(kind, text) for kind, text in texts if text]
        content += [block | {"input": json.loads(text)} for block, text in self._tool_uses(choice)]
        message = self._message(content or [_text_block("text", "")], _final_usage(choice))
        return message | _stop(choice)

    def start(self, choice: Choice) -> Iterator[Frame]:
        yield _event("message_start", message=self._message([], _usage(choice.prompt_tokens or 0)))

    def keep_alive(self) -> bytes:
        # Claude's clients time a stream out by its events, and do not count comments.
        return _event("ping")

    def progress(self, processed_tokens: int, total_tokens: int) -> Iterator[Frame]:
        yield self.keep_alive()

    def _open(self, block: JsonObject) -> Iterator[Frame]:
        yield from self._close()
        self._index += 1
        self._open_kind = block["type"]
        yield _event("content_block_start", index=self._index, content_block=block)

    def _close(self) -> Iterator[Frame]:
        if self._open_kind is not None:
            yield _event("content_block_stop", index=self._index)

    def _delta(self, kind: str, **fields: str) -> bytes:
        return _event("content_block_delta", index=self._index, delta={"type": kind, **fields})

    def token(self, choice: Choice, token: Token) -> Iterator[Frame]:
        for kind, text in (("thinking", token["reasoning"]), ("text", token["text"])):
            if text:
                if self._open_kind != kind:
                    yield from self._open(_text_block(kind, ""))
                yield self._delta(f"{kind}_delta", **{kind: text})

    def finish(self, choice: Choice) -> Iterator[Frame]:
        for block, arguments in self._tool_uses(choice):
            yield from self._open(block)
            yield self._delta("input_json_delta", partial_json=arguments)
        if self._open_kind is None:
            yield from self._open(_text_block("text", ""))
        yield from self._close()
        yield _event("message_delta", delta=_stop(choice), usage=_final_usage(choice))
        yield _event("message_stop")

    def fail(self, error: ApiError) -> Iterator[Frame]:
        yield sse(claude_error(error), "error")


@router.post("/v1/messages")
async def messages(body: MessagesRequest) -> Response:
    output = (body.output_config and body.output_config.format) or body.output_format
    kind, schema = (output.get("type"), output.get("schema")) if output else ("text", None)
    request = generation.request(
        body.model,
        _prompt(body),
        body,
        max_tokens=body.max_tokens,
        stop=body.stop_sequences,
        json_schema=generation.schema_of("output_config.format", kind, schema),
    )
    return Reply([request], ClaudeWriter(body), stream=body.stream)


@router.post("/v1/messages/count_tokens", response_model=JsonObject)
async def count_message_tokens(body: CountRequest, node: ThisNode) -> Response:
    """Counts with the model's own template and tokenizer, so the model is loaded first."""
    request = _native._Request(generation.request(body.model, _prompt(body), body, max_tokens=None))

    async def count(http: Request) -> Response:
        tokens = await unless_hung_up(http.receive, request.count_tokens(node))
        return JSONResponse({"input_tokens": tokens})

    return Deferred(count, request.cost)
