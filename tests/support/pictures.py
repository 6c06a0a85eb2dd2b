"""Pictures for prompts, drawn on the spot."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def noise(width: int, height: int, seed: int = 0) -> Image.Image:
    """Every pixel differs, so that any slip in resizing or in the order of patches shows."""
    values = np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype="uint8")
    return Image.fromarray(values)


def disc(colour: str, size: tuple[int, int] = (320, 240)) -> Image.Image:
    picture = Image.new("RGB", size, "white")
    ImageDraw.Draw(picture).circle((size[0] / 2, size[1] / 2), min(size) / 3, colour)
    return picture


def file_of(picture: Image.Image, format: str = "PNG", **options: Any) -> bytes:
    file = io.BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


def encoded(picture: Image.Image | bytes) -> str:
    return base64.b64encode(picture if isinstance(picture, bytes) else file_of(picture)).decode()


def url_of(picture: Image.Image | bytes) -> str:
    return f"data:image/png;base64,{encoded(picture)}"


def says(*parts: str | Image.Image | bytes, role: str = "user") -> dict[str, Any]:
    """A message in OpenAI's form."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": url_of(part)}}
        for part in parts
    ]
    return {"role": role, "content": content}
