"""exo's image routes. No image model runs in this version, so there are no images."""

from exo.api.errors import ApiError, JsonObject
from exo.api.routing import new_router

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
