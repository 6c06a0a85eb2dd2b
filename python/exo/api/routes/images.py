"""exo's image routes. No image model runs in this version, so there are no images, and none
of the traces that only image generation records.
"""

from typing import Annotated

from pydantic import Field

from exo.api.errors import ApiError, JsonObject
from exo.api.routing import Body, Items, new_router

router = new_router("Images")


@router.post("/v1/images/generations", include_in_schema=False)
@router.post("/v1/images/edits", include_in_schema=False)
@router.post("/bench/images/generations", include_in_schema=False)
@router.post("/bench/images/edits", include_in_schema=False)
async def generate_image() -> None:
    raise ApiError(501, "this version of exo does not generate images")


@router.get("/images")
async def list_images() -> JsonObject:
    return {"data": []}


@router.get("/v1/traces")
async def list_traces() -> JsonObject:
    return {"traces": []}


@router.get("/v1/traces/{task_id:path}", include_in_schema=False)
async def get_trace(task_id: str) -> None:
    raise ApiError(404, f"Trace not found: {task_id}")


class DeleteTracesBody(Body):
    task_ids: Annotated[Items[str], Field(alias="taskIds")]


@router.post("/v1/traces/delete")
async def delete_traces(body: DeleteTracesBody) -> JsonObject:
    return {"deleted": [], "notFound": body.task_ids}
