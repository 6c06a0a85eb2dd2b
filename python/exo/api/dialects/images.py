"""Image generation and edits, and exo's benchmark routes in the same form."""

import asyncio
import time
import uuid
from collections import deque

from fastapi import APIRouter, Request, Response
from starlette.types import Receive, Scope, Send

from exo.api import reply
from exo.api.dialects.images_input import ImageEditRequest, ImageRequest, edit_from_form
from exo.api.dialects.images_writer import ExoImageWriter, ImageWriter, OpenAiImageWriter, sides
from exo.api.dialects.openai import DONE
from exo.api.errors import ApiError, JsonObject, openai_error
from exo.api.events import Events, generating
from exo.api.routes.image_store import url_prefix
from exo.api.routing import Work, prompt_router, upload_router
from exo.api.written import Outbox, send_json, send_success
from exo_rs import ExoError, _native, types

_generations = prompt_router("Images")
_edits = upload_router("Images", edit_from_form)


def _is_from_openai_package(http: Request) -> bool:
    """In a browser, its package cannot set the user agent."""
    agent = http.headers.get("user-agent", "")
    return "openai" in agent.lower() or "x-stainless-lang" in http.headers


def _writer_for(body: ImageRequest, http: Request) -> ImageWriter:
    model, quality, gives_urls = body.model, body.plain_quality, body.response_format == "url"
    if body.stream_format == "exo" or not (body.stream_format or _is_from_openai_package(http)):
        return ExoImageWriter(model, quality, gives_urls=gives_urls)
    edits = isinstance(body, ImageEditRequest)
    return OpenAiImageWriter(model, quality, gives_urls=gives_urls, edits=edits)


def _base64_bytes(event: types.Event) -> int:
    if event["type"] == "image_preview":
        return len(event["image"]["base64"])
    return len(event["base64"]) if event["type"] == "image" else 0


class _ImageReply(Work):
    """A refusal or an early failure raises `ApiError` before any status is sent, and a client that
    hangs up cancels the work. Nothing here limits how long a picture may take."""

    def __init__(self, body: ImageRequest, http: Request, *, stream: bool | None) -> None:
        self._request = _native._Request(body.translated(with_previews=bool(stream)))
        super().__init__(self._request.cost)
        self._stream = stream
        self._writer = _writer_for(body, http)
        self._field_names = body.field_names()
        self._store = _native._ImageStore(http.app.state.node)
        self._url_prefix = url_prefix(http)
        self._command_id = str(uuid.uuid4())
        #: Events wait here in order, since storing a picture takes a while.
        self._arrived: deque[types.Event] = deque()
        self._outbox = Outbox()
        # These are for a reply that is not streamed. Only the entries keep the pictures' bytes.
        self._images: list[types.ImageMade] = []
        self._entries: list[JsonObject] = []
        self._entry_bytes = 0

    def on_event(self, index: int, event: types.Event) -> None:
        self._arrived.append(event)

    def held_bytes(self) -> int:
        return sum(map(_base64_bytes, self._arrived)) + self._outbox.size + self._entry_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = {"X-Request-Id": self._command_id}
        try:
            with generating(scope, receive, [self._request], self._command_id, self) as events:
                if self._stream:
                    return await self._send_stream(events, send, headers)
                while await self._catch_up(events):
                    await events.wait()
                await send_json(send, self._whole(), headers)
        except ApiError as refusal:
            raise self._renamed(refusal) from None

    def _renamed(self, error: ApiError) -> ApiError:
        error.param = self._field_names.get(error.param, error.param)
        return error

    def _whole(self) -> JsonObject:
        return self._writer.whole(self._images, self._entries)

    async def _catch_up(self, events: Events) -> bool:
        """Handles the events that have arrived, and says whether more will come."""
        while self._arrived:
            await self._handle(self._arrived[0])
            self._arrived.popleft()
        events.raise_failure()
        return not events.have_finished

    async def _handle(self, event: types.Event) -> None:
        if event["type"] == "started":
            self._writer.prompt_tokens = event["prompt_tokens"]
        elif event["type"] == "image":
            await self._add_final(event)
        elif event["type"] == "image_progress" and self._stream:
            self._outbox.add(self._writer.progress(event))
        elif event["type"] == "image_preview" and self._stream:
            self._outbox.add(self._writer.preview(event))

    async def _add_final(self, image: types.ImageMade) -> None:
        url = await self._stored(image) if self._writer.gives_urls else None
        if self._stream:
            return self._outbox.add(self._writer.final(image, url))
        self._entries.append(self._writer.entry(image, url))
        self._entry_bytes += 0 if url else len(image["base64"])
        image["base64"] = ""
        self._images.append(image)

    async def _stored(self, image: types.ImageMade) -> str:
        try:
            return self._url_prefix + await self._store.put(image["base64"], image["format"])
        except ExoError as cause:
            raise ApiError.of_kind(cause.kind, cause.message, cause.param) from None

    async def _send_stream(self, events: Events, send: Send, headers: dict[str, str]) -> None:
        deadline = time.monotonic() + reply.COMMIT_DEADLINE_SECONDS
        while not self._arrived and time.monotonic() < deadline:
            await events.wait()
        # A failure is the status, unless that would lose a picture.
        if not any(map(_base64_bytes, self._arrived)):
            events.raise_failure()
        media_type = {"Content-Type": reply.Writer.media_type}
        await send_success(send, reply.STREAM_HEADERS | media_type | headers)

        self._outbox.add(reply.SSE_KEEP_ALIVE)
        try:
            while await self._catch_up(events):
                if self._outbox.size:
                    await self._outbox.send_block(send, is_complete=False)
                    deadline = time.monotonic() + reply.KEEP_ALIVE_SECONDS
                elif time.monotonic() >= deadline:
                    self._outbox.add(reply.SSE_KEEP_ALIVE)
                await (asyncio.sleep(0) if self._outbox.size or self._arrived else events.wait())
        except ApiError as failure:
            self._outbox.add(reply.sse(openai_error(self._renamed(failure))))
        self._outbox.add(DONE)
        await self._outbox.send_rest(send)


