"""Parses the command line, and explains a slip."""

import os
import re
from argparse import (
    ArgumentParser,
    Namespace,
    RawDescriptionHelpFormatter,
)
from collections.abc import Collection
from typing import Any, NoReturn

import exo_rs
from exo.cli import values
from exo.cli.flags import DEFAULT_API_PORT, NODE_SETTINGS, api_flags, node_flags
from exo.cli.subcommands import COMMANDS, MODEL_SETTINGS, add_subcommands

EXAMPLES = """examples:
  exo                                   run a node; the dashboard lists the models
  exo run smollm2-135m                  hold a conversation
  git diff | exo run llama-3.2-1b "Summarise this change."
  exo image flux.1-schnell-4bit "A red fox in the snow" -o fox.png

The exit status is 1 for a failure and 2 for bad usage."""

#: What to type for the commands that people bring from Ollama and other tools.
_EQUIVALENTS = {
    "ls": "exo list",
    "serve": "exo",
    "start": "exo",
    "cp": "exo set NAME --from MODEL",
    "create": "exo set NAME --from MODEL",
    "version": "exo --version",
}


class _Parser(ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # Or `--force` would pass for `--force-master`, and a new flag could break a script.
        super().__init__(allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n`{self.prog} --help` shows the usage.\n")


def _suggestion(word: str, known: Collection[str]) -> str:
    from difflib import get_close_matches

    longer = [name for name in known if name.startswith(word)]
    matches = sorted(set(longer)) or get_close_matches(word, known, 1)
    return f"; did you mean {' or '.join(matches)}?" if matches else ""


def _parsers() -> tuple[ArgumentParser, dict[str, ArgumentParser]]:
    """That of `exo` itself, and those of its subcommands."""
    api, node = api_flags(), node_flags()
    # Listed here, since argparse would put them below thirty flags.
    listing = (f"  {f'{name} {words}':22}{summary}" for name, (words, summary) in COMMANDS.items())
    parser: ArgumentParser = _Parser(
        prog="exo",
        usage="exo [flags]\n       exo COMMAND [flags] ...",
        description="Runs a node, which finds the others nearby and serves models with them.\n\n"
        + "\n".join(["commands:", *listing, "", EXAMPLES]),
        formatter_class=RawDescriptionHelpFormatter,
        parents=[api, node],
    )
    add = parser.add_argument
    add("--version", action="version", version=f"exo {exo_rs.__version__}")
    add("--no-api", action="store_true", help="serve no HTTP")
    add("--legacy-daemon", action="store_true", help="detach from the terminal")
    add(
        "--allow-origin",
        metavar="URL",
        type=values.origin,
        action="append",
        default=[],
        help="let web pages from this origin, and requests for its host name, use the API",
    )

    return parser, add_subcommands(parser, api, node)


def _refuse_paths(command: ArgumentParser, arguments: Namespace) -> None:
    given = vars(arguments)
    for name in [*given.get("models", ()), *map(given.get, ("model", "name", "source"))]:
        if name and name.startswith(("/", "./", "../", "~/")):
            remedy = "give the id that `exo run PATH` prints, which `exo list` also shows"
            command.error(f"{name!r} is a path; {remedy}")


def parse(words: list[str]) -> Namespace:
    # Defaults live here, since a subcommand's own would overwrite flags that came before it.
    defaults = Namespace(
        **dict.fromkeys(NODE_SETTINGS),
        api_host="127.0.0.1",
        api_port=DEFAULT_API_PORT,
        api_key=os.environ.get("EXO_API_KEY") or None,
        verbose=0,
        quiet=False,
    )
    parser, commands = _parsers()
    if "_ARGCOMPLETE" in os.environ:
        from exo.cli.completion import complete

        complete(parser, defaults)
    if words[:1] == ["help"]:
        words = [*words[1:2], "--help"]
    if words and not words[0].startswith("-") and words[0] not in commands:
        equivalent = _EQUIVALENTS.get(words[0])
        hint = f"; use `{equivalent}`" if equivalent else _suggestion(words[0], commands)
        parser.error(f"{words[0]!r} is not a command{hint}")
    arguments, rest = parser.parse_known_args(words, defaults)
    # argparse leaves over the words of a prompt that follows a flag.
    flag = {"run": "--", "image": "-"}.get(arguments.command)
    if flag and not any(word.startswith(flag) for word in rest):
        arguments.prompt = [*arguments.prompt, *rest]
    elif rest:
        parser = commands.get(arguments.command, parser)
        word = next((word for word in rest if word.startswith("--")), rest[0]).partition("=")[0]
        flags = re.findall(r"--[a-z-]+", parser.format_help()) if word.startswith("-") else []
        parser.error(f"unrecognized argument {word}{_suggestion(word, flags)}")
    if arguments.command == "image" and not "".join(arguments.prompt).strip():
        commands["image"].error("the following arguments are required: PROMPT")
    if arguments.command in ("pull", "show", "set", "rm", "stop"):
        _refuse_paths(commands[arguments.command], arguments)
    if arguments.command == "set":
        changes = [getattr(arguments, name) for name in ("source", *MODEL_SETTINGS)]
        if not arguments.unset and all(change is None for change in changes):
            commands["set"].error("name a setting to change; `exo show` lists the present ones")
    return arguments
