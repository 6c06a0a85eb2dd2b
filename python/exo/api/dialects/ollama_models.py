"""Ollama's routes for listing, downloading and deleting models."""

import asyncio
import hashlib
from collections.abc import AsyncIterator
from datetime import datetime

from fastapi import Response
from fastapi.responses import JSONResponse, StreamingResponse

from exo.api.aliases import aliases_of, delete_if_alias
from exo.api.dialects.ollama import NDJSON, line, model_name, timestamp
from exo.api.dialects.ollama_settings import described, parent_of, tagged
from exo.api.errors import ApiError, JsonObject, invalid
from exo.api.reply import STREAM_HEADERS
from exo.api.routing import Body, ThisNode, new_router
from exo.state import context_of
from exo_rs import ExoError, Node
from exo_rs.types import InstanceListing

#: Clients compare this with the versions in which Ollama gained the features that they use.
VERSION = "1.0.0"
#: Ollama has no null for a model that stays: it gives a time that is centuries away.
NEVER = "2300-01-01T00:00:00Z"
UPGRADE_REPORT_SECONDS = 0.5

router = new_router("Ollama")


class Named(Body):
    model: str | None = None
    name: str | None = None

    def chosen(self) -> str:
        if not (name := self.model or self.name):
            raise invalid("model", "model is required")
        return model_name(name)


class PullRequest(Named):
    stream: bool | None = None
    upgrade: bool | None = None
    revision: str | None = None


def _details(card: JsonObject) -> JsonObject:
    level = card["quantization"]
    return {
        "format": "gguf" if level.startswith("GGUF") else "safetensors",
        "family": card["family"],
        "families": [card["family"]] if card["family"] else [],
        "parameter_size": "",
        "quantization_level": level.removeprefix("GGUF").strip(),
    }


def _entry(card: JsonObject) -> JsonObject:
    model_id = card["modelId"]
    return {
        "name": model_id,
        "model": model_id,
        "size": card["storageSize"]["inBytes"],
        # Clients tell models apart by this.
        "digest": hashlib.sha256(model_id.encode()).hexdigest(),
        "details": _details(card),
    }


def _alias_entry(alias: str, card: JsonObject) -> JsonObject:
    details = _details(card) | {"parent_model": card["modelId"]}
    return _entry(card | {"modelId": tagged(alias)}) | {"details": details}


@router.get("/version")
@router.head("/version", include_in_schema=False)
async def version() -> JsonObject:
    return {"version": VERSION}


@router.get("/tags")
async def tags(node: ThisNode) -> JsonObject:
    """The models that are downloaded, and their aliases."""
    cards = await node.models(downloaded=True)
    entries = [*map(_entry, cards), *(_alias_entry(*named) for named in aliases_of(node, cards))]
    return {"models": [entry | {"modified_at": timestamp()} for entry in entries]}


def _usage(instances: list[InstanceListing]) -> JsonObject:
    """Of one model's instances together."""
    expiries = (one["expires_at"] or NEVER for one in instances)
    return {
        "size": sum(one["memory_bytes"] or 0 for one in instances),
        "size_vram": sum(one["gpu_memory_bytes"] or 0 for one in instances),
        "context_length": max(one["context_length"] or 0 for one in instances),
        "expires_at": max(expiries, key=datetime.fromisoformat),
    }


@router.get("/ps")
async def ps(node: ThisNode) -> JsonObject:
    """The models that have an instance."""
    models, instances = [], node.instances()
    for card in node.placed_models():
        if own := [one for one in instances if one["model"] == card["modelId"] and one["nodes"]]:
            models.append(_entry(card) | _usage(own))
    return {"models": models}


