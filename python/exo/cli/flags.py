"""The flags that a node and the subcommands share."""

from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction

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


def api_flags() -> ArgumentParser:
    parser = ArgumentParser(add_help=False, argument_default=SUPPRESS)
    add = parser.add_argument_group("API").add_argument
    add("--api-host", metavar="ADDR", help="default 127.0.0.1; 0.0.0.0 shares the API")
    add("--api-port", metavar="N", type=values.port, help=f"default {DEFAULT_API_PORT}")
    add("--api-key", metavar="KEY", type=values.key, help="required of every client (EXO_API_KEY)")
    return parser


def node_flags() -> ArgumentParser:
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
