"""How nodes are named on the terminal."""

from exo.cli.client import Client
from exo.cli.terminal import printable


def node_names(client: Client) -> dict[str, str]:
    """By id. A node that has not been restarted since an upgrade gives none."""
    return dict(client.call("GET", "/v1/cluster").get("names", {}))


def shown_name(names: dict[str, str], node: str) -> str:
    return printable(names.get(node, node[:8]))
