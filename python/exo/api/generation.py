"""Builds the node's one request type. Ranges are checked in Rust, for Python callers too."""

import json
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from exo.api.errors import JsonObject, invalid
from exo.api.routing import Body, Count, Items

MAX_TOOLS = 1024
MAX_CHOICES = 16
ANY_OBJECT: JsonObject = {"type": "object"}
IMAGE_OMITTED = "[image omitted]"

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
Stop = str | Items[str] | None


class Sampling(Body):
    """The sampling fields that every dialect accepts, under these names."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: Count | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    repetition_context_size: Count | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: Seed | None = None
    logit_bias: dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], float] | None = None


def request(
    model: str,
    prompt: JsonObject,
    sampling: Sampling,
    *,
    max_tokens: int | None,
    stop: Stop = None,
    top_logprobs: int | None = None,
    json_schema: JsonObject | None = None,
) -> JsonObject:
    settings = sampling.model_dump(include=set(Sampling.model_fields), exclude_none=True)
    if sampling.seed is not None:
        settings["seed"] = sampling.seed % 2**64
    if sampling.logit_bias:
        settings["logit_bias"] = {int(token): bias for token, bias in sampling.logit_bias.items()}
    return {
        "model": model,
        "prompt": prompt,
        "sampling": settings,
        "max_tokens": max_tokens,
        "stop": [stop] if isinstance(stop, str) else stop or [],
        "top_logprobs": top_logprobs,
        "json_schema": json_schema,
    }


def schema_of(field: str, kind: object, schema: object) -> JsonObject | None:
    """What an output format, as OpenAI and Anthropic describe one, holds a reply to."""
    match kind, schema:
        case "text", _:
            return None
        case "json_object", _:
            return ANY_OBJECT
        case "json_schema", dict(given):
            return given
    raise invalid(field, f"{field} must be of type text, json_object, or json_schema with a schema")


def choices(base: JsonObject, count: int) -> list[JsonObject]:
    """`count` requests that differ only in their seed, which the node draws if there is none."""
    sampling = base["sampling"]
    if "seed" not in sampling:
        return [base] * count
    seeds = ((sampling["seed"] + index) % 2**64 for index in range(count))
    return [base | {"sampling": sampling | {"seed": seed}} for seed in seeds]


def chat(
    messages: list[JsonObject],
    *,
    tools: Sequence[JsonObject] = (),
    tool_choice: str | None = None,
    tool_name: str | None = None,
    parallel_calls: bool | None = None,
    thinking: bool | None = None,
    effort: str | None = None,
) -> JsonObject:
    """A chat prompt. `tool_choice` is auto, none or required; `tool_name` requires that tool."""
    if len(tools) > MAX_TOOLS:
        raise invalid("tools", f"there are {len(tools)} tools; the limit is {MAX_TOOLS}")
    unnamed = "required" if tool_choice == "required" else "auto"
    if thinking is None and effort is not None:
        thinking = effort != "none"
    elif effort is None and thinking is not None:
        effort = "medium" if thinking else "none"
    conversation = {
        "messages": messages,
        "tools": [] if tool_choice == "none" else list(tools),
        "tool_choice": unnamed if tool_name is None else {"name": tool_name},
        "parallel_calls": parallel_calls,
        "enable_thinking": thinking,
        "reasoning_effort": "xhigh" if effort == "max" else effort,
    }
    return {"chat": conversation}


def function_tool(name: str, description: str | None, parameters: JsonObject | None) -> JsonObject:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": without_nulls(function)}


def function_call(call_id: str, name: str, arguments: str | JsonObject) -> JsonObject:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def without_nulls(members: JsonObject) -> JsonObject:
    return {key: value for key, value in members.items() if value is not None}


def assistant_message(text: str, reasoning: str, calls: list[JsonObject]) -> JsonObject:
    extras = {"reasoning_content": reasoning or None, "tool_calls": calls or None}
    return {"role": "assistant", "content": text or (None if calls else "")} | without_nulls(extras)


def text_part(text: str) -> JsonObject:
    return {"type": "text", "text": text}


def image_part(url: str) -> JsonObject:
    return {"type": "image_url", "image_url": {"url": url}}


def tool_output(output: object) -> str:
    """A tool's result as text. What is not text is given as JSON, and a picture or a file is only
    mentioned, since its base64 would fill the context."""
    match output:
        case str(text) | {"type": str(), "text": str(text)}:
            return text
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return text
        case {"type": "image" | "image_url" | "input_image" | "computer_screenshot"}:
            return IMAGE_OMITTED
        case {"type": "document" | "file" | "input_file"}:
            return "[file omitted]"
        case [*parts] if all(isinstance(part, dict) and "type" in part for part in parts):
            return "\n".join(map(tool_output, parts))
        case _:
            return json.dumps(output, ensure_ascii=False)


def _inline_picture(part: object) -> JsonObject | None:
    match part:
        case {"type": "image", "source": {"media_type": str(kind), "data": str(data)}}:
            return image_part(f"data:{kind};base64,{data}")
        case {"type": str(), "image_url": str(url) | {"url": str(url)}} if url.startswith("data:"):
            return image_part(url)
        case _:
            return None


def tool_content(output: object) -> str | list[JsonObject]:
    """As `tool_output`, but the pictures that a result holds stay, for a model that can see."""
    parts = output if isinstance(output, list) else [output]
    if not any(map(_inline_picture, parts)):
        return tool_output(output)
    return [_inline_picture(part) or text_part(tool_output(part)) for part in parts]


def refuse_unsupported(**asked_for: object) -> None:
    """Refuses a request that asks for any of these, where ignoring it would change the answer."""
    for name, asked in asked_for.items():
        if asked:
            raise invalid(name, f"{name} is not supported with this value")
