"""`exo ps`."""

import json
import sys
from argparse import Namespace
from datetime import UTC, datetime

from exo.cli.client import Client
from exo.cli.names import node_names, shown_name
from exo.cli.terminal import print_table, size
from exo_rs.types import InstanceListing


def _until(instance: InstanceListing) -> str:
    if instance["expires_at"] is None:
        return "room is needed" if instance["on_demand"] else "stopped"
    seconds = (datetime.fromisoformat(instance["expires_at"]) - datetime.now(UTC)).total_seconds()
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{round(seconds / length)} {unit} from now"
    return f"{max(round(seconds), 0)} s from now"


def ps(arguments: Namespace) -> None:
    client = Client(arguments)
    match client.call("GET", "/v1/instances"):
        case {"instances": list(instances)}:
            names = node_names(client)
        case _:
            raise client.not_exo()
    if arguments.json:
        return print(json.dumps(instances))
    if not instances:
        return print("no model is loaded; `exo run MODEL` loads one", file=sys.stderr)
    rows = []
    for one in instances:
        nodes = "\n".join(shown_name(names, node) for node in one["nodes"])
        memory = size(one["memory_bytes"]) if one["memory_bytes"] else "-"
        usage = (memory, str(one["context_length"] or "-"))
        lifetime = ("on demand" if one["on_demand"] else "placed", _until(one))
        rows.append((one["id"][:8], one["model"], nodes, one["status"], *usage, *lifetime))
    print_table(("ID", "MODEL", "NODES", "STATUS", "MEMORY", "CONTEXT", "LOADED", "UNTIL"), rows)
