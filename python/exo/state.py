"""Reads the parts of `/state`'s JSON that are awkward to index: its unions and nested cards."""

from typing import Any

JsonObject = dict[str, Any]


def variant(union: JsonObject) -> tuple[str, JsonObject]:
    """The tag and the fields of a one-key object such as `{"RunnerIdle": {}}`."""
    ((tag, fields),) = union.items()
    return tag, fields


def assignments(state: JsonObject) -> dict[str, JsonObject]:
    """Each instance's `shardAssignments`, by the instance's id."""
    instances = state["instances"].items()
    return {key: variant(instance)[1]["shardAssignments"] for key, instance in instances}


def card_of(shard: JsonObject) -> JsonObject:
    return dict(variant(shard)[1]["modelCard"])


def download(state: JsonObject, node_id: str, model_id: str) -> tuple[str, JsonObject] | None:
    """The tag and the fields of a node's download of a model."""
    found = map(variant, state["downloads"].get(node_id, ()))
    return next((d for d in found if card_of(d[1]["shardMetadata"])["modelId"] == model_id), None)
