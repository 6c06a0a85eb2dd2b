"""The command line's flags and subcommands."""

import os
import re
from argparse import (
    SUPPRESS,
    ArgumentParser,
    BooleanOptionalAction,
    Namespace,
    RawDescriptionHelpFormatter,
)
from collections.abc import Callable, Collection
from typing import Any, NoReturn

import exo_rs
from exo.cli import values

DEFAULT_API_PORT = 52415

#: The flags that go to `Node.start` under the same names. Unset, each follows the environment.
NODE_SETTINGS = (
    "node_name",
    "namespace",
    "zenoh_port",
    "discovery_port",
    "bootstrap_peers",
    "interfaces",
    "cluster_key",
    "force_master",
    "worker",
    "downloads",
    "offline",
    "batch",
    "speculation",
    "draft_model",
    "kv_bits",
    "disk_cache",
    "idle_unload",
    "fast_synch",
    "threads",
)

#: What `exo set` changes, with each flag's operand, type and help.
MODEL_SETTINGS: dict[str, tuple[str, Callable[[str], object], str]] = {
    "system": ("TEXT", str, "the system prompt of a chat that has none"),
    "temperature": ("T", values.number, "0 always takes the likeliest token"),
    "top_p": ("P", values.number, "keep the likeliest tokens that add up to this"),
    "top_k": ("N", values.count_or_all, "keep this many tokens; 0 keeps all"),
    "min_p": ("P", values.number, "keep the tokens with this share of the likeliest's chance"),
    "repetition_penalty": ("X", values.number, "1 is none"),
    "repetition_context_size": ("N", values.count_or_all, "the tokens that it covers; 0 is all"),
    "presence_penalty": ("X", values.number, "0 is none"),
    "frequency_penalty": ("X", values.number, "0 is none"),
    "context_length": ("N", values.count, "the longest context, from the next load"),
}

#: Each subcommand's operands and summary.
COMMANDS = {
    "run": ("MODEL [PROMPT]", "chat with a model, downloading it if need be"),
    "image": ("MODEL PROMPT", "make or edit a picture, downloading the model if need be"),
    "pull": ("MODEL", "download or upgrade a model"),
    "show": ("MODEL", "describe a model, with its files, instances and settings"),
    "set": ("NAME", "change a model's defaults, or give it an alias"),
    "rm": ("MODEL...", "delete a model's files from every node"),
    "list": ("", "list the downloaded models, and what else would fit"),
    "search": ("WORDS", "find models in the catalogue and on the Hub"),
    "ps": ("", "list the models that are loaded: where, and until when"),
    "stop": ("MODEL", "unload a model, or --all"),
    "nodes": ("", "list the cluster's nodes, and what has happened lately"),
    "logs": ("[NODE]", "show the log of any node"),
    "clear-cache": ("", "remove the prompts that are cached on disk"),
    "bench": ("MODEL", "measure how fast the cluster runs a model"),
    "doctor": ("", "check this machine and its network, and say what to fix"),
    "completion": ("SHELL", "print the script that makes Tab complete exo's words"),
}
EXAMPLES = """examples:
  exo                                   run a node; the dashboard lists the models
  exo run smollm2-135m                  hold a conversation
  git diff | exo run llama-3.2-1b "Summarise this change."
  exo image flux.1-schnell-4bit "A red fox in the snow" -o fox.png

The exit status is 1 for a failure and 2 for bad usage."""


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


def _api_flags() -> ArgumentParser:
    parser = ArgumentParser(add_help=False, argument_default=SUPPRESS)
    add = parser.add_argument_group("API").add_argument
    add("--api-host", metavar="ADDR", help="default 127.0.0.1; 0.0.0.0 shares the API")
    add("--api-port", metavar="N", type=values.port, help=f"default {DEFAULT_API_PORT}")
    add("--api-key", metavar="KEY", type=values.key, help="required of every client (EXO_API_KEY)")
    return parser


