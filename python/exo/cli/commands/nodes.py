"""`exo nodes`."""

import json
from argparse import Namespace
from datetime import datetime

from exo.cli.client import Client
from exo.cli.local_node import instances_of
from exo.cli.terminal import print_table, printable, size
from exo.state import JsonObject
from exo_rs.types import HistoryEntry, InstanceSummary

RECENT_ENTRIES = 10
HEADINGS = ("NAME", "ID", "ROLE", "HARDWARE", "MEMORY", "DISK", "MODELS")
BACKENDS = {"MlxMetal": "Metal", "MlxCuda": "CUDA", "MlxCpu": "CPU"}


def nodes(arguments: Namespace) -> None:
    client = Client(arguments)
    state = client.call("GET", "/state")
    instances = instances_of(client, state)
    history = client.call("GET", "/v1/cluster/history")["history"]
    cluster, own = client.call("GET", "/v1/cluster"), client.call("GET", "/node_id")
    listed = [_describe(node, cluster, state, instances, own) for node in cluster["nodes"]]
    listed.sort(key=lambda node: node["name"].casefold())
    if arguments.json:
        report = {"nodes": listed, "warnings": cluster["warnings"], "history": history}
        return print(json.dumps(report))
    print_table(HEADINGS, map(_row, listed))
    _print_section("Warnings", cluster["warnings"])
    _print_section("History", [_line(entry) for entry in history[-RECENT_ENTRIES:]])


def _describe(
    node: str, cluster: JsonObject, state: JsonObject, instances: list[InstanceSummary], own: str
) -> JsonObject:
    """Only a worker reports its hardware."""
    is_worker = node in cluster["workers"]
    chip = state["nodeIdentities"].get(node, {}).get("chipId")
    memory, disk = state["nodeMemory"].get(node), state["nodeDisk"].get(node)
    return {
        "id": node,
        "name": cluster["names"][node],
        "is_master": node == cluster["master"],
        "is_worker": is_worker,
        "is_this_node": node == own,
        "chip": None if chip == "Unknown" else chip,
        "backends": state["nodeBackends"].get(node, []) if is_worker else [],
        "memory": memory and _room(memory["ramAvailable"], memory["ramTotal"]),
        "disk": disk and _room(disk["available"], disk["total"]),
        "models": [one["model"] for one in instances if node in one["nodes"]],
    }


def _room(available: JsonObject, total: JsonObject) -> dict[str, int]:
    return {"available": available["inBytes"], "total": total["inBytes"]}


def _row(node: JsonObject) -> list[str]:
    roles = ["master"] * node["is_master"] + ["worker" if node["is_worker"] else "no worker"]
    roles += ["this node"] * node["is_this_node"]
    backend = next((name for key, name in BACKENDS.items() if key in node["backends"]), None)
    hardware = ", ".join(filter(None, (node["chip"], backend)))
    cells = [node["name"], node["id"][:8], ", ".join(roles), hardware]
    cells += [_free(node["memory"]), _free(node["disk"]), "\n".join(node["models"])]
    return [cell or "-" for cell in cells]


def _free(room: dict[str, int] | None) -> str:
    if room is None:
        return ""
    return f"{size(room['available'])} free of {size(room['total'])}"


def _line(entry: HistoryEntry) -> str:
    time = datetime.fromisoformat(entry["time"]).astimezone()
    mark = "!" if entry["level"] == "warning" else " "
    return f"{time:%b %d %H:%M:%S} {mark} {entry['message']}"


def _print_section(title: str, lines: list[str]) -> None:
    if lines:
        print(f"\n{title}")
    for line in lines:
        print(" ", printable(line).replace("\n", " "))
