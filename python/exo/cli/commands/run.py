"""`exo run`."""

import select
import sys
from argparse import Namespace

from exo.cli.chat import Chat
from exo.cli.error import CliError
from exo.cli.local_node import connect
from exo.cli.models import link_if_path, obtain
from exo.cli.pictures import read_pictures

#: After this, a pipe that has brought nothing is mentioned, since it may never end.
SILENT_PIPE_SECONDS = 2


def _piped() -> str:
    if not select.select([sys.stdin], [], [], SILENT_PIPE_SECONDS)[0] and sys.stderr.isatty():
        print("waiting for standard input to end; `< /dev/null` skips it", file=sys.stderr)
    return sys.stdin.buffer.read().decode(errors="replace")


def run(arguments: Namespace) -> None:
    interactive = sys.stdin is not None and sys.stdin.isatty()
    piped = "" if interactive or sys.stdin is None else _piped()
    prompt = "\n\n".join(filter(None, [" ".join(arguments.prompt), piped.strip("\n")]))
    if not prompt and not interactive:
        raise CliError("there is no prompt; give one as an argument or on standard input")
    pictures = read_pictures(arguments.images)
    with connect(arguments) as client:
        arguments.model = link_if_path(client, arguments.model)
        obtain(client, arguments.model, needs_vision=bool(pictures))
        chat = Chat(client, arguments, pictures)
        if prompt:
            chat.ask(prompt)
        else:
            chat.converse()
