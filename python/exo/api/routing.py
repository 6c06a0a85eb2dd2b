"""What every route shares: the node, and the way that a JSON body becomes a response."""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Depends, Request, Response
from fastapi.routing import APIRoute
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)
from starlette.datastructures import MutableHeaders
from starlette.types import Receive, Scope, Send

from exo.api import body, errors, form
from exo.api.events import unless_hung_up
from exo.api.lanes import Lane, NotReadyError, Wait
from exo_rs import Node, _native

#: What Python and the node hold for each value of a management route's body.
BYTES_PER_VALUE = 400
#: pydantic holds the GIL for a millisecond or two over this many.
TOKEN_IDS_AT_ONCE = 32_768
MAX_EXACT_FIELDS = 32


def _as_integer(given: object) -> object:
    """Clients that have one type of number write 40 as 40.0."""
    return int(given) if isinstance(given, float) and given.is_integer() else given


#: Follows an integer's bounds in its annotation.
WHOLE = BeforeValidator(_as_integer)

Item = TypeVar("Item")
#: A list whose first bad item ends its validation, so that a long one is refused quickly.
Items = Annotated[list[Item], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=0, lt=2**32), WHOLE]
#: A count, or -1 for no limit.
Limit = Annotated[int, Field(ge=-1, lt=2**32), WHOLE]
TokenId = Annotated[int, Field(ge=0, lt=2**32)]
#: Far longer than any model's id. Replies and errors repeat it.
ModelName = Annotated[str, Field(max_length=1024)]
Handler = Callable[[Request], Coroutine[Any, Any, Response]]
FormReader = Callable[[list[form.Part]], errors.JsonObject]


def _in_slices(given: object, validate: ValidatorFunctionWrapHandler) -> object:
    if not isinstance(given, list) or len(given) <= TOKEN_IDS_AT_ONCE:
        return validate(given)
    for start in range(0, len(given), TOKEN_IDS_AT_ONCE):
        try:
            validate(given[start : start + TOKEN_IDS_AT_ONCE])
        except ValidationError as faults:
            index = start + int(faults.errors()[0]["loc"][0])
            raise ValueError(f"must hold token ids, which item {index} is not") from None
    return given


TokenIds = Annotated[Items[TokenId], WrapValidator(_in_slices)]


class Body(BaseModel):
    """Wrong types are refused, not converted. Unknown fields are ignored."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    def model_post_init(self, context: Any, /) -> None:
        """pydantic holds the GIL until it calls Python code, so this lets other threads run."""


class ExactBody(Body):
    """Refuses unknown fields."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _count_fields(cls, given: object) -> object:
        """Before they are checked, since each unknown one is a fault of its own."""
        if isinstance(given, dict) and len(given) > MAX_EXACT_FIELDS:
            raise ValueError(f"has {len(given)} fields, most of them unknown")
        return given


class Work(Response):
    """What a prompt route's endpoint returns. The work starts when this is sent."""

    def __init__(self, cost: int) -> None:
        super().__init__()
        #: The memory that it holds until it ends, in bytes.
        self.cost = cost


class Deferred(Work):
    """Work that gives a small response. `work` must not refer to the request's body."""

    def __init__(self, work: Callable[[Request], Awaitable[Response]], cost: int = 0) -> None:
        super().__init__(cost)
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self._work(Request(scope, receive))
        await response(scope, receive, send)


class _Reserved(Response):
    """Gives back a request's memory once its response has been sent."""

    def __init__(self, response: Response, memory: _native._Reservation) -> None:
        super().__init__()
        self._response = response
        self._memory = memory

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._response(scope, receive, send)
        finally:
            self._memory.close()


class _ParsedRequest(Request):
    def __init__(self, request: Request, text: bytes, value: object = None) -> None:
        """`value` is for a body that is not JSON, and has been read already."""
        super().__init__(request.scope, request.receive)
        # `curl -d` calls its JSON a form. The guard, not this header, keeps web pages out.
        MutableHeaders(scope=self.scope)["content-type"] = "application/json"
        self._body = text
        self._value = _native._read_json(text) if text and value is None else value

    async def json(self) -> Any:
        return self._value