def _without_phases(power: JsonObject) -> JsonObject:
    """A picture has no first token to divide its time at."""
    phases = ("prefill_", "generation_")
    return {name: None if name.startswith(phases) else value for name, value in power.items()}


class _BenchReply(_ImageReply):
    def __init__(self, body: ImageRequest, http: Request) -> None:
        super().__init__(body, http, stream=False)
        self._power = http.app.state.node.power_meter()
        self._peak_bytes = 0

    async def _catch_up(self, events: Events) -> bool:
        self._power.tick()
        return await super()._catch_up(events)

    async def _handle(self, event: types.Event) -> None:
        if event["type"] == "finished":
            self._peak_bytes = event["stats"]["peak_memory_bytes"]
        await super()._handle(event)

    def _whole(self) -> JsonObject:
        images, power = self._images, self._power.report()
        seconds = sum(image["seconds"] for image in images)
        width, height = sides(images[0])
        stats = {
            "total_generation_time": seconds,
            "seconds_per_step": seconds / sum(image["steps"] for image in images),
            "num_inference_steps": images[0]["steps"],
            "num_images": len(images),
            "image_width": width,
            "image_height": height,
            "peak_memory_usage": {"inBytes": self._peak_bytes},
        }
        usage = _without_phases(power) | {"nodes": list(map(_without_phases, power["nodes"]))}
        return super()._whole() | {"generation_stats": stats, "power_usage": usage}


@_generations.post("/v1/images/generations")
async def generate_images(body: ImageRequest, http: Request) -> Response:
    """Makes pictures from a prompt. A downloaded model that has no instance is loaded first."""
    return _ImageReply(body, http, stream=body.stream)


@_edits.post("/v1/images/edits")
async def edit_images(body: ImageEditRequest, http: Request) -> Response:
    """Makes pictures from others and a prompt."""
    return _ImageReply(body, http, stream=body.stream)


@_generations.post("/bench/images/generations")
async def bench_generate_images(body: ImageRequest, http: Request) -> Response:
    """Never streams, and also reports time, memory and power."""
    return _BenchReply(body, http)


@_edits.post("/bench/images/edits")
async def bench_edit_images(body: ImageEditRequest, http: Request) -> Response:
    """Never streams, and also reports time, memory and power."""
    return _BenchReply(body, http)


router = APIRouter()
router.include_router(_generations)
router.include_router(_edits)
