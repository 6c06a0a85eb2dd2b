"""Pictures from real nodes, which download, place and lose the tiny pipelines."""

import asyncio
import json
import signal
import threading
from contextlib import asynccontextmanager

import pytest

import exo_rs
from diffusion import folders
from diffusion.cases import TINY
from diffusion.pictures import distance, input_files, pixels
from support.nodes import free_port, variant
from support.waiting import wait_for

#: So many steps that a node can be killed among them, and exact on any split.
LONG = {"size": "64x64", "steps": 60, "sync_steps": 60, "seed": 1}


def start_here(cluster, **settings):
    return exo_rs.Node.start(
        home=cluster.root / "here",
        namespace=cluster.namespace,
        discovery_port=cluster.discovery_port,
        zenoh_port=free_port(),
        interfaces=["lo"],
        offline=True,
        threads=1,
        **settings,
    )


@asynccontextmanager
async def client_of(cluster):
    """A node in this process that runs no models, once it has met the others."""
    async with await start_here(cluster, worker=False) as node:
        await asyncio.to_thread(wait_for, node.placed_models, "the client to join")
        yield node


async def error_of_case(node, name, record, **callbacks):
    case = TINY[name].cases[record]
    image = await node.generate_image(
        f"tiny/{name}",
        case.prompt,
        images=input_files(case),
        size=(case.width, case.height),
        steps=case.steps,
        sync_steps=case.steps,
        seed=case.seed,
        guidance=case.guidance,
        negative_prompt=case.negative_prompt,
        **callbacks,
    )
    return distance(pixels(image.data), folders.recorded(name, record)["picture"])


async def test_one_node_loads_a_folder_on_demand(cluster, tmp_path, monkeypatch):
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / "tiny--klein").symlink_to(folders.folder("klein"))
    monkeypatch.setenv("EXO_MODELS_READ_ONLY_DIRS", str(tmp_path / "models"))
    threads, previews = set(), []
    callbacks = {
        "on_progress": lambda _: threads.add(threading.current_thread()),
        "on_preview": previews.append,
    }
    async with await start_here(cluster) as node:
        assert await error_of_case(node, "klein", "generate", **callbacks) <= 1
        assert (threads, len(previews)) == ({threading.current_thread()}, 3)

        with pytest.raises(exo_rs.InvalidRequestError, match="negative prompt"):
            await node.generate_image("tiny/klein", "a fox", negative_prompt="a dog")
        with pytest.raises(ZeroDivisionError):
            await node.generate_image("tiny/klein", "a fox", on_progress=lambda _: 1 / 0, steps=100)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(node.generate_image("tiny/klein", "a fox", steps=100), 0.2)
        # Both were cancelled, or this would wait for their large pictures.
        assert await error_of_case(node, "klein", "edit") <= 1
        assert len(json.loads(node.state_json())["instances"]) == 1


@pytest.mark.parametrize(
    ("name", "kind", "lost_rank"),
    [
        ("flux-schnell", "PipelineShardMetadata", 0),
        ("qwen-image", "CfgShardMetadata", 1),
    ],
)
async def test_two_nodes_download_and_split_a_model_and_one_finishes_the_picture(
    cluster, hub, name, kind, lost_rank
):
    model = f"tiny/{name}"
    hub.models[model] = folders.folder(name)
    nodes = {node.id: node for node in cluster.form(2, hub=hub.url)}
    first = next(iter(nodes.values()))
    instance = first.get(f"/instance/{first.place(model, min_nodes=2)}")
    assigned = variant(instance)[1]["shardAssignments"]
    shards = {
        node: variant(assigned["runnerToShard"][runner])
        for node, runner in assigned["nodeToRunner"].items()
    }
    ranks = sorted(shards, key=lambda node: shards[node][1]["deviceRank"])
    assert {tag for tag, _ in shards.values()} == {kind}

    steps, previews = [], []

    def kill_once(progress):
        steps.append(progress["steps_done"])
        if len(steps) == 6:
            nodes[ranks[lost_rank]].process.send_signal(signal.SIGKILL)

    async with client_of(cluster) as client:
        assert await error_of_case(client, name, "generate") <= 1
        expected = await client.generate_image(model, "a fox", **LONG)
        found = await client.generate_image(
            model, "a fox", on_progress=kill_once, on_preview=previews.append, **LONG
        )
    assert steps != sorted(steps), "the picture was not begun again"
    assert distance(pixels(found.data), pixels(expected.data)) == 0
    assert len(previews) == len({it.data for it in previews}) == 3