class _JsonRoute(APIRoute, ABC):
    limits: body.Limits

    def get_route_handler(self) -> Handler:
        handle = super().get_route_handler()

        async def handle_json(request: Request) -> Response:
            return await self._receive(handle, request)

        return handle if self.body_field is None else handle_json

    async def _receive(self, handle: Handler, request: Request) -> Response:
        state = request.app.state
        memory = _native._Reservation(state.node)
        try:
            blocks = await self._blocks(request, memory)
            return _Reserved(await self._respond(handle, request, blocks, memory), memory)
        except errors.REFUSALS as refusal:
            memory.close()
            return _refuse(request, refusal)
        except BaseException:
            memory.close()
            raise

    async def _blocks(self, request: Request, memory: _native._Reservation) -> list[bytes]:
        receiver: body.Receiver = request.app.state.receiver
        return await receiver.receive(request, self.limits.size, memory)

    @abstractmethod
    async def _respond(
        self, handle: Handler, request: Request, blocks: list[bytes], memory: _native._Reservation
    ) -> Response: ...

    def _checked(self, request: Request, blocks: list[bytes], lane: Lane) -> tuple[bytes, int]:
        """The body's text, and the number of its values."""
        lane.add(sum(map(len, blocks)))
        # `join` releases the GIL.
        blocks[:] = [b"".join(blocks)]
        values = body.check(blocks[0], self.limits, request.scope["path"])
        lane.add(0, values)
        return blocks[0], values


class _ManagementRoute(_JsonRoute):
    """Its endpoint may wait, and holds the body meanwhile, so the body's limits are low."""

    limits = body.MANAGEMENT_LIMITS

    async def _respond(
        self, handle: Handler, request: Request, blocks: list[bytes], memory: _native._Reservation
    ) -> Response:
        async def parse(lane: Lane) -> Request:
            text, values = self._checked(request, blocks, lane)
            memory.resize(body.BODY_COPIES * len(text) + BYTES_PER_VALUE * values)
            return _ParsedRequest(request, text)

        return await handle(await request.app.state.lanes.run(parse))


class _PromptRoute(_JsonRoute):
    """Its endpoint runs in a lane, so it must not wait. It translates the body and returns `Work`,
    and the body is freed before the next one is parsed."""

    limits = body.PROMPT_LIMITS

    def _parsed(self, request: Request, blocks: list[bytes], lane: Lane) -> Request:
        text, _ = self._checked(request, blocks, lane)
        return _ParsedRequest(request, text)

    async def _respond(
        self, handle: Handler, request: Request, blocks: list[bytes], memory: _native._Reservation
    ) -> Response:
        async def translate(lane: Lane) -> Response | Wait:
            try:
                request.state.lane = lane
                work = await handle(self._parsed(request, blocks, lane))
                assert isinstance(work, Work), "a prompt route returns Work"
                memory.resize(work.cost)
            except errors.REFUSALS as refusal:
                return _refuse(request, refusal)
            except NotReadyError as unready:
                traceback.clear_frames(unready.__traceback__)
                return unready.wait
            return work

        try:
            while True:
                outcome: Response | Wait = await request.app.state.lanes.run(translate)
                if isinstance(outcome, Response):
                    return outcome
                await unless_hung_up(request.receive, outcome(memory))
        finally:
            blocks.clear()


class _TokenRoute(_PromptRoute):
    limits = body.TOKEN_LIMITS


class _UploadRoute(_PromptRoute):
    """Also takes a form, which its endpoint gets as the JSON that means the same."""

    from_form: FormReader

    async def _blocks(self, request: Request, memory: _native._Reservation) -> list[bytes]:
        try:
            return await super()._blocks(request, memory)
        except errors.ApiError as refusal:
            if refusal.status_code != 413:
                raise
            # As for a file that is past any other limit.
            raise errors.invalid("image", refusal.message) from None

    def _parsed(self, request: Request, blocks: list[bytes], lane: Lane) -> Request:
        content_type = request.headers.get("content-type", "")
        if not form.is_form(content_type):
            return super()._parsed(request, blocks, lane)
        lane.add(sum(map(len, blocks)))
        return _ParsedRequest(request, blocks[0], self.from_form(form.parts(content_type, blocks)))


def _refuse(request: Request, refusal: Exception) -> Response:
    # FastAPI's frame refers to its exception, and that cycle would keep the body.
    traceback.clear_frames(refusal.__traceback__)
    return errors.answer(request, refusal)


def new_router(tag: str) -> APIRouter:
    return APIRouter(tags=[tag], route_class=_ManagementRoute)


def prompt_router(tag: str, *, takes_token_ids: bool = False) -> APIRouter:
    return APIRouter(tags=[tag], route_class=_TokenRoute if takes_token_ids else _PromptRoute)


def upload_router(tag: str, read_form: FormReader) -> APIRouter:
    class Route(_UploadRoute):
        from_form = staticmethod(read_form)

    return APIRouter(tags=[tag], route_class=Route)


async def _node(request: Request) -> Node:
    node: Node = request.app.state.node
    return node


ThisNode = Annotated[Node, Depends(_node)]
