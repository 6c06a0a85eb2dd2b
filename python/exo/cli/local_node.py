"""Reaches the running node, or starts one for the length of a command."""

import json
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from exo.cli.client import Client
from exo.cli.error import CliError
from exo_rs import InvalidRequestError, State
from exo_rs.types import InstanceSummary


@contextmanager
def connect(arguments: Namespace, *, runs_models: bool = True) -> Iterator[Client]:
    """A client of the running node, or of one that lasts as long as the block. Unless it
    `runs_models`, nothing is placed on that one, so it neither loads nor fetches what is stored."""
    client = Client(arguments)
    with ExitStack() as cleanup:
        if not client.is_up():
            from exo.cli.serve import in_background

            arguments.no_api = False
            try:
                cleanup.enter_context(in_background(arguments, is_visitor=not runs_models))
            except CliError as cause:
                silent = f"no node answers at {client.where}, and none can be started"
                raise CliError(f"{silent}: {cause}") from None
        yield client


def instances_of(client: Client, cluster: object) -> list[InstanceSummary]:
    """`cluster` is the body of `/state`."""
    try:
        return State.from_json(json.dumps(cluster)).instances()
    except InvalidRequestError:
        raise client.not_exo() from None
