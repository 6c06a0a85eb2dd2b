"""Reads a request to OpenAI's Responses API as a chat prompt."""

import json
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field

from exo.api import generation
from exo.api.errors import JsonObject, invalid
from exo.api.routing import Body, Count, Items, ModelName
from exo_rs.types import Request

#: A custom tool takes free text, which the model is asked to put in this one parameter.
CUSTOM_INPUT = "input"
MAX_NAMESPACE_LENGTH = 256

#: For calls that OpenAI's servers or a client's built-in tools made: the fields with the arguments.
_ARGUMENT_FIELDS = ("action", "operation", "query", "queries", "code", "prompt", "patch")


class Item(Body, extra="allow"):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | Items[JsonObject] | None = None
    summary: Items[JsonObject] | None = None
    id: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | JsonObject | None = None
    input: str | None = None
    output: Any = None


class Tool(Body, extra="allow"):
    type: str = "function"
    name: str | None = None
    description: str | None = None
    parameters: JsonObject | None = None
    format: JsonObject | None = None
    function: "Tool | None" = None
    tools: "Items[Tool] | None" = None


class Reasoning(Body):
    effort: generation.Effort | None = None


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    schema_: JsonObject | None = Field(default=None, alias="schema")


class TextConfig(Body):
    format: TextFormat | None = None


