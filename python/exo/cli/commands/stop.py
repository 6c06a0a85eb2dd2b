"""`exo stop`."""

import json
from argparse import Namespace
from urllib.parse import quote

from exo.cli.client import ApiFailure, Client
from exo.cli.error import CliError
from exo.cli.local_node import instances_of
from exo.cli.models import model_listing
from exo.cli.terminal import printable


def stop(arguments: Namespace) -> None:
    client, name = Client(arguments), arguments.model
    instances = instances_of(client, client.call("GET", "/state"))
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
    for one in chosen:
        client.call("DELETE", f"/instance/{quote(one['id'], safe='')}")
        if not arguments.json:
            print(printable(f"stopped {one['model']} ({one['id'][:8]})"))
    if arguments.json:
        print(json.dumps([one["id"] for one in chosen]))
