"""Embeddings, in OpenAI's dialect and in both of Ollama's."""

import base64
import struct
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Literal, cast

from fastapi import Request, Response
from pydantic_core import to_json

from exo.api.dialects.ollama import model_name
from exo.api.errors import ApiError, JsonObject
from exo.api.events import generating, unless_hung_up
from exo.api.routing import Body, Count, Items, ThisNode, new_router
from exo_rs import Node, types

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


def _floats(event: types.Embedding) -> bytes:
    return to_json(event["values"])


async def _embed(
    http: Request,
    model: str,
    inputs: Sequence[types.EmbedInput],
    write: Callable[[types.Embedding], bytes],
    *,
    truncate: bool,
    dimensions: int | None = None,
) -> tuple[bytes, int]:
    """The written vectors, joined by commas, and the number of tokens read. Each is written as it
    arrives, since writing thousands at once would hold up every other client."""
    embed: types.Embed = {"inputs": inputs, "truncate": truncate, "dimensions": dimensions}
    request: types.Request = {"model": model, "prompt": {"embed": embed}}
    node, metrics = http.app.state.node, http.app.state.metrics
    written = []
    with generating(node, [request], str(uuid.uuid4()), http.receive, metrics) as events:
        while True:
            for _, event in await events.take():
                if event["type"] == "embedding":
                    written.append(write(event))
                elif event["type"] == "finished":
                    return b",".join(written), event["usage"]["prompt_tokens"]
                elif event["type"] == "failed":
                    raise ApiError.of_kind(event["kind"], event["message"], event["param"])


async def _load(http: Request, node: Node, model: str) -> None:
    await unless_hung_up(http.receive, node.load(model, task="TextEmbedding"))


def _with_list(members: JsonObject, name: bytes, items: bytes) -> Response:
    body = b'%s,"%s":[%s]}' % (to_json(members)[:-1], name, items)
    return Response(body, media_type="application/json")


@router.post("/v1/embeddings")
@router.post("/ollama/v1/embeddings", include_in_schema=False)
async def create_embeddings(body: EmbeddingsRequest, http: Request) -> Response:
    """A vector of length 1 for each input."""

    def write(event: types.Embedding) -> bytes:
        values = event["values"]
        vector: list[float] | str = values
        if body.encoding_format == "base64":
            vector = base64.b64encode(struct.pack(f"<{len(values)}f", *values)).decode()
        return to_json({"object": "embedding", "index": event["index"], "embedding": vector})

    is_one = isinstance(body.input, str) or any(type(first) is int for first in body.input[:1])
    inputs = cast(Sequence[types.EmbedInput], [body.input] if is_one else body.input)
    data, tokens = await _embed(
        http, body.model, inputs, write, truncate=bool(body.truncate), dimensions=body.dimensions
    )
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return _with_list({"object": "list", "model": body.model, "usage": usage}, b"data", data)


@ollama_router.post("/embed")
async def embed(body: OllamaEmbedRequest, node: ThisNode, http: Request) -> Response:
    """A vector of length 1 for each input. With no input, it only loads the model."""
    began = time.monotonic_ns()
    model = model_name(body.model)
    if body.input:
        vectors, tokens = await _embed(
            http,
            model,
            [body.input] if isinstance(body.input, str) else body.input,
            _floats,
            truncate=body.truncate is not False,
            dimensions=body.dimensions,
        )
    else:
        await _load(http, node, model)
        vectors, tokens = b"", 0
    facts = {
        "model": body.model,
        "total_duration": time.monotonic_ns() - began,
        "prompt_eval_count": tokens,
    }
    return _with_list(facts, b"embeddings", vectors)


@ollama_router.post("/embeddings")
async def embed_one(body: OllamaEmbeddingsRequest, node: ThisNode, http: Request) -> Response:
    """Ollama's older route, for one text."""
    model = model_name(body.model)
    if body.prompt:
        vector, _ = await _embed(http, model, [body.prompt], _floats, truncate=True)
    else:
        await _load(http, node, model)
        vector = b"[]"
    return Response(b'{"embedding":%s}' % vector, media_type="application/json")
