"""`exo list`."""

import json
import sys
from argparse import Namespace

from exo.cli.inventory import Copy, Entry, inventory, prospect
from exo.cli.local_node import connect
from exo.cli.terminal import print_table, size


def _place(copy: Copy) -> str:
    if copy["status"] == "downloaded":
        return copy["name"]
    progress = f" at {size(copy['bytes'])}" if copy["bytes"] else ""
    return f"{copy['name']}: {copy['status']}{progress}"


def _row(entry: Entry) -> tuple[str, ...]:
    aliases = f" ({', '.join(entry['aliases'])})" if entry["aliases"] else ""
    places = ", ".join(map(_place, entry["nodes"])) or "-"
    return entry["id"] + aliases, size(entry["size_bytes"]), prospect(entry), places


def list_(arguments: Namespace) -> None:
    with connect(arguments, runs_models=False) as client:
        entries = inventory(client)
    held = [entry for entry in entries if entry["nodes"]]
    others = [entry for entry in entries if entry["fits"] and not entry["nodes"]]
    others.sort(key=lambda entry: entry["size_bytes"])
    shown = held + others if arguments.all else held
    if arguments.json:
        return print(json.dumps(shown))
    if shown:
        print_table(("MODEL", "SIZE", "PREDICTED", "ON"), map(_row, shown))
    else:
        print("no model is downloaded; `exo pull MODEL` fetches one", file=sys.stderr)
    if others and not arguments.all:
        print(f"{len(others)} more would fit; `exo list --all` shows them", file=sys.stderr)
