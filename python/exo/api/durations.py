"""The fields that say how long a model may be idle. Rust reads them."""

from typing import Annotated

from pydantic import BeforeValidator, WithJsonSchema

from exo_rs import _native


def _seconds(given: object) -> object:
    return None if given is None or given == "" else _native._seconds(given)


#: Ollama's `keep_alive` and LM Studio's `ttl`, as seconds. -1 is for ever.
KeepAlive = Annotated[
    float | None,
    BeforeValidator(_seconds),
    WithJsonSchema({"anyOf": [{"type": "number"}, {"type": "string"}, {"type": "null"}]}),
]
