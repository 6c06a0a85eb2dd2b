"""The pictures that this node has stored for the requests that asked for links."""

from contextlib import closing

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from exo.api.errors import JsonObject
from exo.api.routing import ThisNode, new_router
from exo.api.written import send_whole
from exo_rs import _native

#: No shared cache may keep a picture, and no browser may take one for a page.
HEADERS = {"Cache-Control": "private", "X-Content-Type-Options": "nosniff"}

router = new_router("Images")


def url_prefix(http: Request) -> str:
    """What precedes a stored picture's id, by the name that the client has for this node."""
    is_secure = http.headers.get("x-forwarded-proto") == "https"
    return f"{'https' if is_secure else 'http'}://{http.url.netloc}/v1/images/"


class _Picture(Response):
    """It counts against the budget for replies until the client has read it."""

    def __init__(self, media_type: str, contents: bytes) -> None:
        super().__init__()
        self._content_type = media_type
        self._contents = contents

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with closing(_native._Reservation.for_reply(scope["app"].state.node)) as memory:
            memory.resize(len(self._contents))
            await send_whole(send, self._contents, HEADERS | {"Content-Type": self._content_type})


@router.get("/images")
async def list_images(node: ThisNode, http: Request) -> JsonObject:
    """Those on this node that have not expired, oldest first."""
    prefix, listings = url_prefix(http), await _native._ImageStore(node).listings()
    return {"data": [listing | {"url": prefix + listing["image_id"]} for listing in listings]}


@router.get("/v1/images/{image_id}")
@router.get("/images/{image_id}")
async def get_image(image_id: str, node: ThisNode) -> Response:
    return _Picture(*await _native._ImageStore(node).get(image_id))
