"""Answers the shell when Tab is pressed. `exo completion` prints the script that asks."""

from argparse import Action, ArgumentParser, Namespace
from collections import Counter

from argcomplete import CompletionFinder
from argcomplete.completers import BaseCompleter, FilesCompleter

from exo.cli.client import Client
from exo.cli.error import CliError

#: The shell is frozen meanwhile.
DEADLINE_SECONDS = 2


def _models(client: Client, command: str) -> list[str]:
    if command == "stop":
        return [one["model"] for one in client.call("GET", "/api/ps")["models"]]
    query = "?status=downloaded" if command == "rm" else ""
    return [one["id"] for one in client.call("GET", f"/v1/models{query}")["data"]]


def _short_names(ids: list[str], typed: str) -> list[str]:
    """What follows the owner, in any case, where no other owner has a model of that name."""
    names = Counter(it.partition("/")[2].lower() for it in ids if "/" in it)
    fitting = [name for name in names if names[name] == 1 and name.startswith(typed.lower())]
    return [typed + name[len(typed) :] for name in fitting]


class _Values(BaseCompleter):
    """Goes by the word that stands for a value in the help."""

    def __init__(self, defaults: Namespace) -> None:
        self._defaults = defaults

    def __call__(
        self, *, prefix: str, action: Action, parser: ArgumentParser, parsed_args: Namespace
    ) -> list[str]:
        is_path = action.metavar == "MODEL" and prefix.startswith((".", "/", "~"))
        if action.metavar in ("FILE", "FORMAT") or is_path:
            return list(FilesCompleter()(prefix))
        given = {name: value for name, value in vars(parsed_args).items() if value is not None}
        client = Client(Namespace(**vars(self._defaults) | given), DEADLINE_SECONDS)
        try:
            if action.metavar == "MODEL" or (parser.prog, action.dest) == ("exo set", "name"):
                ids = _models(client, parser.prog.split()[-1])
                return ids + _short_names(ids, prefix) if prefix else ids
            if action.metavar == "NODE":
                return list(client.call("GET", "/v1/cluster")["names"].values())
        except CliError:
            pass
        return []


def _matches(candidate: str, typed: str) -> bool:
    # A peer chooses its models' names, and its own.
    return candidate.startswith(typed) and candidate.isprintable()


def complete(parser: ArgumentParser, defaults: Namespace) -> None:
    """Ends the process."""
    CompletionFinder()(
        parser,
        always_complete_options=False,
        validator=_matches,
        default_completer=_Values(defaults),
    )
