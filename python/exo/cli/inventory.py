"""The models that a cluster knows: where their files are, and how they would run."""

from typing import TypedDict

from exo import state
from exo.cli.client import Client
from exo.cli.local_node import instances_of
from exo.cli.names import node_names, shown_name
from exo.state import JsonObject


class Copy(TypedDict):
    """A model's files on one node."""

    id: str
    name: str
    #: "downloaded", "downloading", "paused" or "failed".
    status: str
    bytes: int


class Entry(TypedDict):
    id: str
    aliases: list[str]
    tasks: list[str]
    size_bytes: int
    nodes: list[Copy]
    loaded: bool
    fits: bool
    tokens_per_second: float | None
    seconds_per_image: float | None


def progress_of(tag: str, download: JsonObject) -> tuple[str, int]:
    match tag:
        case "DownloadCompleted":
            return "downloaded", download["total"]["inBytes"]
        case "DownloadOngoing":
            return "downloading", download["downloadProgress"]["downloaded"]["inBytes"]
        case "DownloadPending":
            return "paused", download["downloaded"]["inBytes"]
        case _:
            return "failed", 0


def _entry(model_id: str, tasks: list[str], size_bytes: int) -> Entry:
    return Entry(
        id=model_id,
        aliases=[],
        tasks=tasks,
        size_bytes=size_bytes,
        nodes=[],
        loaded=False,
        fits=False,
        tokens_per_second=None,
        seconds_per_image=None,
    )


def inventory(client: Client) -> list[Entry]:
    """Sorted by id."""
    # First, since it waits until a node that has just started has heard from the cluster.
    estimates = client.call("GET", "/instance/estimates")["estimates"]
    listings = client.call("GET", "/v1/models")["data"]
    downloaded = client.call("GET", "/v1/models?status=downloaded")["data"]
    own_id = client.call("GET", "/node_id")
    cluster, names = client.call("GET", "/state"), node_names(client)

    entries = {
        one["id"]: _entry(one["id"], one["tasks"], one["storage_size_megabytes"] << 20)
        for one in listings
        if not one.get("alias_of")
    }
    for node, downloads in cluster["downloads"].items():
        for tag, download in map(state.variant, downloads):
            status, size = progress_of(tag, download)
            if (status, size) == ("paused", 0):
                continue
            card = state.card_of(download["shardMetadata"])
            unlisted = _entry(card["modelId"], card["tasks"], card["storageSize"]["inBytes"])
            entry = entries.setdefault(card["modelId"], unlisted)
            name = shown_name(names, node)
            entry["nodes"].append(Copy(id=node, name=name, status=status, bytes=size))
            if status == "downloaded":
                entry["size_bytes"] = size
    for one in downloaded:
        # The state has no files of a node that runs no models, nor a folder that has just come.
        if (held := entries.get(one["id"])) and not held["nodes"]:
            name, size = shown_name(names, own_id), held["size_bytes"]
            held["nodes"].append(Copy(id=own_id, name=name, status="downloaded", bytes=size))
    for one in listings:
        if one.get("alias_of") in entries:
            entries[one["alias_of"]]["aliases"].append(one["id"])
    for estimate in estimates:
        if estimated := entries.get(estimate["model_id"]):
            estimated["fits"] = estimate["error"] is None
            estimated["tokens_per_second"] = estimate["tokens_per_second"]
            estimated["seconds_per_image"] = estimate.get("seconds_per_image")
    for instance in instances_of(client, cluster):
        if instance["nodes"] and (placed := entries.get(instance["model"])):
            # The estimate is for one more instance, for which there may be no room.
            placed["fits"] |= not instance["status"].startswith("failed")
            placed["loaded"] |= instance["status"] in ("ready", "generating")
    return sorted(entries.values(), key=lambda entry: entry["id"].casefold())


def prospect(entry: Entry) -> str:
    """How the model would run, for a table."""
    if entry["loaded"]:
        return "loaded"
    if not entry["fits"]:
        return "does not fit"
    if speed := entry["tokens_per_second"]:
        return f"{speed:,.{0 if speed >= 10 else 1}f} tokens/s"
    if seconds := entry["seconds_per_image"]:
        return f"{seconds:,.0f} s a picture"
    return "fits"