class ResponsesRequest(generation.Sampling):
    model: ModelName
    input: str | Items[Item] = []  # noqa: RUF012
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    max_output_tokens: Count | None = None
    stream: bool | None = None
    tools: Items[Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None
    reasoning: Reasoning | None = None
    text: TextConfig | None = None
    include: Items[str] | None = None
    top_logprobs: Count | None = None
    metadata: JsonObject | None = None
    truncation: Literal["auto", "disabled"] | None = None
    background: bool | None = None
    conversation: Any = None
    prompt: Any = None
    enable_thinking: bool | None = None
    stop: generation.Stop = None
    chat_template_messages: Items[JsonObject] | None = None


@dataclass(frozen=True)
class ClientTool:
    """A tool as the client knows it, and the plain function that the model is shown."""

    name: str
    namespace: str | None
    custom: bool
    definition: JsonObject


def _flat_name(namespace: str | None, name: str) -> str:
    if namespace is None:
        return name
    # It is repeated for each of its tools.
    if len(namespace) > MAX_NAMESPACE_LENGTH:
        raise invalid("tools", f"a namespace's name may have {MAX_NAMESPACE_LENGTH} characters")
    return f"{namespace.removesuffix('__')}__{name}"


def _free_text(tool: Tool) -> JsonObject:
    """A custom tool's parameters. Its grammar may be the only account of what to write."""
    text = {"type": "string"}
    grammar = (tool.format or {}).get("definition")
    if grammar and isinstance(grammar, str):
        text["description"] = f"Text that follows this grammar:\n{grammar}"
    return {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}


def client_tools(tools: list[Tool], namespace: str | None = None) -> dict[str, ClientTool]:
    """By the name that the model sees. Hosted tools, such as web search, are left out."""
    found: dict[str, ClientTool] = {}
    for tool in tools:
        if tool.type == "namespace":
            found |= client_tools(tool.tools or [], tool.name)
        elif tool.type in ("function", "custom"):
            custom, described = tool.type == "custom", tool.function or tool
            if not described.name:
                raise invalid("tools", f"a {tool.type} tool needs a name")
            parameters = _free_text(tool) if custom else described.parameters
            flat = _flat_name(namespace, described.name)
            definition = generation.function_tool(flat, described.description, parameters)
            found[flat] = ClientTool(described.name, namespace, custom, definition)
    return found


def _part(part: JsonObject) -> JsonObject:
    kind = part.get("type")
    if kind == "input_image" and isinstance(url := part.get("image_url"), str):
        return generation.image_part(url)
    text = part.get("refusal" if kind == "refusal" else "text")
    if not isinstance(text, str):
        message = f"a content part of type {reprlib.repr(kind)} has no text that can be read"
        raise invalid("input", message)
    return generation.text_part(text)


def _call(item: Item) -> JsonObject:
    extra = item.model_extra or {}
    arguments = item.arguments
    if item.type == "custom_tool_call":
        arguments = {CUSTOM_INPUT: item.input or ""}
    elif arguments is None:
        arguments = {name: extra[name] for name in _ARGUMENT_FIELDS if name in extra}
    name = _flat_name(item.namespace, item.name or item.type.removesuffix("_call"))
    return generation.function_call(item.call_id or item.id or "", name, arguments)


def _tool_message(item: Item) -> JsonObject:
    output = (item.model_extra or {}) if item.output is None else item.output
    call_id = item.call_id or item.id or ""
    return {"role": "tool", "tool_call_id": call_id, "content": output}


def _reasoning(item: Item) -> str:
    """Its text, or else its summary. A part that has no text is of no use to the model."""
    content = item.content or item.summary or ""
    if isinstance(content, str):
        return content
    return "\n".join(text for part in content if isinstance(text := part.get("text"), str))


def _fragments(item: Item) -> Iterator[JsonObject]:
    if item.type == "message":
        if item.role is None or item.content is None:
            raise invalid("input", "a message needs a role and content")
        content = item.content if isinstance(item.content, str) else list(map(_part, item.content))
        yield {"role": item.role, "content": content}
    elif item.type == "reasoning":
        if text := _reasoning(item):
            yield {"role": "assistant", "reasoning_content": text}
    elif item.type.endswith("_output") or item.type == "mcp_approval_response":
        yield _tool_message(item)
    elif item.type.endswith("_call") or item.type == "mcp_approval_request":
        yield {"role": "assistant", "tool_calls": [_call(item)]}
        if item.output is not None:
            yield _tool_message(item)
    elif item.type in ("compaction", "mcp_list_tools"):
        yield {"role": "system", "content": item.content or json.dumps(item.model_extra)}
    elif item.type != "item_reference":
        raise invalid("input", f"input items of type {item.type[:100]!r} are not supported")


def messages(items: str | list[Item]) -> list[JsonObject]:
    """An assistant's reasoning, text and calls are separate items, but one message."""
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    joined: list[JsonObject] = []
    for fragment in (fragment for item in items for fragment in _fragments(item)):
        last = joined[-1] if joined else {}
        if not fragment["role"] == last.get("role") == "assistant":
            joined.append(fragment)
        elif "tool_calls" in fragment:
            last.setdefault("tool_calls", []).extend(fragment["tool_calls"])
        elif "content" in fragment and "content" not in last:
            last["content"] = fragment["content"]
        else:
            joined.append(fragment)
    return joined


def request(
    body: ResponsesRequest, history: list[JsonObject], tools: dict[str, ClientTool]
) -> Request:
    generation.refuse_unsupported(
        truncation=body.truncation == "auto",
        background=body.background,
        conversation=body.conversation,
        prompt=body.prompt,
    )
    lead = [{"role": "system", "content": body.instructions}] if body.instructions else []
    choice, tool_name = body.tool_choice, None
    if isinstance(choice, Tool):
        tool_name = (choice.function or choice).name
        if choice.type not in ("function", "custom") or tool_name is None:
            raise invalid("tool_choice", "tool_choice must name a function or a custom tool")
    prompt = generation.chat(
        body.chat_template_messages or (lead + history if history else []),
        tools=[tool.definition for tool in tools.values()],
        tool_choice="required" if isinstance(choice, Tool) else choice,
        tool_name=tool_name,
        parallel_calls=body.parallel_tool_calls,
        thinking=body.enable_thinking,
        effort=body.reasoning.effort if body.reasoning else None,
    )
    output = (body.text and body.text.format) or TextFormat(type="text")
    logprobs = body.top_logprobs or "message.output_text.logprobs" in (body.include or ())
    return generation.request(
        body.model,
        prompt,
        body,
        max_tokens=body.max_output_tokens,
        stop=body.stop,
        top_logprobs=body.top_logprobs or 0 if logprobs else None,
        json_schema=generation.schema_of("text.format", output.type, output.schema_),
    )
