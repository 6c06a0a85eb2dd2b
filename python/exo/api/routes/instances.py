"""Placing and removing instances, and the links between them."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Annotated, Literal

from fastapi import Query, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

from exo.api.errors import ApiError, JsonObject, exo_error, invalid
from exo.api.reply import KEEP_ALIVE_SECONDS, SSE_KEEP_ALIVE, STREAM_HEADERS, sse
from exo.api.routing import Body, Items, ThisNode, new_router
from exo_rs import ExoError, Node, NotFoundError

MAX_MIN_NODES = 1024
MAX_AWAIT_SECONDS = 300
MAX_LINKED_INSTANCES = 1024

ContextLength = Annotated[int, Field(ge=1, lt=2**32)]

router = new_router("Instances")


class PlacementOptions(BaseModel):
    sharding: Literal["Pipeline", "Tensor"] = "Pipeline"
    instance_meta: Literal["MlxRing", "MlxJaccl"] = "MlxRing"
    min_nodes: Annotated[int, Field(ge=1, le=MAX_MIN_NODES)] = 1
    context_length: ContextLength | None = None

    def options(self) -> JsonObject:
        return self.model_dump(include=set(PlacementOptions.model_fields))


class PlacementQuery(PlacementOptions):
    model_id: str


class PlaceBody(PlacementQuery, Body):
    pass


class CreateBody(PlacementOptions, Body):
    """An instance from a preview, or the fields of `/place_instance`."""

    instance: JsonObject | None = None
    model_id: str | None = None


class LinkBody(Body):
    prefill_instances: Annotated[Items[str], Field(max_length=MAX_LINKED_INSTANCES)]
    decode_instances: Annotated[Items[str], Field(max_length=MAX_LINKED_INSTANCES)]


class EventStream(StreamingResponse):
    media_type = "text/event-stream"


def _acknowledge(**fields: object) -> JsonObject:
    return {"message": "Command received.", **fields}


@router.post("/place_instance")
async def place_instance(body: PlaceBody, node: ThisNode) -> JsonObject:
    """Chooses nodes for a model. They download and load it after this has answered."""
    return _acknowledge(**await node.place(body.model_id, **body.options()))


@router.post("/instance")
async def create_instance(body: CreateBody, node: ThisNode) -> JsonObject:
    if body.instance is not None:
        # The call reads its argument at once, which takes a while if that is large.
        creating = await asyncio.to_thread(
            node.create_instance, body.instance, context_length=body.context_length
        )
        return _acknowledge(**await creating)
    if body.model_id is None:
        raise invalid("instance", "the body needs an instance or a model_id")
    return _acknowledge(**await node.place(body.model_id, **body.options()))


@router.get("/instance/placement")
async def placement(query: Annotated[PlacementQuery, Query()], node: ThisNode) -> JsonObject:
    """The instance that `/place_instance` would create."""
    return dict(await node.preview_placement(query.model_id, **query.options()))


@router.get("/instance/previews")
async def previews(
    model_id: str,
    node: ThisNode,
    node_ids: Annotated[list[str] | None, Query()] = None,
    context_length: Annotated[int | None, Query(ge=1, lt=2**32)] = None,
) -> JsonObject:
    try:
        return {"previews": await node.previews(model_id, node_ids, context_length=context_length)}
    except NotFoundError as cause:
        raise invalid("model_id", cause.message) from None


@router.get("/instance/estimates")
async def estimates(node: ThisNode) -> JsonObject:
    """Whether each known model fits, and how fast it would run, going by its card alone."""
    return {"estimates": await node.estimates()}


async def _await_frames(node: Node, model: str, seconds: float) -> AsyncIterator[bytes]:
    deadline = time.monotonic() + (seconds or float("inf"))
    try:
        while (left := deadline - time.monotonic()) > 0:
            yield SSE_KEEP_ALIVE
            wait = min(left, KEEP_ALIVE_SECONDS)
            if instance := await node.wait_until_placed(model, wait, snake_case=True):
                yield sse({"type": "ready", "instance": instance})
                return
        yield sse({"type": "timeout", "message": f"No instance found for model {model}"})
    except ExoError as cause:
        yield sse({"type": "error"} | exo_error(ApiError.of_kind(cause.kind, cause.message, None)))


@router.get("/instance/await", response_class=EventStream)
async def await_instance(
    model_id: str,
    node: ThisNode,
    timeout_seconds: Annotated[float, Query(ge=0, le=MAX_AWAIT_SECONDS)] = 0,
) -> Response:
    """Sends one event once the model has an instance. A timeout of 0 means none."""
    frames = _await_frames(node, model_id, timeout_seconds)
    return EventStream(frames, headers=STREAM_HEADERS)


@router.get("/instance/{instance_id}")
async def get_instance(instance_id: str, node: ThisNode) -> JsonObject:
    return dict(node.instance(instance_id))


@router.delete("/instance/{instance_id}")
async def delete_instance(instance_id: str, node: ThisNode) -> JsonObject:
    return _acknowledge(command_id=await node.delete_instance(instance_id), instance_id=instance_id)


@router.get("/v1/instances")
async def list_instances(node: ThisNode) -> JsonObject:
    """Every instance, with its memory, its context, and when it expires if it is idle."""
    return {"instances": node.instances()}


@router.get("/v1/instance-links")
async def list_links(node: ThisNode) -> list[JsonObject]:
    return list(node.instance_links())


@router.post("/v1/instance-links")
async def create_link(body: LinkBody, node: ThisNode) -> JsonObject:
    command_id = await node.set_instance_link(body.prefill_instances, body.decode_instances)
    return _acknowledge(command_id=command_id)


@router.put("/v1/instance-links/{link_id}")
async def replace_link(link_id: str, body: LinkBody, node: ThisNode) -> JsonObject:
    command_id = await node.set_instance_link(
        body.prefill_instances, body.decode_instances, link_id
    )
    return _acknowledge(command_id=command_id)


@router.delete("/v1/instance-links/{link_id}")
async def delete_link(link_id: str, node: ThisNode) -> JsonObject:
    return _acknowledge(command_id=await node.delete_instance_link(link_id))
