"""Validates a reply, whole or streamed, against the types of its dialect's official SDK."""

import json
from functools import cache
from typing import Any

import httpx
import ollama
from anthropic import types as claude
from openai import types as openai
from openai.types.chat import (
    ChatCompletion,
    ChatCompletionChunk,
    ChatCompletionMessageCustomToolCall,
)
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

#: For each route, the type of a whole reply and that of a stream's event.
TYPES: dict[str, tuple[Any, Any]] = {
    "/v1/chat/completions": (ChatCompletion, ChatCompletionChunk),
    "/v1/completions": (openai.Completion, openai.Completion),
    "/v1/embeddings": (openai.CreateEmbeddingResponse, None),
    "/v1/images/generations": (openai.ImagesResponse, openai.ImageGenStreamEvent),
    "/v1/images/edits": (openai.ImagesResponse, openai.ImageEditStreamEvent),
    "/v1/responses": (Response, ResponseStreamEvent),
    "/v1/messages": (claude.Message, claude.RawMessageStreamEvent),
    "/v1/messages/count_tokens": (claude.MessageTokensCount, None),
    "/api/chat": (ollama.ChatResponse, ollama.ChatResponse),
    "/api/generate": (ollama.GenerateResponse, ollama.GenerateResponse),
    "/api/embed": (ollama.EmbedResponse, None),
    "/api/embeddings": (ollama.EmbeddingsResponse, None),
    "/api/tags": (ollama.ListResponse, None),
    "/api/ps": (ollama.ProcessResponse, None),
    "/api/show": (ollama.ShowResponse, None),
}


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def validate(kind: Any, value: Any) -> None:
    """The SDKs themselves build their objects without a check."""
    _adapter(kind).validate_json(json.dumps(value), strict=True)


def _without_custom_calls(chunk: Any) -> Any:
    """A chunk's type has no calls of custom tools, so they are checked as a message's are."""
    typed = json.loads(json.dumps(chunk))
    for choice in typed["choices"]:
        calls = choice["delta"].get("tool_calls", [])
        for call in [call for call in calls if call.get("type") == "custom"]:
            validate(ChatCompletionMessageCustomToolCall, call)
            calls.remove(call)
    return typed


def _as_typed(completion: Any, *, is_chunk: bool) -> Any:
    """OpenAI's own Completions have two nulls that its types lack: a chunk's `finish_reason`, and
    the scores of an echoed prompt's first token."""
    typed = json.loads(json.dumps(completion))
    for choice in typed["choices"]:
        if is_chunk and choice["finish_reason"] is None:
            choice["finish_reason"] = "stop"
        scores = choice["logprobs"]
        if scores and scores["token_logprobs"][0] is None is scores["top_logprobs"][0]:
            del scores["token_logprobs"][0], scores["top_logprobs"][0]
    return typed


def check(path: str, response: httpx.Response) -> list[Any]:
    """The events of a stream, or the one body of a whole reply, once they have been validated."""
    assert response.status_code == 200, f"{response.status_code}: {response.text}"
    whole, event = TYPES[path]
    is_stream = not response.headers["content-type"].startswith("application/json")
    if is_stream:
        lines = (line.removeprefix("data: ") for line in response.text.split("\n"))
        values = [json.loads(line) for line in lines if line.startswith("{")]
    else:
        values = [response.json()]
    assert values, response.text
    for value in values:
        if path == "/v1/messages" and value["type"] in ("ping", "error"):
            # The SDK takes these out of a stream before it gives the rest a type.
            if value["type"] == "error":
                validate(claude.ErrorResponse, value)
        elif path == "/v1/completions":
            validate(whole, _as_typed(value, is_chunk=is_stream))
        elif path == "/v1/chat/completions" and is_stream:
            validate(event, _without_custom_calls(value))
        else:
            validate(event if is_stream else whole, value)
    return values
