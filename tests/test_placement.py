"""Where real nodes put a model when files, disks and clocks are not as they should be."""

import json
import shutil
import signal
import subprocess
import sys
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pytest

import exo_rs
from support import tiny
from support.hub import MockHub
from support.models import folder_name
from support.nodes import EXO, Cluster, Node, variant
from support.waiting import wait_for

TINY = "test/tiny"
CONFIG = {
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 512,
    "num_hidden_layers": 8,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 2048,
}
MEBIBYTE = 1 << 20
DAY_SECONDS = 86_400


def can_mount() -> bool:
    probe = ["unshare", "--mount", "mount", "-t", "tmpfs", "tmpfs", "/mnt"]
    return bool(shutil.which("unshare")) and not subprocess.call(probe, stderr=subprocess.DEVNULL)


@pytest.fixture(scope="module")
def folder(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """8 MiB of weights, in a models root of their own."""
    return tiny.write(tmp_path_factory.mktemp("placement") / folder_name(TINY), CONFIG)


def reply(node: Node) -> str:
    return node.reply([{"role": "user", "content": "Hi"}], TINY, max_tokens=8)


def shards(node: Node) -> dict[str, dict[str, Any]]:
    """Those of the only instance, by node; none while it has no placement."""
    found = {}
    for instance in node.get("/state/instances").values():
        assigned = variant(instance)[1]["shardAssignments"]
        for holder, runner in assigned["nodeToRunner"].items():
            found[holder] = variant(assigned["runnerToShard"][runner])[1]
    return found


def warning(node: Node, kind: str) -> str:
    def found() -> list[str]:
        details = node.get("/v1/cluster")["warning_details"]
        return [detail["message"] for detail in details if detail["kind"] == kind]

    return wait_for(found, lambda: f"{kind} in {node.get('/v1/cluster')}")[0]


def is_downloading(node: Node) -> bool:
    downloads = node.get("/state/downloads").get(node.id, [])
    return any(variant(download)[0] == "DownloadOngoing" for download in downloads)


def own_copy(node: Node, folder: Path) -> Path:
    return Path(shutil.copytree(folder, node.home / "models" / folder.name))


def damaged_copy(node: Node, folder: Path) -> None:
    """Its header is sound, so only a load finds the fault."""
    weights = own_copy(node, folder) / "model.safetensors"
    weights.write_bytes(weights.read_bytes().replace(b"up_proj", b"xx_proj"))


def shrunk(cluster: Cluster, folder: Path, hub: str | None = None) -> Node:
    """A node that is left alone with an instance that should have two."""
    survivor, victim = nodes = [cluster.prepare(hub=hub) for _ in range(2)]
    for node in nodes:
        own_copy(node, folder)
        node.start(wait=False)
    cluster.wait_until_joined([node.wait_until_up() for node in nodes])
    instance_id = survivor.place(TINY, min_nodes=2)
    victim.stop(signal.SIGKILL)
    wait_for(lambda: len(shards(survivor)) == 1, "a placement on one node")
    survivor.wait_until_ready(instance_id)
    return survivor


def test_a_node_reports_its_threads_and_its_draft_model_counts(
    cluster: Cluster, folder: Path, tmp_path: Path
) -> None:
    node = cluster.prepare("--draft-model", "test/draft", env={"EXO_THREADS": 2})
    own_copy(node, folder)
    node.start()

    def reported(field: str) -> Any:
        return node.state().get("nodeCompute", {}).get(node.id, {}).get(field)

    assert wait_for(lambda: reported("threads"), "the node to measure itself") == 2
    assert reported("bytesPerSecond") > 0 < reported("multiplyAddsPerSecond")
    assert reported("draftModel") is None

    # It is found although it arrives late.
    draft = tiny.write(tmp_path / "test--draft", CONFIG | {"num_hidden_layers": 1})
    draft.rename(node.home / "models" / draft.name)
    profile = wait_for(lambda: reported("draftModel"), "the draft model's profile")
    assert (profile["layers"], profile["vocabSize"]) == (1, tiny.VOCABULARY)

    def reserved(state: dict[str, Any]) -> int:
        return exo_rs.State.from_json(json.dumps(state)).plan(card).memory[node.id]

    state = node.state()
    node.place(TINY)
    card = shards(node)[node.id]["modelCard"]
    with_draft_model = reserved(state)
    assert shards(node)[node.id]["reservedMemory"]["inBytes"] == with_draft_model
    state["nodeCompute"][node.id]["noSpeculation"] = True
    weights, cache = profile["bytes"], profile["kvBytesPerToken"] * 2048
    assert cache > 0
    assert with_draft_model - reserved(state) == weights + max(weights, cache)


def test_a_node_that_cannot_download_is_used_only_once_it_has_the_files(
    cluster: Cluster, folder: Path
) -> None:
    survivor = shrunk(cluster, folder)
    before = survivor.runner_pids(), reply(survivor)
    newcomer = cluster.start("--no-downloads")
    message = warning(survivor, "instance_below_min_nodes")
    assert f"({newcomer.id[:8]}) lacks the files and runs with --no-downloads" in message
    assert (survivor.runner_pids(), reply(newcomer)) == before

    own_copy(newcomer, folder)
    wait_for(lambda: len(shards(survivor)) == 2, "a placement on both nodes")
    assert [it["endLayer"] - it["startLayer"] for it in shards(survivor).values()] == [4, 4]
    assert reply(newcomer) == before[1]
    assert survivor.get("/v1/cluster")["warnings"] == []


def test_a_model_serves_throughout_a_newcomers_download_and_a_change_of_master(
    cluster: Cluster, folder: Path, hub: MockHub
) -> None:
    survivor = shrunk(cluster, folder, hub.url)
    before = survivor.runner_pids(), reply(survivor)
    # The newcomer must go to the Hub, which stalls. The runner has its weights in memory.
    (survivor.home / "models" / folder.name).rename(survivor.home / "aside")
    hub.models[TINY], hub.hold_at = folder, MEBIBYTE
    newcomer = cluster.start(hub=hub.url)
    wait_for(lambda: hub.bytes_sent("model.safetensors") >= MEBIBYTE, "the download to begin")
    assert (survivor.runner_pids(), reply(newcomer)) == before

    master = cluster.start("--force-master", "--no-worker")
    wait_for(lambda: survivor.get("/v1/cluster")["master"] == master.id, "the new master")
    assert (survivor.runner_pids(), reply(master)) == before
    assert is_downloading(newcomer)

    hub.released.set()
    wait_for(lambda: len(shards(master)) == 2, "a placement on both nodes")
    assert reply(master) == before[1]


def test_a_model_goes_back_to_one_node_when_the_newcomer_cannot_load_it(
    cluster: Cluster, folder: Path
) -> None:
    survivor = shrunk(cluster, folder)
    expected = reply(survivor)
    newcomer = cluster.prepare()
    damaged_copy(newcomer, folder)
    newcomer.start()
    assert "up_proj" in warning(survivor, "instance_below_min_nodes")
    pids = survivor.runner_pids()
    assert reply(newcomer) == expected
    # Long enough for it to be idle, and for two more searches.
    time.sleep(6)
    assert (survivor.runner_pids(), list(shards(survivor))) == (pids, [survivor.id])


def test_a_load_on_demand_passes_over_nodes_that_cannot_run_the_model(
    cluster: Cluster, folder: Path
) -> None:
    # Other things being equal, the nodes with more memory would be chosen.
    holder = cluster.prepare(models=folder.parent, env={"OVERRIDE_MEMORY_MB": 500})
    damaged = cluster.prepare(env={"OVERRIDE_MEMORY_MB": 1000})
    bare = cluster.prepare("--no-downloads", env={"OVERRIDE_MEMORY_MB": 2000})
    damaged_copy(damaged, folder)
    nodes = [node.start(wait=False) for node in (holder, damaged, bare)]
    cluster.wait_until_joined([node.wait_until_up() for node in nodes])
    assert reply(bare) == reply(damaged)
    assert list(shards(bare)) == [holder.id]
    assert "up_proj" in holder.output()


def test_an_instance_loads_when_its_paused_download_is_resumed(
    cluster: Cluster, folder: Path, hub: MockHub
) -> None:
    hub.models[TINY], hub.hold_at = folder, MEBIBYTE
    node = cluster.start(hub=hub.url)
    node.post("/place_instance", model_id=TINY)
    wait_for(lambda: is_downloading(node), "the download to begin")
    shard = {"PipelineShardMetadata": shards(node)[node.id]}
    node.post("/download/cancel", targetNodeId=node.id, modelId=TINY)
    assert "cancelled" in warning(node, "instance_failed")

    node.post("/download/start", targetNodeId=node.id, shardMetadata=shard)
    wait_for(lambda: "RunnerFailed" not in str(node.get("/state/runners")), "the launch to go on")
    hub.released.set()
    wait_for(node.runner_pids, "a runner")
    assert reply(node)


@pytest.mark.skipif(not can_mount(), reason="needs mount namespaces")
def test_a_full_disk_is_named_and_an_instance_loads_once_it_is_freed(
    cluster: Cluster, folder: Path, hub: MockHub, tmp_path: Path
) -> None:
    hub.models[TINY], hub.hold_at = folder, MEBIBYTE
    disk = tmp_path / "disk"
    disk.mkdir()
    node = cluster.prepare(hub=hub.url, env={"EXO_DEFAULT_MODELS_DIR": disk})
    mount = 'mount -t tmpfs -o size=16m tmpfs "$0" && exec "$@"'
    node.start(command=["unshare", "--mount", "sh", "-c", mount, str(disk), *EXO])
    filler = Path(f"/proc/{node.process.pid}/root{disk}/filler")

    def wait_until_free(is_enough: bool) -> None:
        def free() -> int:
            return node.get(f"/state/nodeDisk/{node.id}/available/inBytes")

        wait_for(lambda: (free() > 10 * MEBIBYTE) == is_enough, "the disk to be measured")

    filler.write_bytes(bytes(12 * MEBIBYTE))
    wait_until_free(False)
    refused = node.http.post("/place_instance", json={"model_id": TINY})
    assert refused.status_code == 400
    name = node.get("/v1/cluster")["names"][node.id]
    assert f"Node {name} has too little disk space" in refused.text

    filler.unlink()
    wait_until_free(True)
    node.post("/place_instance", model_id=TINY)
    wait_for(lambda: hub.bytes_sent("model.safetensors") >= MEBIBYTE, "the download to begin")
    filler.write_bytes(bytes(12 * MEBIBYTE))
    hub.released.set()
    assert "the disk is full" in warning(node, "instance_failed")
    # The node must have measured the full disk, to see that it has gained room.
    time.sleep(2)
    filler.unlink()
    wait_for(node.runner_pids, "a runner")
    assert reply(node)


@pytest.mark.skipif(sys.platform != "linux", reason="needs LD_PRELOAD")
def test_the_oldest_node_stays_master_whatever_the_clocks_say(
    cluster: Cluster, tmp_path: Path
) -> None:
    library, source = tmp_path / "clock.so", Path(__file__).parent / "support" / "wrong_clock.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    nodes = []
    for days in (1, 0, -1):
        error = {"LD_PRELOAD": library, "CLOCK_ERROR_SECONDS": days * DAY_SECONDS}
        nodes.append(node := cluster.start(env=error))
        cluster.wait_until_joined(nodes)
        shown = datetime.fromisoformat(node.get(f"/state/lastSeen/{node.id}"))
        assert round((shown - datetime.now(UTC)).total_seconds() / DAY_SECONDS) == days
        assert node.get("/v1/cluster")["master"] == nodes[0].id
    nodes[0].stop(signal.SIGKILL)
    cluster.wait_until_joined(nodes[1:])
    assert nodes[2].get("/v1/cluster")["master"] == nodes[1].id
