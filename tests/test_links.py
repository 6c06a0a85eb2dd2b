"""Links between ranks that die while their nodes live, in network namespaces of the test's own."""

import json
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import pytest

from models.cases import SMALL
from support import namespaces, tiny
from support.models import folder_name
from support.namespaces import CABLE, Namespace, add_ipv4, ipv4, ipv6
from support.nodes import Cluster, Node, variant
from support.runners import Runners, pipeline, tensor, token_ids
from support.waiting import wait_for

MODEL = "test/tiny"
CONFIG = SMALL | {"model_type": "llama", "num_hidden_layers": 3, "num_key_value_heads": 4}
TOKENS = 1000
REQUEST = {
    "model": MODEL,
    "prompt": "Once",
    "seed": 3,
    "max_tokens": TOKENS,
    "logit_bias": {tiny.END: -100},
    "stream": True,
    "stream_options": {"include_usage": True},
}
RANK_PORTS = "ipproto tcp dport 61000-65533"
KEY = ("--cluster-key", "a key for the tests")
#: Longer than it takes to notice a dead link and give it up.
NOTICING_SECONDS = 7

needs_namespaces = pytest.mark.skipif(
    not namespaces.are_available(), reason="needs network namespaces"
)


@pytest.fixture(scope="module")
def models(tmp_path_factory: pytest.TempPathFactory) -> Path:
    root = tmp_path_factory.mktemp("models")
    tiny.write(root / folder_name(MODEL), CONFIG)
    return root


def form(cluster: Cluster, hosts: list[Namespace], models: Path, *flags: str) -> list[Node]:
    """Nodes that have met over IPv6, and reach each other over IPv4 too. The first is master."""
    nodes = [
        host.start(cluster.prepare(*flags, *["--force-master"][number:], models=models))
        for number, host in enumerate(hosts)
    ]
    cluster.wait_until_joined(nodes)
    for number, host in enumerate(hosts, 1):
        add_ipv4(host, number)
    edges = len(nodes) * (len(nodes) - 1)
    wait_for(
        lambda: json.dumps(nodes[0].get("/state/topology")).count("/ip4/") == edges, "IPv4 edges"
    )
    return nodes


def placement(node: Node) -> dict[str, Any]:
    """The only instance; empty while it has no placement."""
    return next((variant(each)[1] for each in node.get("/state/instances").values()), {})


def size(node: Node) -> int:
    return len(placement(node).get("hostsByNode", ()))


def link_warnings(node: Node) -> list[str]:
    details = node.get("/v1/cluster")["warning_details"]
    return [warning["message"] for warning in details if warning["kind"] == "failed_link"]


@contextmanager
def under_way(node: Node) -> Iterator[Callable[[], str]]:
    """Starts a reply and reads a little. Gives a function that returns its whole text."""
    with node.http.stream("POST", "/v1/completions", json=REQUEST) as response:
        assert response.status_code == 200, response.read()
        lines = (line for line in response.iter_lines() if line.startswith("data: {"))
        frames = (json.loads(line.removeprefix("data: ")) for line in lines)
        first = list(islice(frames, 2))

        def finish() -> str:
            every = first + list(frames)
            assert every[-1].get("usage", {}).get("completion_tokens") == TOKENS, every[-1]
            return "".join(choice["text"] for frame in every for choice in frame["choices"])

        yield finish


def reply(node: Node) -> str:
    with under_way(node) as finish:
        return finish()


@contextmanager
def interrupted(node: Node, fault: AbstractContextManager[None]) -> Iterator[str]:
    """Gives the text of a reply that the fault struck on its way. The fault lasts for the block."""
    (pid,) = node.runner_pids()
    with under_way(node) as finish:
        # Or the reply could end before the fault is in place.
        os.kill(pid, signal.SIGSTOP)
        with fault:
            os.kill(pid, signal.SIGCONT)
            yield finish()


@contextmanager
def renumbered(host: Namespace, old: int, new: int) -> Iterator[None]:
    host.ip(f"address delete {ipv4(old)}/24 dev {CABLE}")
    add_ipv4(host, new)
    yield


