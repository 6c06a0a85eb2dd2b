"""What the node that is already running says about itself."""

from argparse import Namespace
from dataclasses import dataclass

from exo.cli.client import Client
from exo.cli.error import CliError
from exo.cli.names import shown_name
from exo.state import JsonObject
from exo_rs.types import WarningDetail

DEADLINE_SECONDS = 10


@dataclass(frozen=True)
class Running:
    id: str
    master: str
    nodes: list[str]
    warnings: list[WarningDetail]
    state: JsonObject
    names: dict[str, str]

    def name(self, node: str) -> str:
        return shown_name(self.names, node)

    def edges(self, sink: str) -> list[JsonObject]:
        return list(self.state["topology"]["connections"].get(self.id, {}).get(sink, ()))

    def fellow_workers(self) -> list[str]:
        """None for a node that is no worker, since it measures no links."""
        workers = self.state["topology"]["nodes"]
        return [node for node in workers if node != self.id and self.id in workers]


def _warnings(cluster: JsonObject) -> list[WarningDetail]:
    if "warning_details" in cluster:
        return list(cluster["warning_details"])
    # A node that has not been restarted since an upgrade may give only the sentences.
    return [{"kind": "unknown", "subject": None, "message": text} for text in cluster["warnings"]]


def ask(arguments: Namespace) -> Running | CliError | None:
    """None if nothing listens at the API's address, and the failure if something else does."""
    client = Client(arguments, deadline=DEADLINE_SECONDS)
    if not client.is_up():
        return None
    try:
        if client.call("GET", "/health") != {"status": "ok"}:
            return client.not_exo()
        cluster = client.call("GET", "/v1/cluster")
        own, whole = client.call("GET", "/node_id"), client.call("GET", "/state")
        names = dict(cluster).get("names", {})
        return Running(own, cluster["master"], cluster["nodes"], _warnings(cluster), whole, names)
    except CliError as failure:
        return failure
    except (LookupError, TypeError, ValueError):
        return client.not_exo()
