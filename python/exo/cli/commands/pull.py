"""`exo pull`."""

import json
from argparse import Namespace

from exo.cli.local_node import connect
from exo.cli.models import download, look_up


def pull(arguments: Namespace) -> None:
    with connect(arguments) as client:
        if arguments.json:
            for progress in client.stream("/api/pull", {"model": arguments.model}):
                print(json.dumps(progress), flush=True)
        else:
            download(client, arguments.model)
            listing = look_up(client, arguments.model)
            print(f"{listing['id'] if listing else arguments.model} is downloaded")
