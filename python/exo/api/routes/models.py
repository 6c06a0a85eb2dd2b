"""The catalogue, custom cards and downloads."""

import asyncio
import time
from typing import Annotated

from fastapi import Query, Request
from pydantic import ConfigDict
from pydantic.alias_generators import to_camel

from exo.api.aliases import aliases_of, is_alias
from exo.api.errors import ApiError, JsonObject, invalid
from exo.api.routing import Body, ExactBody, ThisNode, new_router
from exo.state import context_of
from exo_rs import NotFoundError

MAX_SEARCH_RESULTS = 100

_COPIED_FROM_CARD = {
    name: to_camel(name)
    for name in (
        "supports_tensor",
        "tasks",
        "is_custom",
        "family",
        "quantization",
        "base_model",
        "capabilities",
        "reasoning_dialect",
    )
}

router = new_router("Models")


class AddModelBody(Body):
    model_id: str


class DownloadBody(ExactBody):
    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True)

    target_node_id: str


class StartDownloadBody(DownloadBody):
    """A shard from a placement, or a model's id for the whole of it."""

    shard_metadata: JsonObject | None = None
    model_id: str | None = None


class CancelDownloadBody(DownloadBody):
    model_id: str


def _listing(card: JsonObject, alias: str | None = None) -> JsonObject:
    model_id = card["modelId"]
    listing = {
        "id": model_id,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "exo",
        "hugging_face_id": model_id,
        "name": model_id.rpartition("/")[2],
        "description": "",
        "tags": [],
        "context_length": context_of(card),
        "storage_size_megabytes": round(card["storageSize"]["inBytes"] / 2**20),
    } | {name: card[key] for name, key in _COPIED_FROM_CARD.items()}
    if "contextLimit" in card:
        listing["max_context_length"] = max(card["contextLength"], card["contextLimit"])
    return listing | ({"id": alias, "name": alias, "alias_of": model_id} if alias else {})


def _claude_listing(card: JsonObject, alias: str | None) -> JsonObject:
    """Anthropic's `capabilities` is of another type than exo's, so one form cannot serve both."""
    listing = _listing(card, alias)
    return listing | {
        "type": "model",
        "display_name": listing["name"],
        # Anthropic's value for a date that is not known.
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
        "max_input_tokens": context_of(card) or None,
        "capabilities": None,
    }


def _is_from_claude_client(http: Request) -> bool:
    return "anthropic-version" in http.headers


@router.get("/models")
@router.get("/v1/models")
@router.get("/ollama/v1/models", include_in_schema=False)
async def list_models(node: ThisNode, http: Request, status: str | None = None) -> JsonObject:
    """The known models, or with `status=downloaded` those that are complete on some node, and then
    their aliases."""
    if status not in (None, "downloaded"):
        raise invalid("status", "status must be 'downloaded', or absent")
    cards = await node.models(downloaded=status is not None)
    named = [*((None, card) for card in cards), *aliases_of(node, cards)]
    if not _is_from_claude_client(http):
        return {"object": "list", "data": [_listing(card, alias) for alias, card in named]}
    data = [_claude_listing(card, alias) for alias, card in named]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return {"object": "list", "data": data, "has_more": False, "first_id": first, "last_id": last}


@router.get("/v1/models/{model:path}")
async def get_model(model: str, node: ThisNode, http: Request) -> JsonObject:
    card = await node.resolve_model(model)
    settings = await node.get_model_settings(model, effective=True)
    alias = settings["name"] if is_alias(settings) else None
    return _claude_listing(card, alias) if _is_from_claude_client(http) else _listing(card, alias)


@router.post("/models/add")
async def add_model(body: AddModelBody, node: ThisNode) -> JsonObject:
    """Makes a card for a model on the Hub, without downloading it."""
    try:
        return _listing(await node.add_model(body.model_id))
    except NotFoundError as cause:
        raise invalid("model_id", cause.message) from None


@router.delete("/models/custom/{model_id:path}")
async def delete_custom_model(model_id: str, node: ThisNode) -> JsonObject:
    await node.delete_custom_model(model_id)
    return {"message": "Model card deleted", "model_id": model_id}


@router.get("/models/search")
async def search_models(
    node: ThisNode,
    query: str = "",
    limit: Annotated[int, Query(ge=1, le=MAX_SEARCH_RESULTS)] = 20,
) -> list[JsonObject]:
    try:
        return list(await node.search_models(query, limit))
    except NotFoundError as cause:
        # As when the node is offline. A 404 would say that there is no such route.
        raise ApiError.of_kind("unavailable", cause.message, None) from None


def _whole(card: JsonObject) -> JsonObject:
    layers = {"startLayer": 0, "endLayer": card["nLayers"], "nLayers": card["nLayers"]}
    return {"PipelineShardMetadata": {"modelCard": card, "deviceRank": 0, "worldSize": 1} | layers}


@router.post("/download/start")
async def start_download(body: StartDownloadBody, node: ThisNode) -> JsonObject:
    shard = body.shard_metadata
    if shard is None:
        if body.model_id is None:
            raise invalid("shardMetadata", "the body needs a shardMetadata or a modelId")
        shard = _whole(await node.resolve_model(body.model_id))
    # The call reads its arguments at once, which takes a while if they are large.
    starting = await asyncio.to_thread(node.start_download, body.target_node_id, shard)
    return {"commandId": await starting}


@router.post("/download/cancel")
async def cancel_download(body: CancelDownloadBody, node: ThisNode) -> JsonObject:
    return {"commandId": await node.cancel_download(body.target_node_id, body.model_id)}


@router.delete("/download/{node_id}/{model_id:path}")
async def delete_download(node_id: str, model_id: str, node: ThisNode) -> JsonObject:
    return {"commandId": await node.delete_download(node_id, model_id)}


@router.get("/v1/downloads/{model_id:path}")
async def list_files(model_id: str, node: ThisNode, node_id: str | None = None) -> JsonObject:
    """A model's copies on every node, or on one, and the instances that use them."""
    return dict(await node.model_files(model_id, node_id=node_id))


@router.delete("/v1/downloads/{model_id:path}")
async def delete_files(model_id: str, node: ThisNode, node_id: str | None = None) -> JsonObject:
    """Stops and deletes what GET lists, but for read-only copies. It takes only a full id."""
    return dict(await node.delete_model_files(model_id, node_id=node_id))
