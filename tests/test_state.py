"""`exo_rs.State` and `exo_rs.place`, through their JSON."""

import json

import pytest

import exo_rs

GIB = 1 << 30


def applied(state, name, **fields):
    event = {name: {"event_id": "event", **fields}}
    return state.apply(json.dumps({"idx": state.last_event_applied_idx + 1, "event": event}))


def cluster(*gibibytes):
    """A full mesh of nodes n0, n1, ... with this much memory available."""
    state = exo_rs.State()
    for index, size in enumerate(gibibytes):
        sizes = ["ram_total", "ram_available", "swap_total", "swap_available"]
        memory = {key: {"in_bytes": size * GIB} for key in sizes}
        for info in [memory, {"NodeBackends": {"backends": ["MlxCpu"]}}]:
            when = "2026-01-01T00:00:00Z"
            state = applied(state, "NodeGatheredInfo", node_id=f"n{index}", when=when, info=info)
        for peer in set(range(len(gibibytes))) - {index}:
            edge = {"sink_multiaddr": {"address": f"/ip4/10.0.0.{peer}/tcp/52415"}}
            conn = {"source": f"n{index}", "sink": f"n{peer}", "edge": edge}
            state = applied(state, "TopologyEdgeCreated", conn=conn)
    return state


def command(model_id="test/model", **fields):
    card = {
        "model_id": model_id,
        "storage_size": {"in_bytes": 8 * GIB},
        "n_layers": 32,
        "hidden_size": 4096,
        "supports_tensor": True,
        "tasks": ["TextGeneration"],
        "backends": ["MlxCpu"],
    }
    return json.dumps({"PlaceInstance": {"command_id": "command", "model_card": card, **fields}})


def layers_by_node(instance_json):
    assignments = json.loads(instance_json)["MlxRingInstance"]["shardAssignments"]
    layers = {}
    for node, runner in assignments["nodeToRunner"].items():
        shard = assignments["runnerToShard"][runner]["PipelineShardMetadata"]
        layers[node] = (shard["startLayer"], shard["endLayer"])
    return layers


def test_a_new_state_is_empty():
    state = exo_rs.State()
    fields = json.loads(state.to_json())
    assert fields.pop("lastEventAppliedIdx") == -1
    assert fields.pop("topology") == {"nodes": [], "connections": {}}
    assert "instances" in fields
    assert not any(fields.values())
    assert repr(state) == "State(nodes=0, instances=0, last_event_applied_idx=-1)"


def test_applying_an_event_leaves_the_old_state_alone():
    before = cluster(4, 4)
    after = applied(before, "NodeTimedOut", node_id="n1")
    assert json.loads(after.to_json())["topology"] == {"nodes": ["n0"], "connections": {}}
    assert before == cluster(4, 4) != after
    assert exo_rs.State.from_json(before.to_json()) == before


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "EOF"),
        ("[" * 10_000, "recursion"),
        ('{"idx": 0}', "missing field `event`"),
        ('{"idx": 0, "event": {"Novel": {"event_id": "e"}}}', "unknown variant `Novel`"),
        ('{"idx": 3, "event": {"TestEvent": {"event_id": "e"}}}', "needs event 0"),
    ],
    ids=["torn", "deep", "incomplete", "unknown", "out-of-order"],
)
def test_a_bad_event_is_refused_with_its_cause(text, cause):
    with pytest.raises(exo_rs.InvalidRequestError, match=cause):
        exo_rs.State().apply(text)


def test_a_bad_state_names_the_field():
    with pytest.raises(ValueError, match="node_memory: n0: expected an object"):
        exo_rs.State.from_json('{"nodeMemory": {"n0": 5}}')


def test_a_model_is_split_only_when_it_must_be_or_is_asked_to():
    halves = {"n0": (0, 16), "n1": (16, 32)}
    assert layers_by_node(exo_rs.place(cluster(16, 16), command())) == {"n0": (0, 32)}
    assert layers_by_node(exo_rs.place(cluster(16, 16), command(min_nodes=2))) == halves
    assert layers_by_node(exo_rs.place(cluster(6, 6), command())) == halves


def test_required_nodes_take_part():
    state = cluster(64, 16)
    for required in (["n1"], {"n1"}):
        assert list(layers_by_node(exo_rs.place(state, command(), required))) == ["n1"]
    with pytest.raises(exo_rs.PlacementError, match="n7 is not in the cluster"):
        exo_rs.place(state, command(), required_nodes=["n7"])
    with pytest.raises(TypeError, match="list of node ids"):
        exo_rs.place(state, command(), required_nodes="n1")


def test_an_instance_that_is_still_loading_counts():
    state = cluster(12)
    state = applied(state, "InstanceCreated", instance=json.loads(exo_rs.place(state, command())))
    with pytest.raises(exo_rs.PlacementError, match=r"8\.0 GiB.*n0 has 2\.9 GiB.*other instances"):
        exo_rs.place(state, command())


def test_an_instances_status_sums_up_its_runners():
    state = cluster(6, 6)
    instance = json.loads(exo_rs.place(state, command()))
    state = applied(state, "InstanceCreated", instance=instance)
    assignments = instance["MlxRingInstance"]["shardAssignments"]

    def status(*statuses, state=state):
        for runner, fields in zip(assignments["runnerToShard"], statuses, strict=False):
            state = applied(state, "RunnerStatusUpdated", runner_id=runner, runner_status=fields)
        (summary,) = state.instances()
        assert (summary["model"], summary["nodes"]) == ("test/model", ["n0", "n1"])
        return summary["status"]

    ready, running = {"RunnerReady": {}}, {"RunnerRunning": {}}
    assert status() == status(ready) == status(running, {"RunnerLoaded": {}}) == "loading"
    assert (status(ready, ready), status(ready, running)) == ("ready", "generating")
    assert status(ready, {"RunnerFailed": {"error_message": "no room"}}) == "failed: no room"

    sizes = {key: {"in_bytes": 1} for key in ("total", "downloaded", "downloaded_this_session")}
    progress = sizes | {
        "completed_files": 0,
        "total_files": 1,
        "speed": 1,
        "eta_ms": 1,
        "files": {},
    }
    shard = next(iter(assignments["runnerToShard"].values()))
    download = {"node_id": "n1", "shard_metadata": shard, "download_progress": progress}
    downloading = applied(
        state, "NodeDownloadProgress", download_progress={"DownloadOngoing": download}
    )
    assert status(state=downloading) == "downloading"

    waiting = {"waitingInstances": {"i": {"modelId": "test/model", "reason": "no node"}}}
    summary = {"id": "i", "model": "test/model", "nodes": [], "status": "waiting: no node"}
    assert exo_rs.State.from_json(json.dumps(waiting)).instances() == [summary]


def test_a_model_id_that_is_a_path_is_refused():
    with pytest.raises(exo_rs.InvalidRequestError, match="not a model id"):
        exo_rs.place(cluster(16), command(model_id="../model"))
