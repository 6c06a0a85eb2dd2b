"""`exo rm`."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from urllib.parse import quote, urlencode

from exo.cli.client import Client
from exo.cli.error import CliError
from exo.cli.local_node import connect
from exo.cli.names import node_names, shown_name
from exo.cli.settings import is_alias, path_of, stored_settings
from exo.cli.terminal import printable, size
from exo.state import JsonObject


def _node_called(client: Client, wanted: str, names: dict[str, str]) -> str:
    """As `exo logs` finds it. But where that prefers the start of one name to the middle of
    another, a removal does not choose."""
    query = urlencode({"node": wanted, "lines": 0}, errors="replace")
    found = client.call("GET", f"/v1/cluster/logs?{query}")
    text = wanted.strip().lower()
    others = [
        name for node, name in names.items() if node != found["node"] and text in name.lower()
    ]
    if others and text != found["name"].lower() and not text.startswith(found["node"][:8]):
        matches = " and ".join([found["name"], *others])
        raise CliError(printable(f"{wanted!r} matches {matches}; give a whole name, or an id"))
    return str(found["node"])


def _route(model: str, node: str | None = None) -> str:
    query = f"?{urlencode({'node_id': node})}" if node else ""
    return f"/v1/downloads/{quote(model, errors='replace')}{query}"


def _remark(copy: JsonObject) -> str:
    if copy["downloading"]:
        return ", still downloading"
    # It may be the user's only copy.
    return ", not from the Hub" if copy["bytes"] and not copy["revision"] else ""


def _describe(files: JsonObject, names: dict[str, str]) -> Iterator[str]:
    yield files["model_id"]
    for copy in files["copies"]:
        place = f"{copy['path']} on {shown_name(names, copy['node_id'])}"
        if copy["read_only"]:
            yield f"  keep    {place}, which is read-only"
        elif copy["linked"]:
            yield f"  unlink  {place}; its files stay"
        elif copy["shared"]:
            yield f"  delete  {place} (shared with a node above)"
        else:
            yield f"  delete  {place} ({size(copy['bytes'])}{_remark(copy)})"
    for instance in files["instances"]:
        yield f"  stop    instance {instance[:8]}"


def _doomed(files: JsonObject) -> list[JsonObject]:
    return [copy for copy in files["copies"] if not copy["read_only"]]


def _confirm() -> None:
    if sys.stdin is None or not sys.stdin.isatty():
        raise CliError("nothing was removed: there is no terminal to ask on, so pass --yes")
    print("Remove? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.buffer.readline().strip().lower() not in (b"y", b"yes"):
        raise CliError("nothing was removed")


def _alias(client: Client, name: str) -> JsonObject | None:
    entry = stored_settings(client, name)
    return entry if entry and is_alias(entry) else None


def rm(arguments: Namespace) -> None:
    with connect(arguments, runs_models=False) as client:
        entries = {name: _alias(client, name) for name in arguments.models}
        aliases = {entry["name"]: entry["model"] for entry in entries.values() if entry}
        if aliases and arguments.node is not None:
            raise CliError(f"{next(iter(aliases))} is an alias, which is on no one node")
        # Before the names, since it waits for a node that has just started to find its peers.
        listed = [client.call("GET", _route(name)) for name, alias in entries.items() if not alias]
        names = node_names(client)
        node = None if arguments.node is None else _node_called(client, arguments.node, names)
        models = {files["model_id"]: files for files in listed}
        if node:
            models = {model: client.call("GET", _route(model, node)) for model in models}

        for model, files in models.items():
            if not _doomed(files):
                paths = " and ".join(dict.fromkeys(copy["path"] for copy in files["copies"]))
                problem = f"{model} is in {paths}, which exo only reads; remove it there"
                raise CliError(printable(problem))
        if not (arguments.json and arguments.yes):
            lines = [line for files in models.values() for line in _describe(files, names)]
            for alias, model in aliases.items():
                lines += [alias, f"  forget  this alias of {model}, which deletes no file"]
            print(printable("\n".join(lines)), file=sys.stderr)
        if not arguments.yes:
            _confirm()

        for alias in aliases:
            entry = client.call("DELETE", path_of(alias))
            print(json.dumps(entry) if arguments.json else f"removed the alias {alias}", flush=True)
        for model in models:
            files = client.call("DELETE", _route(model, node))
            freed = size(sum(copy["bytes"] for copy in _doomed(files) if not copy["shared"]))
            print(json.dumps(files) if arguments.json else f"removed {model} ({freed})", flush=True)
