"""What every route shares: the node, and one way to read a JSON body within stated limits."""

import asyncio
import json
import re
from collections.abc import Callable, Coroutine
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Depends, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import from_json
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect

from exo.api.errors import CANCELLED, ApiError, exo_error, invalid, shape_for
from exo_rs import Node

MAX_BODY_BYTES = 32 * 1024 * 1024
MAX_BODY_DEPTH = 64
#: Arrays and objects in one body. Each costs far more to hold than its two bytes.
MAX_BODY_CONTAINERS = 500_000
#: How long a client may take to send its body.
BODY_DEADLINE_SECONDS = 120

#: The closing quote is optional, so that a string without one is not scanned again and again.
_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)

Item = TypeVar("Item")
#: A list whose first bad item ends its validation, so that a long one is refused quickly.
Items = Annotated[list[Item], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=0, lt=2**32)]


class Body(BaseModel):
    """Wrong types are refused, not converted. Unknown fields are ignored."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)


def _check_containers(body: bytes) -> None:
    """Counts before parsing, which would take twenty times the body's size in memory."""

    def too_many(text: bytes) -> bool:
        return text.count(b"[") + text.count(b"{") > MAX_BODY_CONTAINERS

    if too_many(body) and too_many(_JSON_STRING.sub(b"", body)):
        raise invalid(None, f"the body has more than {MAX_BODY_CONTAINERS} arrays and objects")


def _check_depth(value: object) -> None:
    level: list[Any] = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_BODY_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return
    raise _too_deep()


def _too_deep() -> ApiError:
    return invalid(None, f"the body is nested more than {MAX_BODY_DEPTH} levels deep")


class _JsonRequest(Request):
    async def body(self) -> bytes:
        if not hasattr(self, "_body"):
            try:
                async with asyncio.timeout(BODY_DEADLINE_SECONDS):
                    self._body = await self._read()
            except TimeoutError:
                message = f"the body did not arrive within {BODY_DEADLINE_SECONDS} s"
                raise ApiError(408, message, headers={"Connection": "close"}) from None
            except ClientDisconnect:
                raise ApiError(CANCELLED, "the client hung up") from None
        return self._body

    async def _read(self) -> bytes:
        too_large = ApiError(413, f"the body is larger than the limit of {MAX_BODY_BYTES} bytes")
        if int(self.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise too_large
        body = bytearray()
        async for chunk in self.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise too_large
        return bytes(body)

    async def json(self) -> Any:
        body = await self.body()
        _check_containers(body)
        try:
            value = from_json(body, allow_inf_nan=False, cache_strings="keys")
        except ValueError as cause:
            if "recursion limit" in str(cause):
                raise _too_deep() from None
            if shape_for(self.scope["path"]) is exo_error:
                # FastAPI makes exo's 422 of this.
                raise json.JSONDecodeError(str(cause), "", 0) from None
            raise invalid(None, f"the body is not valid JSON: {cause}") from None
        _check_depth(value)
        return value


class _JsonRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_json(request: Request) -> Response:
            # `curl -d` calls its JSON a form. The guard, not this header, keeps web pages out.
            MutableHeaders(scope=request.scope)["content-type"] = "application/json"
            return await handle(_JsonRequest(request.scope, request.receive))

        return handle_json


def new_router(tag: str) -> APIRouter:
    return APIRouter(tags=[tag], route_class=_JsonRoute)


async def _node(request: Request) -> Node:
    node: Node = request.app.state.node
    return node


ThisNode = Annotated[Node, Depends(_node)]
