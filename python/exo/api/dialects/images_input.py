"""Requests for pictures, as JSON and as forms."""

import base64
import re
from typing import Annotated, Literal

from pydantic import Field, field_validator

from exo.api import unsupported
from exo.api.body import MANAGEMENT_LIMITS, count_values
from exo.api.errors import JsonObject, invalid
from exo.api.form import Part
from exo.api.generation import first_given
from exo.api.routing import WHOLE, Count, Items, ModelName
from exo_rs import ExoError, _native, types

_SIZE = re.compile(r"auto|[0-9]{1,9}[xX][0-9]{1,9}")
_QUALITIES: dict[str | None, types.ImageQuality] = {
    "low": "low",
    "high": "high",
    "hd": "high",
    "xhigh": "high",
    "max": "high",
}

#: A form has only text, so these say what a field's text stands for.
_NUMBER_FIELDS = frozenset(
    ("n", "partial_images", "output_compression", "seed", "num_inference_steps", "num_sync_steps")
) | {"guidance", "guidance_scale", "strength"}
_SWITCH_FIELDS = frozenset(("stream", "store"))
_SWITCHES = dict.fromkeys(("true", "1", "yes", "on"), True)
_SWITCHES |= dict.fromkeys(("false", "0", "no", "off"), False)
_INTEGER = re.compile(r"[-+]?[0-9]{1,20}")
_DECIMAL = re.compile(r"[-+]?([0-9]{1,20}\.[0-9]{0,20}|\.[0-9]{1,20})")
#: OpenAI's packages write a list as `image[]`, and an object as `advanced_params[seed]`.
_PART_NAME = re.compile(r"([^[]*)(?:\[([^]]*)\])?")
#: Encoding this much holds the GIL for a few milliseconds, and needs no padding.
_BYTES_AT_ONCE = 3 << 19


class AdvancedParams(unsupported.Screened):
    unsupported = unsupported.DIFFUSION

    #: Picture `i` has this plus `i`. -1 draws one.
    seed: Annotated[int, Field(ge=-1, lt=2**64), WHOLE] | None = None
    num_inference_steps: Count | None = None
    guidance: float | None = None
    #: diffusers' name for `guidance`.
    guidance_scale: float | None = None
    negative_prompt: str | None = None
    num_sync_steps: Count | None = None


class ImageRequest(AdvancedParams):
    """Other servers take the advanced parameters beside the rest, so they may be there too."""

    unsupported = unsupported.IMAGE_GENERATIONS

    model: ModelName
    prompt: str
    n: Count | None = None
    size: str | None = None
    quality: Literal["low", "medium", "high", "auto", "standard", "hd", "xhigh", "max"] | None = (
        None
    )
    output_format: Literal["png", "jpeg", "jpg", "webp"] | None = None
    output_compression: Count | None = None
    response_format: Literal["b64_json", "url"] | None = None
    stream: bool | None = None
    #: Whose events a stream has. Unset, OpenAI's for its own packages, and otherwise exo's.
    stream_format: Literal["exo", "openai"] | None = None
    partial_images: Count | None = None
    advanced_params: AdvancedParams | None = None

    @field_validator("size")
    @classmethod
    def _check_size(cls, size: str | None) -> str | None:
        if size is not None and not _SIZE.fullmatch(size):
            raise ValueError("must be auto or WIDTHxHEIGHT, such as 1024x768")
        return size

    @property
    def plain_quality(self) -> types.ImageQuality:
        return _QUALITIES.get(self.quality, "medium")

    def inputs(self) -> list[str]:
        return []

    def field_names(self) -> dict[str | None, str | None]:
        """The client's names for the fields that the node's errors may name."""
        names: dict[str | None, str | None] = {}
        for prefix, given in (("", self), ("advanced_params.", self.advanced_params)):
            for name in AdvancedParams.model_fields:
                if getattr(given, name, None) is not None:
                    names[name.removesuffix("_scale")] = prefix + name
        return names

    def translated(self, *, with_previews: bool) -> types.Request:
        advanced = self.advanced_params or self
        image: types.Image = {
            "prompt": self.prompt,
            "images": self.inputs(),
            "n": 1 if self.n is None else self.n,
            "size": self.size,
            "quality": self.plain_quality,
            "output_format": "jpeg" if self.output_format == "jpg" else self.output_format or "png",
            "output_compression": self.output_compression,
            "partial_images": (self.partial_images or 0) if with_previews else 0,
            "negative_prompt": first_given(advanced.negative_prompt, self.negative_prompt),
            "num_sync_steps": first_given(advanced.num_sync_steps, self.num_sync_steps),
            "num_inference_steps": first_given(
                advanced.num_inference_steps, self.num_inference_steps
            ),
            "guidance": first_given(
                advanced.guidance, advanced.guidance_scale, self.guidance, self.guidance_scale
            ),
        }
        seed = first_given(advanced.seed, self.seed)
        return {"model": self.model, "prompt": {"image": image}, "sampling": {"seed": seed}}


class ImageReference(unsupported.Screened):
    unsupported = unsupported.IMAGE_REFERENCE

    #: A `data:` URL.
    image_url: str


class ImageEditRequest(ImageRequest):
    unsupported = unsupported.IMAGE_EDITS

    #: Files in a form, and `data:` URLs in JSON.
    image: str | Items[str] | None = None
    #: OpenAI's way to give them in JSON.
    images: Items[ImageReference] | None = None

    def inputs(self) -> list[str]:
        urls = [self.image] if isinstance(self.image, str) else self.image or []
        if not (urls := urls + [reference.image_url for reference in self.images or ()]):
            raise invalid("image", "image is required")
        return urls


def _data_url(contents: bytes) -> str:
    """With no media type, since the format is read from the file."""
    starts = range(0, len(contents), _BYTES_AT_ONCE)
    pieces = (base64.b64encode(contents[at : at + _BYTES_AT_ONCE]).decode() for at in starts)
    return "".join(["data:;base64,", *pieces])


def _typed(name: str, text: str) -> object:
    """Text that is not of the field's type stays text, which validation then refuses."""
    word = text.strip()
    if name in _NUMBER_FIELDS and _INTEGER.fullmatch(word):
        return int(word)
    if name in _NUMBER_FIELDS and _DECIMAL.fullmatch(word):
        return float(word)
    if name in _SWITCH_FIELDS:
        return _SWITCHES.get(word.lower(), text)
    if name != "advanced_params":
        return text
    try:
        count_values(name, text.encode(), MANAGEMENT_LIMITS)
        return _native._read_json(text.encode())
    except ExoError:
        raise
    except ValueError as cause:
        raise invalid(name, f"{name} is not valid JSON: {cause}") from None


def edit_from_form(parts: list[Part]) -> JsonObject:
    """The JSON that means the same as an edit's form."""
    fields: JsonObject = {"image": []}
    for part in parts:
        found = _PART_NAME.match(part.name)
        assert found is not None, "the pattern matches an empty start"
        name, member = found.groups()
        if name in ("image", "images"):
            is_url = part.contents.startswith(b"data:")
            url = part.contents.decode("latin-1") if is_url else _data_url(part.contents)
            fields["image"].append(url)
        elif not part.contents:
            # A browser sends the fields that were left empty too.
            continue
        elif name in ("mask", "markup"):
            fields[name] = True
        elif member:
            if not isinstance(fields.get(name), dict):
                fields[name] = {}
            fields[name][member] = _typed(member, part.text())
        else:
            fields[name] = _typed(name, part.text())
    return fields
