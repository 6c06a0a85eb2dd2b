"""The command line's flags and subcommands."""

import os
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from urllib.parse import urlsplit

import exo_rs

DEFAULT_API_PORT = 52415
#: The API's limit on the choices of one request.
MAX_STREAMS = 16

#: The flags that go to `Node.start` under the same names. Unset, each follows the environment.
NODE_SETTINGS = (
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
    "fast_synch",
    "threads",
)


def _whole_number(text: str, highest: int, what: str, lowest: int = 1) -> int:
    is_number = text.isascii() and text.isdecimal() and len(text) < 20
    if not (is_number and lowest <= int(text) <= highest):
        raise ArgumentTypeError(f"{text!r} is not {what} from {lowest} to {highest}")
    return int(text)


def _port(text: str) -> int:
    return _whole_number(text, 65535, "a port")


def _count(text: str) -> int:
    return _whole_number(text, 2**32 - 1, "a number")


def _reply_length(text: str) -> int:
    # A speed needs two tokens, since the first belongs to the prompt's time.
    return _whole_number(text, 2**32 - 1, "a number", lowest=2)


def _streams(text: str) -> int:
    return _whole_number(text, MAX_STREAMS, "a number")


def _key(text: str) -> str:
    if not text:
        raise ArgumentTypeError("the key is empty")
    return text


def _origin(text: str) -> str:
    url = urlsplit(text.lower())
    if text != "*" and not (url.scheme and url.netloc and url.path in ("", "/")):
        raise ArgumentTypeError(f"{text!r} is not an origin such as http://localhost:3000")
    default_port = {"http": ":80", "https": ":443"}.get(url.scheme, "")
    return text if text == "*" else f"{url.scheme}://{url.netloc.removesuffix(default_port)}"


def _peers(text: str) -> list[str]:
    return [peer.strip() for peer in text.split(",") if peer.strip()]


def _api_flags() -> ArgumentParser:
    parser = ArgumentParser(add_help=False, argument_default=SUPPRESS)
    add = parser.add_argument_group("API").add_argument
    add("--api-host", metavar="ADDR", help="default 127.0.0.1; 0.0.0.0 shares the API")
    add("--api-port", metavar="N", type=_port, help=f"default {DEFAULT_API_PORT}")
    add("--api-key", metavar="KEY", type=_key, help="required of every client (EXO_API_KEY)")
    return parser


def _node_flags() -> ArgumentParser:
    parser = ArgumentParser(add_help=False, argument_default=SUPPRESS)
    add = parser.add_argument_group("cluster").add_argument
    add("--namespace", metavar="NAME", help="only nodes with the same one meet (default exo)")
    add("--cluster-key", metavar="KEY", type=_key, help="needed to join (EXO_CLUSTER_KEY)")
    add("--bootstrap-peers", metavar="HOST:PORT,...", type=_peers, help="by their zenoh ports")
    add("--interface", metavar="NAME", dest="interfaces", action="append", help="use only these")
    add("--zenoh-port", metavar="N", type=_port, help="TCP port for peers (default 52414)")
    add("--discovery-port", metavar="N", type=_port, help="UDP port for discovery (default 52413)")
    add("-m", "--force-master", action="store_true", help="win elections")

    add = parser.add_argument_group("models").add_argument
    add("--no-worker", dest="worker", action="store_false", help="run no model on this node")
    add("--no-downloads", dest="downloads", action="store_false", help="use local models only")
    add("--offline", action="store_true", help="make no request to the Hub (EXO_OFFLINE)")
    add("--no-batch", dest="batch", action="store_false", help="one reply at a time per model")
    add("--no-speculation", dest="speculation", action="store_false", help="draft no tokens")
    add("--draft-model", metavar="MODEL", help="a small model that guesses tokens for large ones")
    add("--kv-bits", type=int, choices=(8, 16), help="8 halves the memory that a context takes")
    add("--threads", metavar="N", type=_count, help="CPU threads per runner (EXO_THREADS)")
    add("--fast-synch", action=BooleanOptionalAction, help="set Metal's fast synchronisation")

    add = parser.add_argument_group("logging").add_argument
    add("-v", "--verbose", action="count", help="log details too")
    add("-q", "--quiet", action="store_true", help="print only warnings and errors")
    return parser


def _parser() -> ArgumentParser:
    api, node = _api_flags(), _node_flags()
    parser = ArgumentParser(
        prog="exo",
        usage="exo [flags]\n       exo COMMAND [flags] ...",
        description="Runs a node, which finds the others nearby and serves models with them.",
        parents=[api, node],
    )
    add = parser.add_argument
    add("--version", action="version", version=f"exo {exo_rs.__version__}")
    add("--no-api", action="store_true", help="serve no HTTP")
    add("--legacy-daemon", action="store_true", help="detach from the terminal")
    add(
        "--allow-origin",
        metavar="URL",
        type=_origin,
        action="append",
        default=[],
        help="let web pages from this origin, and requests for its host name, use the API",
    )

    commands = parser.add_subparsers(
        dest="command", title="commands", metavar="COMMAND", prog="exo"
    )

    def command(name: str, summary: str, *parents: ArgumentParser) -> ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, parents=parents)

    model_help = "a Hub id, or a short name such as llama-3.2-1b"
    add = command("run", "chat with a model, starting a node if none is up", api, node).add_argument
    add("model", metavar="MODEL", help=model_help)
    add("prompt", metavar="PROMPT", nargs="*", help="piped input is added; with neither, converse")
    add("--system", metavar="TEXT", help="the system prompt")
    add("--max-tokens", metavar="N", type=_count, help="the longest reply")
    add("--temperature", metavar="T", type=float, help="0 always takes the likeliest token")
    add("--json", action="store_true", help="print the API's reply")

    add = command("pull", "download a model, starting a node if none is up", api, node).add_argument
    add("model", metavar="MODEL", help=model_help)
    add("--json", action="store_true", help="print progress as lines of JSON")

    add = command("bench", "measure how fast the cluster runs a model", api, node).add_argument
    add("model", metavar="MODEL", help=model_help)
    add("--prompt-tokens", metavar="N", type=_count, default=512, help="default 512")
    add("--max-tokens", metavar="N", type=_reply_length, default=64, help="a reply's; default 64")
    add("--streams", metavar="N", type=_streams, default=8, help="replies at once; default 8")
    add("--rounds", metavar="N", type=_count, default=3, help="default 3")
    add("--json", action="store_true", help="print each round's tokens a second as JSON")

    add = command("ps", "list the cluster's instances", api).add_argument
    add("--json", action="store_true", help="print JSON")

    add = command("stop", "unload a model", api).add_argument
    add("model", metavar="MODEL", help="a model, or an instance's id")
    add("--json", action="store_true", help="print the ids of the stopped instances as JSON")
    return parser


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
    parser = _parser()
    arguments, rest = parser.parse_known_args(words, defaults)
    # argparse leaves over the words of a prompt that follows a flag.
    if arguments.command == "run" and not any(word.startswith("--") for word in rest):
        arguments.prompt += rest
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return arguments