@needs_namespaces
def test_a_reply_goes_on_when_a_rank_changes_its_address(cluster: Cluster, models: Path) -> None:
    with namespaces.lan(2) as hosts:
        asked, _ = form(cluster, hosts, models)
        asked.place(MODEL, min_nodes=2)
        assert ipv4(2) in json.dumps(placement(asked))
        with interrupted(asked, renumbered(hosts[1], 2, 20)) as text:
            assert any(f"at {ipv4(2)}:" in warning for warning in link_warnings(asked))
        wait_for(lambda: size(asked) == 2, "a placement on both nodes")
        assert f'"{ipv4(2)}"' not in json.dumps(placement(asked))
        assert text == reply(asked)


@needs_namespaces
def test_an_idle_split_leaves_two_ranks_that_are_blocked_one_way(
    cluster: Cluster, models: Path
) -> None:
    with namespaces.lan(3) as hosts:
        master, second, third = form(cluster, hosts, models)
        instance_id = master.place(MODEL, min_nodes=3, sharding="Tensor")
        with hosts[1].dropping(f"to {ipv4(3)}", f"to {ipv6(3)}"):
            wait_for(lambda: size(master) == 2, "a placement on two nodes")
            assert master.id in placement(master)["hostsByNode"]
            (warning,) = link_warnings(master)
            assert second.id[:8] in warning and third.id[:8] in warning
            master.wait_until_ready(instance_id)
        wait_for(lambda: size(master) == 3, "the mended link to be used")
        assert link_warnings(master) == []


@needs_namespaces
def test_a_firewall_on_the_ranks_ports_is_avoided_until_it_opens(
    cluster: Cluster, models: Path
) -> None:
    with namespaces.lan(2) as hosts:
        asked, _ = form(cluster, hosts, models, *KEY)
        asked.place(MODEL, min_nodes=2)
        with interrupted(asked, hosts[1].dropping(RANK_PORTS)) as text:
            # Each address was tried once, the second by ranks that could not even meet.
            assert len(link_warnings(asked)) == 2
            alone = placement(asked)
            assert size(asked) == 1
            assert text == reply(asked)
            # An idle instance is spread out within this time, if it can be.
            time.sleep(4.5)
            assert placement(asked) == alone
        wait_for(lambda: size(asked) == 2 and not link_warnings(asked), "the link to be used")


@needs_namespaces
def test_a_tensor_reply_goes_on_when_only_the_port_of_mlx_is_blocked(
    cluster: Cluster, models: Path
) -> None:
    with namespaces.lan(2) as hosts:
        asked, other = form(cluster, hosts, models)
        asked.place(MODEL, min_nodes=2, sharding="Tensor")
        (port,) = [
            host["port"] + 1
            for host in placement(asked)["hostsByNode"][other.id]
            if host["ip"] == ipv4(1)
        ]
        with interrupted(asked, hosts[1].dropping(f"ipproto tcp dport {port}")):
            (warning,) = link_warnings(asked)
            assert f"at {ipv4(1)}:{port}: it does not answer" in warning


def test_a_rank_that_reads_nothing_is_no_dead_link(models: Path, tmp_path: Path) -> None:
    folder = models / folder_name(MODEL)
    request = {"prompt": {"tokens": tiny.tokens(2000)}, "max_tokens": 2}
    with (
        Runners(folder, pipeline(0, 1, 3), tmp_path) as staged,
        Runners(folder, tensor(1, 1), tmp_path) as sliced,
    ):
        for runners in (staged, sliced):
            runners.links.clear()
            runners.processes[1].send_signal(signal.SIGSTOP)
            runners.send({"generate": {"id": 99, "request": {"model": "any"} | request}})
        time.sleep(NOTICING_SECONDS)
        for runners in (staged, sliced):
            runners.processes[1].send_signal(signal.SIGCONT)
            events = [runners.receive()["event"]["event"]]
            while events[-1]["type"] not in ("finished", "failed"):
                events.append(runners.receive()["event"]["event"])
            assert len(token_ids(events)) == 2
            assert runners.links == []
