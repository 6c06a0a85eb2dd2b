"""How a cluster of real nodes gets a checkpoint that comes in several files."""

import filecmp
import json
import os
import re
import shutil
import signal

import pytest

from support.models import MODEL, folder_name
from support.nodes import ok, variant
from support.waiting import wait_for

SHARDED = "acme/Sharded-135M"
SHARDS = [f"model-{number:05}-of-00004.safetensors" for number in range(1, 5)]
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def shard_of(tensor):
    """The embedding has the first file, and the three others have ten layers each."""
    if layer := re.search(r"layers\.(\d+)", tensor):
        return SHARDS[1 + int(layer[1]) // 10]
    return SHARDS[0 if "embed" in tensor else -1]


@pytest.fixture(scope="module")
def sharded(tmp_path_factory, model_dir):
    """The test model in four files with an index, in a models root of its own."""
    folder = tmp_path_factory.mktemp("sharded") / folder_name(SHARDED)
    shutil.copytree(model_dir, folder, ignore=shutil.ignore_patterns("*.safetensors", ".*"))
    whole = memoryview((model_dir / "model.safetensors").read_bytes())
    data_start = 8 + int.from_bytes(whole[:8], "little")
    tensors = json.loads(bytes(whole[8:data_start]))
    del tensors["__metadata__"]
    for shard in SHARDS:
        header, data = {}, bytearray()
        for name in (name for name in tensors if shard_of(name) == shard):
            start, end = tensors[name]["data_offsets"]
            header[name] = tensors[name] | {"data_offsets": [len(data), len(data) + end - start]}
            data += whole[data_start + start : data_start + end]
        text = json.dumps(header).encode()
        (folder / shard).write_bytes(len(text).to_bytes(8, "little") + text + data)
    index = {"weight_map": {name: shard_of(name) for name in tensors}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def status(node, tag):
    """The fields of the node's download of the sharded model, if it is in that state."""
    for found, fields in map(variant, node.state()["downloads"].get(node.id, [])):
        card = variant(fields["shardMetadata"])[1]["modelCard"]
        if (card["modelId"], found) == (SHARDED, tag):
            return fields


def folder_of(node):
    return node.home / "models" / folder_name(SHARDED)


def start_download(node):
    instance = node.get("/instance/placement", model_id=SHARDED)
    shard = next(iter(variant(instance)[1]["shardAssignments"]["runnerToShard"].values()))
    node.post("/download/start", targetNodeId=node.id, shardMetadata=shard)


def take_down(hub):
    # Connections that are already open would still be answered.
    hub.models.clear()
    hub.close()


def assert_completes(node, original):
    wait_for(lambda: status(node, "DownloadCompleted"), lambda: node.get("/state/downloads"))
    names = [path.name for path in original.iterdir()]
    assert filecmp.cmpfiles(original, folder_of(node), names, shallow=False)[0] == names


def assert_sent_once(hub, original):
    for shard in SHARDS:
        data = (original / shard).read_bytes()
        # Placement reads the header before the download begins.
        header = 8 + int.from_bytes(data[:8], "little")
        assert hub.bytes_sent(shard) == len(data) + header, shard
    assert hub.bytes_sent("tokenizer.json") == (original / "tokenizer.json").stat().st_size


def test_each_file_is_fetched_once_and_a_rank_takes_over_with_the_hub_down(
    cluster, hub, sharded, served
):
    hub.models[SHARDED] = sharded
    survivor, victim = cluster.form(2, hub=hub.url)
    instance_id = survivor.place(SHARDED, min_nodes=2)
    expected = served.reply(QUESTION, MODEL, max_tokens=12)
    assert victim.reply(QUESTION, SHARDED, max_tokens=12) == expected
    for node in (survivor, victim):
        assert_completes(node, sharded)
    assert_sent_once(hub, sharded)

    take_down(hub)
    victim.stop(signal.SIGKILL)
    wait_for(lambda: len(survivor.runners(instance_id)) == 1, "the survivor to take over")
    survivor.wait_until_ready(instance_id)
    assert survivor.reply(QUESTION, SHARDED, max_tokens=12) == expected


def test_an_offline_node_copies_a_peers_hand_copied_folder(cluster, sharded):
    holder, other = cluster.start(models=sharded.parent), cluster.start()
    cluster.wait_until_joined([holder, other])
    start_download(other)
    assert_completes(other, sharded)

    assert status(holder, "DownloadCompleted")["readOnly"]
    refused = other.http.delete(f"/download/{holder.id}/{SHARDED}")
    assert refused.status_code == 400 and "only reads" in refused.text
    ok(holder.http.delete(f"/download/{other.id}/{SHARDED}"))
    assert not folder_of(other).exists()
    wait_for(lambda: status(other, "DownloadPending"), "the deletion to show")


def test_a_node_finishes_the_files_that_a_dead_peer_was_fetching(cluster, hub, sharded):
    hub.models[SHARDED], hub.hold_at = sharded, 8 << 20
    fetcher, follower = cluster.form(2, hub=hub.url)

    def held(node):
        files = (status(node, "DownloadOngoing") or {}).get("downloadProgress", {}).get("files")
        return files and all(files[name]["downloaded"]["inBytes"] == hub.hold_at for name in SHARDS)

    for node in (fetcher, follower):
        start_download(node)
        wait_for(lambda node=node: held(node), "the start of every shard")
    assert all(hub.bytes_sent(name) < 2 * hub.hold_at for name in SHARDS)
    fetcher.stop(signal.SIGKILL)
    hub.released.set()
    assert_completes(follower, sharded)

    fetcher.start()
    assert wait_for(lambda: status(fetcher, "DownloadPending"), "the partial download to show")
    cluster.wait_until_joined([fetcher, follower])
    take_down(hub)
    start_download(fetcher)
    assert_completes(fetcher, sharded)


def test_nodes_that_share_a_folder_fetch_each_file_once(cluster, hub, sharded, tmp_path):
    hub.models[SHARDED] = sharded
    nodes = cluster.form(2, hub=hub.url, env={"EXO_DEFAULT_MODELS_DIR": tmp_path / "shared"})
    nodes[0].post("/place_instance", model_id=SHARDED, min_nodes=2)
    for node in nodes:
        wait_for(lambda node=node: status(node, "DownloadCompleted"), "the download")
    assert_sent_once(hub, sharded)


def test_a_failure_stays_visible_until_the_folder_is_mended(cluster, sharded):
    node = cluster.start()
    shutil.copytree(sharded, folder_of(node), copy_function=os.link)
    wait_for(lambda: status(node, "DownloadCompleted"), "the new folder to be noticed")
    node.post("/models/add", model_id=SHARDED)
    (folder_of(node) / SHARDS[2]).unlink()
    start_download(node)
    message = wait_for(lambda: status(node, "DownloadFailed"), "the failure")["errorMessage"]
    assert "offline" in message and SHARDS[2] in message
    shutil.copy(sharded / SHARDS[2], folder_of(node))
    assert_completes(node, sharded)
