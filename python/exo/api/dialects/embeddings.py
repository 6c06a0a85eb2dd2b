"""Embeddings, in OpenAI's dialect and in both of Ollama's."""

import base64
import struct
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Literal, cast

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from exo.api import unsupported
from exo.api.dialects.ollama import model_name
from exo.api.durations import KeepAlive
from exo.api.errors import ApiError, JsonObject, invalid
from exo.api.events import generating, unless_hung_up
from exo.api.routing import (
    Body,
    Count,
    Deferred,
    Items,
    ModelName,
    ThisNode,
    TokenIds,
    Work,
    prompt_router,
)
from exo.api.written import WrittenList, send_json
from exo_rs import Node, _native, types

_FOREIGN_IDS_REMEDY = (
    "Token ids must be from this model's tokenizer, so send text instead. LangChain's "
    "OpenAIEmbeddings sends OpenAI's ids unless it is given check_embedding_ctx_length=False."
)

router = prompt_router("OpenAI", takes_token_ids=True)
ollama_router = prompt_router("Ollama")


class EmbeddingsRequest(unsupported.Screened):
    unsupported = unsupported.EMBEDDINGS

    model: ModelName
    input: str | Items[str] | TokenIds | Items[TokenIds]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Count | None = None
    #: Not OpenAI's. Cuts an input that is too long, which is otherwise refused.
    truncate: bool | None = None
    #: vLLM's. Of its values, only -1 is taken, which means `truncate`.
    truncate_prompt_tokens: Literal[-1] | None = None
    #: LM Studio's.
    ttl: KeepAlive = None


class OllamaEmbedRequest(Body):
    model: ModelName
    input: str | Items[str] | None = None
    dimensions: Count | None = None
    truncate: bool | None = None
    keep_alive: KeepAlive = None


class OllamaEmbeddingsRequest(Body):
    model: ModelName
    prompt: str = ""
    keep_alive: KeepAlive = None


class _Embeddings(Work):
    """`item` makes what the reply lists for each vector. `whole` makes the reply from that list and
    the number of tokens read."""

    def __init__(
        self,
        model: str,
        embed: types.Embed,
        item: Callable[[types.Embedding], object],
        whole: Callable[[WrittenList, int], JsonObject],
        keep_alive: float | None,
    ) -> None:
        self._request = _native._Request(
            {"model": model, "prompt": {"embed": embed}, "keep_alive": keep_alive}
        )
        super().__init__(self._request.cost)
        self._item = item
        self._whole = whole
        self._items = WrittenList()
        self._tokens = 0
        self._has_ids = any(isinstance(first, list) for first in embed["inputs"][:1])

    def held_bytes(self) -> int:
        return self._items.size

    def on_event(self, index: int, event: types.Event) -> None:
        if event["type"] == "embedding":
            self._items.append(self._item(event))
        elif event["type"] == "finished":
            self._tokens = event["usage"]["prompt_tokens"]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with generating(scope, receive, [self._request], str(uuid.uuid4()), self) as events:
            try:
                while not events.have_finished:
                    await events.wait()
            except ApiError as refusal:
                if self._has_ids and (refusal.kind, refusal.param) == ("invalid_request", "input"):
                    raise invalid("input", f"{refusal.message}. {_FOREIGN_IDS_REMEDY}") from None
                raise
            await send_json(send, self._whole(self._items, self._tokens))


def _floats(event: types.Embedding) -> object:
    return event["values"]


def _only_load(
    node: Node, model: str, whole: Callable[[], JsonObject], keep_alive: float | None
) -> Response:
    async def load(http: Request) -> Response:
        loading = node.load(model, task="TextEmbedding", keep_alive=keep_alive)
        await unless_hung_up(http.receive, loading)
        return JSONResponse(whole())

    return Deferred(load)


@router.post("/v1/embeddings")
@router.post("/ollama/v1/embeddings", include_in_schema=False)
async def create_embeddings(body: EmbeddingsRequest) -> Response:
    """A vector of length 1 for each input."""
    model, encoding = body.model, body.encoding_format

    def item(event: types.Embedding) -> JsonObject:
        values = event["values"]
        vector: list[float] | str = values
        if encoding == "base64":
            vector = base64.b64encode(struct.pack(f"<{len(values)}f", *values)).decode()
        return {"object": "embedding", "index": event["index"], "embedding": vector}

    def whole(items: WrittenList, tokens: int) -> JsonObject:
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "model": model, "usage": usage, "data": items}

    is_one = isinstance(body.input, str) or any(type(first) is int for first in body.input[:1])
    embed: types.Embed = {
        "inputs": cast(Sequence[types.EmbedInput], [body.input] if is_one else body.input),
        "truncate": bool(body.truncate or body.truncate_prompt_tokens),
        "require_special_tokens": True,
        "dimensions": body.dimensions,
    }
    return _Embeddings(model, embed, item, whole, body.ttl or None)


@ollama_router.post("/embed")
async def embed(body: OllamaEmbedRequest, node: ThisNode) -> Response:
    """A vector of length 1 for each input. With no input, it only loads the model."""
    began, name = time.monotonic_ns(), body.model

    def whole(vectors: object, tokens: int) -> JsonObject:
        return {
            "model": name,
            "total_duration": time.monotonic_ns() - began,
            "prompt_eval_count": tokens,
            "embeddings": vectors,
        }

    if not body.input:
        return _only_load(node, model_name(name), lambda: whole([], 0), body.keep_alive)
    embed: types.Embed = {
        "inputs": [body.input] if isinstance(body.input, str) else body.input,
        "truncate": body.truncate is not False,
        "dimensions": body.dimensions,
    }
    return _Embeddings(model_name(name), embed, _floats, whole, body.keep_alive)


@ollama_router.post("/embeddings")
async def embed_one(body: OllamaEmbeddingsRequest, node: ThisNode) -> Response:
    """Ollama's older route, for one text."""
    model = model_name(body.model)
    if not body.prompt:
        return _only_load(node, model, lambda: {"embedding": []}, body.keep_alive)

    def whole(vectors: WrittenList, _: int) -> JsonObject:
        return {"embedding": vectors.without_brackets()}

    embed: types.Embed = {"inputs": [body.prompt], "truncate": True}
    return _Embeddings(model, embed, _floats, whole, body.keep_alive)
