"""Real nodes and runners that are killed, frozen, cut off and restarted."""

import json
import os
import shutil
import signal
from contextlib import contextmanager, suppress
from itertools import islice

import pytest

from support import namespaces
from support.models import ANSWER, MODEL, QUESTION, STORY, variant_of
from support.nodes import ok, variant
from support.waiting import wait_for

CHAT = "/v1/chat/completions"
#: Seeded rather than greedy, so that a resumed reply must also repeat its random draws.
LONG = {"temperature": 0.7, "seed": 3, "max_tokens": 200}
READY = ("RunnerReady", {"prefillServerPort": None})
SIGNALS = pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["kill", "stop"])


@pytest.fixture(scope="module")
def story(served):
    return served.reply(STORY, **LONG)


@contextmanager
def under_way(node, model=MODEL, **fields):
    """Starts a reply and reads a little. Gives a function that returns its text and its error."""
    body = {"model": model, "messages": STORY, "stream": True} | LONG | fields
    with node.http.stream("POST", CHAT, json=body) as response:
        assert response.status_code == 200, response.read()
        lines = (line for line in response.iter_lines() if line.startswith("data: {"))
        frames = (json.loads(line.removeprefix("data: ")) for line in lines)
        first = list(islice(frames, 5))

        def finish():
            every = first + list(frames)
            deltas = [choice["delta"] for frame in every for choice in frame.get("choices", [])]
            return "".join(delta.get("content") or "" for delta in deltas), every[-1].get("error")

        yield finish


def ranks(node, instance_id):
    """The instance's node and runner ids in rank order; none while it has no placement."""
    instance = node.get("/state/instances").get(instance_id)
    if not instance:
        return []
    assigned = variant(instance)[1]["shardAssignments"]
    shards = assigned["runnerToShard"]
    pairs = assigned["nodeToRunner"].items()
    return sorted(pairs, key=lambda pair: variant(shards[pair[1]])[1]["deviceRank"])


def place_on(node, hosts):
    """An instance on exactly these nodes, once it is ready."""
    ids = [host.id for host in hosts]

    def fitting():
        previews = node.get("/instance/previews", model_id=MODEL, node_ids=ids)["previews"]
        return [p for p in previews if set(p["memory_delta_by_node"] or ()) == set(ids)]

    instance = wait_for(fitting, "a placement on those nodes")[0]["instance"]
    instance_id = node.post("/instance", instance=instance)["instance_id"]
    node.wait_until_ready(instance_id)
    return instance_id


def master_first(nodes):
    master = nodes[0].get("/v1/cluster")["master"]
    return sorted(nodes, key=lambda node: node.id != master)


def warning(node, words):
    def found():
        return [text for text in node.get("/v1/cluster")["warnings"] if words in text]

    return wait_for(found, lambda: f"{words!r} in {node.get('/v1/cluster')}")[0]


def is_gone(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    return False


@SIGNALS
def test_a_reply_resumes_when_its_runner_is_lost(cluster, models_root, story, number):
    node = cluster.start(models=models_root)
    instance_id = node.place()
    (pid,) = node.runner_pids()
    with under_way(node) as finish:
        os.kill(pid, number)
        assert finish() == (story, None)
    wait_for(lambda: is_gone(pid), "the old runner to be killed")
    node.wait_until_ready(instance_id)
    assert "lighthouse" not in node.output() + json.dumps([node.state(), node.get("/events")])


@SIGNALS
def test_a_reply_resumes_when_the_last_rank_is_lost(cluster, models_root, story, number):
    nodes = {node.id: node for node in cluster.form(2, models=models_root)}
    asked = next(iter(nodes.values()))
    instance_id = asked.place(min_nodes=2)
    (pid,) = nodes[ranks(asked, instance_id)[1][0]].runner_pids()
    with under_way(asked) as finish:
        os.kill(pid, number)
        assert finish() == (story, None)
    wait_for(lambda: is_gone(pid) and len(ranks(asked, instance_id)) == 2, "two new ranks")


@SIGNALS
@pytest.mark.parametrize("role", ["master", "worker"])
def test_a_reply_outlives_a_node_which_is_used_again(cluster, models_root, story, role, number):
    nodes = master_first(cluster.form(2, models=models_root))
    victim, survivor = nodes if role == "master" else reversed(nodes)
    instance_id = survivor.place(min_nodes=2)
    with under_way(survivor) as finish:
        # A frozen machine stops its runner too; a killed node's runner exits by itself.
        pids = [victim.process.pid, *(victim.runner_pids() if number == signal.SIGSTOP else [])]
        try:
            for pid in pids:
                os.kill(pid, number)
            assert finish() == (story, None)
            wait_for(lambda: len(ranks(survivor, instance_id)) == 1, "a placement on one node")
            assert survivor.get("/v1/cluster")["master"] == survivor.id
        finally:
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGCONT)

    if number == signal.SIGKILL:
        victim.process.wait()
        victim.start()
    cluster.wait_until_joined(nodes)
    wait_for(lambda: len(ranks(victim, instance_id)) == 2, "the returned node to be used")
    assert victim.reply(QUESTION) == ANSWER


