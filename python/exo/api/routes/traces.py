"""The traces that the node has written."""

from typing import Annotated

from fastapi import Response
from pydantic import Field
from pydantic_core import to_json

from exo.api.errors import JsonObject
from exo.api.routing import Body, Items, ThisNode, new_router

MAX_DELETIONS = 4096

router = new_router("Traces")


class DeleteTracesBody(Body):
    task_ids: Annotated[Items[str], Field(alias="taskIds", max_length=MAX_DELETIONS)]


@router.get("/v1/traces")
async def list_traces(node: ThisNode) -> JsonObject:
    """The newest first, and whether this node records more."""
    return {"traces": await node.traces(), "enabled": node.settings["tracing"]}


@router.get("/v1/traces/{task_id}")
async def get_trace(task_id: str, node: ThisNode) -> Response:
    spans = await node.trace_spans_json(task_id)
    body = b'{"taskId":%s,"traces":%s}' % (to_json(task_id), spans.encode())
    return Response(body, media_type="application/json")


@router.get("/v1/traces/{task_id}/stats")
async def get_trace_stats(task_id: str, node: ThisNode) -> JsonObject:
    return {"taskId": task_id, **await node.trace_stats(task_id)}


@router.get("/v1/traces/{task_id}/raw")
async def get_raw_trace(task_id: str, node: ThisNode) -> Response:
    """In Chrome's trace format, which Perfetto opens."""
    contents = await node.trace_file(task_id)
    headers = {"Content-Disposition": f'attachment; filename="trace_{task_id}.json"'}
    return Response(contents, media_type="application/json", headers=headers)


@router.post("/v1/traces/delete")
async def delete_traces(body: DeleteTracesBody, node: ThisNode) -> JsonObject:
    """From this node alone."""
    return dict(await node.delete_traces(body.task_ids))
