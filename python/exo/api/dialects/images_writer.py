"""Writes pictures as exo's clients and OpenAI's read them.

One whole reply suits both. Their streams give `type` different values, so each has its own.
"""

import time
from abc import ABC, abstractmethod

from pydantic_core import to_json

from exo.api.errors import JsonObject
from exo.api.reply import sse
from exo.api.written import Written
from exo_rs import types

#: A token stands for a square of 16 pixels a side.
PIXELS_PER_TOKEN = 256


def sides(image: types.ImageFields) -> tuple[int, int]:
    width, _, height = image["size"].partition("x")
    return int(width), int(height)


class ImageWriter(ABC):
    """`url` is that of a stored picture, for a request that asked for links."""

    def __init__(self, model: str, quality: types.ImageQuality, *, gives_urls: bool) -> None:
        self._model = model
        self._quality = quality
        self._created = int(time.time())
        self.gives_urls = gives_urls
        self.prompt_tokens = 0

    def _usage(self, images: list[types.ImageMade]) -> JsonObject:
        made = sum(width * height for width, height in map(sides, images)) // PIXELS_PER_TOKEN
        return {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"text_tokens": self.prompt_tokens, "image_tokens": 0},
            "output_tokens": made,
            "total_tokens": self.prompt_tokens + made,
        }

    def _described(self, image: types.ImageFields) -> JsonObject:
        return {
            "size": image["size"],
            "output_format": image["format"],
            "quality": self._quality,
            "background": "opaque",
            "seed": image["seed"],
            "steps": image["steps"],
        }

    def entry(self, image: types.ImageMade, url: str | None) -> JsonObject:
        """An item of `data` in a whole reply."""
        encoded = None if url else Written(to_json(image["base64"]))
        return {"b64_json": encoded, "url": url, "revised_prompt": None}

    def whole(self, images: list[types.ImageMade], entries: list[JsonObject]) -> JsonObject:
        reply = {"created": self._created, "data": entries, "model": self._model}
        return reply | self._described(images[0]) | {"usage": self._usage(images)}

    def progress(self, event: types.ImageProgress) -> bytes:
        """A comment, since neither stream has such an event."""
        counts = {name: value for name, value in event.items() if name != "type"}
        return b": image_progress %s\n\n" % to_json(counts)

    @abstractmethod
    def preview(self, event: types.ImagePreview) -> bytes: ...

    @abstractmethod
    def final(self, image: types.ImageMade, url: str | None) -> bytes: ...


class ExoImageWriter(ImageWriter):
    def preview(self, event: types.ImagePreview) -> bytes:
        image = event["image"]
        return sse(
            {
                "type": "partial",
                "image_index": image["index"],
                "partial_index": event["partial_index"],
                "total_partials": event["total_partials"],
                "format": image["format"],
                "data": {"b64_json": None if self.gives_urls else image["base64"]},
            }
        )

    def final(self, image: types.ImageMade, url: str | None) -> bytes:
        return sse(
            {
                "type": "final",
                "image_index": image["index"],
                "format": image["format"],
                "size": image["size"],
                "seed": image["seed"],
                "steps": image["steps"],
                "seconds": image["seconds"],
                "data": {"url": url} if url else {"b64_json": image["base64"]},
            }
        )


class OpenAiImageWriter(ImageWriter):
    """Its events must hold the picture, so a link comes beside that."""

    def __init__(
        self, model: str, quality: types.ImageQuality, *, gives_urls: bool, edits: bool
    ) -> None:
        super().__init__(model, quality, gives_urls=gives_urls)
        self._prefix = "image_edit" if edits else "image_generation"

    def _event(self, name: str, image: types.ImageFields, more: JsonObject) -> bytes:
        kind = f"{self._prefix}.{name}"
        fields = {"type": kind, "created_at": int(time.time()), "image_index": image["index"]}
        return sse(fields | self._described(image) | more | {"b64_json": image["base64"]}, kind)

    def preview(self, event: types.ImagePreview) -> bytes:
        place = {"partial_image_index": event["partial_index"]}
        return self._event("partial_image", event["image"], place)

    def final(self, image: types.ImageMade, url: str | None) -> bytes:
        more = {"model": self._model, "usage": self._usage([image])}
        return self._event("completed", image, more | ({"url": url} if url else {}))
