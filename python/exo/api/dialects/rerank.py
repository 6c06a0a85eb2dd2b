"""Reranking, in the shape that Cohere, Jina and vLLM share."""

import uuid
from collections.abc import Sequence

from fastapi import Response
from pydantic import ConfigDict
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from exo.api import unsupported
from exo.api.errors import JsonObject
from exo.api.events import generating
from exo.api.routing import Body, Count, Items, Limit, ModelName, Work, prompt_router
from exo.api.written import Written, send_json
from exo_rs import _native, types

router = prompt_router("Reranking")


class RerankDocument(Body):
    """Any other field is the client's own, and is returned but not ranked."""

    model_config = ConfigDict(extra="allow")

    text: str


class RerankRequest(unsupported.Screened):
    unsupported = unsupported.RERANK

    model: ModelName
    query: str
    documents: Items[str | RerankDocument]
    #: How many results to give. Unset, 0 or -1, all of them.
    top_n: Limit | None = None
    #: Voyage's name for `top_n`.
    top_k: Limit | None = None
    #: Unless it is false, each result repeats its document.
    return_documents: bool | None = None
    #: What relevance means, for a reranker whose prompt has a place for that.
    instruction: str | None = None
    #: Unless it is false, a pair that is too long is cut.
    truncate: bool | None = None
    #: Jina's and Voyage's name for `truncate`.
    truncation: bool | None = None
    #: Cohere's. Only this many tokens of each document are read.
    max_tokens_per_doc: Count | None = None
    #: vLLM's. Cuts each pair to this many tokens, or with -1 to the model's limit.
    truncate_prompt_tokens: Limit | None = None
    #: Gives logits, rather than their sigmoids.
    raw_scores: bool | None = None
    #: vLLM's. False means `raw_scores`.
    use_activation: bool | None = None


class _Ranking(Work):
    def __init__(
        self,
        model: str,
        rerank: types.Rerank,
        top_n: int | None,
        returned: Sequence[str | RerankDocument],
    ) -> None:
        self._request = _native._Request({"model": model, "prompt": {"rerank": rerank}})
        objects = ({"text": it} if isinstance(it, str) else dict(it) for it in returned)
        self._documents = [Written(to_json(it, inf_nan_mode="null")) for it in objects]
        super().__init__(self._request.cost + sum(text.size for text in self._documents))
        self._model = model
        self._top_n = top_n
        self._scores: list[types.Score] = []
        self._tokens = 0

    def held_bytes(self) -> int:
        return 0

    def on_event(self, index: int, event: types.Event) -> None:
        if event["type"] == "score":
            self._scores.append(event)
        elif event["type"] == "finished":
            self._tokens = event["usage"]["prompt_tokens"]

    def _result(self, event: types.Score) -> JsonObject:
        result: JsonObject = {"index": event["index"], "relevance_score": event["score"]}
        if self._documents:
            result["document"] = self._documents[event["index"]]
        return result

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        command = str(uuid.uuid4())
        with generating(scope, receive, [self._request], command, self) as events:
            while not events.have_finished:
                await events.wait()
            best = sorted(self._scores, key=lambda event: -event["score"])[: self._top_n]
            reply = {
                "id": command,
                "model": self._model,
                "results": [self._result(event) for event in best],
                "usage": {"prompt_tokens": self._tokens, "total_tokens": self._tokens},
                "meta": {"tokens": {"input_tokens": self._tokens}},
            }
            await send_json(send, reply)


def _if_positive(limit: int | None) -> int | None:
    return limit if limit is not None and limit > 0 else None


@router.post("/v1/rerank")
@router.post("/v2/rerank", include_in_schema=False)
@router.post("/rerank", include_in_schema=False)
async def rerank(body: RerankRequest) -> Response:
    """The documents' indices and scores, with the most relevant to the query first."""
    may_cut = body.truncate is not False and body.truncation is not False
    request: types.Rerank = {
        "query": body.query,
        "documents": [it if isinstance(it, str) else it.text for it in body.documents],
        "instruction": body.instruction,
        "truncate": may_cut or bool(body.truncate_prompt_tokens),
        "max_tokens_per_doc": _if_positive(body.max_tokens_per_doc),
        "max_tokens_per_pair": _if_positive(body.truncate_prompt_tokens),
        "raw_scores": bool(body.raw_scores) or body.use_activation is False,
    }
    top_n = _if_positive(body.top_n or body.top_k)
    returned = () if body.return_documents is False else body.documents
    return _Ranking(body.model, request, top_n, returned)
