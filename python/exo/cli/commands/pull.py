"""`exo pull`."""

import json
from argparse import Namespace
from collections.abc import Iterator

from exo.cli.local_node import connect
from exo.cli.models import download, look_up
from exo.cli.names import node_names, shown_name
from exo.cli.terminal import printable
from exo.state import JsonObject


def _summary(upgraded: JsonObject, names: dict[str, str]) -> Iterator[str]:
    model, commit, nodes = upgraded["model_id"], upgraded["revision"][:12], upgraded["nodes"]
    if upgraded["downloaded"]:
        yield f"{model} is downloaded, at {commit}"
    elif nodes:
        yield f"{model} is now at {commit} on {len(nodes)} node{'s' * (len(nodes) > 1)}"
    else:
        yield f"{model} is already up to date, at {commit}"
    if pin := upgraded["pin"]:
        yield f"it is pinned to {pin}; `--revision main` ends that"
    for node in nodes:
        for path in node["set_aside"]:
            yield f"your own file is kept as {path} on {shown_name(names, node['node_id'])}"
    for instance in upgraded["instances"]:
        yield f"instance {instance[:8]} loads the new revision"


def pull(arguments: Namespace) -> None:
    upgrades = arguments.upgrade or arguments.revision is not None
    options = {"upgrade": True, "revision": arguments.revision} if upgrades else {}
    with connect(arguments, runs_models=False) as client:
        if arguments.json:
            for progress in client.stream("/api/pull", {"model": arguments.model} | options):
                print(json.dumps(progress), flush=True)
        elif upgrades:
            upgraded = download(client, arguments.model, **options)
            print(printable("\n".join(_summary(upgraded, node_names(client)))))
        else:
            download(client, arguments.model)
            listing = look_up(client, arguments.model)
            print(f"{listing['id'] if listing else arguments.model} is downloaded")
