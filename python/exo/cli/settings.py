"""Reads and shows aliases and models' settings, for the commands that concern them."""

from urllib.parse import quote

from exo.cli.client import ApiFailure, Client
from exo.state import JsonObject

ROUTE = "/v1/model-settings"


def path_of(name: str) -> str:
    return f"{ROUTE}/{quote(name, errors='replace')}"


def stored_settings(client: Client, name: str) -> JsonObject | None:
    """None too for a name that fits no model, or several."""
    try:
        return dict(client.call("GET", path_of(name)))
    except ApiFailure as failure:
        if failure.status in (400, 404):
            return None
        raise


def is_alias(entry: JsonObject) -> bool:
    return bool(entry["name"] != entry["model"])


def values_of(entry: JsonObject) -> JsonObject:
    """What is set, with the sampling fields beside the others."""
    values = {"context_length": entry["context_length"], **entry["sampling"]}
    values["system"] = entry["system"]
    return {name: value for name, value in values.items() if value is not None}


def rows_of(entry: JsonObject) -> list[tuple[str, str]]:
    """Under the names of `exo set`'s flags."""
    return [(name.replace("_", "-"), str(value)) for name, value in values_of(entry).items()]
