"""`exo search`."""

import json
import sys
from argparse import Namespace
from urllib.parse import urlencode

from exo.cli.client import ApiFailure
from exo.cli.inventory import Entry, inventory, prospect
from exo.cli.local_node import connect
from exo.cli.terminal import print_table, printable, size
from exo.state import JsonObject


def _result(model_id: str, known: Entry | None, downloads: int | None) -> JsonObject:
    figures = ("size_bytes", "fits", "tokens_per_second", "seconds_per_image")
    is_downloaded = bool(known and any(it["status"] == "downloaded" for it in known["nodes"]))
    facts = {"id": model_id, "hub_downloads": downloads, "downloaded": is_downloaded}
    return facts | {name: known and known.get(name) for name in figures}


def _row(result: JsonObject, known: Entry | None) -> tuple[str, ...]:
    downloads = "-" if result["hub_downloads"] is None else f"{result['hub_downloads']:,}"
    figures = (size(known["size_bytes"]), prospect(known)) if known else ("-", "-")
    return result["id"], *figures, downloads, "yes" if result["downloaded"] else "no"


def search(arguments: Namespace) -> None:
    """The known models come first, since exo can say whether they fit."""
    query = " ".join(arguments.words)
    with connect(arguments, runs_models=False) as client:
        known = {entry["id"]: entry for entry in inventory(client)}
        words = query.casefold().split()
        matches = [name for name in known if all(word in name.casefold() for word in words)]
        try:
            fields = urlencode({"query": query, "limit": arguments.limit}, errors="replace")
            found = client.call("GET", f"/models/search?{fields}")
        except ApiFailure as failure:
            if not matches:
                raise
            found = []
            print(printable(f"the Hub was not searched: {failure}"), file=sys.stderr)
    downloads = {one["id"]: one["downloads"] for one in found}
    names = dict.fromkeys([*matches, *downloads])
    results = [_result(name, known.get(name), downloads.get(name)) for name in names]
    if arguments.json:
        print(json.dumps(results))
    elif results:
        rows = (_row(result, known.get(result["id"])) for result in results)
        print_table(("MODEL", "SIZE", "PREDICTED", "HUB DOWNLOADS", "HERE"), rows)
    else:
        print(f"no model matches {query!r}", file=sys.stderr)
