"""The node, the cluster's state, and the dashboard's small settings."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import Query, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse

from exo.api.errors import ApiError, JsonObject
from exo.api.routing import ThisNode, new_router
from exo_rs import Node

MAX_LOG_LINES = 10_000

router = new_router("Cluster")


@router.api_route("/ollama/", methods=["GET", "HEAD"], include_in_schema=False)
async def ollama_heartbeat() -> Response:
    return PlainTextResponse("exo is running. /docs describes its API.\n")


@router.get("/health")
async def health() -> JsonObject:
    return {"status": "ok"}


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(node: ThisNode, http: Request) -> Response:
    """For Prometheus. Requests are those that came through this node."""
    text = http.app.state.metrics.text(node.state(), node.scheduler_stats())
    return Response(text, media_type="text/plain; version=0.0.4")


@router.get("/node_id")
async def node_id(node: ThisNode) -> str:
    return node.id


@router.get("/v1/cluster")
async def cluster(node: ThisNode) -> Response:
    """The master, the nodes and their names, and warnings for the user."""
    return JSONResponse(node.cluster())


@router.get("/v1/cluster/history")
async def history(node: ThisNode) -> Response:
    """What has happened to the cluster since this node started, oldest first."""
    return JSONResponse({"history": node.history()})


@router.get("/v1/cluster/logs")
async def logs(
    node: ThisNode,
    whose: Annotated[str | None, Query(alias="node", description="A name or an id")] = None,
    source: Literal["node", "runners"] = "node",
    lines: Annotated[int, Query(ge=0, le=MAX_LOG_LINES)] = 100,
    cursor: str | None = None,
) -> Response:
    """The last lines of any node's log, or those since the answer that gave `cursor`."""
    return JSONResponse(await node.logs(whose, source=source, lines=lines, cursor=cursor))


@router.get("/state")
async def state(node: ThisNode) -> Response:
    return Response(node.state_json(), media_type="application/json")


@router.get("/state/{path:path}")
async def state_part(path: str, node: ThisNode) -> Response:
    """The part of the state at a slash-separated path of keys and list indices."""
    part: Any = json.loads(node.state_json())
    for step in filter(None, path.split("/")):
        try:
            part = part[int(step)] if isinstance(part, list) else part[step]
        except (LookupError, TypeError, ValueError):
            raise ApiError(404, f"the state has nothing at {path!r}") from None
    return JSONResponse(part)


@router.get("/events")
async def events(node: ThisNode) -> Response:
    """The most recent events, oldest first."""
    return Response(node.events_json(), media_type="application/json")


@router.post("/v1/cancel/{command_id}")
async def cancel(command_id: str, node: ThisNode) -> JsonObject:
    """Ends a reply that this node is serving. A reply's id is its command id."""
    node.cancel(command_id.removeprefix("msg_").removeprefix("resp_"))
    return {"message": "Command cancelled.", "command_id": command_id}


@router.delete("/v1/disk-cache")
async def clear_disk_cache(node: ThisNode) -> JsonObject:
    """Empties the prefix cache on the disk of every node."""
    return {"freed_bytes": await node.clear_disk_cache()}


@router.get("/v1/feature-flags")
async def feature_flags(node: ThisNode) -> JsonObject:
    return {"disaggregation": node.settings["disaggregation"]}


def _onboarding_marker(node: Node) -> Path:
    return Path(node.settings["folders"]["cache"], "onboarding_complete")


@router.get("/onboarding")
def onboarding(node: ThisNode) -> JsonObject:
    return {"completed": _onboarding_marker(node).exists()}


@router.post("/onboarding")
def complete_onboarding(node: ThisNode) -> JsonObject:
    marker = _onboarding_marker(node)
    try:
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
    except OSError as cause:
        raise ApiError(507, f"cannot write {marker}: {cause.strerror}") from None
    return {"completed": True}