@SIGNALS
def test_losing_the_master_leaves_other_instances_alone(cluster, models_root, story, number):
    nodes = master_first(cluster.form(3, models=models_root))
    master, host, asked = nodes
    instance_id = place_on(asked, [host])
    before = ranks(asked, instance_id), host.runner_pids()
    with under_way(asked) as finish:
        master.process.send_signal(number)
        assert finish() == (story, None)
    cluster.wait_until_joined([host, asked])
    master.process.send_signal(signal.SIGCONT)
    if number == signal.SIGSTOP:
        cluster.wait_until_joined(nodes)
    assert asked.reply(QUESTION) == ANSWER
    assert (ranks(asked, instance_id), host.runner_pids()) == before


def test_an_instance_with_nowhere_to_go_waits_visibly(cluster, models_root):
    host, asked = nodes = [
        cluster.start(models=models_root),
        cluster.start(models=models_root, env={"OVERRIDE_MEMORY_MB": 16}),
    ]
    cluster.wait_until_joined(nodes)
    instance_id = asked.place()
    with under_way(asked, max_tokens=4000, logit_bias={"2": -100}) as finish:
        host.stop(signal.SIGKILL)
        assert "not enough memory" in finish()[1]["message"]
    assert "not enough memory" in asked.get(f"/state/waitingInstances/{instance_id}/reason")
    assert instance_id in warning(asked, "is waiting")

    host.start()
    asked.wait_until_ready(instance_id)
    assert asked.reply(QUESTION) == ANSWER


def test_the_only_node_with_the_files_is_used_again_when_it_returns(cluster, models_root):
    host, asked = nodes = [cluster.start(models=models_root), cluster.start()]
    cluster.wait_until_joined(nodes)
    instance_id = host.place()
    host.stop(signal.SIGKILL)
    reason = warning(asked, "lacks the files and is offline")
    assert f"({host.id[:8]}) has left: start exo there again" in reason
    assert f"({host.id[:8]}), which has left. Cannot place" in reason
    host.start()
    wait_for(lambda: asked.runners(instance_id)[:1] == [READY], "the instance to be back")
    assert asked.reply(QUESTION) == ANSWER


def test_deleting_an_instance_ends_its_replies_and_does_not_load_it_again(cluster, models_root):
    node = cluster.start(models=models_root)
    with under_way(node, max_tokens=4000, logit_bias={"2": -100}) as finish:
        (instance_id,) = node.get("/state/instances")
        ok(node.http.delete(f"/instance/{instance_id}"))
        assert "deleted" in finish()[1]["message"]
    assert node.get("/state/instances") == {}


def test_models_loaded_on_demand_take_turns_in_a_small_memory(cluster, model_dir, tmp_path):
    models = ["test/first", "test/second"]
    for model in models:
        variant_of(model_dir, tmp_path / "models", model)
    node = cluster.start(models=tmp_path / "models", env={"OVERRIDE_MEMORY_MB": 500})
    for model in [*models, models[0]]:
        assert node.reply(QUESTION, model) == ANSWER
        (instance,) = node.get("/state/instances").values()
        assert variant(instance)[1]["shardAssignments"]["modelId"] == model

    node.post("/place_instance", model_id=models[1])
    refused = node.http.post("/place_instance", json={"model_id": models[0]})
    assert refused.status_code == 400 and "run `exo stop test/second`" in refused.text


