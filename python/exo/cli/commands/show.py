"""`exo show`."""

import json
from argparse import Namespace
from collections.abc import Iterator
from urllib.parse import quote

from exo.cli.client import ApiFailure, Client
from exo.cli.inventory import progress_of
from exo.cli.local_node import connect
from exo.cli.models import look_up, model_listing
from exo.cli.names import node_names, shown_name
from exo.cli.settings import ROUTE, is_alias, path_of, rows_of, stored_settings
from exo.cli.terminal import print_fields, size
from exo.state import JsonObject, card_of, download_of, variant

_FROM_LISTING = ("base_model", "family", "quantization", "tasks", "capabilities", "context_length")
_NO_SETTINGS: JsonObject = {"system": None, "sampling": {}, "context_length": None}


def _copies(client: Client, state: JsonObject, model: str) -> Iterator[JsonObject]:
    try:
        copies = client.call("GET", f"/v1/downloads/{quote(model)}")["copies"]
    except ApiFailure as failure:
        if failure.status != 404:
            raise
        return
    for copy in copies:
        # The state knows only the copy that a worker would load.
        download = download_of(state, copy["node_id"], model)
        is_known = download and download[1]["modelDirectory"] == copy["path"]
        yield copy | {"status": progress_of(*download)[0] if download and is_known else None}


def _hub_facts(client: Client, name: str) -> JsonObject:
    """Of a model that the cluster does not know. A preview reads its headers and stores nothing,
    but has a card only if the model fits."""
    query = f"model_id={quote(name, errors='replace')}"
    previews = client.call("GET", f"/instance/previews?{query}")["previews"]
    preview = next((one for one in previews if one["instance"]), previews[0])
    card: JsonObject = {}
    model, nodes = preview["model_id"], None
    if preview["instance"]:
        shards = variant(preview["instance"])[1]["shardAssignments"]["runnerToShard"]
        card, nodes = card_of(next(iter(shards.values()))), len(shards)
    figures = ("model_id", "tokens_per_second", "context_tokens", "seconds_per_image", "error")
    estimate = {field: preview[field] for field in figures if field in preview}
    if "TextGeneration" not in card.get("tasks", ()):
        estimate["tokens_per_second"] = None
    return {
        "name": model,
        "model": model,
        "base_model": card.get("baseModel", ""),
        **{field: card.get(field, "") for field in ("family", "quantization")},
        **{field: card.get(field, []) for field in ("tasks", "capabilities")},
        **dict.fromkeys(("context_length", "max_context_length"), card.get("contextLength", 0)),
        "storage_size_megabytes": round(card["storageSize"]["inBytes"] / 2**20) if card else None,
        **{field: [] for field in ("files", "instances", "aliases")},
        "estimate": estimate | {"nodes": nodes},
        "settings": {"name": model, "model": model, **_NO_SETTINGS},
    }


def _facts(client: Client, name: str) -> JsonObject:
    """What `--json` prints."""
    # On a node that has just started, this waits for the peers, which may know the name.
    stored_settings(client, name)
    listing = look_up(client, name) if "/" in name else model_listing(client, name)
    if listing is None:
        return _hub_facts(client, name)
    model = str(listing.get("alias_of", listing["id"]))
    estimates = client.call("GET", "/instance/estimates")["estimates"]
    entries = client.call("GET", ROUTE)["settings"]
    instances = client.call("GET", "/v1/instances")["instances"]
    state = client.call("GET", "/state")
    return {
        "name": listing["id"],
        "model": model,
        **{field: listing[field] for field in _FROM_LISTING},
        "max_context_length": listing.get("max_context_length", listing["context_length"]),
        "storage_size_megabytes": listing["storage_size_megabytes"],
        "files": list(_copies(client, state, model)),
        "instances": [one for one in instances if one["model"] == model],
        "estimate": next((one for one in estimates if one["model_id"] == model), None),
        "settings": client.call("GET", f"{path_of(listing['id'])}?effective=true"),
        "aliases": [it["name"] for it in entries if is_alias(it) and it["model"] == model],
    }


def _context(facts: JsonObject) -> str:
    length, longest = facts["context_length"], facts["max_context_length"]
    limit = f", of the {longest} that the model allows" if longest > length else ""
    return f"{length} tokens{limit}" if length else ""


def _copy(names: dict[str, str], copy: JsonObject) -> str:
    revision = copy["revision"] and f"revision {copy['revision'][:12]}"
    parts = (copy["status"], size(copy["bytes"]), revision, f"in {copy['path']}")
    return f"{shown_name(names, copy['node_id'])}: {', '.join(filter(None, parts))}"


def _instance(names: dict[str, str], instance: JsonObject) -> str:
    nodes = ", ".join(shown_name(names, node) for node in instance["nodes"])
    context = instance["context_length"] and f"with a context of {instance['context_length']}"
    parts = (instance["status"], nodes and f"on {nodes}", context)
    return f"{instance['id'][:8]}: {', '.join(filter(None, parts))}"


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
    with connect(arguments, runs_models=False) as client:
        facts, names = _facts(client, arguments.model), node_names(client)
    if arguments.json:
        return print(json.dumps(facts))
    megabytes = facts["storage_size_megabytes"]
    is_placed = any(one["nodes"] for one in facts["instances"])
    rows = [
        ("alias", facts["name"] if is_alias(facts) else ""),
        ("model", facts["model"]),
        ("base model", facts["base_model"]),
        ("family", facts["family"]),
        ("quantization", facts["quantization"]),
        ("size", "" if megabytes is None else size(megabytes << 20)),
        ("tasks", ", ".join(facts["tasks"])),
        ("capabilities", ", ".join(facts["capabilities"])),
        ("context", _context(facts)),
        ("files", "\n".join(_copy(names, copy) for copy in facts["files"]) or "not downloaded"),
        ("instances", "\n".join(_instance(names, one) for one in facts["instances"]) or "none"),
        ("fits again" if is_placed else "fits", _fit(facts["estimate"])),
        ("aliases", ", ".join(facts["aliases"])),
        *rows_of(facts["settings"]),
    ]
    print_fields((label, text) for label, text in rows if text)