def _node_flags() -> ArgumentParser:
    parser = ArgumentParser(add_help=False, argument_default=SUPPRESS)
    add = parser.add_argument_group("cluster").add_argument
    add("--node-name", metavar="NAME", help="default: the machine's (EXO_NODE_NAME)")
    add("--namespace", metavar="NAME", help="only nodes with the same one meet (default exo)")
    add("--cluster-key", metavar="KEY", type=values.key, help="needed to join (EXO_CLUSTER_KEY)")
    add(
        "--bootstrap-peers", metavar="HOST:PORT,...", type=values.peers, help="by their zenoh ports"
    )
    add("--interface", metavar="NAME", dest="interfaces", action="append", help="use only these")
    add("--zenoh-port", metavar="N", type=values.port, help="TCP port for peers (default 52414)")
    add(
        "--discovery-port",
        metavar="N",
        type=values.port,
        help="UDP port for discovery (default 52413)",
    )
    add("-m", "--force-master", action="store_true", help="win elections")

    add = parser.add_argument_group("models").add_argument
    add("--no-worker", dest="worker", action="store_false", help="run no model on this node")
    add("--no-downloads", dest="downloads", action="store_false", help="use local models only")
    add("--offline", action="store_true", help="make no request to the Hub (EXO_OFFLINE)")
    add("--no-batch", dest="batch", action="store_false", help="one reply at a time per model")
    add("--no-speculation", dest="speculation", action="store_false", help="draft no tokens")
    add("--draft-model", metavar="MODEL", help="a small model that drafts tokens for large ones")
    add("--kv-bits", type=int, choices=(8, 16), help="8 halves the memory that a context takes")
    add(
        "--disk-cache",
        metavar="GB",
        type=values.gigabytes,
        help="for prompts; default 10, 0 is off",
    )
    idle_help = "unload what was loaded on demand after this long unused, such as 5m"
    add("--idle-unload", metavar="DURATION", type=values.duration, help=idle_help)
    add("--threads", metavar="N", type=values.count, help="CPU threads per runner (EXO_THREADS)")
    add("--fast-synch", action=BooleanOptionalAction, help="set Metal's fast synchronisation")

    add = parser.add_argument_group("logging").add_argument
    add("-v", "--verbose", action="count", help="log details too")
    add("-q", "--quiet", action="store_true", help="print only warnings and errors")
    return parser


