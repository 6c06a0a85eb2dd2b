"""`exo logs`."""

import json
import re
import sys
import time
from argparse import Namespace
from urllib.parse import urlencode

from exo.cli.client import Client
from exo.cli.error import CliError
from exo.cli.terminal import printable
from exo.state import JsonObject
from exo_rs import _native

POLL_SECONDS = 0.5
#: Longer than a node waits for a peer, and short enough for a node that hangs.
DEADLINE_SECONDS = 15
FIELDS = ("time", "level", "source", "message")
#: As `exo.cli.log` and a runner's node write them.
PATTERNS = {
    "node": r"(?P<time>[0-9-]+ [0-9:,]+) (?P<level>[A-Z]+) +(?P<source>\S+): (?P<message>.*)",
    "runners": r"(?P<source>[0-9a-f]{8}) (?P<message>.*)",
}


class _Reader:
    """Asks the node. Once this machine's node has failed to answer, it reads the files."""

    def __init__(self, arguments: Namespace) -> None:
        self.source = "runners" if arguments.runners else "node"
        self._client: Client | None = Client(arguments, deadline=DEADLINE_SECONDS)
        self._node: str | None = arguments.node
        self._lines: int = arguments.lines
        self._cursor: str | None = None

    def read(self) -> list[str]:
        """The last lines, and then those since the last call."""
        excerpt = self._ask() or _native._read_log(self.source, self._lines, self._cursor)
        self._cursor = excerpt["cursor"]
        return list(excerpt["lines"])

    def _ask(self) -> JsonObject | None:
        if self._client is None:
            return None
        query = {"node": self._node, "source": self.source, "lines": self._lines}
        query["cursor"] = self._cursor
        given = {name: value for name, value in query.items() if value is not None}
        try:
            path = f"/v1/cluster/logs?{urlencode(given, errors='replace')}"
            excerpt = self._client.call("GET", path)
            if not (isinstance(excerpt, dict) and "cursor" in excerpt):
                raise self._client.not_exo()
        except CliError as failure:
            if self._node is not None or not self._client.is_on_this_machine():
                raise
            cause = failure if self._client.is_up() else "no node is running"
            print(f"exo: {cause}; reading {_native._files()[1]}", file=sys.stderr)
            self._client = None
            return None
        if self._node is not None:
            # A name may change, or come to match a second node.
            self._node = excerpt["node"]
        return excerpt


def _fields(line: str, source: str) -> JsonObject:
    """A traceback's lines have only a message."""
    match = re.fullmatch(PATTERNS[source], line, re.DOTALL)
    fields = dict.fromkeys(FIELDS) | (match.groupdict() if match else {"message": line})
    if level := fields["level"]:
        fields["level"] = level.lower()
    return fields


def logs(arguments: Namespace) -> None:
    reader = _Reader(arguments)
    lines = reader.read()
    if arguments.lines and not lines:
        print("exo: the log is empty", file=sys.stderr)
    while True:
        for line in lines:
            print(json.dumps(_fields(line, reader.source)) if arguments.json else printable(line))
        sys.stdout.flush()
        if not arguments.follow:
            return
        time.sleep(POLL_SECONDS)
        lines = reader.read()
