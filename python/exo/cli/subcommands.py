"""The operands and flags of each subcommand. `commands` has what they do."""

from argparse import SUPPRESS, ArgumentParser
from collections.abc import Callable

from exo.cli import values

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


def add_subcommands(
    parser: ArgumentParser, api: ArgumentParser, node: ArgumentParser
) -> dict[str, ArgumentParser]:
    """`api` and `node` hold the shared flags. Returns each subcommand's parser."""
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
    add("--node", metavar="NODE", help="only from this node: its name, a part of that, or its id")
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
    return dict(commands.choices)