@router.post("/show")
async def show(body: Named, node: ThisNode) -> JsonObject:
    card = await node.resolve_model(body.chosen())
    settings = await node.get_model_settings(body.chosen(), effective=True)
    family = card["family"] or "unknown"
    pooling = {"TextEmbedding": "embedding", "TextRanking": "reranking"}
    jobs = [pooling[task] for task in card["tasks"] if task in pooling]
    if {"TextToImage", "ImageToImage"} & set(card["tasks"]):
        jobs.append("image")
    extras = [name for name in ("vision", "thinking") if name in card["capabilities"]]
    return {
        **described(settings),
        "template": "{{ .Prompt }}",
        "details": _details(card) | parent_of(settings),
        "model_info": {
            "general.architecture": family,
            "general.basename": card["modelId"],
            f"{family}.context_length": context_of(card),
            f"{family}.block_count": card["nLayers"],
            f"{family}.embedding_length": card["hiddenSize"],
        },
        "capabilities": jobs or ["completion", "tools", *extras],
    }


@router.delete("/delete")
async def delete(body: Named, node: ThisNode) -> JsonObject:
    """Deletes a model's files from every node. It takes only a full id, since a short name may
    fit another model than the one that was meant."""
    if await delete_if_alias(node, body.chosen()):
        return {"status": "success"}
    files = await node.delete_model_files(body.chosen())
    if kept := [copy["path"] for copy in files["copies"] if copy["read_only"]]:
        stays = f"{files['model_id']} stays in {kept[0]}, which exo only reads"
        raise invalid("model", f"{stays}; its other copies were deleted")
    return {"status": "success"}


async def _progress(node: Node, card: JsonObject) -> AsyncIterator[JsonObject]:
    model_id = card["modelId"]
    while True:
        progress = await node.pull_progress(model_id)
        if progress["type"] == "downloading":
            yield {
                "status": f"pulling {model_id}",
                "digest": _entry(card)["digest"],
                "total": progress["total"],
                "completed": progress["downloaded"],
            }
        elif progress["type"] == "failed":
            raise ApiError(502, progress["message"])
        elif progress["type"] == "cancelled":
            raise ApiError(409, f"the download of {model_id} was cancelled")
        else:
            return


async def _pulling(node: Node, card: JsonObject) -> AsyncIterator[JsonObject]:
    async for progress in _progress(node, card):
        yield progress
    yield {"status": "success"}


async def _upgrading(node: Node, name: str, revision: str | None) -> AsyncIterator[JsonObject]:
    upgrade = asyncio.ensure_future(node.upgrade(name, revision=revision))
    try:
        while not (await asyncio.wait([upgrade], timeout=UPGRADE_REPORT_SECONDS))[0]:
            completed, total = await node._upgrade_progress(name)
            figures = {"total": total, "completed": completed} if total else {}
            yield {"status": f"upgrading {name}"} | figures
    finally:
        upgrade.cancel()
    upgraded = upgrade.result()
    model_id = upgraded["model_id"]
    is_absent = all(card["modelId"] != model_id for card in await node.models(downloaded=True))
    if is_absent:
        async for progress in _progress(node, await node.pull(model_id)):
            yield progress
    yield {"status": "success", **upgraded, "downloaded": is_absent}


async def _lines(reports: AsyncIterator[JsonObject]) -> AsyncIterator[bytes]:
    yield line({"status": "pulling manifest"})
    try:
        async for report in reports:
            yield line(report)
    except (ApiError, ExoError) as failure:
        yield line({"error": failure.message})


@router.post("/pull")
async def pull(body: PullRequest, node: ThisNode) -> Response:
    """Downloads a model to this node, and carries on if the client hangs up. With `upgrade` or a
    `revision`, it moves the model to another commit on every node that has it."""
    if body.upgrade or body.revision is not None:
        reports = _upgrading(node, body.chosen(), body.revision)
    else:
        reports = _pulling(node, await node.pull(body.chosen()))
    if body.stream is not False:
        return StreamingResponse(_lines(reports), headers=STREAM_HEADERS, media_type=NDJSON)
    async for report in reports:
        last = report
    return JSONResponse(last)
