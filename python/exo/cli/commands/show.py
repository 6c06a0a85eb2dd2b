"""`exo show`."""

import json
from argparse import Namespace
from collections.abc import Iterator

from rich.filesize import decimal

from exo.cli.client import Client
from exo.cli.local_node import connect, instances_of
from exo.cli.models import model_listing
from exo.cli.names import node_name
from exo.cli.settings import ROUTE, is_alias, path_of, rows_of, stored_settings
from exo.cli.terminal import print_fields
from exo.state import JsonObject, download_of

_FROM_LISTING = ("base_model", "family", "quantization", "tasks", "capabilities", "context_length")
_STATUSES = {
    "DownloadCompleted": "complete",
    "DownloadOngoing": "downloading",
    "DownloadPending": "partial",
    "DownloadFailed": "failed",
}


def _copies(state: JsonObject, model: str) -> Iterator[JsonObject]:
    for node in state["downloads"]:
        match download_of(state, node, model):
            case None | ("DownloadPending", {"downloaded": {"inBytes": 0}}):
                pass
            case (tag, download):
                yield {
                    "node": node,
                    "status": _STATUSES[tag],
                    "folder": download["modelDirectory"],
                    "revision": download.get("revision"),
                }


def _facts(client: Client, name: str) -> tuple[JsonObject, JsonObject]:
    """What `--json` prints, and the cluster's state."""
    # On a node that has just started, this waits for the peers, which may know the name.
    stored_settings(client, name)
    listing = model_listing(client, name)
    model = str(listing.get("alias_of", listing["id"]))
    estimates = client.call("GET", "/instance/estimates")["estimates"]
    entries = client.call("GET", ROUTE)["settings"]
    state = client.call("GET", "/state")
    return {
        "name": listing["id"],
        "model": model,
        **{field: listing[field] for field in _FROM_LISTING},
        "max_context_length": listing.get("max_context_length", listing["context_length"]),
        "storage_size_megabytes": listing["storage_size_megabytes"],
        "files": list(_copies(state, model)),
        "instances": [one for one in instances_of(client, state) if one["model"] == model],
        "estimate": next((one for one in estimates if one["model_id"] == model), None),
        "settings": client.call("GET", f"{path_of(listing['id'])}?effective=true"),
        "aliases": [it["name"] for it in entries if is_alias(it) and it["model"] == model],
    }, state


def _context(facts: JsonObject) -> str:
    length, longest = facts["context_length"], facts["max_context_length"]
    limit = f", of the {longest} that the model allows" if longest > length else ""
    return f"{length} tokens{limit}" if length else ""


def _copy(state: JsonObject, copy: JsonObject) -> str:
    revision = f", revision {copy['revision'][:12]}" if copy["revision"] else ""
    return f"{node_name(state, copy['node'])}: {copy['status']}{revision}, in {copy['folder']}"


def _instance(state: JsonObject, instance: JsonObject) -> str:
    nodes = ", ".join(node_name(state, node) for node in instance["nodes"])
    return f"{instance['id'][:8]}: {instance['status']}" + (f", on {nodes}" if nodes else "")


def _fit(estimate: JsonObject | None) -> str:
    if estimate is None:
        return ""
    if estimate["error"]:
        return f"no: {estimate['error']}"
    parts = ["yes", "on 1 node" if estimate["nodes"] == 1 else f"on {estimate['nodes']} nodes"]
    if speed := estimate["tokens_per_second"]:
        parts.append(f"at about {speed:.1f} tokens/s")
    if seconds := estimate.get("seconds_per_image"):
        parts.append(f"at about {seconds:.0f} s a picture")
    if tokens := estimate["context_tokens"]:
        parts.append(f"with a context of {tokens} tokens")
    return ", ".join(parts)


def show(arguments: Namespace) -> None:
    with connect(arguments) as client:
        facts, state = _facts(client, arguments.model)
    if arguments.json:
        return print(json.dumps(facts))
    rows = [
        ("alias", facts["name"] if is_alias(facts) else ""),
        ("model", facts["model"]),
        ("base model", facts["base_model"]),
        ("family", facts["family"]),
        ("quantization", facts["quantization"]),
        ("size", decimal(facts["storage_size_megabytes"] * 2**20)),
        ("tasks", ", ".join(facts["tasks"])),
        ("capabilities", ", ".join(facts["capabilities"])),
        ("context", _context(facts)),
        ("files", "\n".join(_copy(state, copy) for copy in facts["files"]) or "not downloaded"),
        ("instances", "\n".join(_instance(state, one) for one in facts["instances"]) or "none"),
        ("fits again" if facts["instances"] else "fits", _fit(facts["estimate"])),
        ("aliases", ", ".join(facts["aliases"])),
        *rows_of(facts["settings"]),
    ]
    print_fields((label, text) for label, text in rows if text)
