"""Reads the parts of `/state`'s JSON that are awkward to index: its unions and nested cards."""

from exo_rs.types import JsonObject as JsonObject


def variant(union: JsonObject) -> tuple[str, JsonObject]:
    """The tag and the fields of a one-key object such as `{"RunnerIdle": {}}`."""
    ((tag, fields),) = union.items()
    return tag, fields


def card_of(shard: JsonObject) -> JsonObject:
    return dict(variant(shard)[1]["modelCard"])
