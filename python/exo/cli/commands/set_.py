"""`exo set`."""

import json
from argparse import Namespace

from exo.cli.client import ApiFailure, Client
from exo.cli.error import CliError
from exo.cli.local_node import connect
from exo.cli.settings import is_alias, path_of, rows_of, stored_settings, values_of
from exo.cli.subcommands import MODEL_SETTINGS
from exo.cli.terminal import print_fields
from exo.state import JsonObject


def _current(client: Client, name: str, source: str | None) -> JsonObject:
    entry = stored_settings(client, name)
    if entry is None:
        return {}
    # A short name finds its model's entry, but with --from it is to become an alias.
    is_same = source is None or is_alias(entry) or name.lower() in (entry["name"].lower(), source)
    return values_of(entry) if is_same else {}


def _changed(values: JsonObject, arguments: Namespace) -> JsonObject:
    unset = [flag.replace("-", "_") for flag in arguments.unset]
    kept = {} if "all" in unset else {name: values[name] for name in values if name not in unset}
    given = {name: getattr(arguments, name) for name in MODEL_SETTINGS}
    return kept | {name: value for name, value in given.items() if value is not None}


def set_(arguments: Namespace) -> None:
    name, source = arguments.name, arguments.source
    with connect(arguments, runs_models=False) as client:
        before = _current(client, name, source and source.lower())
        values = _changed(before, arguments)
        body = {field: values.pop(field, None) for field in ("system", "context_length")}
        try:
            entry = client.call("PUT", path_of(name), body | {"model": source, "sampling": values})
        except ApiFailure as failure:
            if failure.status == 404 and source is None and "/" not in name:
                raise CliError(f"{failure}\n`--from MODEL` makes {name!r} an alias") from None
            raise
    if arguments.json:
        return print(json.dumps(entry))
    heading = "alias" if is_alias(entry) else "model"
    rows = [(heading, entry["name"]), *([("of", entry["model"])] if is_alias(entry) else [])]
    print_fields([*rows, *(rows_of(entry) or [("settings", "none")])])
    if entry["context_length"] != before.get("context_length"):
        print("An instance that exists keeps its context until `exo stop` removes it.")
