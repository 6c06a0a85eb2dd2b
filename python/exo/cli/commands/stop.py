"""`exo stop`."""

import json
import sys
from argparse import Namespace
from urllib.parse import quote

from exo.cli.client import ApiFailure, Client
from exo.cli.error import CliError
from exo.cli.local_node import instances_of
from exo.cli.models import model_listing
from exo.cli.terminal import printable
from exo_rs.types import InstanceSummary


def _named(client: Client, name: str, instances: list[InstanceSummary]) -> list[InstanceSummary]:
    chosen = [one for one in instances if name in (one["id"], one["id"][:8], one["model"])]
    if not chosen:
        try:
            listing = model_listing(client, name)
        except ApiFailure as failure:
            raise CliError(f"`exo ps` lists no {name!r}: {failure}") from None
        model_id = listing.get("alias_of", listing["id"])
        chosen = [one for one in instances if one["model"] == model_id]
    if not chosen:
        raise CliError(f"{name!r} has no instance; `exo ps` lists them")
    return chosen


def stop(arguments: Namespace) -> None:
    client = Client(arguments)
    instances = instances_of(client, client.call("GET", "/state"))
    chosen = instances if arguments.all else _named(client, arguments.model, instances)
    for one in chosen:
        try:
            client.call("DELETE", f"/instance/{quote(one['id'], safe='')}")
        except ApiFailure as failure:
            # It may have expired, or given way to an instance that was waiting for room.
            if failure.status != 404:
                raise
        if not arguments.json:
            print(printable(f"stopped {one['model']} ({one['id'][:8]})"))
    if arguments.json:
        print(json.dumps([one["id"] for one in chosen]))
    elif not chosen:
        print("no model is loaded", file=sys.stderr)