def test_a_restart_of_every_node_keeps_what_was_made_and_what_was_deleted(
    cluster, model_dir, tmp_path
):
    root = tmp_path / "models"
    for model in (MODEL, "test/kept", "test/dropped"):
        variant_of(model_dir, root, model)
    first, second = nodes = cluster.form(2, models=root, env={"ENABLE_DISAGGREGATION": "true"})
    ids = [node.id for node in nodes]
    prefill, decode, dropped = (first.place() for _ in range(3))
    first.post("/v1/instance-links", prefill_instances=[prefill], decode_instances=[decode])
    for model in ("test/kept", "test/dropped"):
        first.post("/models/add", model_id=model)
    stored = second.home / "storage.json"
    wait_for(lambda: stored.exists() and "test/dropped" in stored.read_text(), "the second's copy")

    second.stop(signal.SIGKILL)
    ok(first.http.delete(f"/instance/{dropped}"))
    ok(first.http.delete("/models/custom/test/dropped"))
    first.stop(signal.SIGKILL)

    # The node that missed the deletions comes back first, and is master when they meet.
    second.start()
    wait_for(lambda: ranks(second, dropped), "the stale node to restore what it knows")
    first.start()
    cluster.wait_until_joined(nodes)
    assert [node.id for node in nodes] == ids

    def is_restored(node):
        state = node.state()
        links = [link["decodeInstances"] for link in state["instanceLinks"].values()]
        found = set(state["instances"]), list(state["customModelCards"]), links
        return found == ({prefill, decode}, ["test/kept"], [[decode]])

    wait_for(lambda: all(map(is_restored, nodes)), lambda: f"the old state: {first.state()}")
    assert first.reply(QUESTION) == ANSWER


def test_a_copied_home_is_explained(cluster):
    original, copy = cluster.start(), cluster.prepare()
    shutil.copy(original.home / "node_id", copy.home)
    assert copy.start().id == original.id
    assert str(copy.home / "node_id") in warning(copy, "duplicate node id")

    copy.stop()
    (copy.home / "node_id").unlink()
    cluster.wait_until_joined([original, copy.start()])


def test_torn_files_are_explained_and_mended_from_a_peer(cluster, models_root):
    whole, torn = nodes = cluster.form(2, models=models_root)
    instance_id = torn.place()
    wait_for((whole.home / "storage.json").exists, "the peer's copy")
    torn.stop(signal.SIGKILL)
    for name in ("node_id", "storage.json"):
        os.truncate(torn.home / name, (torn.home / name).stat().st_size // 2)
    torn.start()
    assert "node_id" in warning(torn, "damaged, so")
    assert "storage.json" in warning(torn, "torn or corrupt")
    cluster.wait_until_joined(nodes)
    torn.wait_until_ready(instance_id)
    wait_for((torn.home / "storage.json").exists, "the file to be written again")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_refuses_a_placement_but_not_a_reply(cluster, models_root):
    node = cluster.start(models=models_root)
    # The storage is written under this name, then renamed.
    (node.home / "storage.json.new").symlink_to("/dev/full")
    refused = node.http.post("/place_instance", json={"model_id": MODEL})
    assert refused.status_code == 507
    assert "No space left" in refused.text
    assert node.get("/state/instances") == {}
    assert node.reply(QUESTION) == ANSWER


@pytest.mark.skipif(not namespaces.are_available(), reason="needs network namespaces")
def test_both_sides_of_a_split_serve_and_then_merge(cluster, models_root, story):
    with namespaces.cabled_pair() as sides:
        nodes = [side.start(cluster.prepare(models=models_root)) for side in sides]
        cluster.wait_until_joined(nodes)
        instance_id = nodes[0].place(min_nodes=2)
        with under_way(nodes[0]) as first, under_way(nodes[1]) as second:
            sides[0].ip(f"link set {namespaces.CABLE} down")
            assert [first(), second()] == [(story, None)] * 2
        for node in nodes:
            cluster.wait_until_joined([node])
            assert node.reply(QUESTION) == ANSWER

        sides[0].ip(f"link set {namespaces.CABLE} up")
        cluster.wait_until_joined(nodes)
        wait_for(lambda: len(ranks(nodes[1], instance_id)) == 2, "a placement on both nodes")
        assert [node.reply(QUESTION) for node in nodes] == [ANSWER] * 2
        assert list(nodes[0].get("/state/instances")) == [instance_id]
