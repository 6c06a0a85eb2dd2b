"""`exo clear-cache`."""

import json
from argparse import Namespace

from exo.cli.client import Client
from exo_rs import _native


def clear_cache(arguments: Namespace) -> None:
    client = Client(arguments)
    if client.is_up():
        freed, where = client.call("DELETE", "/v1/disk-cache")["freed_bytes"], "in the cluster"
    else:
        freed, where = _native._clear_disk_cache(), "on this machine"
    summary = f"freed {freed / 1e6:,.0f} MB {where}"
    print(json.dumps({"freed_bytes": freed}) if arguments.json else summary)
