"""`exo ps`."""

import json
import sys
from argparse import Namespace

from exo.cli.client import Client
from exo.cli.local_node import instances_of
from exo.cli.names import node_name
from exo.cli.terminal import print_table


def ps(arguments: Namespace) -> None:
    client = Client(arguments)
    cluster = client.call("GET", "/state")
    instances = instances_of(client, cluster)
    if arguments.json:
        return print(json.dumps(instances))
    if not instances:
        return print("no model is loaded; `exo run MODEL` loads one", file=sys.stderr)
    rows = []
    for one in instances:
        nodes = "\n".join(node_name(cluster, node) for node in one["nodes"])
        rows.append((one["id"][:8], one["model"], nodes, one["status"]))
    print_table(("ID", "MODEL", "NODES", "STATUS"), rows)
