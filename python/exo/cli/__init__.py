"""The `exo` command. Each subcommand imports what it needs, so that a node starts quickly."""

import os
import signal
import sys
from importlib import import_module

from exo.cli.error import CliError as CliError


def main() -> None:
    from exo.cli.arguments import parse
    from exo_rs import ExoError

    arguments = parse(sys.argv[1:])
    try:
        if arguments.command is None:
            from exo.cli.serve import serve

            serve(arguments)
        elif arguments.command == "doctor":
            from exo.cli.doctor import doctor

            doctor(arguments)
        else:
            name = arguments.command.replace("-", "_")
            if name in ("list", "set"):
                name += "_"
            command = getattr(import_module(f"exo.cli.commands.{name}"), name)
            # Unwinding stops a node that the command started, and restores the terminal.
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
            command(arguments)
    except (CliError, ExoError) as error:
        sys.exit(f"exo: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        # As in `exo run … | head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
