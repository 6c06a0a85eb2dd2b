"""Starts nodes that find each other and nobody else."""

import os
import socket
import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from exo.testing._isolation import default_settings, reserve_port, without_settings
from exo.testing._node import Node

#: Each would undo the isolation, or leave the node out of reach.
OWN_FLAGS = (
    "--api-host",
    "--api-port",
    "--bootstrap-peers",
    "--discovery-port",
    "--interface",
    "--legacy-daemon",
    "--namespace",
    "--no-api",
    "--zenoh-port",
)


@dataclass(frozen=True)
class Cluster:
    """Nodes that have found each other. Its URLs and methods are those of its first node."""

    nodes: tuple[Node, ...]

    @property
    def url(self) -> str:
        return self.nodes[0].url

    @property
    def base_url(self) -> str:
        return self.nodes[0].base_url

    def pull(self, model: str) -> None:
        self.nodes[0].pull(model)

    def place(self, model: str, **options: Any) -> str:
        return self.nodes[0].place(model, **options)


@contextmanager
def cluster(
    size: int = 1,
    *,
    flags: Sequence[str] = (),
    env: Mapping[str, str | os.PathLike[str]] | None = None,
    home: str | os.PathLike[str] | None = None,
    timeout: float = 120,
) -> Iterator[Cluster]:
    """Runs `size` nodes on the loopback interface, for as long as the block.

    Each gets `flags`, and `env` in place of the user's own settings. Their files go under `home`,
    or else in a temporary folder. `timeout` is the seconds that a start or a load may take.
    """
    if size < 1:
        raise ValueError(f"a cluster needs at least 1 node, not {size}")
    if isinstance(flags, str):
        raise TypeError('flags takes a list, such as ["--kv-bits", "8"]')
    flags = [str(flag) for flag in flags]
    if taken := [flag for flag in flags if flag.partition("=")[0] in OWN_FLAGS]:
        raise ValueError(f"flags cannot have {taken[0]}, since the cluster decides that")
    variables = without_settings() | default_settings(size)
    variables |= {name: str(value) for name, value in (env or {}).items()}

    with ExitStack() as held:
        root = Path(home or held.enter_context(tempfile.TemporaryDirectory(prefix="exo-")))
        flags += ["--interface", "lo", "--namespace", f"test-{uuid.uuid4().hex}"]
        flags += ["--discovery-port", str(reserve_port(socket.SOCK_DGRAM, held))]
        nodes = []
        for index in range(size):
            api_port, zenoh_port = (reserve_port(socket.SOCK_STREAM, held) for _ in range(2))
            own_flags = [*flags, "--zenoh-port", str(zenoh_port)]
            node = Node(root.absolute() / f"node{index}", api_port, own_flags, variables, timeout)
            held.callback(node.stop)
            nodes.append(node)
        for node in nodes:
            node._wait_until_up()
        ids = {node.id for node in nodes}
        for node in nodes:
            _wait_until_joined(node, nodes[0], ids, is_worker="--no-worker" not in flags)
        yield Cluster(tuple(nodes))


def _wait_until_joined(node: Node, first: Node, ids: set[str], *, is_worker: bool) -> None:
    """Until a placement through this node could use all of them."""

    def obstacle() -> str | None:
        view, state = node._get("/v1/cluster"), node._get("/state")
        if set(view["nodes"]) != ids:
            return f"it sees {len(view['nodes'])} nodes of {len(ids)}"
        if view["master"] != first._get("/v1/cluster")["master"]:
            return "the nodes disagree about their master"
        links = state["topology"]["connections"]
        has_reported = set(state["topology"]["nodes"]) & set(state["nodeMemory"]) == ids
        is_linked = all(set(links.get(one, ())) >= ids - {one} for one in ids)
        if is_worker and not (has_reported and is_linked):
            return "some nodes have yet to report their memory or their links"
        return None

    node._wait("join its cluster", obstacle)
