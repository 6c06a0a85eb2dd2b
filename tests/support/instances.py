"""A model on nodes of its own, with what placement predicts of it and what its scheduler counts."""

import json
import re
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import exo_rs
from support.nodes import Cluster, Node, variant
from support.switch import delayed_lan
from support.waiting import wait_for


@dataclass
class Placed:
    """The only instance of a cluster."""

    #: By rank.
    nodes: list[Node]
    model: str
    sharding: str
    #: By rank.
    shards: list[dict]

    @property
    def node(self):
        """That of rank 0."""
        return self.nodes[0]

    def layers(self):
        return [shard["endLayer"] - shard["startLayer"] for shard in self.shards]

    def predicted(self, *, speculate):
        """Tokens a second, from the nodes' own measurements."""
        state = self.node.state() | {"instances": {}}
        if not speculate:
            for compute in state["nodeCompute"].values():
                compute["noSpeculation"] = True
        plans = exo_rs.State.from_json(json.dumps(state)).plans(self.shards[0]["modelCard"])
        own = len(self.shards), self.sharding
        return next(it.tokens_per_second for it in plans if (len(it.nodes), it.sharding) == own)

    def speculation_counts(self):
        """The `exo_spec_decode_num_…` counters, as of the runner's last heartbeat."""
        text = self.node.http.get("/metrics").text
        found = re.findall(r"^exo_spec_decode_num_(\w+)_total\{.*\} (\S+)$", text, re.MULTILINE)
        return {name: int(float(count)) for name, count in found}


def _speed(state, node):
    return state.get("nodeCompute", {}).get(node.id, {}).get("bytesPerSecond")


def _start(node, host):
    """Waits until it has timed itself, which another node's start would slow."""
    host.start(node) if host else node.start()
    wait_for(lambda: _speed(node.state(), node), "the node to measure its speed")
    return node


def _wait_for_measurements(nodes):
    def is_known_to(node):
        state = node.state()
        speeds = [_speed(state, it) for it in nodes]
        links = [state.get("nodeLinks", {}).get(it.id, []) for it in nodes]
        peers = [{link["sink"] for link in own if ":" not in link["ip"]} for own in links]
        return all(speeds) and all(len(own) == len(nodes) - 1 for own in peers)

    wait_for(lambda: all(map(is_known_to, nodes)), "the speeds of all nodes and IPv4 links")


@contextmanager
def placed(
    models,
    model,
    *,
    ranks=1,
    sharding="Pipeline",
    threads=1,
    draft=None,
    draft_tokens=None,
    delay=None,
    idle=0,
):
    """`delay` is the seconds that a packet takes from one node to another, and `idle` those for
    which the nodes are left alone first."""
    with ExitStack() as stack:
        hosts = stack.enter_context(delayed_lan(ranks, delay)) if delay else [None] * ranks
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        cluster = stack.enter_context(closing(Cluster(home, quiet=True)))
        flags = ["--draft-model", draft] if draft else []
        options = {
            "models": models,
            "env": {"EXO_THREADS": threads, "EXO_DRAFT_TOKENS": draft_tokens},
        }
        nodes = [_start(cluster.prepare(*flags, **options), host) for host in hosts]
        cluster.wait_until_joined(nodes)
        _wait_for_measurements(nodes)
        time.sleep(idle)
        instance_id = nodes[0].place(model, min_nodes=ranks, sharding=sharding)
        assigned = variant(nodes[0].get(f"/instance/{instance_id}"))[1]["shardAssignments"]

        def shard_on(node):
            return variant(assigned["runnerToShard"][assigned["nodeToRunner"][node.id]])[1]

        nodes.sort(key=lambda node: shard_on(node)["deviceRank"])
        nodes[0].wait_until_ready(instance_id)
        yield Placed(nodes, model, sharding, [shard_on(node) for node in nodes])
