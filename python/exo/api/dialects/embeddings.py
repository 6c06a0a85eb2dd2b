"""Embeddings, in OpenAI's dialect and in both of Ollama's."""

import base64
import struct
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Literal

from fastapi import Request, Response
from pydantic_core import to_json

from exo.api.dialects.ollama import model_name
from exo.api.errors import ApiError, JsonObject
from exo.api.events import generating
from exo.api.routing import Body, Count, Items, new_router

router = new_router("OpenAI")
ollama_router = new_router("Ollama")


class EmbeddingsRequest(Body):
    model: str
    input: str | Items[str] | Items[Count] | Items[Items[Count]]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Count | None = None
    #: Not OpenAI's. Cuts an input that is too long, which is otherwise refused.
    truncate: bool | None = None


class OllamaEmbedRequest(Body):
    model: str
    input: str | Items[str] | None = None
    dimensions: Count | None = None
    truncate: bool | None = None


class OllamaEmbeddingsRequest(Body):
    model: str
    prompt: str = ""


def _floats(event: JsonObject) -> bytes:
    return to_json(event["values"])


async def _embed(
    http: Request,
    model: str,
    inputs: Sequence[object],
    write: Callable[[JsonObject], bytes],
    *,
    truncate: bool,
    dimensions: int | None = None,
) -> tuple[bytes, int]:
    """The written vectors, joined by commas, and the number of tokens read. Each is written as it
    arrives, since writing thousands at once would hold up every other client."""
    embed = {"inputs": inputs, "truncate": truncate, "dimensions": dimensions}
    request = {"model": model, "prompt": {"embed": embed}}
    node, metrics, written = http.app.state.node, http.app.state.metrics, []
    with generating(node, [request], str(uuid.uuid4()), http.receive, metrics) as events:
        while True:
            for _, event in await events.take():
                match event["type"]:
                    case "embedding":
                        written.append(write(event))
                    case "finished":
                        return b",".join(written), event["usage"]["prompt_tokens"]
                    case "failed":
                        raise ApiError.of_kind(event["kind"], event["message"], event["param"])


def _with_list(members: JsonObject, name: bytes, items: bytes) -> Response:
    body = b'%s,"%s":[%s]}' % (to_json(members)[:-1], name, items)
    return Response(body, media_type="application/json")


@router.post("/v1/embeddings")
@router.post("/ollama/v1/embeddings", include_in_schema=False)
async def create_embeddings(body: EmbeddingsRequest, http: Request) -> Response:
    """A vector of length 1 for each input."""

    def write(event: JsonObject) -> bytes:
        vector = event["values"]
        if body.encoding_format == "base64":
            vector = base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
        return to_json({"object": "embedding", "index": event["index"], "embedding": vector})

    is_one = isinstance(body.input, str) or any(type(first) is int for first in body.input[:1])
    inputs: Sequence[object] = [body.input] if is_one else body.input
    data, tokens = await _embed(
        http, body.model, inputs, write, truncate=bool(body.truncate), dimensions=body.dimensions
    )
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return _with_list({"object": "list", "model": body.model, "usage": usage}, b"data", data)


@ollama_router.post("/embed")
async def embed(body: OllamaEmbedRequest, http: Request) -> Response:
    """A vector of length 1 for each input. With no input, it only loads the model."""
    began = time.monotonic_ns()
    vectors, tokens = await _embed(
        http,
        model_name(body.model),
        [body.input or "."] if isinstance(body.input, str) else body.input or ["."],
        _floats,
        truncate=body.truncate is not False,
        dimensions=body.dimensions,
    )
    facts = {
        "model": body.model,
        "total_duration": time.monotonic_ns() - began,
        "prompt_eval_count": tokens if body.input else 0,
    }
    return _with_list(facts, b"embeddings", vectors if body.input else b"")


@ollama_router.post("/embeddings")
async def embed_one(body: OllamaEmbeddingsRequest, http: Request) -> Response:
    """Ollama's older route, for one text."""
    model = model_name(body.model)
    vector, _ = await _embed(http, model, [body.prompt or "."], _floats, truncate=True)
    content = b'{"embedding":%s}' % (vector if body.prompt else b"[]")
    return Response(content, media_type="application/json")
