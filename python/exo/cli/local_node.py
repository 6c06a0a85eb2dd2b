"""Reaches the running node, or starts one for the length of a command."""

import json
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from exo.cli.client import Client
from exo_rs import InvalidRequestError, State
from exo_rs.types import InstanceSummary


@contextmanager
def connect(arguments: Namespace) -> Iterator[Client]:
    """A client of the running node, or of one that lasts as long as the block."""
    client = Client(arguments)
    with ExitStack() as cleanup:
        if not client.is_up():
            from exo.cli.serve import in_background

            arguments.no_api = False
            cleanup.enter_context(in_background(arguments))
        yield client


def instances_of(client: Client, cluster: object) -> list[InstanceSummary]:
    """`cluster` is the body of `/state`."""
    try:
        return State.from_json(json.dumps(cluster)).instances()
    except InvalidRequestError:
        raise client.not_exo() from None