def _parsers() -> tuple[ArgumentParser, dict[str, ArgumentParser]]:
    """That of `exo` itself, and those of its subcommands."""
    api, node = _api_flags(), _node_flags()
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

    commands = parser.add_subparsers(dest="command", metavar="COMMAND", prog="exo", help=SUPPRESS)

    def command(name: str, note: str, *parents: ArgumentParser) -> ArgumentParser:
        operands, summary = COMMANDS[name]
        usage = f"exo {name} [flags] {operands}".rstrip()
        description = f"{summary[0].upper()}{summary[1:]}. {note}"
        return commands.add_parser(name, usage=usage, description=description, parents=parents)

    model_help = "a Hub id, or a short name such as llama-3.2-1b"
    own_node = "If no node is up, one runs until this ends, with the cluster and model flags below."
    add = command("run", own_node, api, node).add_argument
    add("model", metavar="MODEL", help=f"{model_help}; or a folder or a .gguf file")
    prompt_help = "piped input is added; with neither, converse"
    add("prompt", metavar="PROMPT", nargs="*", default=[], help=prompt_help)
    add("--system", metavar="TEXT", help="the system prompt")
    add("--max-tokens", metavar="N", type=values.count, help="the longest reply")
    add("--temperature", metavar="T", type=float, help="0 always takes the likeliest token")
    image_help = "a picture for the first message; repeat it for several"
    add("--image", metavar="FILE", dest="images", action="append", default=[], help=image_help)
    format_help = "`json`, or a JSON schema that replies must follow, or a file that holds one"
    add("--format", metavar="FORMAT", type=values.response_format, help=format_help)
    add("--stats", action="store_true", help="print each reply's speed")
    add("--json", action="store_true", help="print the API's reply")

    add = command("image", own_node, api, node).add_argument
    add("model", metavar="MODEL", help="a Hub id, or a short name such as flux.1-schnell-4bit")
    add("prompt", metavar="PROMPT", nargs="*", default=[], help="what to show, or to change")
    output_help = "a .png, .jpg or .webp, a folder, or -; by default a new file named after PROMPT"
    add("-o", "--output", metavar="FILE", help=output_help)
    input_help = "a picture to edit; repeat it for several"
    add(
        "-i", "--input", metavar="FILE", dest="inputs", action="append", default=[], help=input_help
    )
    add(
        "-n",
        "--count",
        metavar="N",
        type=values.count,
        default=1,
        help="several go to numbered files",
    )
    add("--size", metavar="WxH", type=values.size, help="default 1024x1024, or the input's shape")
    add("--quality", choices=("low", "medium", "high"), help="chooses the steps; default medium")
    add("--steps", metavar="N", type=values.count, help="instead of --quality")
    add("--seed", metavar="N", type=values.seed, help="the same one gives the same picture")
    add("--guidance", metavar="G", type=values.guidance, help="how closely to follow the prompt")
    add("--negative-prompt", metavar="TEXT", help="what to avoid")
    add("--sync-steps", metavar="N", type=values.count, help="exact steps, when split across nodes")
    add("--format", choices=("png", "jpeg", "webp"), help="default: by FILE's ending, or png")
    add("--json", action="store_true", help="print a line of JSON for each picture, with its seed")

    add = command("pull", own_node, api, node).add_argument
    add("model", metavar="MODEL", help=model_help)
    add("--upgrade", action="store_true", help="to the newest commit, on every node that has it")
    add("--revision", metavar="REV", help="the same, but pin it to a branch, a tag or a commit")
    add("--json", action="store_true", help="print progress as lines of JSON")

    add = command("show", own_node, api, node).add_argument
    add("model", metavar="MODEL", help="a Hub id, a short name or an alias")
    add("--json", action="store_true", help="print JSON")

    add = command("set", f"Only what is named changes. {own_node}", api, node).add_argument
    add("name", metavar="NAME", help="a model, or an alias")
    add("--from", metavar="MODEL", dest="source", help="make NAME an alias of this model")
    flags = [name.replace("_", "-") for name in MODEL_SETTINGS]
    for flag, (operand, kind, summary) in zip(flags, MODEL_SETTINGS.values(), strict=True):
        add(f"--{flag}", metavar=operand, type=kind, help=summary)
    add(
        "--unset",
        metavar="SETTING",
        choices=[*flags, "all"],
        action="append",
        default=[],
        help="such as top-p, or all; repeat it for several",
    )
    add("--json", action="store_true", help="print the stored entry as JSON")

    note = f"It stops the model's instances and downloads, and asks first. {own_node}"
    add = command("rm", note, api, node).add_argument
    add("models", metavar="MODEL", nargs="+", help=model_help)
    add("--node", metavar="NODE", help="only from the node with this name or id")
    add("-y", "--yes", action="store_true", help="do not ask")
    add("--json", action="store_true", help="print a line of JSON for each model")

    add = command("list", own_node, api, node).add_argument
    add("--all", action="store_true", help="also the catalogue's models that would fit")
    add("--json", action="store_true", help="print JSON")

    add = command("search", own_node, api, node).add_argument
    add("words", metavar="WORDS", nargs="+", help="parts of a name, such as: qwen 4bit")
    add("--limit", metavar="N", type=values.results, default=20, help="from the Hub; default 20")
    add("--json", action="store_true", help="print JSON")

    add = command("bench", own_node, api, node).add_argument
    add("model", metavar="MODEL", help=model_help)
    add("--prompt-tokens", metavar="N", type=values.count, default=512, help="default 512")
    add(
        "--max-tokens",
        metavar="N",
        type=values.reply_length,
        default=64,
        help="a reply's; default 64",
    )
    add("--streams", metavar="N", type=values.streams, default=8, help="replies at once; default 8")
    add("--rounds", metavar="N", type=values.count, default=3, help="default 3")
    add("--json", action="store_true", help="print each round's tokens a second as JSON")

    add = command("ps", "It asks the running node, about the whole cluster.", api).add_argument
    add("--json", action="store_true", help="print JSON")

    stop = command("stop", "Its files stay, and the node keeps running.", api)
    add = stop.add_mutually_exclusive_group(required=True).add_argument
    add("model", metavar="MODEL", nargs="?", help="a model, or an instance's id")
    add("--all", action="store_true", help="every instance in the cluster, placed ones too")
    add = stop.add_argument
    add("--json", action="store_true", help="print the ids of the stopped instances as JSON")

    add = command("nodes", "It asks the running node.", api).add_argument
    add("--json", action="store_true", help="print JSON, with the whole history")

    add = command("logs", "If no node is up, it shows this machine's.", api).add_argument
    add("node", metavar="NODE", nargs="?", help="a name or an id; by default this node")
    add("-n", "--lines", metavar="N", type=values.lines, default=100, help="default 100")
    add("-f", "--follow", action="store_true", help="go on printing lines as they are written")
    add("--runners", action="store_true", help="the output of the processes that run models")
    add("--json", action="store_true", help="print each line as JSON")

    note = "On every node of the running cluster, or on this machine if no node is up."
    add = command("clear-cache", note, api).add_argument
    add("--json", action="store_true", help="print the bytes freed as JSON")

    note = "Give it the node's flags; the node need not be running. A failed check exits with 1."
    add = command("doctor", note, api, node).add_argument
    add("--json", action="store_true", help="print the findings as JSON")
    add("--self-test", action="store_true", help="also try every layer and sampler on this device")
    add("--report", action="store_true", help="the self-test, with versions, for a bug report")

    add = command(
        "completion", 'For example, in ~/.zshrc: eval "$(exo completion zsh)"'
    ).add_argument
    add("shell", metavar="SHELL", choices=("bash", "zsh", "fish"), help="bash, zsh or fish")
    return parser, dict(commands.choices)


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
        parser.error(f"{words[0]!r} is not a command{_suggestion(words[0], commands)}")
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
    if arguments.command == "set":
        changes = [getattr(arguments, name) for name in ("source", *MODEL_SETTINGS)]
        if not arguments.unset and all(change is None for change in changes):
            commands["set"].error("name a setting to change; `exo show` lists the present ones")
    return arguments
