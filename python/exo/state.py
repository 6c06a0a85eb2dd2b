"""Reads the parts of `/state`'s JSON that are awkward to index: its unions and nested cards."""

from exo_rs.types import JsonObject as JsonObject


def variant(union: JsonObject) -> tuple[str, JsonObject]:
    """The tag and the fields of a one-key object such as `{"RunnerIdle": {}}`."""
    ((tag, fields),) = union.items()
    return tag, fields


def card_of(shard: JsonObject) -> JsonObject:
    return dict(variant(shard)[1]["modelCard"])


def context_of(card: JsonObject) -> int:
    """The length that a user chose, or else the one that the card states; 0 if there is neither."""
    return int(card.get("contextLimit") or card["contextLength"])


def layers_loading(state: JsonObject, model_id: str) -> tuple[int, int]:
    """How many layers a model's loading runners have loaded, and of how many."""
    done = total = 0
    for _, instance in map(variant, state["instances"].values()):
        shards = instance["shardAssignments"]
        for runner in shards["runnerToShard"] if shards["modelId"] == model_id else ():
            if loading := state["runners"].get(runner, {}).get("RunnerLoading"):
                done += loading["layersLoaded"]
                total += loading["totalLayers"]
    return done, total


def download_of(state: JsonObject, node_id: str, model_id: str) -> tuple[str, JsonObject] | None:
    """The tag and the fields of a node's download of a model."""
    for tag, download in map(variant, state["downloads"].get(node_id, ())):
        if card_of(download["shardMetadata"])["modelId"] == model_id:
            return tag, download
    return None
